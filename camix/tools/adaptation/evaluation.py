"""Tries adaptation on sets whose labels are known: corrupted, skewed, both and neither."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from camix.data.corrupted_sets import Reader
from camix.data.corruptions import SEVERITIES, TYPES
from camix.data.source import Split
from camix.data.splits import one_of_each, some_rows
from camix.metrics import Predictions
from camix.metrics.metric import measure
from camix.runtime.progress import say
from camix.tools.adaptation.given import Known
from camix.tools.adaptation.labelled import FEWEST_LABELS
from camix.tools.adaptation.of_run import RunAdapter
from camix.tools.calibration.shift_test import FEWEST_INPUTS

SIZES = {50: 45, 150: 45, 1000: 15}  # How many sets of each size are drawn.
LABELS = 100
Shares = Callable[[np.random.RandomState, int, int], np.ndarray]  # From the classes and the draw.


class Scenario(NamedTuple):
    """Sets of `size` inputs, with classes in these `shares`; without any, in the split's own."""

    title: str
    is_corrupted: bool
    size: int
    shares: Shares | None = None


def _dirichlet(generator: np.random.RandomState, classes: int, draw: int) -> np.ndarray:
    return generator.dirichlet(np.full(classes, 0.3))


def _one_class(generator: np.random.RandomState, classes: int, draw: int) -> np.ndarray:
    return 1.0 * (np.arange(classes) == draw % classes)


def _mostly_one_class(generator: np.random.RandomState, classes: int, draw: int) -> np.ndarray:
    return np.where(_one_class(generator, classes, draw), 0.85, 0.15 / (classes - 1))


SCENARIOS = [
    *(
        Scenario(f"{state}, {title}", state == "Corrupted", size, shares)
        for state in ("Clean", "Corrupted")
        for title, shares in {"Dirichlet(0.3) shares": _dirichlet, "one class": _one_class}.items()
        for size in SIZES
    ),
    Scenario("Clean, one class at 85%", False, 1000, _mostly_one_class),
    *(Scenario("Validation's own kind", False, size) for size in SIZES),
]


def all_trials(
    adapter: RunAdapter, clean: Split, read: Reader, limit: int, most: int, seed: int
) -> list[dict[str, Any]]:
    """The means of each scenario. The first has all 75 corruptions of `limit` images.

    The others have at `most` so many.
    """
    sets = []
    for number, name in enumerate(TYPES, 1):
        say(f"Adapting {number}/{len(TYPES)}: {name}")
        for severity in SEVERITIES:
            split = read(name, severity, lambda labels: some_rows(len(labels), limit))
            sets.append(trial(adapter, split, always=True))
    found = [means_of("Corrupted, even classes", sets)]
    for number, scenario in enumerate(SCENARIOS):
        if any(x.title == scenario.title and most <= x.size < scenario.size for x in SCENARIOS):
            continue  # It would repeat that one.
        say(f"Adapting: {scenario.title}, sets of {min(scenario.size, most):,}")
        drawn = _draws(scenario, most, clean, read, np.random.RandomState([seed, number]))
        is_told = scenario.shares is _mostly_one_class
        sets = [
            trial(adapter, split, told=shares if is_told else None)
            for split, shares in drawn
            if len(split) >= FEWEST_INPUTS
        ]
        found += [means_of(scenario.title, sets)] if sets else []
    return found


def trial(
    adapter: RunAdapter, split: Split, always: bool = False, told: np.ndarray | None = None
) -> dict[str, Any]:
    """One set's measures "before" and "after" adapting to it without its labels.

    It can add those of renewing the statistics "always", and of being "told" the shares `[K]`.
    """
    examples, rows = adapter.classifier.model.read(split.inputs)[1], some_rows(len(split))
    order = adapter.classifier.class_order(adapter.calibration)
    distinct = np.flatnonzero(np.isin(rows, one_of_each(rows, split.groups)))
    new = adapter.new_inputs(examples, rows, distinct)
    shift = new.test(adapter.calibration.class_names)
    steps = {"after": new.choose(shift)}
    if always and new.renew:
        steps["always"] = new.choose(shift._replace(in_inputs=True), adapter.reference.shares)
    if told is not None:
        steps["told"] = new.choose(shift, told[order])
    found, passes = {"before": new.predictions}, dict[int, Predictions]()
    for name, step in steps.items():
        if step.renewal is not None:  # They are judged as `predict` would use them.
            if (key := id(step.renewal)) not in passes:
                own = dataclasses.replace(adapter.calibration, renewal=step.renewal)
                passes[key] = adapter.predict(examples, rows, own)
            step = step._replace(predictions=passes[key])
        found[name] = step.corrected
    labels = order.argsort()[split.labels[rows]]
    measures = {k: measure(dataclasses.replace(x, labels=labels)) for k, x in found.items()}
    return {"n": len(rows), "shifted": shift.shifted, "in_inputs": shift.in_inputs, **measures}


def trial_with_labels(adapter: RunAdapter, split: Split, draws: int = 5) -> list[dict[str, Any]]:
    """For each draw of `LABELS` labels, the other inputs' measures before and after adapting."""
    examples, found = adapter.classifier.model.read(split.inputs)[1], []
    labels = adapter.classifier.class_order(adapter.calibration).argsort()[split.labels]
    names = np.take(adapter.calibration.class_names, labels)
    for draw in range(draws if len(split) >= LABELS + FEWEST_LABELS else 0):
        is_given = np.random.RandomState(draw).permutation(len(split)) < LABELS
        known = Known(np.where(is_given, names, ""), trust_labels=True)
        result, rest = adapter.adapt(examples, known)[0], ~is_given
        found.append({"n": rest.sum(), "shifted": result.shifted, "in_inputs": result.in_inputs})
        for name, own in {"before": adapter.calibration, "after": result.calibration}.items():
            predictions = adapter.predict(examples, np.flatnonzero(rest), own)
            found[-1][name] = measure(dataclasses.replace(predictions, labels=labels[rest]))
    return found


def means_of(title: str, sets: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean of each entry of these trials."""

    def mean(values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            return {key: mean([each[key] for each in values]) for key in values[0]}
        return float(np.mean(values))

    return {"inputs": title, "sets": len(sets), **mean(sets)}


def _draws(
    scenario: Scenario, most: int, clean: Split, read: Reader, generator: np.random.RandomState
) -> Iterator[tuple[Split, np.ndarray | None]]:
    """Each corruption comes in turn. A set is smaller than asked for if its classes run out."""
    present, first = np.unique(clean.labels), generator.randint(1000)
    size = min(scenario.size, most)
    for draw in range(SIZES[scenario.size]):
        shares = None
        if scenario.shares:
            shares = np.zeros(present.max() + 1)
            shares[present] = scenario.shares(generator, len(present), first + draw)

        def choose(labels: np.ndarray, shares: np.ndarray | None = shares) -> np.ndarray:
            rows = generator.permutation(len(labels))
            if shares is None:
                return rows[:size]
            enough = min(np.bincount(labels)[shares > 0] / shares[shares > 0])
            counts = generator.multinomial(min(size, round(enough)), shares)
            return np.concatenate([rows[labels[rows] == k][:n] for k, n in enumerate(counts)])

        if scenario.is_corrupted:
            severity = SEVERITIES[(first + draw + draw // len(TYPES)) % len(SEVERITIES)]
            yield read(TYPES[draw % len(TYPES)], severity, choose), shares
        else:
            yield clean.take(choose(clean.labels)), shares
