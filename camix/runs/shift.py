"""Evaluates finished runs under distribution shift, into their `shift.json`."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from camix.data.corruptions import SEVERITIES, TYPES
from camix.data.corruptions.sets import Reader, corrupted_sets, origin
from camix.data.dataset import Dataset
from camix.errors import InputError
from camix.evaluation.shift import score, summarize
from camix.runs import assemble, schema
from camix.runs.folder import FORMAT, SHIFT_FILES, RunFolder
from camix.runs.load import load
from camix.runs.seams import fine_tunes
from camix.runtime import hosts
from camix.runtime.progress import say, tell_watcher

_RESULT, _PROGRESS = SHIFT_FILES


def check(config: ConfigDict, dataset: Dataset, split: str = "test", limit: int = 0) -> Reader:
    """Refuses a run that keeps no model, or corruptions that cannot be had. Gives their reader."""
    if not fine_tunes(config):
        assemble.architecture(schema.flatten(config))
    data = config.data
    return corrupted_sets(data.name, data.dir, data.corruptions, dataset, split, limit)


def is_current(folder: RunFolder, config: ConfigDict) -> bool:
    """Whether the folder has results on the corruptions that `config` asks for."""
    return _saved(folder, _RESULT).get("source") == origin(
        config.data.name, config.data.corruptions
    )


def evaluate_shift(
    folders: Sequence[RunFolder], config: ConfigDict, dataset: Dataset, again: bool = True
) -> None:
    """Scores runs on the data of `config`, holding one corrupted set in memory at a time.

    Progress is saved after each type of corruption, and a repeated call goes on from there. It
    waits for runs that are in use, and scores those that are current only `again`.
    """
    read, source = check(config, dataset), origin(config.data.name, config.data.corruptions)
    with contextlib.ExitStack() as stack:

        def lock_all() -> None:
            for folder in sorted(folders, key=lambda folder: folder.path):
                stack.enter_context(folder.lock(wait=-1))
                folder.settle(is_locked=True)

        hosts.on_writer(lock_all)
        _score_all(
            [each for each in folders if again or not is_current(each, config)], read, source
        )


def evaluate_part(
    folder: RunFolder, config: ConfigDict, dataset: Dataset, split: str, limit: int | None
) -> dict[str, Any]:
    """What `shift.json` would hold for another split, or for `limit` images. Nothing is saved."""
    read, classifier = check(config, dataset, split, limit or 0), load(folder.path)
    source, sets = origin(config.data.name, config.data.corruptions), []
    for done, name in enumerate(TYPES):
        say(f"Shift {done + 1}/{len(TYPES)}: {name} ({source})")
        for severity in SEVERITIES:
            found = score(classifier, read(name, severity))
            sets.append({"corruption": name, "severity": severity} | found)
    return {"source": source, "split": split, **summarize(sets)}


def _score_all(folders: Sequence[RunFolder], read: Reader, source: str) -> None:
    classifiers = {folder: load(folder.path) for folder in folders}
    begun = {folder: _saved(folder, _PROGRESS) for folder in folders}
    sets: dict[RunFolder, list[Any]] = {
        f: each["sets"] if each.get("source") == source else [] for f, each in begun.items()
    }
    for done, name in enumerate(TYPES):
        pending = [folder for folder in folders if len(sets[folder]) == done * len(SEVERITIES)]
        if not pending:
            continue
        say(f"Shift {done + 1}/{len(TYPES)}: {name} ({source})")
        for severity in SEVERITIES:
            split, place = read(name, severity), {"corruption": name, "severity": severity}
            for folder in pending:
                sets[folder].append(place | score(classifiers[folder], split))
            tell_watcher((done + severity / len(SEVERITIES)) / len(TYPES))
        for folder in pending:
            progress = {"source": source, "sets": sets[folder]}
            hosts.on_writer(functools.partial(folder.write, _PROGRESS, progress))
    for folder in folders:
        hosts.on_writer(functools.partial(_finish, folder, source, sets[folder]))


def _saved(folder: RunFolder, name: str) -> dict[str, Any]:
    """A file that is absent or damaged is made again."""
    try:
        return folder.read(name)
    except InputError:
        return {}


def _finish(folder: RunFolder, source: str, sets: list[dict[str, Any]]) -> None:
    folder.write(_RESULT, {"format": FORMAT, "source": source, **summarize(sets)})
    folder.remove(_PROGRESS)
