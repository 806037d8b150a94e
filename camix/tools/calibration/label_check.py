"""Checks labels wherever they meet predictions: do they belong, and are they a random sample?

Files are misread in more ways than rules about their columns can foresee, and nearly all of them
show in the result. A weak model is not misread: its ranks still follow the labels a little, and no
other reading of the labels suits it better. `benchmarks/label_check.py` measures how often honest
files are refused, and misread ones are not.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy

from camix.data.splits import MOST_INPUTS, one_of_each
from camix.errors import InputError
from camix.metrics.intervals import units
from camix.metrics.predictions import Predictions
from camix.tools.calibration.shift_test import bonferroni

_LEVEL = 0.004  # The chance, at most, that one test refuses an honest file.
_CONFIDENT_AUC = 0.65
_WEAKEST = 0.2  # An honest model has this fraction, or more, of the skill that it claims.
_FAR_BETTER = 0.05  # In accuracy.
_MOST_ROWS, _MOST_VALUES = 10_000, 2**20
_LEVEL_OF_SAMPLING, _SHUFFLES = 0.01, 999
_LEAST_REST = 0.02  # Fewer unlabelled inputs than this, for each labelled one, can bias little.
_TRUST = "If all is as it should be, add --trust-labels; in Python, trust_labels=True."


def check_labels(
    predictions: Predictions,
    trust_labels: bool = False,
    *,
    rivals: Mapping[str, np.ndarray] | None = None,
    may_be_unknown: bool = False,
) -> None:
    """Refuses labels that do not belong to the `predictions`, unless `trust_labels`.

    They do not if confident predictions are no better than chance; if even near ties are never
    wrong; or if another reading of the labels suits them far better: a renaming of the classes, or
    one of the `rivals`, which map a sentence for the user to the labels `[N]` under that reading.
    With `may_be_unknown`, −1 could stand for a missing label as well as for a class of that name.
    """
    if trust_labels or len(predictions) < 10:
        return
    check_not_sorted(predictions)
    rows = _sample(predictions)
    sample = predictions.take(rows)
    ranks, accuracy = _ranks(sample), _accuracy(predictions, predictions.labels)
    for sentence, labels, judged, least in _readings(predictions, rows, rivals or {}):
        own, other = sample.labels[judged], labels[rows][judged]
        gains = (sample.predicted[judged] == other) * 1.0 - sample.right[judged]
        # Accuracy alone gains from renaming a class that has become common to a favoured one.
        rank_gains, groups = ranks[judged, other] - ranks[judged, own], units(sample)[judged]
        if _is_positive(gains, groups, least) and _is_positive(rank_gains, groups):
            raise InputError(
                f"The labels do not seem to belong to the predictions: {accuracy} "
                f"are right, and {_accuracy(predictions, labels)} would be {sentence}. {_TRUST}"
            )
    if _is_at_chance(sample, ranks):
        raise InputError(
            "The labels do not seem to belong to the predictions, which are "
            f"{predictions.mean(predictions.confidence):.0%} confident and no better than chance: "
            f"{accuracy} are right. Check that both have their rows in the same "
            f"order, and number or name the classes alike. {_TRUST}"
        )
    if predictions.right.all() and _nearly_tie(sample):
        raise InputError(
            "The labels seem to be the model's own predictions: every one is its first class, "
            f"even where two classes nearly tie. Give the true labels. {_TRUST}"
        )
    if may_be_unknown and "-1" in predictions.class_names:
        index = predictions.class_names.index("-1")
        surplus = (predictions.labels == index) * 1.0 - (predictions.predicted == index)
        if _is_positive(surplus, units(predictions), _FAR_BETTER):
            raise InputError(
                "-1 is a class here, and far more labels than predictions are -1, so it may also "
                "stand for labels that are not known. Leave those empty, or list only the inputs "
                f"that have a label. {_TRUST}"
            )


def fits_better(rival: Predictions, given: Predictions) -> bool:
    """Whether the `rival` predictions suit the same N labels far better than those `given`."""
    return _is_positive(rival.right * 1.0 - given.right, units(given), _FAR_BETTER)


def check_not_sorted(predictions: Predictions, trust_labels: bool = False) -> None:
    """Refuses scores that were sorted within each row, so that a column is a rank and no class.

    Classes that are ever rarer can descend in every row too. But then no row comes near a tie,
    or some would have crossed it, whereas sorted neighbours often nearly tie.
    """
    classes = len(predictions.class_names)
    if trust_labels or predictions.scores is None or classes < 3 or len(predictions) < 10:
        return
    if any((np.diff(predictions.scores[:, :stop]) > 0).any() for stop in (100, None)):
        return
    logs = predictions.take(np.arange(min(len(predictions), _MOST_ROWS))).log_probs[:, 1:6]
    with np.errstate(invalid="ignore"):
        gaps = [x[np.isfinite(x)] for x in -np.diff(logs).T]
    spreads = [np.quantile(x, [0.1, 0.5]) for x in gaps if len(x) >= 10 and x.any()]
    if spreads and np.less(*np.sum(spreads, 0) * [1, 0.4]):
        raise InputError(
            "Every row's scores descend, so they seem to be sorted, and their columns are then "
            "ranks and not classes. Save them in the classes' order, or in a table with each "
            f"one's class in index_0, index_1 and so on. {_TRUST}"
        )


def check_is_random_sample(
    predict: Callable[[np.ndarray], Predictions],
    labelled: np.ndarray,
    rest: np.ndarray,
    groups: np.ndarray,
) -> None:
    """Refuses `labelled` rows whose predictions differ from the `rest`. Both are in random order.

    `groups [N]` are numbered from 0. Rows are compared within their groups, and one row of a group
    with one of each other group of a like size: a larger group is likelier to get a label, and may
    differ in other ways too. So random rows, whole groups and a row of some groups all pass.
    """
    if len(rest) < _LEAST_REST * len(labelled):
        return
    sizes = (2 * np.log2(np.bincount(groups)[groups])).astype(int)
    designs = [(one_of_each(labelled, groups), one_of_each(rest, groups), sizes)]
    if len(beside := rest[np.isin(groups[rest], groups[labelled])]):
        designs.append((labelled, beside, groups))
    for ours, theirs, strata in designs:
        rows = np.append(ours[:MOST_INPUTS], theirs[:MOST_INPUTS])
        both, is_labelled = predict(rows), np.isin(rows, ours)
        if _p_value_of_sample(both, is_labelled, strata[rows]) > _LEVEL_OF_SAMPLING / len(designs):
            continue
        sides = is_labelled, ~is_labelled
        own, others = (np.bincount(both.predicted, x / x.sum()) for x in sides)
        confidence, most = [both.confidence[x].mean() for x in sides], (own - others).argmax()
        raise InputError(
            "The labelled inputs are no random sample of all, so they would mislead. Their mean "
            f"confidence is {confidence[0]:.1%} and the others' {confidence[1]:.1%}; "
            f"{own[most]:.0%} of them are predicted as {both.class_names[most]}, and "
            f"{others[most]:.0%} of the others. Label inputs that are drawn at random. {_TRUST}"
        )


def _p_value_of_sample(both: Predictions, is_labelled: np.ndarray, strata: np.ndarray) -> float:
    """The p-value that the inputs that are labelled `[N]` are random within their `strata [N]`.

    A permutation test compares them with the others, by the counts of the predicted classes and by
    the mean and the spread of their confidence's rank. It reads no label.
    """
    generator, order = np.random.default_rng(0), strata.argsort(kind="stable")
    draws = np.tile(is_labelled[order], (1 + _SHUFFLES, 1))
    for part in np.split(draws[1:], np.flatnonzero(np.diff(strata[order])) + 1, axis=1):
        generator.permuted(part, axis=1, out=part)

    def p_value(features: Any) -> float:
        sums = draws @ scipy.sparse.csr_array(features)[order]
        distances = np.square(sums - sums.mean(0)) @ (1 / (sums.var(0) + 1e-6))
        return float(np.mean(distances >= distances[0] * (1 - 1e-6)))

    _, _, levels, ties = np.unique_all(both.confidence)
    ranks = (ties.cumsum() - ties / 2)[levels] / len(both) - 0.5
    one_hot = np.ones(len(both)), (np.arange(len(both)), both.predicted)
    return bonferroni([p_value(one_hot), p_value(np.column_stack([ranks, np.abs(ranks)]))])


def _nearly_tie(predictions: Predictions) -> bool:
    """Whether many rows' two highest classes are so close that some would be a model's mistakes."""
    if predictions.scores is None:
        return False
    second, first = np.partition(predictions.log_probs, -2)[:, -2:].T
    margins = (first - second)[np.isfinite(second)]
    return len(margins) > 0 and (margins < np.median(margins) / 5).sum() >= max(8, len(first) / 40)


def _sample(predictions: Predictions) -> np.ndarray:
    """Enough rows for the tests, with all of a rare class's. Within a class they go by weight."""
    labels, classes = predictions.labels, len(predictions.class_names)
    counts = np.bincount(labels, minlength=classes)
    most = np.clip(_MOST_VALUES // classes, 300, _MOST_ROWS) / np.count_nonzero(counts)
    if predictions.weights is None:
        chances = (most / counts.clip(1))[labels]
    else:
        heaviest = np.zeros(classes)
        np.maximum.at(heaviest, labels, predictions.weights)
        totals = np.bincount(labels, predictions.weights, classes)
        chances = predictions.weights / np.maximum(heaviest, totals / most)[labels]
    return np.flatnonzero(np.random.default_rng(0).random(len(labels)) < chances)


def _probs(predictions: Predictions, spreads_rest: bool) -> np.ndarray:
    """`[n, K]`. Top labels give the other classes nothing, or equal parts of the rest."""
    if predictions.scores is not None:
        return predictions.probs
    classes, confidence = len(predictions.class_names), predictions.confidence[:, None]
    is_top = predictions.predicted[:, None] == np.arange(classes)
    return np.where(is_top, confidence, spreads_rest * (1 - confidence) / max(classes - 1, 1))


def _ranks(predictions: Predictions) -> np.ndarray:
    """Each probability's rank `[n, K]` among its class's, from −½ to ½. Label shift keeps these."""
    columns = np.ascontiguousarray(_probs(predictions, len(predictions.class_names) == 2).T)
    ranks = [
        np.searchsorted(order, column) + np.searchsorted(order, column, "right")
        for column, order in zip(columns, np.sort(columns), strict=True)
    ]
    return np.array(ranks).T / (2 * len(predictions)) - 0.5


def _readings(
    predictions: Predictions, rows: np.ndarray, rivals: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray, np.ndarray, float]]:
    """A sentence, other labels `[N]`, which of the `rows` test them, and the least gain."""
    labels, names, every = predictions.labels, predictions.class_names, np.arange(len(rows))
    for sentence, other in rivals.items():
        yield sentence, other, every, 0
    if all(map(str.isdecimal, names)):
        numbers = np.array([min(int(name), len(names)) for name in names])
        if numbers.max() < len(names) and (numbers != np.arange(len(names))).any():
            sentence = "if each were an index into the classes' names. Give the names themselves"
            yield sentence, numbers[labels], every, 0
    if labels.min() > 0:
        yield "if the labels counted from 1. Subtract 1 from them", labels - 1, every, _FAR_BETTER
    # The best renaming is found on half of the examples, and judged on the others.
    sample = predictions.take(rows)
    is_judged = units(sample) % 2 == 1
    present, codes = np.unique_inverse(np.stack([sample.labels, sample.predicted])[:, ~is_judged])
    counts = np.eye(len(present)) / 2  # In a tie, a class keeps its name.
    np.add.at(counts, tuple(codes), 1)
    renamed = np.arange(len(names))
    renamed[present] = present[scipy.optimize.linear_sum_assignment(counts, maximize=True)[1]]
    if (moved := renamed[sample.labels] != sample.labels).any():
        worst = np.bincount(sample.labels[moved]).argmax()
        sentence = (
            f"if the classes were renamed, such as {names[worst]!r} to {names[renamed[worst]]!r}. "
            "Check which class each column or number stands for"
        )
        yield sentence, renamed[labels], np.flatnonzero(is_judged), _FAR_BETTER


