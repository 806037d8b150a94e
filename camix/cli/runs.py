"""The commands `train`, `combine`, `distill` and `preview`."""

import argparse
import tempfile
from pathlib import Path

from camix.cli.startup import start
from camix.files import OutputFiles, format_of
from camix.report.tables import (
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
