"""The feedback policy beside no mixing, Mixup and CAMixup, clean and corrupted.

This goes beyond Wen et al. (2021, https://arxiv.org/abs/2010.09875): the policy is camix's own.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Feedback and CAMixup",
    rows=[
        {"ensemble.method": "single", "mixing.method": "none"},
        {"ensemble.method": "single", "mixing.method": "mixup"},
        {"ensemble.method": "batch", "mixing.method": "none"},
        {"ensemble.method": "batch", "mixing.method": "mixup"},
        {"ensemble.method": "batch", "mixing.method": "camixup"},
        {"ensemble.method": "batch", "mixing.method": "feedback"},
    ],
    figures=["error_and_ece", "reliability", "mixed_classes", "shift"],
    seeds=3,
    shift=True,
    settings={"train.refit_norm": False},
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
