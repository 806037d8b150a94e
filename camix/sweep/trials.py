"""Plans an experiment's runs: from its rows and the user's flags, to their tuning."""

import contextlib
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from camix import plugins
from camix.errors import InputError
from camix.models import DeepEnsemble
from camix.plugins import objects
from camix.report.study import describe, grouped
from camix.runs import identity, schema
from camix.runs.config import ConfigSource, refuse_unused, resolve, unused_options
from camix.runs.folder import RunFolder
from camix.runs.from_runs import combined_config
from camix.runs.identity import Config
from camix.runs.registry import AUGMENTATION, KIND, LOSS, MODEL, OPTIMIZER, POLICY, POSTERIOR, SEAMS

Overrides = Mapping[str, Any]

# A config that names one of these means it as a default. Any other is meant to join the table.
_OF_THE_PAPER = {
    POLICY.key: ("none", "mixup", "camixup"),
    KIND.key: ("single", "batch", "dropout", "deep"),
    LOSS.key: ("cross_entropy",),
    OPTIMIZER.key: ("adamw", "sgd"),
    POSTERIOR.key: ("none",),
    AUGMENTATION.key: ("none",),
}
MEMBER_SEED_STEP = 1_000  # So that the ensembles of two seeds share no member.
NEVER_SEARCHED = ("seed", "data.holdout", "data.validation", "data.test")
_TUNE_TAKES = '"tune" gives each key a list, as in {"mixing.alpha": [0.4, 1, 2]}.'


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of an experiment: a row at a seed.

    Attributes:
        label: empty unless the row has its own.
        tune: the values that are tried for some keys of `row`.
        source: the name of a run whose weights it can take, in place of training.
        combines_singles: the `Experiment`'s.
        is_member: whether it is in no row, and is trained only for an ensemble to combine it.
    """

    row: Overrides
    config: Config
    label: str = ""
    tune: Overrides = dataclasses.field(default_factory=dict)
    source: str = ""
    combines_singles: bool = False
    is_member: bool = False

    @functools.cached_property
    def members(self) -> list["Trial"]:
        """The single runs that it combines, if any. The first has its own seed."""
        config, single = self.config, {KIND.key: "single"}
        is_plain = config[POSTERIOR.key] == "none" and not config["train.init_from"]
        can_split = is_plain and config["ensemble.size"] > 1
        if not (self.combines_singles and can_split and members_train_apart(config)):
            return []
        seeds = (config.seed + MEMBER_SEED_STEP * m for m in range(config["ensemble.size"]))
        configs = (resolve(config, single | {"seed": seed, "data.ood": ""}) for seed in seeds)
        return [Trial({**self.row, **single}, each, is_member=True) for each in configs]

    @functools.cached_property
    def name(self) -> str:
        """That of its run's folder."""
        configs = [member.config for member in self.members]
        return (combined_config(configs) if configs else self.config).name

    @property
    def row_key(self) -> str:
        """Equal for the seeds of one row."""
        return repr((self.label, self.row))

    @property
    def title(self) -> str:
        """What the progress display calls it."""
        return self.label or f"{describe(self.row, {})}, seed {self.config.seed}"

    @property
    def slot(self) -> str:
        """What a plan calls it. A tuned row's runs have no names until its values are chosen."""
        if not self.tune:
            return self.name
        own = [f"{key}={x}" for key, x in self.row.items() if key not in self.tune]
        return " ".join(filter(None, [self.label, *own, f"seed={self.config.seed}"]))

    def with_settings(self, settings: Overrides) -> "Trial":
        """The same row and seed, with other values for some of its keys."""
        row, config = {**self.row, **settings}, resolve(self.config, settings)
        return dataclasses.replace(self, row=row, config=config)


