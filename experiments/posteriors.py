"""Do SWAG and Laplace overshoot with Mixup, as ensembles do?

Both lower a network's confidence. Wen et al. (2021, https://arxiv.org/abs/2010.09875) leave the
question open.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Mixup and posteriors",
    rows=Experiment.grid(
        {
            "ensemble.method": ["single"],
            "posterior.method": ["none", "swag", "laplace"],
            "mixing.method": ["none", "mixup"],
        }
    ),
    figures=["confidence_gap", "error_and_ece", "reliability"],
    tables=["mixup_effects"],
    config="cifar10_6k",
    seeds=3,
    settings={"train.refit_norm": False},
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
