"""The paper's main table on all of CIFAR-10, clean and corrupted, at the scale of one GPU.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875). The recipes are the published ones, on a
WRN-16-4 in place of the WRN-28-10, and for 60 epochs in place of 200 or 250. They have no dropout
or label smoothing, so the network is free to over-fit, which the effect needs. The 27 runs take
about 500 PFLOP. For CIFAR-100, add --config=cifar100. To use the published CIFAR-10-C, add
--config.data.corruptions=published.
"""

from camix import Experiment

EPOCHS = 60

EXPERIMENT = Experiment(
    title="Mixup and CAMixup in a single network and in two ensembles",
    rows=Experiment.grid(
        {
            "ensemble.method": ["single", "batch", "deep"],
            "mixing.method": ["none", "mixup", "camixup"],
        }
    ),
    figures=["confidence_gap", "error_and_ece", "reliability", "shift"],
    tables=["mixup_effects", "claims"],
    config="cifar10",
    settings={
        "model.depth": 16,
        "model.width": 4,
        "train.epochs": EPOCHS,
        "train.warmup": 1 / EPOCHS,
        "train.dtype": "bfloat16",
        "data.corruptions": "generated",
        "data.corruption_limit": 1_000,
    },
    seeds=3,
    shift=True,
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
