"""A four-layer convnet on CIFAR-10. Minutes on two CPU cores."""

from ml_collections import ConfigDict

import camix


def get_config(kind: str = "batch") -> ConfigDict:
    config = camix.default_config(kind)
    config.data.name = "cifar10"
    config.data.validation = 2_500 / 50_000
    config.model.name = "convnet"
    config.augment.flip = True
    config.train.epochs = 8
    config.train.batch_size = 64
    config.train.learning_rate = 6e-3
    config.train.warmup = 0.15
    return config
