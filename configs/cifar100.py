"""WRN-28-10 on CIFAR-100, whose published recipes are CIFAR-10's. For accelerators."""

from ml_collections import ConfigDict

import camix


def get_config(kind: str = "batch") -> ConfigDict:
    return camix.load_config("cifar10", {"ensemble.method": kind, "data.name": "cifar100"})
