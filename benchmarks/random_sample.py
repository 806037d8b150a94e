"""How often `adapt` refuses labels as no random sample: python benchmarks/random_sample.py [DRAWS]

Each draw is a new simulated model and file. Its groups have sizes from 1 to dozens, and a larger
group is harder and of other classes, which must not be taken for a bias in the labels.
"""

import itertools
import sys
from collections.abc import Callable

import numpy as np
import scipy.special

from camix.data.splits import one_of_each
from camix.errors import InputError
from camix.metrics import Predictions
from camix.tools.calibration.label_check import check_is_random_sample

GROUPINGS = ("no groups", "random rows", "whole groups", "one row of some groups")
Order = Callable[[Predictions, np.ndarray], np.ndarray]  # The rows with the least are labelled.
BIASES: dict[str, Order] = {
    "The most confident": lambda x, noise: -x.confidence,
    "The least confident": lambda x, noise: x.confidence,
    "Both ends": lambda x, noise: -np.abs(x.confidence.argsort().argsort() - len(x) / 2),
    "The more confident half": lambda x, noise: noise + (x.confidence < np.median(x.confidence)),
    "Known mistakes": lambda x, noise: noise + x.right,
    "Half of them known mistakes": lambda x, noise: (
        noise * np.where(x.right, 1, 1 - x.right.mean())
    ),
    "Known to be right": lambda x, noise: noise - x.right,
    "The last classes": lambda x, noise: noise - x.labels,
    "The last predicted classes": lambda x, noise: noise - x.predicted,
}


def simulated(
    generator: np.random.Generator, classes: int, count: int, has_groups: bool
) -> tuple[Predictions, np.ndarray]:
    """Predictions of some skill and confidence, for classes of some imbalance; and their groups."""
    sizes = generator.geometric(0.3, count) if has_groups else np.ones(count, int)
    groups, priors = np.arange(count).repeat(sizes)[:count], generator.dirichlet([2] * classes)
    labels = np.where(
        generator.random(count) < 1 / sizes, generator.choice(classes, count, p=priors), 0
    )
    signal = (np.sqrt(2 * np.log(classes)) + generator.uniform(0, 1.5)) / sizes**0.2
    x = generator.standard_normal((count, classes), np.float32)
    x[np.arange(count), labels] += signal
    x = x[groups] + 0.3 * generator.standard_normal(x.shape, np.float32)
    probs = scipy.special.softmax(generator.uniform(1, 5) * x, axis=1)
    return Predictions.from_probs(probs, labels[groups]), groups


def is_refused(
    generator: np.random.Generator, classes: int, count: int, labelled: int, how: str
) -> bool:
    """For one file of `count` rows, with labels that are chosen in one of these ways."""
    has_groups = how in GROUPINGS[1:]
    new, groups = simulated(generator, classes, count, has_groups)
    order = generator.random(count)
    if how in BIASES:
        order = BIASES[how](new, order)
    elif how in GROUPINGS[2:]:
        order = generator.random(count)[groups]
    rows = generator.permutation(count)
    rows = one_of_each(rows, groups) if how == GROUPINGS[3] else rows
    chosen = rows[np.argsort(order[rows], kind="stable")[:labelled]]
    rows = generator.permutation(count)
    parts = rows[np.isin(rows, chosen)], rows[~np.isin(rows, chosen)]
    try:
        check_is_random_sample(new.take, *parts, groups)
    except InputError:
        return True
    return False


def main(draws: int) -> None:
    generator, sizes = np.random.default_rng(0), (20, 100, 1000)
    files = [*itertools.product((2, 10, 100, 1000), (1.5, 4, 20), range(draws))]
    print("Files that are refused, in %, with so many labels:", *sizes)
    for how in (*GROUPINGS, *BIASES):
        own = files if how in GROUPINGS else [x for x in files if x[1] == 20][::3]
        refused = [
            [is_refused(generator, k, min(int(n * x), 5000), n, how) for k, x, _ in own]
            for n in sizes
        ]
        print(f"{how:30}", *(f"{100 * np.mean(x):6.1f}" for x in refused), f" of {len(own)} each")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