def members_train_apart(config: Config) -> bool:
    """Whether it is a Deep Ensemble in which no member's training depends on another's."""
    return (
        KIND.key in config.titles
        and KIND.table.get(config[KIND.key]) is DeepEnsemble
        and config[POLICY.key] in ("none", "mixup", "camixup")
        and config["mixing.decide_by"] == "member"
        and not any(plugins.is_reference(config[seam.key]) for seam in (LOSS, OPTIMIZER))
    )


class _Row(NamedTuple):
    """One of an experiment's rows, with "label" and "tune" apart from its config keys.

    The values of the keys in `relative` were made from the config's own.
    """

    settings: Overrides
    label: str
    tune: Overrides
    relative: Collection[str]

    def with_method(self, key: str, value: Any) -> "_Row":
        """With another value, less its label and whatever it tuned of the replaced method."""
        options = (SEAMS[key].options,) if key in SEAMS else ()
        tune = {k: values for k, values in self.tune.items() if not k.startswith(options)}
        kept = {k: x for k, x in self.settings.items() if k in tune or k not in self.tune}
        return _Row(kept | {key: value}, "", tune, self.relative)

    def agrees_with(self, key: str, value: Any) -> bool:
        """Whether it stays as it is under a flag that sets `key` to `value`."""
        return key in self.relative or self.settings.get(key, value) == value


def grid(axes: Mapping[str, Sequence[Any]]) -> list[Overrides]:
    """A row for each combination of the values, the last key changing fastest.

    >>> grid({"a": [1, 2], "b": [3]})
    [{'a': 1, 'b': 3}, {'a': 2, 'b': 3}]
    """
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def refuse_objects(trials: Sequence[Trial], workers: str) -> None:
    """A method or data given as a Python object exists in this process alone."""
    for name in (trial.config[key] for trial in trials for key in schema.METHOD_KEYS):
        if objects.is_reference(name):
            raise InputError(
                f"{workers} cannot reach the Python object {objects.title_in(name)}. Put it in "
                "a file, and name it as FILE.py:NAME."
            )


def expand(
    given: Sequence[Overrides],
    source: ConfigSource,
    settings: Overrides,
    flags: Overrides,
    seeds: int,
    combines_singles: bool,
) -> list[Trial]:
    """Every run of the `given` rows, for an experiment's `settings` and the user's `flags`.

    They come a seed at a time, so that a stopped sweep has all rows for its first seeds.
    """
    flags = _checked(flags)
    settings = _checked(settings) | flags
    base = resolve(source, settings)
    # Where some rows name such a method, the others keep the config's and not the user's.
    compared = {key for row in given for key in row if key in flags}
    compared &= {OPTIMIZER.key, POSTERIOR.key, AUGMENTATION.key}
    plain = resolve(source, {key: x for key, x in settings.items() if key not in compared})
    kept = {key: plain[key] for key in sorted(compared)}
    rows = own_rows = [_checked_row({**kept, **row}, source, settings, flags) for row in given]
    for key, usual in _OF_THE_PAPER.items():
        rows = rows if base[key] in usual else _with_own_method(rows, key, base[key])
    for key, value in flags.items():  # A flag keeps the rows that agree with it, or changes all.
        if value in (*_OF_THE_PAPER.get(key, [value]), *(x.settings.get(key) for x in own_rows)):
            agreeing = [row for row in rows if row.agrees_with(key, value)]
            rows = agreeing or [row.with_method(key, value) for row in rows]

    configs = [resolve(source, {**settings, **row.settings}) for row in rows]
    configs = _without_unused_options(rows, configs, flags)
    trials: dict[tuple[str, str], Trial] = {}
    for offset, (row, first) in itertools.product(range(seeds), zip(rows, configs, strict=True)):
        config = resolve(first, {"seed": first.seed + offset})
        for key in row.tune.keys() - config.used:
            raise InputError(f"{key} is tuned in a row on which it has no effect: {config.name}.")
        shown = _labelling_settings(row, config)
        trial = Trial(shown, config, row.label, row.tune, combines_singles=combines_singles)
        _check_name_collision(config, trials.setdefault((trial.name, repr(row.tune)), trial).config)
    return list(trials.values())


