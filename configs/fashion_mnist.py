"""An MLP of 784-256-256-10 on Fashion-MNIST. Under a minute on two CPU cores."""

from ml_collections import ConfigDict

import camix


def get_config(kind: str = "batch") -> ConfigDict:
    config = camix.default_config(kind)
    config.data.name = "fashion_mnist"
    config.data.validation = 3_000 / 60_000
    config.train.epochs = 15
    config.train.batch_size = 128
    return config
