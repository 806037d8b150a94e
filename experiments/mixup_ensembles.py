"""Error and ECE of a single network and each ensemble, with and without Mixup."""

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
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
