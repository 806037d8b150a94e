"""`camix evaluate`."""

import argparse
import json

from camix.cli import new_data
from camix.cli.new_data import FREE_KEYS
from camix.errors import InputError
from camix.posthoc.calibration import Calibration
from camix.report.classes import describe_classes
from camix.report.run import (
    describe_result,
    describe_shift,
    describe_strangers,
)
from camix.runs import record, strangers
from camix.runs.adapt import try_adapting
from camix.runs.calibrate import saved_predictions
from camix.runs.folder import RunFolder
from camix.runs.load import load_model
from camix.runs.run import RunJob
from camix.runs.shift import evaluate_part, evaluate_shift
from camix.runtime import hosts, process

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
    calibration = Calibration.load(args.calibration) if args.calibration else None
    found = result = folder.read("result.json")
    if args.shift or args.data or args.ood or calibration or "data.ood" in args.overrides:
        process.configure()
    if "data.ood" in args.overrides:
        with folder.lock():
            strangers.evaluate(folder, folder.config(args.overrides))
    if args.shift:
        run = RunJob(folder.config(args.overrides), folder)
        if not (args.reuse or record.data_of(folder).is_same_data(run.dataset.info)):
            raise InputError(
                f"The data has changed since {folder.path} was trained, so its test split may hold "
                "training examples. Restore it, or train again with --rerun; or add --reuse."
            )
        if args.adapt:
            found = try_adapting(
                folder, run.config, run.dataset, args.split, args.limit, calibration
            )
            where = f"the {args.split} split, and {found['source']} corruptions of it"
            text = new_data.describe_trials(found["trials"], where)
        else:
            if args.split != "test" or args.limit:
                found = evaluate_part(folder, run.config, run.dataset, args.split, args.limit)
            else:
                evaluate_shift([folder], run.config, run.dataset)
                found = folder.read("shift.json")
            text = describe_shift(found, result["test"]["n"])
    elif args.adapt:
        found, text = new_data.with_adaptation(folder, calibration, args)
    elif calibration:
        found, text = new_data.with_calibration(folder, calibration, args)
    elif args.data or args.ood:
        found, text = new_data.as_it_is(folder, load_model(folder), args)
    else:
        each = new_data.default_class_measures(saved_predictions(folder, "test"), result)
        found = result | {"test": result["test"] | each}
        sets = strangers.saved(folder)
        found |= {"strangers": sets} if sets else {}
        parts = describe_result(result), describe_classes(each, ", on test")
        text = "\n\n".join([*parts, *describe_strangers(sets)])
    if hosts.is_writer():
        print(json.dumps(found) if args.json else text)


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
