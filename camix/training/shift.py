"""Evaluates finished runs under distribution shift, into their `shift.json`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from camix.data import shift
from camix.data.corruptions import SEVERITIES, TYPES
from camix.data.dataset import Dataset
from camix.data.source import Split
from camix.errors import InputError
from camix.metrics.summary import HEADLINE, headline
from camix.runs.folder import FORMAT, RunFolder
from camix.training import hosts
from camix.training.classifier import Classifier
from camix.training.progress import say

_PROGRESS = "shift-progress.json"


def check(config: ConfigDict, dataset: Dataset) -> shift.Reader:
    if config.model.name == "forest":
        raise InputError("A forest is not kept after training, so it cannot be tested under shift.")
    return shift.corrupted_sets(config.data.name, config.data.dir, config.data.corruptions, dataset)


def is_current(folder: RunFolder, config: ConfigDict) -> bool:
    """Whether the folder has results on the corruptions that `config` asks for."""
    wanted = shift.origin(config.data.name, config.data.corruptions)
    return folder.has("shift.json") and folder.read("shift.json")["source"] == wanted


def evaluate_shift(folders: Sequence[RunFolder], config: ConfigDict, dataset: Dataset) -> None:
    """Scores runs on the data of `config`, holding one corrupted set in memory at a time.

    Progress is saved after each type of corruption, and a repeated call goes on from there.
    """
    read, source = check(config, dataset), shift.origin(config.data.name, config.data.corruptions)
    classifiers = {folder: Classifier(folder) for folder in folders}
    sets = {folder: _saved_sets(folder, source) for folder in folders}
    for done, name in enumerate(TYPES):
        pending = [folder for folder in folders if len(sets[folder]) == done * len(SEVERITIES)]
        if not pending:
            continue
        say(f"Shift {done + 1}/{len(TYPES)}: {name} ({source})")
        for severity in SEVERITIES:
            split, place = read(name, severity), {"corruption": name, "severity": severity}
            for folder in pending:
                sets[folder].append(place | _score(classifiers[folder], split))
        for folder in pending:
            progress = {"source": source, "sets": sets[folder]}
            hosts.on_writer(functools.partial(folder.write, _PROGRESS, progress))
    for folder in folders:
        hosts.on_writer(functools.partial(_finish, folder, source, sets[folder]))


def _saved_sets(folder: RunFolder, source: str) -> list[dict[str, Any]]:
    saved = folder.read(_PROGRESS) if folder.has(_PROGRESS) else {}
    return saved["sets"] if saved.get("source") == source else []


def _score(classifier: Classifier, split: Split) -> dict[str, Any]:
    logits = classifier.logits(split.inputs)
    scaled = headline(logits, split.labels, classifier.temperature)
    return headline(logits, split.labels) | {"scaled": scaled}


def _finish(folder: RunFolder, source: str, sets: list[dict[str, Any]]) -> None:
    document = {
        "format": FORMAT,
        "source": source,
        "mean": _mean(sets),
        "by_severity": {s: _mean([x for x in sets if x["severity"] == s]) for s in SEVERITIES},
        "by_corruption": {t: _mean([x for x in sets if x["corruption"] == t]) for t in TYPES},
        "sets": sets,
    }
    folder.write("shift.json", document)
    (folder.path / _PROGRESS).unlink()


def _mean(sets: list[dict[str, Any]]) -> dict[str, Any]:
    scaled = {key: np.mean([x["scaled"][key] for x in sets]) for key in HEADLINE}
    return {key: np.mean([x[key] for x in sets]) for key in HEADLINE} | {"scaled": scaled}
