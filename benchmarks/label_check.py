"""How often the check on labels refuses honest predictions, and misread ones; and its cost.

    python benchmarks/label_check.py            # the rates, in a few minutes
    python benchmarks/label_check.py --cost     # its share of `camix score` on a million rows

A model's logits are Gaussian noise, plus a signal for the true class that sets its AUC.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.special

from camix.cli import main as camix
from camix.errors import InputError
from camix.metrics import Predictions
from camix.tools.calibration.from_arrays import with_sampling
from camix.tools.calibration.label_check import check_labels

MODELS = {  # Each class's AUC, and the factor by which the logits are too large.
    "good": (0.97, 1),
    "good, over-confident": (0.97, 4),
    "weak": (0.62, 1),
    "weak, over-confident": (0.62, 10),
    "no skill, and says so": (0.5, 1),
}
SAMPLES = ("even", "rare classes", "label shift", "weights", "groups", "top labels")
ROWS, CLASSES = (30, 100, 300, 1000, 10_000, 1_000_000), (2, 3, 10, 100, 1000)


def honest(
    rng: np.random.Generator, rows: int, classes: int, model: str = "good", sample: str = "even"
) -> Predictions:
    """Predictions with their own labels."""
    auc, sharpness = MODELS[model]
    signal = 2**0.5 * scipy.special.ndtri(auc)
    skewed = 0.02 ** np.linspace(0, 1, classes)
    prior = skewed if sample in ("rare classes", "label shift", "weights") else np.ones(classes)
    sampled = {"label shift": skewed[::-1], "weights": np.ones(classes)}.get(sample, prior)
    units = np.arange(rows) // (10 if sample == "groups" else 1)
    labels = rng.choice(classes, units[-1] + 1, p=sampled / sampled.sum())[units]
    noise = rng.standard_normal((units[-1] + 1, classes), np.float32)[units]
    if sample == "groups":  # Near copies.
        noise = 0.95 * noise + 0.31 * rng.standard_normal(noise.shape, np.float32)
    noise[np.arange(rows), labels] += signal
    logits = sharpness * (np.float32(signal) * noise + np.log(prior, dtype=np.float32))
    found = Predictions.from_logits(logits, labels)
    weights = (prior / sampled)[labels] if sample == "weights" else None
    found = with_sampling(found, weights, units if sample == "groups" else None)
    return found.top_labels() if sample == "top labels" else found


def misread(rng: np.random.Generator, rows: int, classes: int, fault: str) -> Predictions:
    """A good model's predictions, with one of the `FAULTS`."""
    good = honest(rng, rows, classes)
    return Predictions.from_logits(*FAULTS[fault](good.log_probs, good.labels))


FAULTS: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "rows out of step": lambda x, y: (x, np.roll(y, 1)),
    "classes out of step": lambda x, y: (np.roll(x, 1, 1), y),
    "two classes swapped": lambda x, y: (x, np.where(y < 2, 1 - y, y)),
    "scores sorted": lambda x, y: (-np.sort(-x), y),
}


def is_refused(predictions: Predictions) -> bool:
    try:
        check_labels(predictions)
    except InputError:
        return True
    return False


def sizes(trials: int) -> Iterator[tuple[int, int]]:
    """Each size so many times, and the largest once. None has over 10⁷ scores."""
    for rows, classes in itertools.product(ROWS, CLASSES):
        if rows * classes <= 10**7:
            yield from [(rows, classes)] * (trials if rows * classes <= 10**5 else 1)


def rates(trials: int) -> None:
    rng = np.random.default_rng(0)
    cases = itertools.product(MODELS, SAMPLES, sizes(trials))
    found = pd.DataFrame(
        [(m, s, *size, is_refused(honest(rng, *size, m, s))) for m, s, size in cases],
        columns=["model", "sample", "rows", "classes", "refused"],
    )
    print(f"Honest files: {found.refused.sum()} of {len(found):,} are refused. In percent:")
    for index, columns in (("model", "sample"), ("rows", "classes")):
        print((100 * found.pivot_table("refused", index, columns)).round(2).to_string(), end="\n\n")
    faults = itertools.product(FAULTS, sizes(trials))
    found = pd.DataFrame(
        [(x, n, k, is_refused(misread(rng, n, k, x))) for x, (n, k) in faults],
        columns=["fault", "rows", "classes", "refused"],
    )
    print("Misread files that are refused, in percent:")
    print((100 * found.pivot_table("refused", ["fault", "rows"], "classes")).round().to_string())


def cost() -> None:
    """The least CPU time of three, with the checks and without, in one process."""
    with tempfile.TemporaryDirectory() as home:
        for classes, suffix in itertools.product((2, 10), ("npz", "csv")):
            found = honest(np.random.default_rng(0), 10**6, classes, "good, over-confident")
            path = Path(home, f"predictions.{suffix}")
            if suffix == "npz":
                np.savez(path, probs=found.probs, labels=found.labels)
            else:
                table = pd.DataFrame(found.probs).add_prefix("prob_").assign(label=found.labels)
                table.to_csv(path, index=False)
            times = [[_seconds(str(path), *x) for x in ([], ["--trust-labels"])] for _ in range(3)]
            checked, trusted = np.min(times, 0)
            start = time.process_time()
            check_labels(found)
            alone = time.process_time() - start
            print(
                f"{classes} classes, {suffix}: {checked:.2f} s with the checks and {trusted:.2f} s "
                f"without. Alone they take {alone:.3f} s, or {alone / trusted:.1%}."
            )


def _seconds(*words: str) -> float:
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if camix(["score", *words]):
            raise RuntimeError(f"camix score refused {words[0]}.")
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cost", action="store_true")
    parser.add_argument("--trials", type=int, default=20)
    args = parser.parse_args()
    cost() if args.cost else rates(args.trials)
