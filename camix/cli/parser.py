"""The commands and their flags."""

import argparse
import math
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import camix
from camix.errors import InputError, unknown
from camix.tool_table import has_tools, tool

_OVERRIDE = "--config."
_OVERRIDES_HELP = "Set any config key with --config.KEY=VALUE, as in --config.train.epochs=5."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The flags, with each `--config.KEY=VALUE` in the dictionary `overrides`."""
    overrides, rest, words = {}, [], iter(argv)
    for word in words:
        if word.startswith(_OVERRIDE):
            key, has_value, value = word.removeprefix(_OVERRIDE).partition("=")
            overrides[key] = value if has_value else next(words, "--")
            if not has_value and overrides[key].startswith("--"):
                raise InputError(f"{word} needs a value, as in {word}=VALUE.")
        else:
            rest.append(word)
    parser, commands = _build(rest[0] if rest else "")
    if rest and not rest[0].startswith("-") and rest[0] not in commands:
        lacking = "" if has_tools() else " The others need camix/tools/, which this copy lacks."
        raise InputError(f"{unknown('command', rest[0], commands)}{lacking}")
    if not rest or rest[0] not in commands:
        parser.parse_args(rest[:1] or ["--help"])  # --help and --version end the process.
    command, args = commands[rest[0]], argparse.Namespace(command=rest[0])
    args, strays = command.parse_known_intermixed_args(rest[1:], args)
    if strays:
        flags = [word.strip("[]") for word in command.format_usage().split() if "--" in word]
        raise unknown(f"argument of camix {args.command}:", strays[0].partition("=")[0], flags)
    if overrides and not command.epilog:
        raise InputError(f"camix {args.command} takes no --config.KEY flags.")
    args.overrides, args.command_line = overrides, shlex.join(["camix", *argv])
    return args


def number(kind: type, lowest: float, highest: float = math.inf) -> Callable[[str], Any]:
    """The type of a flag that takes an int or a float in this range."""

    def parsed(text: str) -> Any:
        if not lowest <= kind(text) <= highest:
            limit = f"from {lowest} to {highest}" if highest < math.inf else f"at least {lowest}"
            raise argparse.ArgumentTypeError(f"must be {limit}")
        return kind(text)

    return parsed


def _task(text: str) -> tuple[int, int]:
    """Task N is task 0, so that an array of jobs can count from 0 or from 1."""
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(count) >= max(int(index), 1)):
        raise argparse.ArgumentTypeError("must be I/N, with I from 0 to N − 1 or from 1 to N")
    return int(index) % int(count), int(count)


def _build(wanted: str) -> tuple[_Parser, dict[str, _Parser]]:
    """The parser and its commands. Those of the tools are left out if the core has the `wanted`."""
    parser = _Parser(prog="camix", description="Calibrated ensembles in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"camix {camix.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str, epilog: str | None = None) -> Any:
        sub = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        sub.set_defaults(handler=f"camix.{module}:{name}_command")
        sub.add_argument(
            "--trust-code",
            action="store_true",
            help="run the Python that a run, a calibration or a JSON config names",
        )
        return sub

    train = command(
        "train", "cli.runs", "Train one model. Repeat the command to resume.", _OVERRIDES_HELP
    )
    _add_training_flags(train, default_config="digits", default_workdir=None)
    train.add_argument("--profile", metavar="DIR", help="first trace a few steps, into this folder")

    combine = command("combine", "cli.runs", "Make finished runs into one ensemble.")
    combine.add_argument("runs", metavar="RUN", nargs="+")
    combine.add_argument("--workdir", required=True, metavar="DIR", help="where the new run goes")
    combine.add_argument("--rerun", action="store_true", help="replace an earlier combination")

    distill = command(
        "distill",
        "cli.runs",
        "Train one network to predict as a finished run does.",
        _OVERRIDES_HELP,
    )
    distill.add_argument("teacher", metavar="RUN")
    _add_training_flags(distill, default_config=None, default_workdir=None)

    preview = command("preview", "cli.runs", "Draw a batch as the members see it.", _OVERRIDES_HELP)
    preview.add_argument("--config", default="digits", metavar="NAME_OR_FILE")
    preview.add_argument("--out", required=True, metavar="PNG")

    evaluate = command(
        "evaluate",
        "cli.runs",
        "Show a finished run's metrics, on its own data or on new.",
        "For --shift, you may set --config.data.dir=DIR and --config.data.corruptions=generated. "
        "For --data, --config.data.group_column=NAME and --config.data.weight_column=none. "
        "--config.data.ood=A,B saves the run's figures on those OOD sets.",
    )
    evaluate.add_argument("workdir", metavar="DIR")
    evaluate.add_argument(
        "--shift", action="store_true", help="on 15 corruptions at five severities"
    )
    evaluate.add_argument(
        "--split",
        choices=["test", "holdout", "validation"],
        default="test",
        help="the images that --shift corrupts (default: test)",
    )
    evaluate.add_argument(
        "--limit", type=number(int, 1), metavar="N", help="for --shift, so many images in each set"
    )
    evaluate.add_argument("--data", metavar="PATH", help="on these labelled images or arrays")
    evaluate.add_argument(
        "--ood", metavar="PATH_OR_NAME", help="how well it tells these inputs from familiar ones"
    )
    evaluate.add_argument(
        "--reuse", action="store_true", help="for --shift, go on although the data has changed"
    )
    evaluate.add_argument(
        "--adapt", action="store_true", help="with --shift or --data, try `camix adapt` on each set"
    )
    add_calibration_flags(evaluate, "judge the calibrated predictions and their decisions")
    add_trust_labels_flag(evaluate)
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    reproduce = command(
        "reproduce", "cli.experiments", "Run an experiment and write its report.", _OVERRIDES_HELP
    )
    reproduce.add_argument(
        "experiment", metavar="EXPERIMENT", help="a name from `camix list`, or a .py file"
    )
    _add_grid_flags(reproduce)
    add_report_flags(reproduce, "metric", "calibrator", "figure")

    sweep = command(
        "sweep",
        "cli.experiments",
        "Search a grid of settings, ranked on data.holdout.",
        _OVERRIDES_HELP,
    )
    sweep.add_argument(
        "--grid",
        nargs="+",
        action="extend",
        required=True,
        metavar="KEY=A,B",
        help="the values to try",
    )
    sweep.add_argument(
        "--metric",
        default="nll",
        help="to rank by: a built-in one, such as ece, or FILE.py:NAME (default: nll)",
    )
    _add_grid_flags(sweep)

    report = command(
        "report", "cli.experiments", "Rebuild tables, figures and report.html from run folders."
    )
    report.add_argument("workdirs", metavar="DIR", nargs="+", help="several are joined")
    for compares in (reproduce, report):
        compares.add_argument(
            "--compare",
            nargs="?",
            const="leaderboard",
            default="",
            metavar="CSV",
            help="rank your rows among the published leaderboard's, or those of a results.csv",
        )
    _add_baseline_flag(report)
    add = report.add_argument_group("for a paper").add_argument
    add("--rows", default="", metavar="PATTERN", help="show the rows whose labels match this regex")
    add("--columns", default="", metavar="A,B", help="show these columns, in this order")
    add(
        "--rename",
        dest="renames",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="replace these words in labels and headings; it can be repeated",
    )
    add("--width", type=number(float, 2, 20), metavar="INCHES", help="of every figure")
    add_report_flags(report, "metric", "calibrator", "figure")

    for writer in (preview, reproduce, sweep, report):
        add_force_flag(writer)
    listing = commands.add_parser("list", help="List the configs and experiments.")
    listing.set_defaults(handler="camix.cli:list_command", trust_code=False)
    if wanted not in commands.choices and has_tools():
        tool("further commands")(command)
    return parser, commands.choices


def add_force_flag(parser: argparse.ArgumentParser) -> None:
    """For a command that writes files."""
    parser.add_argument(
        "--force", action="store_true", help="replace a file that this command did not write"
    )


def add_trust_labels_flag(parser: argparse.ArgumentParser) -> None:
    """For a command in which labels meet predictions."""
    parser.add_argument(
        "--trust-labels",
        action="store_true",
        help="go on although the labels or classes do not seem to belong to the predictions",
    )


def add_calibration_flags(parser: argparse.ArgumentParser, use: str) -> None:
    """For a command that can take a run's probabilities through a calibration, for this `use`."""
    parser.add_argument("--calibration", metavar="CAL", help=f"from `calibrate` or `adapt`: {use}")
    parser.add_argument(
        "--scaled",
        action=argparse.BooleanOptionalAction,
        help="apply the run's temperature (default: wherever validation supports it)",
    )


