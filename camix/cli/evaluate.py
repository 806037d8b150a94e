"""`camix evaluate`."""

import argparse
import json
from typing import Any

from camix.errors import InputError
from camix.report.metric_tables import (
    describe_classes,
    describe_ood,
    describe_result,
    describe_shift,
)
from camix.runs import ood
from camix.runs.folder import RunFolder
from camix.runs.record import Record
from camix.runs.run import RunJob
from camix.runs.shift import evaluate_part, evaluate_shift
from camix.runs.summary import default_class_measures, saved_predictions
from camix.runtime import hosts, process
from camix.tool_table import tool

FREE_KEYS = ("data.dir", "data.corruptions", "data.corruption_limit", "data.ood")
_OF_NEW_DATA = ("data.group_column", "data.weight_column")


def evaluate_command(args: argparse.Namespace) -> None:
    """`camix evaluate`."""
    folder = RunFolder.of_finished_run(args.workdir)
    free = (*FREE_KEYS, *_OF_NEW_DATA) if args.data else FREE_KEYS
    if fixed := sorted(set(args.overrides).difference(free)):
        raise InputError(
            f"{fixed[0]} is fixed by training. Only {', '.join(FREE_KEYS)} can be set."
        )
    _check_flags(args)
    process.configure()
    if "data.ood" in args.overrides:
        with folder.lock():
            ood.evaluate(folder, folder.config(args.overrides))
    if args.data or args.ood or args.calibration or args.adapt:
        found, text = tool("evaluating new data or a calibration")(folder, args)
    else:
        found, text = _under_shift(folder, args) if args.shift else _as_saved(folder)
    if hosts.is_writer():
        print(json.dumps(found) if args.json else text)


def job_for_shift(folder: RunFolder, args: argparse.Namespace) -> RunJob:
    """The run with its data, which must be what it was trained on."""
    job = RunJob(folder.config(args.overrides), folder)
    if not (args.reuse or Record.of(folder).data.is_same_data(job.dataset.info)):
        raise InputError(
            f"The data has changed since {folder.path} was trained, so its test split may hold "
            "training examples. Restore it, or train again with --rerun; or add --reuse."
        )
    return job


def _under_shift(folder: RunFolder, args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    job = job_for_shift(folder, args)
    if args.split != "test" or args.limit:
        found = evaluate_part(folder, job.config, job.dataset, args.split, args.limit)
    else:
        evaluate_shift([folder], job.config, job.dataset)
        found = folder.read("shift.json")
    return found, describe_shift(found, folder.read("result.json")["test"]["n"])


def _as_saved(folder: RunFolder) -> tuple[dict[str, Any], str]:
    result, sets = folder.read("result.json"), ood.saved(folder)
    classes = default_class_measures(saved_predictions(folder, "test"), result)
    found = result | {"test": result["test"] | classes} | ({"strangers": sets} if sets else {})
    texts = describe_result(result), describe_classes(classes, ", on test"), *describe_ood(sets)
    return found, "\n\n".join(texts)


def _check_flags(args: argparse.Namespace) -> None:
    is_part = args.split != "test" or args.limit
    for is_wrong, message in [
        (
            args.shift and (args.data or args.ood),
            "--shift corrupts the run's own test split. Run it without --data or --ood.",
        ),
        (
            is_part and not args.shift,
            "--split and --limit choose the images that --shift corrupts. Add --shift.",
        ),
        (args.adapt and not (args.shift or args.data), "--adapt needs --shift or --data."),
        (
            args.ood and (args.adapt or args.calibration),
            "--ood judges the run's own scores. Run it without --adapt or --calibration.",
        ),
        (
            args.calibration and args.shift and not args.adapt,
            "--shift judges the run's own temperature. Leave out --calibration, or add --adapt.",
        ),
        (
            args.scaled is not None and (args.shift or not args.calibration),
            "--scaled says what a --calibration was fitted to, and does not go with --shift.",
        ),
    ]:
        if is_wrong:
            raise InputError(message)
