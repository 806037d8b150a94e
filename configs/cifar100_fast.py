"""The airbench network on CIFAR-100, by `cifar10_fast`'s recipe, which is not tuned for it."""

from ml_collections import ConfigDict

import camix


def get_config(kind: str = "batch") -> ConfigDict:
    return camix.load_config("cifar10_fast", {"ensemble.method": kind, "data.name": "cifar100"})
