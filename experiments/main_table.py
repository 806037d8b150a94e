"""The paper's main table, on a network that is fast enough to train in minutes on one GPU."""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Mixup and CAMixup, alone and in a BatchEnsemble",
    rows=Experiment.grid(
        {"ensemble.method": ["single", "batch"], "mixing.method": ["none", "mixup", "camixup"]}
    ),
    figures=["error_and_ece", "reliability"],
    config="cifar10_fast",
    seeds=3,
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
