"""No mixing, Mixup and CAMixup for each ensemble; which classes were mixed when.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875): CAMixup against Mixup, on clean images.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="CAMixup in each kind of ensemble",
    rows=Experiment.grid(
        {
            "ensemble.method": ["batch", "dropout", "deep"],
            "mixing.method": ["none", "mixup", "camixup"],
        }
    ),
    figures=["error_and_ece", "reliability", "mixed_classes", "class_gaps"],
    settings={"train.refit_norm": False},
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
