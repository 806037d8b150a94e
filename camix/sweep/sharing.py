"""Which trials need no training of their own, and which of them one task of several takes."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from camix import plugins
from camix.models import DeepEnsemble
from camix.runs import identity, registry, schema
from camix.runs.config import load_config
from camix.runs.registry import KIND, LOSS, OPTIMIZER, POLICY, POSTERIOR
from camix.sweep.trials import Trial

_FITTED_AFTERWARDS = ("none", "laplace")
_FOR_EACH_MEMBER = ("none", "mixup", "camixup")


def with_sources(trials: Sequence[Trial]) -> list[Trial]:
    """Each trial with the name of a run whose training includes its own, if there is one.

    A Deep Ensemble is the first members of a larger one, and Laplace starts from a plain run.
    """
    keys = [_training_key(trial.config) for trial in trials]
    largest: dict[str, Trial] = {}
    for key, trial in sorted(
        zip(keys, trials, strict=True), key=lambda pair: _rank(pair[1].config)
    ):
        largest.setdefault(key, trial)

    def source_of(key: str, trial: Trial) -> str:
        if key and largest[key].name != trial.name:
            return largest[key].name
        is_fitted = key and trial.config[POSTERIOR.key] != "none"
        return identity.run_name(_plain(trial.config)) if is_fitted else ""

    return [t._replace(source=source_of(key, t)) for key, t in zip(keys, trials, strict=True)]


def in_waves(trials: Sequence[Trial]) -> list[list[Trial]]:
    """The trials that train, and after them any that take their weights from those."""
    found, names = with_sources(trials), {trial.name for trial in trials}
    waves = ([t for t in found if (t.source in names) == is_later] for is_later in (False, True))
    return [wave for wave in waves if wave]


def share_of(trials: Sequence[Trial], index: int, count: int) -> list[Trial]:
    """The trials of task `index` of `count`, which are dealt out in turn.

    A tuned row stays whole, since its seeds wait for its choice. So does a run with its takers.
    """
    names = {trial.name for trial in trials}
    units = [
        repr((t.label, t.row)) if t.tune else t.source if t.source in names else t.name
        for t in with_sources(trials)
    ]
    own = list(dict.fromkeys(units))[index::count]
    return [trial for trial, unit in zip(trials, units, strict=True) if unit in own]


def _training_key(config: ConfigDict) -> str:
    """What runs that can share their training have in common; or nothing."""
    flat = schema.flatten(config)
    is_network = KIND.key in identity.titles(config)
    if not (is_network and flat["train.epochs"] and flat[POSTERIOR.key] in _FITTED_AFTERWARDS):
        return ""
    if registry.has_folds(flat):  # The folds' models are not kept.
        return ""
    is_apart = (
        KIND.table.get(flat[KIND.key]) is DeepEnsemble
        and flat[POLICY.key] in _FOR_EACH_MEMBER
        and flat["mixing.decide_by"] == "member"
        and not any(plugins.is_reference(flat[seam.key]) for seam in (LOSS, OPTIMIZER))
    )
    return identity.run_key(load_config(_plain(config), {"ensemble.size": 1} if is_apart else {}))


def _plain(config: ConfigDict) -> ConfigDict:
    return load_config(config, {POSTERIOR.key: "none"})


def _rank(config: ConfigDict) -> tuple[int, bool]:
    return -config.ensemble.size, config[POSTERIOR.key] != "none"
