"""An MLP on scikit-learn's 8×8 digits. Needs no download; seconds on a CPU."""

from ml_collections import ConfigDict

import camix


def get_config(kind: str = "batch") -> ConfigDict:
    config = camix.default_config(kind)
    config.data.name = "digits"
    config.data.validation = 0.2
    config.train.epochs = 40
    config.train.batch_size = 64
    return config
