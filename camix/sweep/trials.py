"""From an experiment and the user's flags to its runs.

Which trials need no training of their own, and which of them one task of several takes.
"""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from camix import plugins
from camix.errors import InputError
from camix.models import DeepEnsemble
from camix.plugins import objects
from camix.runs import identity, registry, schema
from camix.runs.config import ConfigSource, refuse_unused, resolve, unused_options
from camix.runs.identity import Config
from camix.runs.registry import AUGMENTATION, KIND, LOSS, MODEL, OPTIMIZER, POLICY, POSTERIOR, SEAMS
from camix.sweep.design import Design, Overrides

# A config that names one of these means it as a default. Any other is meant to join the table.
_OF_THE_PAPER = {
    POLICY.key: ("none", "mixup", "camixup"),
    KIND.key: ("single", "batch", "dropout", "deep"),
    LOSS.key: ("cross_entropy",),
    OPTIMIZER.key: ("adamw", "sgd"),
    POSTERIOR.key: ("none",),
    AUGMENTATION.key: ("none",),
}
NEVER_SEARCHED = ("seed", "data.holdout", "data.validation", "data.test")
_TUNE_TAKES = '"tune" gives each key a list, as in {"mixing.alpha": [0.4, 1, 2]}.'


class Trial(NamedTuple):
    """One run of an experiment: a row at a seed. `label` is empty unless the row has its own.

    `tune` has the values that are tried for some keys of `row`. `source` names a run whose weights
    it can take, in place of training.
    """

    name: str
    row: Overrides
    config: Config
    label: str = ""
    tune: Overrides = MappingProxyType({})
    source: str = ""

    def with_settings(self, settings: Overrides) -> "Trial":
        """The same row and seed, with other values for some of its keys."""
        config = resolve(self.config, settings)
        return self._replace(name=config.name, row={**self.row, **settings}, config=config)


def refuse_objects(trials: Sequence[Trial], workers: str) -> None:
    """A method or data given as a Python object exists in this process alone."""
    for name in (trial.config[key] for trial in trials for key in schema.METHOD_KEYS):
        if objects.is_reference(name):
            raise InputError(
                f"{workers} cannot reach the Python object {objects.title_in(name)}. Put it in "
                "a file, and name it as FILE.py:NAME."
            )


def expand(
    experiment: Design, source: ConfigSource | None, overrides: Overrides, seeds: int | None
) -> list[Trial]:
    """Every run, a seed at a time, so that a stopped sweep has all rows for its first seeds."""
    source = experiment.config if source is None else source
    overrides = _checked(overrides)
    settings = _checked(experiment.settings) | overrides
    base = resolve(source, settings)
    # Where some rows name such a method, the others keep the config's and not the user's.
    compared = {key for row in experiment.rows for key in row if key in overrides}
    compared &= {OPTIMIZER.key, POSTERIOR.key, AUGMENTATION.key}
    plain = resolve(source, {key: x for key, x in settings.items() if key not in compared})
    kept = {key: plain[key] for key in sorted(compared)}
    given = [_checked_row({**kept, **row}, source, settings, overrides) for row in experiment.rows]
    rows: Sequence[Overrides] = given
    for key, usual in _OF_THE_PAPER.items():
        rows = rows if base[key] in usual else _with_own_method(rows, key, base[key])
    for key, value in overrides.items():
        known = (*_OF_THE_PAPER.get(key, [value]), *(row.get(key) for row in given))
        rows = _narrowed(rows, key, value) if value in known else rows

    configs = [resolve(source, settings | _settings_of(row)) for row in rows]
    _drop_unused_options(rows, configs, overrides)
    trials: dict[tuple[str, str], Trial] = {}
    for offset, index in itertools.product(range(seeds or experiment.seeds), range(len(rows))):
        row = rows[index]
        config = resolve(configs[index], {"seed": configs[index].seed + offset})
        own = row["label"], row["tune"]
        trial = Trial(config.name, _shown(row, config), config, *own)
        _check_is_no_namesake(trial, trials.setdefault((trial.name, repr({**trial.tune})), trial))
        if trial.tune and not offset:
            _check_tuning_matters(trial)
    return list(trials.values())


def _checked(row: Overrides) -> dict[str, Any]:
    """With each object replaced by its name, once and not for every seed."""
    return {key: schema.checked(key, value) for key, value in row.items()}


def _checked_row(
    row: Overrides, source: ConfigSource, settings: Overrides, overrides: Overrides
) -> dict[str, Any]:
    """A row to `tune` starts at its first values. A key that the user has set is not tuned."""
    own, tune = _checked(_settings_of(row)), {}
    if not isinstance(given := row.get("tune", {}), Mapping):
        raise InputError(_TUNE_TAKES)
    for key, values in given.items():
        if callable(values):
            start = resolve(source, {**settings, **own}).get(key)
            values = values(schema.checked(key, start))
        if not (isinstance(values, list | tuple) and values):
            raise InputError(_TUNE_TAKES)
        if key in NEVER_SEARCHED:
            raise InputError(f"{key} cannot be tuned: values are compared on the same examples.")
        if key not in overrides:
            tune[key] = [schema.checked(key, value) for value in values]
    own |= {key: values[0] for key, values in tune.items()}
    return own | {"label": str(row.get("label", "")), "tune": tune}


