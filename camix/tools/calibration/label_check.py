"""The check that labels and predictions belong together, wherever they meet.

Files are misread in more ways than rules about their columns can foresee, and nearly all of them
show in the result. A weak model is not misread: its ranks still follow the labels a little, and no
other reading of the labels suits it better. `benchmarks/label_check.py` measures how often honest
files are refused, and misread ones are not.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import scipy

from camix.errors import InputError
from camix.metrics.predictions import Predictions

_LEVEL = 0.004  # The chance, at most, that one test refuses an honest file.
_CONFIDENT_AUC = 0.65
_WEAKEST = 0.2  # An honest model has this share, or more, of the skill that it claims.
_FAR_BETTER = 0.05  # In accuracy.
_MOST_ROWS, _MOST_VALUES = 10_000, 2**20
_TRUST = "If all is as it should be, add --trust-labels; in Python, trust_labels=True."


def check_labels(
    predictions: Predictions,
    trust_labels: bool = False,
    *,
    rivals: Mapping[str, np.ndarray] | None = None,
    marks_unknown: bool = False,
) -> None:
    """Refuses labels that do not belong to the `predictions`, unless `trust_labels`.

    They do not if confident predictions are no better than chance; if even near ties are never
    wrong; or if another reading of the labels suits them far better: a renaming of the classes, or
    one of the `rivals`, which map a sentence for the user to the labels `[N]` under that reading.
    With `marks_unknown`, −1 could stand for a missing label as well as for a class of that name.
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
        rank_gains, units = ranks[judged, other] - ranks[judged, own], _units(sample)[judged]
        if _is_positive(gains, units, least) and _is_positive(rank_gains, units):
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
    if marks_unknown and "-1" in predictions.class_names:
        place = predictions.class_names.index("-1")
        surplus = (predictions.labels == place) * 1.0 - (predictions.predicted == place)
        if _is_positive(surplus, _units(predictions), _FAR_BETTER):
            raise InputError(
                "-1 is a class here, and far more labels than predictions are -1, so it may also "
                "stand for labels that are not known. Leave those empty, or list only the inputs "
                f"that have a label. {_TRUST}"
            )


def fits_better(rival: Predictions, given: Predictions) -> bool:
    """Whether the `rival` predictions suit the same N labels far better than those `given`."""
    return _is_positive(rival.right * 1.0 - given.right, _units(given), _FAR_BETTER)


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


def _units(predictions: Predictions) -> np.ndarray:
    groups = predictions.groups
    return np.arange(len(predictions)) if groups is None else np.unique_inverse(groups)[1]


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
    """A sentence, other labels `[N]`, the places in `rows` that judge them, and the least gain."""
    labels, names, every = predictions.labels, predictions.class_names, np.arange(len(rows))
    for sentence, other in rivals.items():
        yield sentence, other, every, 0
    if all(map(str.isdecimal, names)):
        numbers = np.array([min(int(name), len(names)) for name in names])
        if numbers.max() < len(names) and (numbers != np.arange(len(names))).any():
            sentence = "if each were a place among the classes' names. Give the names themselves"
            yield sentence, numbers[labels], every, 0
    if labels.min() > 0:
        yield "if the labels counted from 1. Subtract 1 from them", labels - 1, every, _FAR_BETTER
    # The best renaming is found on half of the examples, and judged on the others.
    sample = predictions.take(rows)
    is_judged = _units(sample) % 2 == 1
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


def _is_positive(gains: np.ndarray, units: np.ndarray, least: float = 0) -> bool:
    """Whether the mean of `gains` is `least` or more, and above 0 by a sign test of the `units`."""
    sums = np.bincount(units, gains)
    limit = -scipy.special.ndtri(_LEVEL) * np.linalg.norm(sums)
    return bool(sums.sum() > limit and sums.sum() >= least * len(gains))


def _is_at_chance(sample: Predictions, ranks: np.ndarray) -> bool:
    """Whether the classes' pooled AUC is as under shuffled labels, and below a weak model's.

    The labels' ranks add up to Σₖ wₖ (AUCₖ − ½), where wₖ = nₖ (n − nₖ) / n (Mann and Whitney,
    1947). The variance of that sum under shuffling is Hoeffding's (1951).
    """
    count, probs, units = len(sample), _probs(sample, spreads_rest=True), _units(sample)
    sizes, expected = np.bincount(sample.labels, minlength=ranks.shape[1]), probs.sum(0)
    pairs, expected_pairs = (np.sum(x * (count - x)) / count for x in (sizes, expected))
    claimed = np.sum(probs * ranks) / max(expected_pairs, 1e-9)
    if not pairs or not units.any() or 0.5 + claimed < _CONFIDENT_AUC:
        return False
    centred = ranks - (ranks @ sizes)[:, None] / count
    own = centred[np.arange(count), sample.labels]
    shuffled = np.sqrt(np.sum(np.square(centred) @ sizes) / (count - 1))
    error = max(shuffled, np.linalg.norm(np.bincount(units, own - own.mean())))
    # Ties, as among top labels, hide part of a model's skill, and make single rows count for much.
    untied = np.sqrt(pairs / 12)
    weakest = _WEAKEST * claimed * pairs * np.clip(shuffled / untied, 0.5, 1)
    margin = -scipy.special.stdtrit(units.max(), _LEVEL) * max(error, untied / 2)
    return bool(own.sum() <= 3 * error and own.sum() + margin + 1 < weakest)


def _accuracy(predictions: Predictions, labels: np.ndarray) -> str:
    return f"{predictions.mean(predictions.predicted == labels):.0%}"
