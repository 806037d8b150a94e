"""A small convnet with CAMixup for your own images: add --config.data.name=PATH."""

from ml_collections import ConfigDict

import camix


def get_config(kind: str = "batch") -> ConfigDict:
    config = camix.default_config(kind)
    config.data.validation = 0.15
    config.model.name = "convnet"
    config.mixing.method = "camixup"
    config.augment.crop = 1  # No flips: they change the meaning of text, digits and some scans.
    config.train.epochs = 30
    config.train.batch_size = 32
    config.train.learning_rate = 4e-3
    config.train.warmup = 0.1
    return config
