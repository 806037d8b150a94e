"""Evaluates finished runs under distribution shift, into their `shift.json`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from camix.data.corruptions import SEVERITIES, TYPES, Reader, corrupted_sets, origin
from camix.data.dataset import Dataset
from camix.data.source import Split
from camix.metrics import Predictions
from camix.metrics.metric import HEADLINE
from camix.runs import assemble
from camix.runs.folder import FORMAT, SHIFT_FILES, RunFolder
from camix.runs.identity import Config
from camix.runs.model import Model, load_model
from camix.runs.summary import measured
from camix.runtime import hosts
from camix.runtime.progress import say, tell_watcher

MODEL_BYTES = 2**31
_RESULT, _PROGRESS = SHIFT_FILES


def check(config: Config, dataset: Dataset, split: str = "test", limit: int = 0) -> Reader:
    """Refuses a run that keeps no model, or corruptions that cannot be had. Gives their reader."""
    assemble.check_keeps_model(config)
    data, limit = config.data, limit or config.data.corruption_limit
    return corrupted_sets(data.name, data.dir, data.corruptions, dataset, split, limit)


def is_current(folder: RunFolder, config: Config) -> bool:
    """Whether the folder has results on the corruptions that `config` asks for."""
    return _is_of(folder.evaluation(_RESULT), _asked(config))


def evaluate_shift(
    folders: Sequence[RunFolder], config: Config, dataset: Dataset, again: bool = True
) -> None:
    """Scores runs on the data of `config`, holding one corrupted set in memory at a time.

    The runs share each set, as many at a time as hold `MODEL_BYTES` of weights. Progress is saved
    after each type of corruption, and a repeated call goes on from there. It waits for runs that
    are in use, and scores those that are current only `again`.
    """
    read, asked = check(config, dataset), _asked(config)
    with contextlib.ExitStack() as stack:

        def lock_all() -> None:
            for folder in sorted(folders, key=lambda folder: folder.path):
                stack.enter_context(folder.lock(wait=-1))
                folder.settle(is_locked=True)

        hosts.on_writer(lock_all)
        wanted = [each for each in folders if again or not is_current(each, config)]
        held: dict[RunFolder, Model] = {}
        for folder in wanted:
            held[folder] = load_model(folder)
            if folder is wanted[-1] or sum(map(_bytes_of, held.values())) >= MODEL_BYTES:
                _score_all(held, read, asked)
                held.clear()


def evaluate_part(
    folder: RunFolder, config: Config, dataset: Dataset, split: str, limit: int | None
) -> dict[str, Any]:
    """What `shift.json` would hold for another split, or for `limit` images. Nothing is saved."""
    read, model = check(config, dataset, split, limit or 0), load_model(folder)
    source = _asked(config)["source"]
    sets = [each for name in TYPES for [each] in _scores({folder: model}, read, name, source)]
    return {"source": source, "split": split, **means_of(sets)}


def _asked(config: Config) -> dict[str, Any]:
    """Which sets the config asks for, as `shift.json` records it."""
    data = config.data
    return {"source": origin(data.name, data.corruptions), "limit": data.corruption_limit}


def _is_of(found: dict[str, Any], asked: dict[str, Any]) -> bool:
    """A file without a limit is of the whole test split."""
    return (found.get("source"), found.get("limit", 0)) == (asked["source"], asked["limit"])


def _scores(
    models: dict[RunFolder, Model], read: Reader, name: str, source: str
) -> Iterator[list[dict[str, Any]]]:
    """For each severity of the corruption `name`, every model's score."""
    done = TYPES.index(name)
    say(f"Shift {done + 1}/{len(TYPES)}: {name} ({source})")
    for severity in SEVERITIES:
        split, place = read(name, severity), {"corruption": name, "severity": severity}
        yield [place | _score(*each, split) for each in models.items()]
        tell_watcher((done + severity / len(SEVERITIES)) / len(TYPES))


def _score(folder: RunFolder, model: Model, split: Split) -> dict[str, Any]:
    predictions = Predictions.from_logits(model.logits(model.read(split.inputs)[1]), split.labels)
    predictions = dataclasses.replace(predictions, groups=split.groups)
    return measured(predictions, folder.read("result.json")["temperature"])


def _bytes_of(model: Model) -> int:
    return sum(x.nbytes for _, own in model.trained.sets() for x in jax.tree.leaves(own))


def _score_all(models: dict[RunFolder, Model], read: Reader, asked: dict[str, Any]) -> None:
    folders = [*models]
    begun = {folder: folder.evaluation(_PROGRESS) for folder in folders}
    sets: dict[RunFolder, list[Any]] = {
        f: each["sets"] if _is_of(each, asked) else [] for f, each in begun.items()
    }
    for done, name in enumerate(TYPES):
        pending = [folder for folder in folders if len(sets[folder]) == done * len(SEVERITIES)]
        if not pending:
            continue
        for found in _scores({f: models[f] for f in pending}, read, name, asked["source"]):
            for folder, each in zip(pending, found, strict=True):
                sets[folder].append(each)
        for folder in pending:
            progress = asked | {"sets": sets[folder]}
            hosts.on_writer(functools.partial(folder.write, _PROGRESS, progress))
    for folder in folders:
        hosts.on_writer(functools.partial(_finish, folder, asked, sets[folder]))


def _finish(folder: RunFolder, asked: dict[str, Any], sets: list[dict[str, Any]]) -> None:
    folder.write(_RESULT, {"format": FORMAT, **asked, **means_of(sets)})
    folder.remove(_PROGRESS)


def means_of(sets: list[dict[str, Any]]) -> dict[str, Any]:
    """Plain means of the 75 `sets`, each `measured`, with its "corruption" and "severity"."""
    types = dict.fromkeys(each["corruption"] for each in sets)
    return {
        "mean": _mean(sets),
        "by_severity": {s: _mean([x for x in sets if x["severity"] == s]) for s in SEVERITIES},
        "by_corruption": {t: _mean([x for x in sets if x["corruption"] == t]) for t in types},
        "sets": sets,
    }


def _mean(sets: list[dict[str, Any]]) -> dict[str, Any]:
    scaled = {key: np.mean([x["scaled"][key] for x in sets]) for key in HEADLINE}
    return {key: np.mean([x[key] for x in sets]) for key in HEADLINE} | {"scaled": scaled}
