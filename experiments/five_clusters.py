"""Confidence maps of a three-layer MLP on five Gaussian clusters in the plane.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875): the example on synthetic data.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Five clusters",
    rows=Experiment.grid(
        {
            "ensemble.method": ["single", "batch"],
            "mixing.method": ["none", "mixup"],
        }
    ),
    figures=["confidence_maps", "reliability"],
    # The toy problem is the same at every scale, so it sets what a config would.
    settings={
        "data.name": "five_clusters",
        "data.validation": 0.2,
        "data.holdout": 0.0,
        "data.train_limit": 0,
        "data.stream": False,
        "data.image_size": 0,
        "model.name": "mlp",
        "model.depth": 2,
        "model.width": 64,
        "model.pretrained": "",
        "model.finetune": "frozen",
        "model.whiten": False,
        "model.identity_init": False,
        "model.norm_group": 0,
        "ensemble.size": 4,
        "ensemble.options.start": "ends",
        "mixing.alpha": 1.0,
        "augment.crop": 0,
        "augment.flip": False,
        "augment.test_time": "none",
        "train.epochs": 30,
        "train.batch_size": 32,
        "train.optimizer": "adamw",
        "train.momentum": 0.9,
        "train.lookahead": 0,
        "train.refit_norm": False,
        "train.norm_bias_rate_factor": 1.0,
        "train.learning_rate": 1e-2,
        "train.rank1_learning_rate_factor": 1.0,
        "train.warmup": 0.0,
        "train.schedule": "cosine",
        "train.weight_decay": 0.01,
        "train.decay_batch_norm": True,
        "train.dtype": "float32",
    },
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
