"""What weights and groups mean for chance: fewer independent examples than there are rows."""

import zlib

import numpy as np

from camix.metrics.predictions import Predictions


def units(predictions: Predictions) -> np.ndarray:
    """The independent unit `[N]` of each example, counting from 0: its group, or else itself."""
    if predictions.groups is None:
        return np.arange(len(predictions))
    return np.unique(predictions.groups, return_inverse=True)[1]


def is_plain(predictions: Predictions) -> bool:
    """Whether the examples are independent and count alike."""
    return predictions.weights is None and predictions.groups is None


def equal_units(predictions: Predictions) -> float:
    """How many units of equal weight would be as good as these (Kish, 1965)."""
    mass = predictions.totals(units(predictions))
    return float(mass.sum() ** 2 / np.square(mass).sum())


def influences(predictions: Predictions, values: np.ndarray) -> np.ndarray:
    """How far each unit pulls the mean of `values [N]`. Their squares add up to its variance."""
    centred = np.asarray(values, np.float64) - predictions.mean(values)
    return predictions.totals(units(predictions), centred) / len(predictions)


def deal(predictions: Predictions, parts: int, seed: int) -> list[np.ndarray]:
    """The rows of so many random `parts`, of as many units each. No group is divided."""
    unit = units(predictions)
    order = np.random.RandomState(seed).permutation(unit.max() + 1)
    dealt = np.array_split(order, parts)
    if predictions.groups is None:
        return dealt
    return [np.flatnonzero(np.isin(unit, part)) for part in dealt]


def generator_of(predictions: Predictions) -> np.random.RandomState:
    """Seeded by the examples. One fixed seed would give every user the same luck, good or bad."""
    contents = np.append(predictions.labels, np.round(100 * predictions.confidence))
    return np.random.RandomState(zlib.crc32(contents.astype(np.int64).tobytes()))


def independent_sample(predictions: Predictions) -> Predictions:
    """Some of the examples, as independent draws from the population that the weights describe.

    A unit is kept with a chance in proportion to its weight, which is rejection sampling (Zadrozny
    et al., 2003), and gives one of its rows, drawn by weight. A guarantee that is exact for
    independent examples is then exact for these.
    """
    if is_plain(predictions) or not len(predictions):
        return predictions
    unit, generator = units(predictions), generator_of(predictions)
    mass, weights = predictions.totals(unit), predictions.totals(np.arange(len(unit)))
    race = np.argsort(generator.exponential(size=len(unit)) / weights)
    winners = race[np.unique(unit[race], return_index=True)[1]]
    kept = predictions.take(np.sort(winners[generator.uniform(size=len(mass)) < mass / mass.max()]))
    return Predictions(kept.labels, kept.class_names, kept.scores, kept.are_logits, kept.top)


def in_context(marks: np.ndarray) -> np.ndarray:
    """Marks `[N, 2]` of each row with the 63 after it, and with those before, from `marks [N]`.

    Where independent examples can be equal, these tell the same examples from their like: in a
    file that has grown or lost a row, too. A run of rows that occurs twice gets 0, or no mark.
    """
    after = scrambled(marks)
    for step in (1, 2, 4, 8, 16, 32):
        after = scrambled(after) + np.roll(after, -step)
    _, _, codes, counts = np.unique_all(after)
    after[counts[codes] > 1] = 0
    return np.column_stack([after, np.roll(after * np.uint64(3), 63)])


def scrambled(values: np.ndarray) -> np.ndarray:
    """Whole numbers as 64 bits that look random, by SplitMix64 (Steele et al., 2014)."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
