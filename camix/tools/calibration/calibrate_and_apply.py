"""`camix calibrate`, which writes a calibration file, and `camix apply`, which uses one."""

import argparse
import dataclasses
import io
import sys
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from camix import plugins
from camix.files import OutputFiles, as_path, format_of
from camix.metrics import Predictions
from camix.metrics.intervals import share_interval
from camix.metrics.metric import METRICS, class_measures
from camix.metrics.predictions import Origin
from camix.posthoc import Temperature
from camix.posthoc.calibrator import FEWEST_EXAMPLES
from camix.report.formats import Table, inert, printable, to_csv
from camix.report.metric_tables import describe_classes
from camix.tools.calibration import fitting
from camix.tools.calibration.calibration import (
    ORIGIN_COLUMN,
    Calibration,
    Decisions,
    decision_columns,
    decision_measures,
)
from camix.tools.calibration.from_arrays import listed, with_sampling
from camix.tools.calibration.guarantees import CERTAINTY
from camix.tools.calibration.rare_classes import unwrapped
from camix.tools.calibration.shift_test import sample_of
from camix.tools.files.columns import Columns, role_of
from camix.tools.files.prediction_files import other_columns, read, read_unlabelled

Named = list[tuple[str, Any]]  # Not a dict, since a table may have several columns without a name.
_VALUES_PER_CHUNK = 2**18


def calibrate_command(args: argparse.Namespace) -> None:
    """`camix calibrate`."""
    outputs = OutputFiles("calibrate", args.force)
    outputs.check(args.out, args.file, args.labels)
    options: Any = {x.name: getattr(args, x.name) for x in dataclasses.fields(fitting.Request)}
    request = fitting.Request(**options | {"method": plugins.chosen(args.method, {})})
    if as_path(args.file).is_dir():
        from camix.runs.folder import RunFolder  # These are slow to import.
        from camix.runs.summary import saved_predictions
        from camix.tools.calibration.from_run import calibrate_run, prepare_ood_flags

        folder = RunFolder.of_finished_run(args.file)
        calibration, source = calibrate_run(folder, request)
        test = saved_predictions(folder, "test")
        text = _describe(calibration, test, calibration.calibrated(test), "the test split", source)
        text += prepare_ood_flags(folder, request.false_alarms)
    else:
        predictions, _ = read(args.file, args)
        calibration = fitting.fit(predictions, request)
        pair = fitting.before_and_after(predictions, request, calibration)
        where = "the other half" if request.has_guarantee else "cross-validation"
        text = _describe(calibration, *pair, where, source=where)
    outputs.write(args.out, f"{calibration.to_json()}\n".encode())
    print(text)
    print(f"Wrote {args.out}", file=sys.stderr)


def _describe(
    calibration: Calibration, before: Predictions, after: Predictions, where: str, source: str
) -> str:
    """A table of unseen examples, which are from `where`; the guarantees' are from `source`."""
    proper = ["nll", "brier"] if after.scores is not None else []
    metrics = [METRICS[name] for name in ("accuracy", *proper, "ece", "confidence_gap", "aurc")]

    def cells(predictions: Predictions) -> list[str]:
        forms = (("+" if m.signed else "") + (".2%" if m.percent else ".4f") for m in metrics)
        _, low, high = share_interval(predictions, predictions.right)
        values = [format(m(predictions), form) for m, form in zip(metrics, forms, strict=True)]
        return [*values, f"{low:.1%} to {high:.1%}"]

    calibrator, skipped = unwrapped(calibration.calibrator)
    name, count = plugins.plain_name(calibration.method), calibration.examples
    value = f" {calibrator.temperature:.3f}" if isinstance(calibrator, Temperature) else ""
    method = f"Method: {name}{value}, fitted on {count:,} examples."
    if name == "none":
        method = f"Method: none, on {count:,} examples. It changes nothing."
    header = ["", *(metric.heading for metric in metrics), "Accuracy's 95% interval"]
    title = f"On examples that the calibrator did not see ({where}, n={len(after):,})"
    table = Table("", title, header, [["Before", *cells(before)], ["After", *cells(after)]])
    found = class_measures(after) | decision_measures(calibration, after)
    lines = [method, "", table.text(), "", describe_classes(found, ", after"), ""]
    if skipped:
        names = listed([printable(calibration.class_names[index]) for index in skipped], 20)
        lines.append(
            f"Too few examples are of these classes, so they keep their probabilities: {names}."
        )
    is_check = where != source  # On the examples that set a threshold, it cannot fail.
    if sets := calibration.sets:
        check = f", and {found['coverage']:.1%} hold it" if is_check else ""
        lines.append(
            f"Sets ({sets.score.upper()}, fitted on {source}) hold the label with probability "
            f"{sets.coverage:g} or more{' in each class' if sets.by_class else ''}. Here their "
            f"mean size is {found['set_size']:.2f}{check}."
        )
    if (rule := calibration.abstention) and rule.threshold is not None:
        check = f", and {found['risk']:.1%} of those are wrong" if is_check else ""
        lines.append(
            f"It abstains below a confidence of {rule.threshold:.4f} (fitted on {source}). With "
            f"probability {CERTAINTY:g}, at most {100 * rule.risk:g}% of the rest are wrong. Here "
            f"it accepts {found['accepted']:.1%}{check}."
        )
    if count < FEWEST_EXAMPLES and name != "none":
        lines.append(
            f"A calibrator of under {FEWEST_EXAMPLES} examples is rough, and can raise ECE."
        )
    return "\n".join(lines).rstrip()