def _with_method(row: Overrides, key: str, value: Any) -> dict[str, Any]:
    """`row` with another value, less its label and whatever it tuned of the replaced method."""
    options = (SEAMS[key].options,) if key in SEAMS else ()
    tune = {k: values for k, values in row["tune"].items() if not k.startswith(options)}
    kept = {k: x for k, x in _settings_of(row).items() if k in tune or k not in row["tune"]}
    return kept | {key: value, "label": "", "tune": tune}


def _check_tuning_matters(trial: Trial) -> None:
    for key in trial.tune.keys() - trial.config.used:
        raise InputError(f"{key} is tuned in a row on which it has no effect: {trial.name}.")


def _settings_of(row: Overrides) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key not in ("label", "tune")}


def _with_own_method(rows: Sequence[Overrides], key: str, method: str) -> list[Overrides]:
    """Adds a row for a method that the config names, wherever the most of its rivals compare.

    It takes its other settings, and what it tunes, from the last of the paper's methods there.
    """
    if method in (row.get(key) for row in rows):
        return list(rows)
    alike: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        apart = (key, SEAMS[key].options, *row["tune"])
        others = {k: x for k, x in _settings_of(row).items() if not k.startswith(apart)}
        if key in row:
            alike.setdefault(repr(sorted(others.items())), []).append(index)
    counts = {name: len({rows[i][key] for i in group}) for name, group in alike.items()}
    added = {}
    for group in (alike[name] for name in alike if counts[name] == max(counts.values())):
        usual = [index for index in group if rows[index][key] in _OF_THE_PAPER[key]]
        added[group[-1]] = [_with_method(rows[(usual or group)[-1]], key, method)]
    return [each for index, row in enumerate(rows) for each in [row, *added.get(index, [])]]


def _narrowed(rows: Sequence[Overrides], key: str, value: Any) -> list[Overrides]:
    """The rows that agree with a user's override; if none does, all rows with it applied."""
    agreeing = [row for row in rows if row.get(key, value) == value]
    return agreeing or [_with_method(row, key, value) for row in rows]


def _drop_unused_options(
    rows: Sequence[Overrides], configs: list[Config], flags: Overrides
) -> None:
    """Warns of an option that a built-in method ignores, unless it is there for another row."""
    unused = [unused_options(config) for config in configs]
    used = {
        key
        for config, ignored in zip(configs, unused, strict=True)
        for key in config
        if key not in ignored
    }
    messages = {
        key: message
        for row, ignored in zip(rows, unused, strict=True)
        for key, message in ignored.items()
        if key in row or key not in used
    }
    refuse_unused(messages, flags)
    for message in messages.values():
        warnings.warn(message, stacklevel=1)
    for index, (config, ignored) in enumerate(zip(configs, unused, strict=True)):
        configs[index] = resolve({key: x for key, x in config.items() if key not in ignored})


def _shown(row: Overrides, config: Config) -> dict[str, Any]:
    """The settings that its label speaks of: the row's own, as far as they are true of the run."""
    used = config.titles
    shown = {key: config.get(key, row[key]) for key in _settings_of(row) if key not in config.idle}
    if KIND.key in shown and KIND.key not in used:
        shown = {MODEL.key: config[MODEL.key]} | {k: x for k, x in shown.items() if k != KIND.key}
    if POLICY.key in shown and POLICY.key not in used:
        shown[POLICY.key] = schema.SETTINGS[POLICY.key].default
    if LOSS.key in config.effective:
        shown[LOSS.key] = config[LOSS.key]
    return shown


def _check_is_no_namesake(trial: Trial, first: Trial) -> None:
    """Two rows of one run are one row, unless they name different things alike."""
    used = trial.config.used
    for key in [*(key for key in identity.PATH_KEYS if key in used), "data.dir"]:
        if trial.config[key] != first.config[key]:
            raise InputError(
                f"Two rows have {key} = {first.config[key]} and {trial.config[key]}, which a run's "
                "name cannot tell apart. Give one of them another name."
            )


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
        return _plain(trial.config).name if is_fitted else ""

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


def _training_key(config: Config) -> str:
    """What runs that can share their training have in common; or nothing."""
    is_network = KIND.key in config.titles
    if not (is_network and config["train.epochs"] and config[POSTERIOR.key] in _FITTED_AFTERWARDS):
        return ""
    if registry.has_folds(config):  # The folds' models are not kept.
        return ""
    is_apart = (
        KIND.table.get(config[KIND.key]) is DeepEnsemble
        and config[POLICY.key] in _FOR_EACH_MEMBER
        and config["mixing.decide_by"] == "member"
        and not any(plugins.is_reference(config[seam.key]) for seam in (LOSS, OPTIMIZER))
    )
    return resolve(_plain(config), {"ensemble.size": 1} if is_apart else {}).key


def _plain(config: Config) -> Config:
    return resolve(config, {POSTERIOR.key: "none"})


def _rank(config: Config) -> tuple[int, bool]:
    return -config.ensemble.size, config[POSTERIOR.key] != "none"
