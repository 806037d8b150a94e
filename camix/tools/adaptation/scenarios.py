"""Measures adaptation on labelled sets: corrupted, with label shift, with both or neither."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix.data.corruptions import SEVERITIES, TYPES, Reader, clean_set, origin
from camix.data.dataset import Dataset
from camix.data.source import Split
from camix.data.splits import MOST_INPUTS, one_of_each, some_rows
from camix.errors import InputError
from camix.metrics import Predictions
from camix.metrics.metric import measure
from camix.report.formats import Table
from camix.report.study import Study
from camix.runs import shift
from camix.runs.folder import ADAPTATION, FORMAT, RunFolder
from camix.runs.identity import Config
from camix.runtime import hosts
from camix.runtime.progress import say
from camix.tools.adaptation.adapter import FEWEST_LABELS, Known
from camix.tools.adaptation.run_adapter import RunAdapter
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.shift_test import FEWEST_INPUTS
from camix.tools.predict.classifier import load

SIZES = {50: 45, 150: 45, 1000: 15}  # How many sets of each size are drawn.
_IN_A_SET = 500  # Of the 75 corrupted ones, unless `data.corruption_limit` says.
_LABELS, _DRAWS_OF_LABELS = 100, 5
Priors = Callable[[np.random.RandomState, int, int], np.ndarray]  # From the classes and the draw.
Measured = dict[str, Any]  # What was measured on one set, or the means over several.


class Scenario(NamedTuple):
    """Sets of `size` inputs, with these class `priors`; without any, with the split's own."""

    title: str
    is_corrupted: bool
    size: int
    priors: Priors | None = None


def _dirichlet(generator: np.random.RandomState, classes: int, draw: int) -> np.ndarray:
    return generator.dirichlet(np.full(classes, 0.3))


def _one_class(generator: np.random.RandomState, classes: int, draw: int) -> np.ndarray:
    return 1.0 * (np.arange(classes) == draw % classes)


def _mostly_one_class(generator: np.random.RandomState, classes: int, draw: int) -> np.ndarray:
    return np.where(_one_class(generator, classes, draw), 0.85, 0.15 / (classes - 1))


SCENARIOS = [
    *(
        Scenario(f"{state}, {title}", state == "Corrupted", size, priors)
        for state in ("Clean", "Corrupted")
        for title, priors in {"Dirichlet(0.3) shares": _dirichlet, "one class": _one_class}.items()
        for size in SIZES
    ),
    Scenario("Clean, one class at 85%", False, 1000, _mostly_one_class),
    *(Scenario("Validation's own kind", False, size) for size in SIZES),
]


def try_adapting(
    folder: RunFolder,
    config: Config,
    dataset: Dataset,
    split: str = "test",
    limit: int | None = None,
    calibration: Calibration | None = None,
    again: bool = True,
) -> dict[str, Any]:
    """The means for all 75 corruptions of a `split`, and then for each of `SCENARIOS`.

    No set has more images than `limit`. The figures on test, as the config has it, are saved as the
    run's `adaptation.json`, and are then only computed `again` if asked.
    """
    data, most = config.data, limit or MOST_INPUTS
    size = min(limit or data.corruption_limit or _IN_A_SET, MOST_INPUTS)
    source = origin(data.name, data.corruptions)
    asked = {"format": FORMAT, "source": source, "split": split, "limit": size}
    if not again and asked.items() <= (before := folder.evaluation(ADAPTATION)).items():
        return before
    read, clean = shift.check(config, dataset, split), clean_set(dataset, split)
    adapter = RunAdapter(load(folder.path).calibrated(calibration, None), {"data.dir": data.dir})

    sets = []
    for number, name in enumerate(TYPES, 1):
        say(f"Adapting {number}/{len(TYPES)}: {name}")
        for severity in SEVERITIES:
            corrupted = read(name, severity, lambda labels: some_rows(len(labels), size))
            sets.append(_without_labels(adapter, corrupted, always=True))
    means = [_means("Corrupted, even classes", sets)]
    for number, scenario in enumerate(SCENARIOS):
        if any(x.title == scenario.title and most <= x.size < scenario.size for x in SCENARIOS):
            continue  # Under the limit, it would repeat that one.
        say(f"Adapting: {scenario.title}, sets of {min(scenario.size, most):,}")
        drawn = _draws(scenario, most, clean, read, np.random.RandomState([config.seed, number]))
        is_told = scenario.priors is _mostly_one_class
        sets = [
            _without_labels(adapter, own, told=priors if is_told else None)
            for own, priors in drawn
            if len(own) >= FEWEST_INPUTS
        ]
        means += [_means(scenario.title, sets)] if sets else []
    found = asked | {"trials": means}
    if split == "test" and not (limit or calibration):
        hosts.on_writer(lambda: folder.write(ADAPTATION, found))
    return found


def try_on_data(adapter: RunAdapter, split: Split) -> list[Measured]:
    """The means for a user's `split`: without its labels, and with a few draws of some of them."""
    if len(split) < FEWEST_INPUTS:
        raise InputError(f"Adapting needs {FEWEST_INPUTS} inputs or more; there are {len(split)}.")
    found = [_means("Without labels", [_without_labels(adapter, split, always=True)])]
    if len(split) >= _LABELS + FEWEST_LABELS:
        sets = [_with_labels(adapter, split, seed) for seed in range(_DRAWS_OF_LABELS)]
        found.append(_means(f"With {_LABELS} labels, on the rest", sets))
    return found


