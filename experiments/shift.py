"""No mixing, Mixup and CAMixup for each ensemble, under corruption, by severity.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875): the results on corrupted images.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="CAMixup under distribution shift",
    rows=Experiment.grid(
        {
            "ensemble.method": ["batch", "dropout", "deep"],
            "mixing.method": ["none", "mixup", "camixup"],
        }
    ),
    figures=["shift"],
    shift=True,
    settings={"train.refit_norm": False},
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