def _checked(row: Overrides) -> dict[str, Any]:
    """With each object replaced by its name, once and not for every seed."""
    return {key: schema.checked(key, value) for key, value in row.items()}


def _checked_row(
    row: Overrides, source: ConfigSource, settings: Overrides, flags: Overrides
) -> _Row:
    """A row to `tune` starts at its first values. A key that the user has set is not tuned."""
    keys, plain_keys = row.keys() - {"label", "tune"}, schema.SETTINGS.keys() - schema.METHOD_KEYS
    relative = [key for key in row if key in plain_keys and callable(row[key])]
    own, tune = _checked({k: x for k, x in row.items() if k in keys and k not in relative}), {}

    def made_by(function: Callable[[Any], Any], key: str) -> Any:
        start = resolve(source, {**settings, **own}).with_sizes.get(key)
        return function(schema.checked(key, start))

    own |= _checked({key: made_by(row[key], key) for key in relative})
    if not isinstance(given := row.get("tune", {}), Mapping):
        raise InputError(_TUNE_TAKES)
    for key, values in given.items():
        values = made_by(values, key) if callable(values) else values
        if not (isinstance(values, list | tuple) and values):
            raise InputError(_TUNE_TAKES)
        if key in NEVER_SEARCHED:
            raise InputError(f"{key} cannot be tuned: values are compared on the same examples.")
        if key not in flags:
            tune[key] = [schema.checked(key, value) for value in values]
    own |= {key: values[0] for key, values in tune.items()}
    return _Row(own, str(row.get("label", "")), tune, relative)


def _with_own_method(rows: list[_Row], key: str, method: str) -> list[_Row]:
    """Adds a row for a method that the config names, wherever the most of its rivals compare.

    It takes its other settings, and what it tunes, from the last of the paper's methods there.
    """
    methods = {i: row.settings[key] for i, row in enumerate(rows) if key in row.settings}
    if method in methods.values():
        return rows

    def other_settings(index: int) -> str:
        apart = (key, SEAMS[key].options, *rows[index].tune)
        return repr(sorted(x for x in rows[index].settings.items() if not x[0].startswith(apart)))

    groups, added = grouped(methods, other_settings).values(), {}
    rivals = [len({methods[index] for index in group}) for group in groups]
    for group, count in zip(groups, rivals, strict=True):
        if count == max(rivals):
            usual = [index for index in group if methods[index] in _OF_THE_PAPER[key]]
            added[group[-1]] = [rows[(usual or group)[-1]].with_method(key, method)]
    return [each for index, row in enumerate(rows) for each in [row, *added.get(index, [])]]


def _without_unused_options(
    rows: list[_Row], configs: list[Config], flags: Overrides
) -> list[Config]:
    """Warns of an option that a built-in method ignores, unless it is there for another row."""
    unused = [unused_options(config) for config in configs]
    kept = [
        resolve({key: x for key, x in config.items() if key not in ignored})
        for config, ignored in zip(configs, unused, strict=True)
    ]
    messages = {
        key: message
        for row, ignored in zip(rows, unused, strict=True)
        for key, message in ignored.items()
        if key in row.settings or not any(key in config for config in kept)
    }
    refuse_unused(messages, flags)
    for message in messages.values():
        warnings.warn(message, stacklevel=1)
    return kept


def _labelling_settings(row: _Row, config: Config) -> dict[str, Any]:
    """The settings that its label speaks of: the row's own, as far as they are true of the run."""
    shown = {key: config.get(key, x) for key, x in row.settings.items() if key not in config.idle}
    if KIND.key in shown and KIND.key not in config.titles:
        shown = {MODEL.key: config[MODEL.key]} | {k: x for k, x in shown.items() if k != KIND.key}
    if POLICY.key in shown and POLICY.key not in config.titles:
        shown[POLICY.key] = schema.SETTINGS[POLICY.key].default
    if LOSS.key in config.effective:
        shown[LOSS.key] = config[LOSS.key]
    return shown


