"""Held-out NLL of calibrators: python benchmarks/calibrators.py FILE_OR_RUN ... [--draws=N]

Each is fitted to 50, 500 and 5,000 examples of a model's predictions and judged on the rest, or on
half of a smaller set. The rivals need `pip install probmetrics numba netcal`.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from run import table

import camix
from camix.metrics import Predictions
from camix.metrics.intervals import mean_interval
from camix.metrics.metric import METRICS
from camix.tools.files.prediction_files import read

SIZES = (50, 500, 5000)
Method = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]  # (probs, labels, new probs)


def ours(name: str) -> Method:
    return lambda probs, labels, new: camix.calibrate(probs, labels, method=name).apply(new).probs


def of_probmetrics(name: str) -> Method:
    from probmetrics.calibrators import get_calibrator

    return lambda probs, labels, new: get_calibrator(name).fit(probs, labels).predict_proba(new)


def of_netcal(name: str) -> Method:
    import netcal.scaling

    def method(probs: np.ndarray, labels: np.ndarray, new: np.ndarray) -> np.ndarray:
        found = getattr(netcal.scaling, name)().fit(probs, labels).transform(new)
        return np.stack([1 - found, found], -1) if found.ndim == 1 else found

    return method


def trial(method: Method, everyone: Predictions, size: int, seed: int) -> tuple[float, float]:
    """The NLL on the other examples, and the seconds taken. A rival that fails gives NaN."""
    seen, unseen = np.split(np.random.default_rng(seed).permutation(len(everyone)), [size])
    probs, started = everyone.probs.astype(np.float64), time.perf_counter()
    try:
        found = method(probs[seen], everyone.labels[seen], probs[unseen])
        nll = METRICS["nll"](Predictions.from_probs(found, everyone.labels[unseen]))
    except Exception as error:
        if isinstance(error, camix.InputError) and "Predictions need" not in str(error):
            raise
        nll = np.nan
    return nll, time.perf_counter() - started


def compare(everyone: Predictions, size: int, draws: int, with_rivals: bool) -> list[str]:
    """One row of the table. Each library is shown by its best method, chosen in hindsight."""
    rivals = (
        []
        if not with_rivals
        else [
            {name: of_probmetrics(name) for name in ("ts-mix", "svs", "sms")},
            {name: of_netcal(name) for name in ("TemperatureScaling", "LogisticCalibration")},
        ]
    )

    def results(method: Method) -> np.ndarray:
        return np.array([trial(method, everyone, size, seed) for seed in range(draws)]).T

    def cell(found: np.ndarray) -> str:
        return (
            "fails"
            if np.isnan(found).any()
            else f"{found[0].mean():.4f} in {np.median(found[1]):.2f} s"
        )

    none, scaled, auto = (results(ours(name)) for name in ("none", "temperature", "auto"))
    cells = [f"{none[0].mean():.4f}", cell(scaled), cell(auto)]
    cells.append("{:+.4f} ({:+.4f} to {:+.4f})".format(*mean_interval(auto[0] - scaled[0])))
    for methods in rivals:
        found = {name: results(method) for name, method in methods.items()}
        best = min(found, key=lambda name: np.nan_to_num(found[name][0].mean(), nan=np.inf))
        cells.append(f"{cell(found[best])} ({best})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE_OR_RUN")
    parser.add_argument("--draws", type=int, default=10, help="random splits of each size")
    parser.add_argument("--alone", action="store_true", help="leave out the other libraries")
    parser.set_defaults(logits=False, labels=None, label_column="")
    parser.set_defaults(group_column=None, weight_column=None)
    args, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in args.files:
        everyone, _ = read(name, args)
        for size in dict.fromkeys(min(size, len(everyone) // 2) for size in SIZES):
            rows.append([name, f"{size:,}", *compare(everyone, size, args.draws, not args.alone)])
    header = ["Predictions", "n", "None", "Temperature", "auto", "auto − temperature"]
    print(table([*header, *(["probmetrics", "net:cal"] if not args.alone else [])], rows))


if __name__ == "__main__":
    main()
