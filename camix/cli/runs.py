"""The commands on one run: `train`, `combine`, `distill`, `preview` and `evaluate`."""

import argparse
import json
import signal
import tempfile
from pathlib import Path
from typing import Any

from camix.cli import stop_at_once
from camix.errors import InputError
from camix.files import OutputFiles, format_of
from camix.report.metric_tables import (
    describe_classes,
    describe_ood,
    describe_result,
    describe_shift,
)
from camix.runs import inspection, ood
from camix.runs.config import refuse_unused, resolve, unused_options
from camix.runs.folder import RunFolder
from camix.runs.from_runs import combine, student_config
from camix.runs.identity import Config
from camix.runs.network import NeuralNetwork
from camix.runs.ood import saved
from camix.runs.record import Record
from camix.runs.run import RunJob, train
from camix.runs.shift import evaluate_part, evaluate_shift
from camix.runs.summary import default_class_measures, saved_predictions
from camix.runtime import hosts, process
from camix.runtime.progress import say
from camix.tool_table import tool
from camix.trainer import Trainer

FREE_KEYS = ("data.dir", "data.corruptions", "data.corruption_limit", "data.ood")
_OF_NEW_DATA = ("data.group_column", "data.weight_column")


def train_command(args: argparse.Namespace) -> None:
    """`camix train`."""
    config = _config(args)
    start(args)
    if args.profile:
        fractions = inspection.profile_steps(_trainer(config), Path(args.profile))
        lines = (f"{fraction:6.1%}  {name}" for name, fraction in fractions.items())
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


def _train(config: Config, args: argparse.Namespace) -> None:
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


def _config(args: argparse.Namespace) -> Config:
    process.configure()  # Before the user's files run: they may import what starts threads.
    config = resolve(args.config, args.overrides)
    refuse_unused(unused_options(config), args.overrides)
    return config


def _trainer(config: Config) -> Trainer:
    with tempfile.TemporaryDirectory() as empty:
        job = RunJob(config, RunFolder(empty))
        if not isinstance(job.learner, NeuralNetwork):
            raise InputError("This model is no neural network, so it has no steps to look into.")
        return Trainer(job.learner.recipe, job.dataset, config.seed)


def start(args: argparse.Namespace) -> None:
    """Prepares for Ray, or joins the other hosts, if the flags ask."""
    placement = args.coordinator, args.num_processes, args.process_id
    is_distributed = args.distributed or placement != (None,) * 3
    if getattr(args, "jobs", 1) > 1 and (is_distributed or args.ray):
        raise InputError(
            "--jobs divides this one host. Leave out --ray and the flags for several hosts."
        )
    if getattr(args, "ray", None):
        if is_distributed:
            raise InputError(
                "--ray gives each run one process. Leave out the flags for several hosts."
            )
        if signal.getsignal(signal.SIGINT) is stop_at_once:  # Ray must be shut down in order.
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if None not in placement[1:] and args.process_id >= args.num_processes:
        raise InputError("--process-id counts from 0, so it must be below --num-processes.")
    if is_distributed:
        hosts.join(*placement, args.peer_wait)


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
