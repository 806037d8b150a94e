"""Mixup harms a BatchEnsemble's calibration, and CAMixup mends it."""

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