def _without_labels(
    adapter: RunAdapter, split: Split, always: bool = False, told: np.ndarray | None = None
) -> Measured:
    """One set's measures "before" and "after" adapting to it.

    It can add two baselines: re-estimating every layer "always", and being "told" the priors `[K]`.
    """
    examples, rows = adapter.run.model.read(split.inputs)[1], some_rows(len(split))
    distinct = np.flatnonzero(np.isin(rows, one_of_each(rows, split.groups)))
    new = adapter.new_inputs(examples, rows, distinct)
    test = new.test(adapter.calibration.class_names)
    adjustments = {"after": new.choose(test)}
    if always and new.reestimate:
        adjustments["always"] = new.choose(test._replace(in_inputs=True), adapter.reference.shares)
    if told is not None:
        adjustments["told"] = new.choose(test, told[adapter.run.order])
    found, passes = {"before": new.predictions}, dict[int, Predictions]()
    for name, chosen in adjustments.items():
        if chosen.renewal is not None:  # They are measured as `predict` would use them.
            if (key := id(chosen.renewal)) not in passes:
                own = dataclasses.replace(adapter.calibration, renewal=chosen.renewal)
                passes[key] = adapter.predict(examples, rows, own)
            chosen = chosen._replace(predictions=passes[key])
        found[name] = chosen.corrected
    return _measured(test, found, adapter.indices[split.labels[rows]])


def _with_labels(adapter: RunAdapter, split: Split, seed: int) -> Measured:
    """For one draw of labelled inputs, the others' measures before and after adapting."""
    examples, labels = adapter.run.model.read(split.inputs)[1], adapter.indices[split.labels]
    is_given = np.random.RandomState(seed).permutation(len(split)) < _LABELS
    result = adapter.adapt_to(examples, Known(np.where(is_given, labels, -1), trust_labels=True))
    rest = np.flatnonzero(~is_given)
    both = {"before": adapter.calibration, "after": result.calibration}
    found = {name: adapter.predict(examples, rest, each) for name, each in both.items()}
    return _measured(result, found, labels[rest])


def _measured(test: Any, found: dict[str, Predictions], labels: np.ndarray) -> Measured:
    measures = {name: measure(dataclasses.replace(x, labels=labels)) for name, x in found.items()}
    return {"n": len(labels), "shifted": test.shifted, "in_inputs": test.in_inputs, **measures}


def _means(title: str, sets: list[Measured]) -> Measured:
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
        priors = None
        if scenario.priors:
            priors = np.zeros(present.max() + 1)
            priors[present] = scenario.priors(generator, len(present), first + draw)

        def choose(labels: np.ndarray, priors: np.ndarray | None = priors) -> np.ndarray:
            rows = generator.permutation(len(labels))
            if priors is None:
                return rows[:size]
            enough = min(np.bincount(labels)[priors > 0] / priors[priors > 0])
            counts = generator.multinomial(min(size, round(enough)), priors)
            return np.concatenate([rows[labels[rows] == k][:n] for k, n in enumerate(counts)])

        if scenario.is_corrupted:
            severity = SEVERITIES[(first + draw + draw // len(TYPES)) % len(SEVERITIES)]
            yield read(TYPES[draw % len(TYPES)], severity, choose), priors
        else:
            yield clean.take(choose(clean.labels)), priors


def trials_table(runs: Mapping[str, Sequence[Sequence[dict[str, Any]]]], title: str) -> Table:
    """From each method's runs, each with its list of trials. Cells are means over the runs."""
    rows = [
        _adaptation_row(method, same)
        for method, own in runs.items()
        for same in zip(*own, strict=False)
    ]
    header = ["New inputs", "Size", "Sets", "Shifted %"]
    header += [x for heading in ("Accuracy %", "NLL", "ECE %") for x in (heading, "after")]
    legend = (
        "Means over the sets, before and after adapting to each without its labels. Always "
        "re-estimates every layer's statistics whatever the inputs are, and told is given the "
        "class priors."
    )
    return Table("adaptation", title, [*header, "Others' accuracy %"], rows, legend)


def _adaptation_row(method: str, trials: Sequence[dict[str, Any]]) -> list[str]:
    def mean(key: str, measure: str = "") -> float:
        return float(np.mean([each[key][measure] if measure else each[key] for each in trials]))

    row = [", ".join(filter(None, [method, trials[0]["inputs"]])), f"{mean('n'):,.0f}"]
    row += [f"{sum(each['sets'] for each in trials):,}", f"{100 * mean('shifted'):.1f}"]
    for name, scale, form in [("accuracy", 100, ".1f"), ("nll", 1, ".3f"), ("ece", 100, ".1f")]:
        row += [format(scale * mean(when, name), form) for when in ("before", "after")]
    others = (name for name in ("always", "told") if name in trials[0])
    return [*row, ", ".join(f"{x} {100 * mean(x, 'accuracy'):.1f}" for x in others)]


def adaptation_table(study: Study) -> Table | None:
    """The trials of `data.try_adapting`, with the seeds' sets taken together."""
    runs = {
        row.label(): [x for run in row.finished if (x := run.value("adaptation.trials"))]
        for row in study.rows
    }
    return trials_table(runs, "Adapting without labels") if any(runs.values()) else None