def _check_name_collision(config: Config, first: Config) -> None:
    """Two rows of one run are one row, unless they name different files alike."""
    for key in [*(key for key in identity.PATH_KEYS if key in config.used), "data.dir"]:
        if config[key] != first[key]:
            raise InputError(
                f"Two rows have {key} = {first[key]} and {config[key]}, which a run's name cannot "
                "tell apart. Give one of them another name."
            )


# Tuning: a row's settings are chosen on the holdout, in the same way for every method.


def every_variant(trials: Sequence[Trial]) -> list[Trial]:
    """Each trial with each combination of the values to tune; one with none stays as it is."""
    return [trial.with_settings(each) for trial in trials for each in grid(trial.tune)]


def candidates(trials: Sequence[Trial]) -> list[Trial]:
    """The runs that tuning compares: each tuned row's first seed, with each of its values."""
    return every_variant([*_firsts(trials).values()])


def _firsts(trials: Sequence[Trial]) -> dict[str, Trial]:
    rows = grouped((trial for trial in trials if trial.tune), lambda trial: trial.row_key)
    return {row: seeds[0] for row, seeds in rows.items()}


def tuned(trials: Sequence[Trial], folder_of: Callable[[Trial], RunFolder]) -> list[Trial]:
    """The trials with the values whose candidates had the lowest scaled NLL on the holdout.

    A candidate that failed loses, and a tie goes to the earlier value.
    """
    choices = {row: _best(first, folder_of) for row, first in _firsts(trials).items()}
    return [t.with_settings(choices[t.row_key]) if t.tune else t for t in trials]


def _best(first: Trial, folder_of: Callable[[Trial], RunFolder]) -> Overrides:
    def nll(settings: Overrides) -> float:
        result = folder_of(first.with_settings(settings)).evaluation("result.json")
        return result["holdout"]["scaled"]["nll"] if result else math.inf

    return min(grid(first.tune), key=nll)


def widened(
    trials: Sequence[Trial],
    folder_of: Callable[[Trial], RunFolder],
    check: Callable[[Trial], None],
    most: int,
) -> list[Trial]:
    """The trials, with one more value to tune for each row whose best is at an edge of its range.

    A row gets none if it would then have over `most` candidates, or if `check` refuses the value.
    """

    def wider(first: Trial) -> Overrides:
        for key, best in _best(first, folder_of).items():
            value = past_the_edge(first.tune[key], best)
            tune = {**first.tune, key: [*first.tune[key], value]}
            if value is not None and len(grid(tune)) <= most:
                with contextlib.suppress(InputError):
                    check(first.with_settings({key: value}))
                    return tune
        return first.tune

    ranges = {row: wider(first) for row, first in _firsts(trials).items()}
    return [dataclasses.replace(t, tune=ranges[t.row_key]) if t.tune else t for t in trials]


def past_the_edge(values: Sequence[Any], best: Any) -> float | None:
    """The next number after `best`, if that is the least or the greatest of the `values`.

    Between positive numbers the step is the last one's ratio, up to tenfold; else its difference.

    >>> past_the_edge([1.0, 0.4, 4.0], 4.0), past_the_edge([4, 2, 8], 2), past_the_edge([0, 5], 5)
    (16.0, 1, 10)
    """
    if not all(type(value) in (int, float) for value in values) or len({*values}) < 2:
        return None
    edge, inner, *_ = sorted({*values}, reverse=best == max(values))
    if best != edge:
        return None
    step = edge * min(max(edge / inner, 0.1), 10) if min(edge, inner) > 0 else 2 * edge - inner
    value = round(step) if all(type(x) is int for x in values) else float(f"{step:.3g}")
    return None if value in values or value * edge <= 0 < edge else value