def _add_training_flags(
    parser: argparse.ArgumentParser, default_config: str | None, default_workdir: str | None
) -> None:
    add = parser.add_argument
    add(
        "--config",
        default=default_config,
        metavar="NAME_OR_FILE",
        help="from `camix list`, or a .py or .json file",
    )
    add(
        "--workdir",
        required=not default_workdir,
        default=default_workdir,
        metavar="DIR",
        help="where results go" + (f" (default: {default_workdir})" if default_workdir else ""),
    )
    add("--rerun", action="store_true", help="train again, even if finished")
    add(
        "--reuse",
        action="store_true",
        help="keep earlier work although its data or code has changed",
    )
    add = parser.add_argument_group("several hosts").add_argument
    add(
        "--distributed",
        action="store_true",
        help="join the other processes of a TPU pod or SLURM job",
    )
    add("--coordinator", metavar="HOST:PORT", help="elsewhere: the address of process 0")
    add("--num-processes", type=number(int, 1), metavar="N")
    add("--process-id", type=number(int, 0), metavar="I")
    add(
        "--peer-wait",
        type=number(int, 1),
        default=120,
        metavar="SECONDS",
        help="for a missing process (default: 120)",
    )


def add_report_flags(parser: argparse.ArgumentParser, *parts: str) -> None:
    """A flag for each of these `parts` of a report, which can be repeated."""
    for part in parts:
        parser.add_argument(
            f"--{part}",
            dest=f"{part}s",
            action="append",
            default=[],
            metavar="NAME",
            help=f"a further {part} to show: a built-in one, or FILE.py:NAME",
        )


