"""The paper's whole finding: Mixup helps, an ensemble helps, and together they overshoot.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875): the compounding under-confidence, and
CAMixup as its correction. The feedback policy and the comparison of a BatchEnsemble's starts go
beyond the paper.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Do Mixup and ensembles compound?",
    rows=[
        *Experiment.grid(
            {
                "ensemble.method": ["single", "batch", "dropout", "deep"],
                "mixing.method": ["none", "mixup", "camixup", "feedback"],
            }
        ),
        # As published, CAMixup calibrates each member, and their mean may still be under-confident.
        # If that is the reason, deciding by the mean repairs it.
        *Experiment.grid(
            {
                "ensemble.method": ["batch", "deep"],
                "mixing.method": ["camixup"],
                "mixing.decide_by": ["ensemble"],
            }
        ),
        # From the authors' start, a BatchEnsemble's members stay nearly one network.
        *Experiment.grid(
            {
                "ensemble.method": ["batch"],
                "ensemble.options.start": ["normal"],
                "mixing.method": ["none", "mixup"],
            }
        ),
    ],
    figures=["confidence_gap", "error_and_ece", "reliability"],
    tables=["mixup_effects", "claims"],
    config="cifar10_6k",
    seeds=3,
    settings={"train.refit_norm": False},
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
