"""The commands `train`, `combine`, `distill` and `preview`."""

import argparse
import signal
import tempfile
from pathlib import Path

from camix.cli import stop_at_once
from camix.errors import InputError
from camix.files import OutputFiles, format_of
from camix.report.metric_tables import (
    describe_ood,
    describe_result,
)
from camix.runs import inspection
from camix.runs.combine import combine
from camix.runs.config import refuse_unused, resolve, unused_options
from camix.runs.folder import RunFolder
from camix.runs.identity import Config
from camix.runs.ood import saved
from camix.runs.run import RunJob, train
from camix.runs.teacher import student_config
from camix.runtime import hosts, process
from camix.runtime.progress import say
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
        return inspection.trainer_of(RunJob(config, RunFolder(empty)))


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
