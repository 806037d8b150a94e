"""The airbench network at width 24 on 12,000 CIFAR-10 images. Three to six minutes on one CPU core.

That is for a single network, and a BatchEnsemble takes five times as long. The config lies between
`cifar10_6k` and `cifar10_fast`. Its recipe, α and start were chosen on the holdout, as
docs/results.md tells.
"""

from ml_collections import ConfigDict

import camix


def get_config(kind: str = "batch") -> ConfigDict:
    config = camix.load_config("cifar10_fast", {"ensemble.method": kind})
    config.data.train_limit = 12_000
    config.data.validation = 2_000 / 50_000
    config.data.holdout = 5_000 / 50_000
    config.data.corruptions = "generated"
    config.data.corruption_limit = 500
    config.model.width = 24
    config.mixing.alpha = 0.1
    config.train.dtype = "float32"  # It is for a CPU, and gives the same table on any.
    config.train.epochs = 17
    config.train.batch_size = 128
    return config
