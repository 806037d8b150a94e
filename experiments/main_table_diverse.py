"""The paper's main table at 85% accuracy, with ensembles whose members differ on the fast network.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875), as `main_table` is. On this network a
BatchEnsemble is no more accurate than a single network, so it cannot test the paper's claims. A
turned ensemble and a Deep Ensemble take its place. The rows without mixing are the same runs as in
`leaderboard_fast`.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Mixup and CAMixup, alone and in ensembles whose members differ",
    rows=Experiment.grid(
        {
            "ensemble.method": ["single", "turned", "deep"],
            "mixing.method": ["none", "mixup", "camixup"],
        }
    ),
    figures=["confidence_gap", "error_and_ece", "reliability", "shift"],
    tables=["mixup_effects", "claims"],
    config="cifar10_12k",
    seeds=3,
    shift=True,
    settings={"train.refit_norm": False},
    combines_singles=True,
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
