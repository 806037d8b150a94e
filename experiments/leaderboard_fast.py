"""Ensembles on the fast network, against single networks that are given as many FLOPs.

This goes beyond Wen et al. (2021, https://arxiv.org/abs/2010.09875). Every row has the config's own
recipe. For all of CIFAR-10 on a GPU, add --config=cifar10_fast.
"""

from typing import Any

from camix import Experiment

TRIVIAL = {"augment.method": "trivial"}
BOTH_BLENDS = {"mixing.method": "mixup", "mixing.blend": "both"}
WIDE = {"model.width": lambda own: own * 3 // 2}  # About twice the FLOPs.


def row(label: str, kind: str, settings: dict[str, Any] | None = None) -> dict[str, Any]:
    """A kind of ensemble, which does not mix unless its `settings` say so."""
    return {"label": label, "ensemble.method": kind, "mixing.method": "none", **(settings or {})}


EXPERIMENT = Experiment(
    title="Leaderboard of the fast network",
    rows=[
        row("Single", "single"),
        row("Single, longer", "single", {"train.epochs": lambda own: 4 * own}),
        row("Single, wide", "single", WIDE),
        # The 4 makes up for the first layer, whose inputs do not grow with the width.
        row("Single, wider", "single", {"model.width": lambda own: 2 * own + 4}),
        row("BatchEnsemble", "batch"),
        row("Turned ensemble", "turned"),
        row("Turned ensemble, wide", "turned", WIDE),
        row("Deep Ensemble", "deep"),
        row("Deep Ensemble of two, wide", "deep", WIDE | {"ensemble.size": 2}),
        row("Single, TrivialAugment", "single", TRIVIAL),
        row("Deep Ensemble, TrivialAugment", "deep", TRIVIAL),
        row("Single, both blends", "single", BOTH_BLENDS),
        row("Deep Ensemble, both blends", "deep", BOTH_BLENDS),
    ],
    figures=["nll_against_cost", "error_and_ece"],
    tables=["leaderboard"],
    config="cifar10_12k",
    settings={
        "data.ood": "fashion_mnist",
        "data.corruptions": "generated",
        "data.corruption_limit": 500,
    },
    seeds=3,
    shift=True,
    baseline="Single",
    combines_singles=True,
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
