"""Error and ECE of a single network and each ensemble, with and without Mixup.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875): Mixup harms the calibration of each of
three kinds of ensemble.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Ensembles with and without Mixup",
    rows=Experiment.grid(
        {
            "ensemble.method": ["single", "batch", "dropout", "deep"],
            "mixing.method": ["none", "mixup"],
        }
    ),
    figures=["error_and_ece", "reliability"],
    settings={"train.refit_norm": False},
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