def apply_command(args: argparse.Namespace) -> None:
    """`camix apply`. It writes the decisions beside whatever else the user's file held."""
    outputs = OutputFiles("apply", args.force)
    outputs.check(args.out, args.file, args.calibration)
    encode = {"csv": _as_csv, "npz": _as_npz}[format_of("--out", args.out, "csv", "npz")]
    calibration = Calibration.load(args.calibration)
    named = Columns(args.label_column)
    predictions, reading = read_unlabelled(
        args.file, calibration, args.logits, named, trust_labels=args.trust_labels, only_warns=True
    )
    origin = calibration.origin_after(predictions.origin)
    found = calibration.decide(calibration.calibrated(predictions))
    sample = sample_of(with_sampling(predictions, reading.extras.weights, None))
    calibration.warn_if_shifted(calibration.calibrated(sample))
    del predictions
    theirs = [  # camix's own note of what made the file is replaced by the new one.
        (name, values)
        for name, values in other_columns(reading)
        if not (name == ORIGIN_COLUMN and Origin.parse(str(values.flat[0])))
    ]
    outputs.write(args.out, encode(theirs, found, calibration.class_names, origin))
    print(f"Wrote {len(found.confidence):,} predictions to {args.out}", file=sys.stderr)


def _as_csv(theirs: Named, found: Decisions, class_names: Sequence[str], origin: Origin) -> bytes:
    """The user's columns of one value a row, then ours. Probabilities get seven digits."""
    ours = {"pred_label": np.array(found.class_name, object), "confidence": found.confidence}
    ours |= decision_columns(found, class_names)
    if found.probs is not None:
        ours |= {f"prob_{name}": x for name, x in zip(class_names, found.probs.T, strict=True)}
    ours[ORIGIN_COLUMN] = np.array([str(origin)], object).repeat(len(found.confidence))
    ours = {inert(name): _inert(x) if x.dtype.kind == "O" else x for name, x in ours.items()}
    columns = []
    for name, x in theirs:
        if x.shape not in (found.confidence.shape, (*found.confidence.shape, 1)):
            warnings.warn(f"{name} is no column, so only an .npz can keep it.", stacklevel=1)
        elif x.dtype.kind == "O":  # A table's cells stay as the user wrote them.
            columns.append((name, x))
        else:  # As text, so that a number keeps all its digits.
            columns.append((inert(name), _inert(x.ravel().astype(str))))
    names, arrays = zip(*_joined(columns, ours), strict=True)
    return to_csv(names, _rows(arrays), escapes=False)


def _as_npz(theirs: Named, found: Decisions, class_names: Sequence[str], origin: Origin) -> bytes:
    """The user's arrays, then ours."""
    ours = {"pred_label": np.array(found.class_name), "confidence": found.confidence}
    if found.probs is not None:
        ours |= {"probs": found.probs, "class_names": np.array(class_names)}
    decisions = {"prediction_set": found.sets, "abstain": found.abstain}
    ours |= {name: x for name, x in decisions.items() if x is not None}
    ours[ORIGIN_COLUMN] = np.array(str(origin))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:  # `np.savez` would take a "file" for its own.
        for name, x in _joined([(name or "index", x) for name, x in theirs], ours):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, x.astype(str) if x.dtype.kind == "O" else x)
    return file.getvalue()


def _joined(theirs: Named, ours: dict[str, Any]) -> Named:
    """The model's own predictions are kept, under names that no reader takes for the new ones."""
    taken = {*ours, *(name for name, _ in theirs)}

    def name_for(name: str) -> str:
        if name in ours or role_of(name) in ("prediction", "confidence", "probability", "logit"):
            while name in taken:
                name = f"uncalibrated_{name}"
        return name

    return [*((name_for(name), values) for name, values in theirs), *ours.items()]


def _rows(columns: Sequence[np.ndarray]) -> Iterator[tuple[Any, ...]]:
    """A few at a time, since a cell as a Python object takes many times its bytes."""
    step = max(_VALUES_PER_CHUNK // len(columns), 1)
    for start in range(0, len(columns[0]), step):
        parts = (column[start : start + step] for column in columns)
        cells = (
            map("%.7g".__mod__, x.tolist()) if x.dtype.kind == "f" else x.tolist() for x in parts
        )
        yield from zip(*cells, strict=True)


def _inert(texts: np.ndarray) -> np.ndarray:
    """The `texts`, escaped so that a spreadsheet runs none of them as a formula."""
    codes, distinct = pd.factorize(texts.astype(object))
    return np.array([*map(inert, distinct)], object)[codes]
