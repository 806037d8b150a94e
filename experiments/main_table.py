"""The paper's main table, clean and corrupted, on a network that a CPU can train to 85%.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875): the comparison of Mixup and CAMixup on
CIFAR, here at a smaller scale.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Mixup and CAMixup, alone and in a BatchEnsemble",
    rows=Experiment.grid(
        {"ensemble.method": ["single", "batch"], "mixing.method": ["none", "mixup", "camixup"]}
    ),
    figures=["confidence_gap", "error_and_ece", "reliability", "shift"],
    tables=["mixup_effects", "claims"],
    config="cifar10_12k",
    seeds=3,
    shift=True,
    settings={"train.refit_norm": False},
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