def _add_baseline_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline", default="", metavar="LABEL", help="the row that the others are compared with"
    )


def _add_grid_flags(parser: argparse.ArgumentParser) -> None:
    _add_training_flags(parser, default_config=None, default_workdir="results")
    _add_baseline_flag(parser)
    parser.add_argument(
        "--task",
        type=_task,
        metavar="I/N",
        help="train the I-th of N parts of the runs, and exit with no report",
    )
    parser.add_argument("--seeds", type=number(int, 1), metavar="N", help="runs for each row")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and stop")
    parser.add_argument(
        "--jobs",
        type=number(int, 1, 1024),
        default=1,
        metavar="N",
        help="runs at a time, each on its share of the cores or GPUs (default: 1)",
    )
    add = parser.add_argument_group("Ray Tune").add_argument
    add("--ray", metavar="local|ADDRESS", help="run the grid as trials on Ray")
    add("--cpus-per-trial", type=number(float, 0.01), default=1, metavar="N", help="(default: 1)")
    add(
        "--gpus-per-trial",
        type=number(float, 0),
        metavar="N",
        help="(default: 1 if there are any)",
    )
    add(
        "--tpus-per-trial",
        type=number(int, 0),
        metavar="N",
        help="(default: a host's chips, if there are any and no GPU is taken)",
    )
    add(
        "--retries",
        type=number(int, 0),
        default=2,
        metavar="N",
        help="after a worker dies (default: 2)",
    )
