"""The tools' commands and their flags. It imports nothing slow, so --help answers at once."""

import argparse
from collections.abc import Callable

from camix.cli.parser import (
    add_calibration_flags,
    add_force_flag,
    add_report_flags,
    add_trust_labels_flag,
    number,
)


def add_commands(command: Callable[[str, str, str], argparse.ArgumentParser]) -> None:
    """`command` adds one by its name, the module that has `NAME_command`, and a summary."""
    predict = command(
        "predict", "tools.predict.predict_command", "Classify new inputs with a finished run."
    )
    predict.add_argument("workdir", metavar="DIR")
    predict.add_argument(
        "input", metavar="INPUT", help="an image, a folder of images, an .npy or an .npz"
    )
    predict.add_argument("--out", metavar="FILE", help="the CSV file to write (default: stdout)")
    predict.add_argument(
        "--probs", action="store_true", help="add each class's probability, for `camix score`"
    )
    add_calibration_flags(predict, "calibrate, and add sets, abstentions and unfamiliar inputs")

    export = command("export", "tools.export", "Write a finished run as one ONNX file.")
    export.add_argument("workdir", metavar="DIR")
    export.add_argument("--out", required=True, metavar="MODEL.onnx")
    add_calibration_flags(export, "include its calibrator")

    score = command(
        "score", "tools.calibration.scorecard", "Judge the calibration of any model's predictions."
    )
    score.add_argument(
        "file", metavar="FILE", help="a table, an .npz or an .npy file, or a run folder"
    )
    score.add_argument(
        "other", metavar="OTHER", nargs="?", help="a second model, on the same examples"
    )
    score.add_argument("--bins", type=number(int, 1, 1000), default=15, help="(default: 15)")
    _add_reading_flags(score)
    score.add_argument("--calibration", metavar="CAL", help="judge its predictions and decisions")
    add_report_flags(score, "metric")
    score.add_argument("--json", action="store_true", help="print one JSON object")
    score.add_argument(
        "--plot", metavar="PNG", help="draw the reliability diagram (.png, .pdf, .svg)"
    )

    calibrate = command(
        "calibrate",
        "tools.calibration.calibrate_and_apply",
        "Fit a calibrator, prediction sets and a rule for abstaining.",
    )
    _add_calibrate_flags(calibrate)

    apply = command(
        "apply", "tools.calibration.calibrate_and_apply", "Write a file's predictions, calibrated."
    )
    apply.add_argument("calibration", metavar="CAL", help="from `camix calibrate`")
    apply.add_argument("file", metavar="FILE", help="predictions, with or without labels")
    apply.add_argument("--out", required=True, metavar="FILE", help="a .csv or .npz file")
    _add_reading_flags(apply, needs_labels=False)

    adapt = command(
        "adapt",
        "tools.adaptation.adapt",
        "Test whether new inputs have shifted, and adapt to them.",
    )
    _add_adapt_flags(adapt)

    for writer in (predict, export, score, calibrate, apply, adapt):
        add_force_flag(writer)
    for reader in (score, calibrate, apply, adapt):
        add_trust_labels_flag(reader)


def _add_reading_flags(parser: argparse.ArgumentParser, needs_labels: bool = True) -> None:
    add = parser.add_argument
    add("--logits", action="store_true", help="the scores are logits")
    if needs_labels:
        add("--labels", metavar="FILE", help="the true labels, if they are kept apart")
    add("--label-column", default="", metavar="NAME", help="the column or array of true labels")
    if needs_labels:
        add("--weight-column", metavar="NAME", help="that of the examples' weights, or none")
        add(
            "--group-column", metavar="NAME", help="that of their groups, such as patients, or none"
        )


def _add_calibrate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE_OR_RUN", help="labelled predictions, or a run folder")
    add("--out", required=True, metavar="CAL", help="the JSON file to write")
    add(
        "--method",
        default="auto",
        help="auto (default), none, temperature, vector, matrix, isotonic, platt or FILE.py:NAME",
    )
    add("--coverage", type=float, metavar="0.9", help="give sets that hold the label so often")
    add("--sets", default="lac", help="their kind: lac (the default), aps or raps")
    add("--by-class", action="store_true", help="hold that coverage within each class")
    add("--risk", type=float, metavar="0.05", help="abstain, to keep the error rate below this")
    add(
        "--false-alarms",
        type=float,
        default=0.05,
        metavar="0.05",
        help="the fraction of familiar inputs that `predict` may call unfamiliar",
    )
    _add_reading_flags(parser)


def _add_adapt_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN_OR_CAL", help="a run folder, or any model's calibration")
    add("input", metavar="INPUT", help="new inputs for a run; new predictions for a calibration")
    add("--out", metavar="CAL", help="the JSON file to write (default: only report)")
    add("--labels", metavar="FILE", help="the true labels of some of the inputs")
    add("--label-column", default="", metavar="NAME", help="their column or array in that file")
    add("--weight-column", default="", metavar="NAME", help="the predictions' weights, or none")
    add("--group-column", default="", metavar="NAME", help="their groups, as patients, or none")
    add(
        "--shares",
        metavar="cat=0.8,dog=0.1|estimate",
        help="the class priors if you know them, or estimate",
    )
    add_calibration_flags(parser, "for a run, start from this and not from its temperature")
    add("--logits", action="store_true", help="the predictions are logits")
    add("--json", action="store_true", help="print one JSON object")
