"""AugMix, AugMixup and AugCAMixup in a BatchEnsemble, clean and corrupted.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875): CAMixup combined with AugMix.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="CAMixup with AugMix",
    rows=[
        {"ensemble.method": "batch", "augment.augmix": False, "mixing.method": "none"},
        {"ensemble.method": "batch", "augment.augmix": True, "mixing.method": "none"},
        {"ensemble.method": "batch", "augment.augmix": True, "mixing.method": "mixup"},
        {"ensemble.method": "batch", "augment.augmix": True, "mixing.method": "camixup"},
    ],
    figures=["error_and_ece", "shift"],
    shift=True,
    settings={"train.refit_norm": False},
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
