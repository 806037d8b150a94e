"""Later rivals beside the paper's methods and ours, each tuned alike, clean and corrupted.

This goes beyond Wen et al. (2021, https://arxiv.org/abs/2010.09875).
"""

from typing import Any

from camix import Experiment

ALPHA = {"mixing.alpha": [1.0, 0.4, 4.0]}
DECAY = {"train.weight_decay": lambda own: [own, 10 * own, 100 * own]}
PEAK = {"train.learning_rate": lambda own: [own, own / 3, 3 * own]}
HELD = {"posterior.options.rate_factor": [0.1, 0.3, 1.0]}
RATE = {"train.rank1_learning_rate_factor": [1.0, 0.25, 4.0]}


def kind(label: str, name: str, tune: dict[str, Any]) -> dict[str, Any]:
    """A kind of ensemble without mixing. `tune` has three values of its main setting."""
    plain = {"mixing.method": "none", "mixing.blend": "mixup", "train.loss": "cross_entropy"}
    return {"label": label, "ensemble.method": name, **plain, "tune": tune}


def policy(label: str, name: str, blend: str = "mixup") -> dict[str, Any]:
    """A Deep Ensemble with this mixing policy."""
    mixing = {"mixing.method": name, "mixing.blend": blend}
    return kind(f"Deep Ensemble, {label}", "deep", ALPHA) | mixing


def loss(label: str, name: str, option: str, values: list[float]) -> dict[str, Any]:
    """A Deep Ensemble with this loss."""
    tune = {f"train.loss_options.{option}": values}
    return kind(f"Deep Ensemble, {label}", "deep", tune) | {"train.loss": name}


def single(label: str, settings: dict[str, str], tune: dict[str, Any]) -> dict[str, Any]:
    """A single network with these settings."""
    return kind(f"Single, {label}", "single", tune) | settings


EXPERIMENT = Experiment(
    title="Leaderboard",
    rows=[
        kind("Single, untuned", "single", {}),
        kind("Single", "single", DECAY),
        single(
            "SAM", {"train.optimizer": "sam"}, {"train.optimizer_options.rho": [0.05, 0.2, 0.8]}
        ),
        single("Muon", {"train.optimizer": "muon"}, PEAK),
        single("IVON", {"train.optimizer": "ivon", "posterior.method": "ivon"}, PEAK),
        single("weight averaging", {"posterior.method": "swa"}, HELD),
        single("SWAG", {"posterior.method": "swag"}, HELD),
        single(
            "snapshots", {"posterior.method": "snapshots"}, {"posterior.options.cycles": [4, 2, 8]}
        ),
        single("Laplace", {"posterior.method": "laplace"}, DECAY),
        single("Manifold Mixup", {"mixing.method": "mixup", "mixing.blend": "manifold"}, ALPHA),
        single("TrivialAugment", {"augment.method": "trivial"}, DECAY),
        kind("SNGP", "sngp", {"ensemble.options.mean_field": [20.0, 5.0, 100.0]}),
        kind("MC-Dropout", "dropout", {"ensemble.dropout_rate": [0.1, 0.2, 0.3]}),
        kind("MIMO", "mimo", {"ensemble.options.input_repetition": [0.0, 0.4, 0.8]}),
        kind("BatchEnsemble", "batch", RATE),
        kind("TabM", "tabm", RATE),
        kind("Rank-1 BNN", "rank1", {"ensemble.options.prior_deviation": [0.1, 0.3, 1.0]}),
        kind("Packed-Ensembles", "packed", {"ensemble.options.alpha": [2.0, 1.0, 3.0]}),
        kind("Deep Ensemble, untuned", "deep", {}),
        kind("Deep Ensemble", "deep", DECAY),
        loss("focal loss", "focal", "gamma", [3.0, 1.0, 5.0]),
        loss("RegMixup", "regmixup", "alpha", [20.0, 1.0, 5.0]),
        loss("MIT", "mit", "alpha", [0.5, 1.0, 2.0]),
        policy("Mixup", "mixup"),
        policy("CAMixup", "camixup"),
        policy("feedback", "feedback"),
        policy("steered labels", "steered"),
        policy("CutMix", "mixup", "cutmix"),
        policy("both blends", "mixup", "both"),
        policy("both blends, steered labels", "steered", "both"),
        policy("both blends, AugMix", "mixup", "both") | {"augment.augmix": True},
    ],
    figures=["nll_against_cost", "error_and_ece"],
    tables=["leaderboard"],
    metrics=["aurc"],
    config="cifar10_6k",
    settings={"data.corruption_limit": 1000, "train.refit_norm": False},
    seeds=3,
    shift=True,
    baseline="Deep Ensemble, Mixup",
    is_published=True,
    most_trials=3,
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
