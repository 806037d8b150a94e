"""Mixup harms a BatchEnsemble's calibration, and CAMixup repairs it.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875): the main finding, on a problem far smaller
than the paper's.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Mixup and CAMixup in a BatchEnsemble",
    rows=[
        {"ensemble.method": "single", "mixing.method": "none"},
        {"ensemble.method": "batch", "mixing.method": "none"},
        {"ensemble.method": "batch", "mixing.method": "mixup"},
        {"ensemble.method": "batch", "mixing.method": "camixup"},
    ],
    figures=["reliability"],
    seeds=3,
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
