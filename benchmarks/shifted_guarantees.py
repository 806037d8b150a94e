"""What becomes of the guarantees under corruption: python benchmarks/shifted_guarantees.py RUN

It calibrates the run for a coverage of 0.9 and a risk of 0.05, and scores 1,000 test images under
15 generated corruptions at each severity. It then gives each set's predictions to `camix.adapt`,
as a file would, and shows the change in accuracy.
"""

import sys
from typing import Any

import numpy as np
from run import table

import camix
from camix.data.corruptions import SEVERITIES, TYPES, corrupt
from camix.runs.folder import RunFolder
from camix.runs.run import RunJob
from camix.tools.calibration.fitting import Request
from camix.tools.calibration.from_run import calibrate_run


def change(given: camix.Calibration, logits: np.ndarray, labels: np.ndarray, shares: Any) -> float:
    """The points of accuracy that adapting to these `logits [M, N, K]` gains on them."""
    adapted = camix.adapt(given, logits, shares=shares, logits=True).calibration
    before, after = (
        x.calibrated(x.unlabelled(logits, True)).predicted == labels for x in (given, adapted)
    )
    return 100 * (after.mean() - before.mean())


def main(workdir: str) -> None:
    folder, classifier = RunFolder.of_finished_run(workdir), camix.load(workdir)
    calibration = calibrate_run(folder, Request(coverage=0.9, risk=0.05))[0]
    test = RunJob(folder.config(), folder).dataset.held_out["test"].take(np.arange(1000))
    clean, rows, changes = np.asarray(test.inputs), [], []
    for severity in (0, *SEVERITIES):
        sets = [corrupt(clean, name, severity) for name in TYPES] if severity else [clean]
        logits, labels = classifier.logits(np.concatenate(sets)), np.tile(test.labels, len(sets))
        card = camix.score(logits, labels, logits=True, calibration=calibration)
        percentages = (
            f"{100 * card[key]:.1f}" for key in ("accuracy", "coverage", "accepted", "risk")
        )
        rows.append([str(severity or "Clean"), *percentages, f"{card['set_size']:.2f}"])
        for own in np.split(logits, len(sets), axis=1) if severity else ():
            changes.append([change(calibration, own, test.labels, x) for x in (None, "estimate")])
    print(table(["Severity", "Accuracy %", "Coverage %", "Accepted %", "Risk %", "Set size"], rows))
    rows = [
        [name, f"{x.mean():+.1f}", f"{x.min():+.1f}", f"{(x < -1).sum()} of {len(x)}"]
        for name, x in zip(["Default", "--shares=estimate"], np.transpose(changes), strict=True)
    ]
    print(table(["Flags", "Mean change, points", "Worst", "Sets that lose over a point"], rows))


if __name__ == "__main__":
    main(sys.argv[1])
