"""The commands `train`, `combine`, `distill`, `preview` and `export`.

`camix evaluate`.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from camix.cli.startup import start
from camix.errors import InputError
from camix.files import OutputFiles, format_of
from camix.report.run import (
    describe_classes,
    describe_ood,
    describe_result,
    describe_shift,
)
from camix.runs import inspection, ood, record
from camix.runs.combine import combine
from camix.runs.config import load_config, refuse_unused, unused_options
from camix.runs.folder import RunFolder
from camix.runs.load import load_model
from camix.runs.ood import saved
from camix.runs.run import RunJob, train
from camix.runs.shift import evaluate_part, evaluate_shift
from camix.runs.teacher import student_config
from camix.runtime import hosts, process
from camix.runtime.progress import say
from camix.tools import export
from camix.tools.adaptation.adapt import try_adapting
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.of_run import saved_predictions
from camix.tools.predict import new_data
from camix.tools.predict.classifier import load
from camix.tools.predict.new_data import FREE_KEYS
from camix.trainer import Trainer


def train_command(args: argparse.Namespace) -> None:
    """`camix train`."""
    config = _config(args)
    start(args)
    if args.profile:
        shares = inspection.profile_steps(_trainer(config), Path(args.profile))
        lines = (f"{share:6.1%}  {name}" for name, share in shares.items())
        say("\n".join([f"Wrote a trace to {args.profile}. A step's time goes to:", *lines]))
    _train(config, args)


def combine_command(args: argparse.Namespace) -> None:
    """`camix combine`."""
    process.configure()
    print(describe_result(combine(args.runs, args.workdir, args.rerun)))


def distill_command(args: argparse.Namespace) -> None:
    """`camix distill`."""
    process.configure()
    config = student_config(RunFolder.of_finished_run(args.teacher), args.config, args.overrides)
    refuse_unused(unused_options(config), args.overrides)
    start(args)
    _train(config, args)


def _train(config: Any, args: argparse.Namespace) -> None:
    result = train(config, args.workdir, args.rerun, reuse=args.reuse)
    if hosts.is_writer():
        ood = describe_ood(saved(RunFolder(args.workdir)))
        print("\n\n".join([describe_result(result), *ood]))


def preview_command(args: argparse.Namespace) -> None:
    """`camix preview`."""
    format_of("--out", args.out, "png")
    outputs = OutputFiles("preview", args.force)
    outputs.check(args.out)
    outputs.write(args.out, inspection.picture_of_batch(_trainer(_config(args))))
    say(f"Wrote {args.out}")


def _config(args: argparse.Namespace) -> Any:
    process.configure()  # Before the user's files run: they may import what starts threads.
    config = load_config(args.config, args.overrides)
    refuse_unused(unused_options(config), args.overrides)
    return config


def _trainer(config: Any) -> Trainer:
    with tempfile.TemporaryDirectory() as empty:
        return inspection.trainer_of(RunJob(config, RunFolder(empty)))


def export_command(args: argparse.Namespace) -> None:
    """`camix export`."""
    outputs = OutputFiles("export", args.force)
    outputs.check(args.out, args.calibration)
    export.check_can_export()
    calibration = Calibration.load(args.calibration) if args.calibration else None
    content = export.to_onnx(load(args.workdir), calibration, args.scaled)
    outputs.write(args.out, content)
    say(f"Wrote {args.out} ({len(content) / 1e6:,.1f} MB)")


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
            ood.evaluate(folder, folder.config(args.overrides))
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
        sets = ood.saved(folder)
        found |= {"strangers": sets} if sets else {}
        parts = describe_result(result), describe_classes(each, ", on test")
        text = "\n\n".join([*parts, *describe_ood(sets)])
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
