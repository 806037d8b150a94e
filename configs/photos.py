"""Heads on frozen DINOv2-small, for your own photos: add --config.data.name=PATH."""

from ml_collections import ConfigDict

import camix


def get_config(kind: str = "batch") -> ConfigDict:
    config = camix.default_config(kind)
    config.data.folds = 5
    config.data.validation = 0.15  # For fine-tuning, which has no folds.
    config.model.pretrained = "facebook/dinov2-small"
    config.model.name = "head"
    config.train.epochs = 15
    config.train.learning_rate = 1e-3
    config.train.weight_decay = 1.0
    config.train.batch_size = 16
    return config
