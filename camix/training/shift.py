"""Evaluates finished runs under distribution shift, into their `shift.json`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from camix.data import shift
from camix.data.corruptions import SEVERITIES, TYPES
from camix.data.dataset import Dataset
from camix.errors import InputError
from camix.metrics.summary import HEADLINE, headline
from camix.runs.folder import FORMAT, RunFolder
from camix.training import hosts
from camix.training.classifier import Classifier
from camix.training.progress import say


def check(config: ConfigDict, dataset: Dataset) -> shift.Reader:
    if config.model.name == "forest":
        raise InputError("A forest is not kept after training, so it cannot be tested under shift.")
    return shift.corrupted_sets(config.data.name, config.data.dir, config.data.corruptions, dataset)


def is_current(folder: RunFolder, config: ConfigDict) -> bool:
    """Whether the folder has results on the corruptions that `config` asks for."""
    wanted = shift.origin(config.data.name, config.data.corruptions)
    return folder.has("shift.json") and folder.read("shift.json")["source"] == wanted


def evaluate_shift(folders: Sequence[RunFolder], config: ConfigDict, dataset: Dataset) -> None:
    """Scores runs on the data of `config`, holding one corrupted set in memory at a time."""
    read, source = check(config, dataset), shift.origin(config.data.name, config.data.corruptions)
    classifiers = [Classifier(folder) for folder in folders]
    results: list[list[dict[str, Any]]] = [[] for _ in folders]
    for name, severity in itertools.product(TYPES, SEVERITIES):
        if severity == 1:
            say(f"Shift {TYPES.index(name) + 1}/{len(TYPES)}: {name} ({source})")
        split = read(name, severity)
        for classifier, sets in zip(classifiers, results, strict=True):
            logits = classifier.logits(split.inputs)
            scaled = headline(logits, split.labels, classifier.temperature)
            place = {"corruption": name, "severity": severity}
            sets.append(place | headline(logits, split.labels) | {"scaled": scaled})
    for folder, sets in zip(folders, results, strict=True):
        document = {
            "format": FORMAT,
            "source": source,
            "mean": _mean(sets),
            "by_severity": {s: _mean([x for x in sets if x["severity"] == s]) for s in SEVERITIES},
            "by_corruption": {t: _mean([x for x in sets if x["corruption"] == t]) for t in TYPES},
            "sets": sets,
        }
        hosts.on_writer(functools.partial(folder.write, "shift.json", document))


def _mean(sets: list[dict[str, Any]]) -> dict[str, Any]:
    scaled = {key: np.mean([x["scaled"][key] for x in sets]) for key in HEADLINE}
    return {key: np.mean([x[key] for x in sets]) for key in HEADLINE} | {"scaled": scaled}
