"""The airbench network on CIFAR-10, in ten epochs. On a CPU, add --config.model.width=32.

The design and its values are those of airbench94 (Keller Jordan, cifar10-airbench, 2024), but for
those marked "ours". Its label smoothing and test-time augmentation are off, since both change
calibration. `camix reproduce airbench` runs the recipes as published.
"""

from ml_collections import ConfigDict

import camix


def get_config(kind: str = "batch") -> ConfigDict:
    config = camix.default_config(kind)
    config.data.name = "cifar10"
    config.data.validation = 2_500 / 50_000
    config.model.name = "airbench"
    config.model.width = 64
    config.model.whiten = True
    config.model.identity_init = True
    if kind == "batch":
        config.ensemble.options.start = "few_signs"  # Ours: the best on `cifar10_12k`'s holdout.
    if kind == "turned":
        config.ensemble.size = 2  # Ours: as good as four on the same holdout.
    config.augment.crop = 2
    config.augment.crop_fill = "reflect"
    config.augment.flip = True
    config.augment.alternate_flips = True
    config.train.dtype = "bfloat16"  # A CPU without AMX computes in float32 all the same.
    config.train.optimizer = "sgd"
    config.train.momentum = 0.85
    config.train.epochs = 10
    config.train.batch_size = 256  # Ours: a quarter, so that four members fit where one did.
    config.train.learning_rate = 1.5 / 4  # In proportion.
    config.train.norm_bias_rate_factor = 64.0
    config.train.schedule = "linear"
    config.train.warmup = 0.23
    config.train.first_rate_factor = 0.2
    config.train.last_rate_factor = 0.07
    config.train.weight_decay = 0.00133
    config.train.lookahead = 5
    return config
