"""The published airbench recipes, which report 94%, 95% and 96%: an outside check of training.

This goes beyond Wen et al. (2021, https://arxiv.org/abs/2010.09875). The recipes are Jordan's
(2024, https://arxiv.org/abs/2404.00498), with their rates converted to a mean loss.
"""

from camix import Experiment

AIRBENCH_94 = {"train.epochs": 10, "train.learning_rate": 1.5}
AIRBENCH_95 = {
    "model.options.width_factors": (2, 6),  # Of `model.width`, 64: 128, 384 and 384 channels.
    "train.epochs": 15,
    "train.learning_rate": 1.304,
    "train.weight_decay": 0.00153,
}
AIRBENCH_96 = {
    "model.options.width_factors": (2, 6, 8),
    "model.options.residual": True,
    "model.options.norm_momentum": 0.9,
    "augment.crop": 4,
    "augment.method": "cutout",
    "augment.options.size": 12,
    "train.epochs": 37,
    "train.learning_rate": 1.174,
    "train.warmup": 0.1,
    "train.last_rate_factor": 0.0,
}
RECIPES: dict[str, dict] = {
    "airbench94": AIRBENCH_94,
    "airbench95": AIRBENCH_95,
    "airbench96": AIRBENCH_96,
}

EXPERIMENT = Experiment(
    title="The airbench recipes",
    rows=[{"ensemble.method": "single", "label": name, **own} for name, own in RECIPES.items()],
    config="cifar10_fast",
    settings={
        "train.batch_size": 1024,
        "train.label_smoothing": 0.2,
        "augment.test_time": "flip_and_shift",
    },
    seeds=1,
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
