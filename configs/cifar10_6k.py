"""The small convnet, over-fitting 6,000 CIFAR-10 images. Minutes on two CPU cores.

Forty epochs on so few images leave a network far too confident, as the paper's large networks are.
All else is `cifar10_small`'s recipe, but that a run which mixes re-estimates BatchNorm's
statistics at its end. The published tables leave that out.
"""

from ml_collections import ConfigDict

import camix


def get_config(kind: str = "batch") -> ConfigDict:
    config = camix.load_config("cifar10_small", {"ensemble.method": kind})
    config.data.train_limit = 6_000
    config.data.validation = 1_000 / 50_000
    config.data.holdout = 2_000 / 50_000
    config.data.corruptions = "generated"
    config.train.epochs = 40
    config.train.refit_norm = True
    return config
