"""The commands `train`, `combine`, `distill`, `preview` and `export`."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from camix.cli.startup import start
from camix.evaluation import export
from camix.outputs import Outputs, format_of
from camix.posthoc.calibration import Calibration
from camix.report.run import describe_result, describe_strangers
from camix.runs import inspection, strangers
from camix.runs.combine import combine
from camix.runs.config import load_config, refuse_unused, unused_options
from camix.runs.folder import RunFolder
from camix.runs.load import load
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


def _train(config: Any, args: argparse.Namespace) -> None:
    result = train(config, args.workdir, args.rerun, reuse=args.reuse)
    if hosts.is_writer():
        ood = describe_strangers(strangers.saved(RunFolder(args.workdir)))
        print("\n\n".join([describe_result(result), *ood]))


def preview_command(args: argparse.Namespace) -> None:
    """`camix preview`."""
    format_of("--out", args.out, "png")
    outputs = Outputs("preview", args.force)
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
    outputs = Outputs("export", args.force)
    outputs.check(args.out, args.calibration)
    export.check_can_export()
    calibration = Calibration.load(args.calibration) if args.calibration else None
    content = export.to_onnx(load(args.workdir), calibration, args.scaled)
    outputs.write(args.out, content)
    say(f"Wrote {args.out} ({len(content) / 1e6:,.1f} MB)")
