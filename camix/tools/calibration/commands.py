"""The commands that turn a score into a decision: `calibrate` and `apply`.

What `camix calibrate` says of its result.
"""

import argparse
import dataclasses
import sys
import warnings
from typing import Any

from camix import plugins
from camix.errors import InputError
from camix.files import OutputFiles, as_path, format_of
from camix.metrics import Predictions
from camix.metrics.intervals import share_interval
from camix.metrics.metric import METRICS
from camix.metrics.predictions import Origin
from camix.metrics.reliability import class_measures
from camix.plugins.sources import UntrustedCode
from camix.posthoc import Temperature
from camix.posthoc.temperature import FEWEST_EXAMPLES
from camix.report.formats import Table, printable
from camix.report.run import describe_classes
from camix.tools.calibration import fitting
from camix.tools.calibration.arrays import with_sampling
from camix.tools.calibration.calibration import Calibration, warning_about
from camix.tools.calibration.guarantees import CERTAINTY, ood_threshold
from camix.tools.calibration.rare_classes import SkipRareClasses
from camix.tools.calibration.scorecard import decision_measures
from camix.tools.calibration.shift_test import sample_of
from camix.tools.files.columns import Columns
from camix.tools.files.given import read, read_unlabelled
from camix.tools.files.predictions import other_columns
from camix.tools.predict import output


def calibrate_command(args: argparse.Namespace) -> None:
    """`camix calibrate`."""
    outputs = OutputFiles("calibrate", args.force)
    outputs.check(args.out, args.file, args.labels)
    options: Any = {
        field.name: getattr(args, field.name) for field in dataclasses.fields(fitting.Request)
    }
    request = fitting.Request(**options | {"method": plugins.chosen(args.method, {})})
    if as_path(args.file).is_dir():
        calibration, summary = _calibrate_run(args.file, request)
    else:
        predictions, _ = read(args.file, args)
        calibration = fitting.fit(predictions, request)
        pair = fitting.before_and_after(predictions, request, calibration)
        where = "the other half" if request.has_guarantee else "cross-validation"
        summary = describe(calibration, *pair, where, source=where)
    outputs.write(args.out, f"{calibration.to_json()}\n".encode())
    print(summary)
    print(f"Wrote {args.out}", file=sys.stderr)


def _calibrate_run(workdir: str, request: fitting.Request) -> tuple[Calibration, str]:
    from camix.runs.folder import RunFolder
    from camix.runs.load import load_model
    from camix.runs.ood import familiar_of
    from camix.tools.calibration import of_run  # Slow to import.

    folder = RunFolder.of_finished_run(workdir)
    calibration, source = of_run.calibrate_run(folder, request)
    test: Predictions = of_run.saved_predictions(folder, "test")
    summary = describe(calibration, test, calibration.calibrated(test), "the test split", source)
    if not folder.checkpoints.folders():
        return calibration, summary
    try:
        ood_threshold(familiar_of(folder, load_model(folder)).validation, request.false_alarms)
    except UntrustedCode:
        raise
    except InputError as error:
        warnings.warn(f"{error} So `predict` cannot flag unfamiliar inputs.", stacklevel=1)
        return calibration, summary
    return calibration, (
        f"{summary}\n`predict` flags inputs that are unlike the training data, with false alarms "
        f"on at most {100 * request.false_alarms:g}% of familiar ones."
    )


def apply_command(args: argparse.Namespace) -> None:
    """`camix apply`."""
    outputs = OutputFiles("apply", args.force)
    outputs.check(args.out, args.file, args.calibration)
    writers = {"csv": output.as_csv, "npz": output.as_npz}
    write = writers[format_of("--out", args.out, *writers)]
    calibration = Calibration.load(args.calibration)
    named = Columns(args.label_column)
    predictions, reading = read_unlabelled(
        args.file, calibration, args.logits, named, trust_labels=args.trust_labels, only_warns=True
    )
    origin = Origin(predictions.origin.model or calibration.origin.model, calibration.digest)
    found = calibration.decide(calibration.calibrated(predictions))
    predictions = with_sampling(predictions, reading.extras.get("weights"), None)
    sample, reference = calibration.calibrated(sample_of(predictions)), calibration.reference
    if reference and reference.compare(sample, calibration.class_names).shifted:
        warnings.warn(warning_about(calibration), stacklevel=1)
    del predictions
    content = write(other_columns(reading), found, calibration.class_names, origin)
    outputs.write(args.out, content)
    print(f"Wrote {len(found.confidence):,} predictions to {args.out}", file=sys.stderr)


def describe(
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

    header = ["", *(metric.heading for metric in metrics), "Accuracy's 95% interval"]
    title = f"On examples that the calibrator did not see ({where}, n={len(after):,})"
    table = Table("", title, header, [["Before", *cells(before)], ["After", *cells(after)]])
    found = class_measures(after) | decision_measures(calibration, after)
    lines = [_method(calibration), "", table.text(), "", describe_classes(found, ", after"), ""]
    if spared := calibration.spared:
        listed = ", ".join([*map(printable, spared[:20]), *(["..."] if len(spared) > 20 else [])])
        lines.append(
            f"Too few examples are of these classes, so they keep their probabilities: {listed}."
        )
    is_check = where != source  # On the examples that set a threshold, it cannot fail.
    if sets := calibration.sets:
        lines.append(
            f"Sets ({sets.score.upper()}, fitted on {source}) hold the label with probability "
            f"{sets.coverage:g} or more{' in each class' if sets.by_class else ''}. Here their "
            f"mean size is {found['set_size']:.2f}"
            + (f", and {found['coverage']:.1%} hold it" if is_check else "")
            + "."
        )
    if (rule := calibration.abstention) and rule.threshold is not None:
        lines.append(
            f"It abstains below a confidence of {rule.threshold:.4f} (fitted on {source}). With "
            f"probability {CERTAINTY:g}, at most {100 * rule.risk:g}% of the rest are wrong. Here "
            f"it accepts {found['accepted']:.1%}"
            + (f", and {found['risk']:.1%} of those are wrong" if is_check else "")
            + "."
        )
    if calibration.examples < FEWEST_EXAMPLES and calibration.method != "none":
        lines.append(
            f"A calibrator of under {FEWEST_EXAMPLES} examples is rough, and can raise ECE."
        )
    return "\n".join(lines).rstrip()


def _method(calibration: Calibration) -> str:
    fitted, name = calibration.calibrator, plugins.plain_name(calibration.method)
    fitted = fitted.inner if isinstance(fitted, SkipRareClasses) else fitted
    if name == "none":
        return f"Method: none, on {calibration.examples:,} examples. It changes nothing."
    value = f" {fitted.temperature:.3f}" if isinstance(fitted, Temperature) else ""
    return f"Method: {name}{value}, fitted on {calibration.examples:,} examples."