def _is_positive(gains: np.ndarray, groups: np.ndarray, least: float = 0) -> bool:
    """Whether the mean of `gains` is `least` or more, and above 0 by a sign test of `groups`."""
    sums = np.bincount(groups, gains)
    limit = -scipy.special.ndtri(_LEVEL) * np.linalg.norm(sums)
    return bool(sums.sum() > limit and sums.sum() >= least * len(gains))


def _is_at_chance(sample: Predictions, ranks: np.ndarray) -> bool:
    """Whether the classes' pooled AUC is as under shuffled labels, and below a weak model's.

    The labels' ranks add up to Σₖ wₖ (AUCₖ − ½), where wₖ = nₖ (n − nₖ) / n (Mann and Whitney,
    1947). The variance of that sum under shuffling is Hoeffding's (1951).
    """
    count, probs, groups = len(sample), _probs(sample, spreads_rest=True), units(sample)
    sizes, expected = np.bincount(sample.labels, minlength=ranks.shape[1]), probs.sum(0)
    pairs, expected_pairs = (np.sum(x * (count - x)) / count for x in (sizes, expected))
    claimed = np.sum(probs * ranks) / max(expected_pairs, 1e-9)
    if not pairs or not groups.any() or 0.5 + claimed < _CONFIDENT_AUC:
        return False
    centred = ranks - (ranks @ sizes)[:, None] / count
    own = centred[np.arange(count), sample.labels]
    shuffled = np.sqrt(np.sum(np.square(centred) @ sizes) / (count - 1))
    error = max(shuffled, np.linalg.norm(np.bincount(groups, own - own.mean())))
    # Ties, as among top labels, hide part of a model's skill, and make single rows count for much.
    untied = np.sqrt(pairs / 12)
    weakest = _WEAKEST * claimed * pairs * np.clip(shuffled / untied, 0.5, 1)
    margin = -scipy.special.stdtrit(groups.max(), _LEVEL) * max(error, untied / 2)
    return bool(own.sum() <= 3 * error and own.sum() + margin + 1 < weakest)


def _accuracy(predictions: Predictions, labels: np.ndarray) -> str:
    return f"{predictions.mean(predictions.predicted == labels):.0%}"
