"""The commands and their flags."""

import argparse
import math
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import camix
from camix.errors import InputError, unknown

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
    parser, commands = _build()
    if rest and not rest[0].startswith("-") and rest[0] not in commands:
        raise unknown("command", rest[0], commands)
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


def _number(kind: type, lowest: float, highest: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not lowest <= kind(text) <= highest:
            limit = f"from {lowest} to {highest}" if highest < math.inf else f"at least {lowest}"
            raise argparse.ArgumentTypeError(f"must be {limit}")
        return kind(text)

    return number


def _task(text: str) -> tuple[int, int]:
    """Task N is task 0, so that an array of jobs can count from 0 or from 1."""
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(count) >= max(int(index), 1)):
        raise argparse.ArgumentTypeError("must be I/N, with I from 0 to N − 1 or from 1 to N")
    return int(index) % int(count), int(count)


def _build() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="camix", description="Calibrated ensembles in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"camix {camix.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str, epilog: str | None = None) -> Any:
        sub = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        sub.set_defaults(handler=(module, f"{name}_command"))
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
        "--config.data.ood=A,B saves the run's figures on those strangers.",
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
        "--limit", type=_number(int, 1), metavar="N", help="for --shift, so many images in each set"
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
    _add_calibration_flag(evaluate, "judge the calibrated predictions and their decisions")
    _add_scaled_flag(evaluate)
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    predict = command(
        "predict", "tools.predict.command", "Classify new inputs with a finished run."
    )
    predict.add_argument("workdir", metavar="DIR")
    predict.add_argument(
        "input", metavar="INPUT", help="an image, a folder of images, an .npy or an .npz"
    )
    predict.add_argument("--out", metavar="FILE", help="the CSV file to write (default: stdout)")
    _add_scaled_flag(predict)
    predict.add_argument(
        "--probs", action="store_true", help="add each class's probability, for `camix score`"
    )
    _add_calibration_flag(predict, "calibrate, and add sets, abstentions and unfamiliar inputs")

    export = command("export", "cli.runs", "Write a finished run as one ONNX file.")
    export.add_argument("workdir", metavar="DIR")
    export.add_argument("--out", required=True, metavar="MODEL.onnx")
    _add_calibration_flag(export, "include its calibrator")
    _add_scaled_flag(export)

    reproduce = command(
        "reproduce", "cli.experiments", "Run an experiment and write its report.", _OVERRIDES_HELP
    )
    reproduce.add_argument(
        "experiment", metavar="EXPERIMENT", help="a name from `camix list`, or a .py file"
    )
    _add_grid_flags(reproduce)
    _add_report_flags(reproduce, "metric", "calibrator", "figure")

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
    _add_report_flags(report, "metric", "calibrator", "figure")

    score = command(
        "score", "tools.calibration.score", "Judge the calibration of any model's predictions."
    )
    score.add_argument(
        "file", metavar="FILE", help="a table, an .npz or an .npy file, or a run folder"
    )
    score.add_argument(
        "other", metavar="OTHER", nargs="?", help="a second model, on the same examples"
    )
    score.add_argument("--bins", type=_number(int, 1, 1000), default=15, help="(default: 15)")
    _add_reading_flags(score)
    _add_calibration_flag(score, "judge the calibrated predictions and their decisions")
    _add_report_flags(score, "metric")
    score.add_argument("--json", action="store_true", help="print one JSON object")
    score.add_argument(
        "--plot", metavar="PNG", help="draw the reliability diagram (.png, .pdf, .svg)"
    )

    calibrate = command(
        "calibrate",
        "tools.calibration.commands",
        "Fit a calibrator, prediction sets and a rule for abstaining.",
    )
    _add_calibrate_flags(calibrate)

    apply = command(
        "apply", "tools.calibration.commands", "Write a file's predictions, calibrated."
    )
    apply.add_argument("calibration", metavar="CAL", help="from `camix calibrate`")
    apply.add_argument("file", metavar="FILE", help="predictions, with or without labels")
    apply.add_argument("--out", required=True, metavar="FILE", help="a .csv or .npz file")
    _add_reading_flags(apply, needs_labels=False)

    adapt = command(
        "adapt",
        "tools.adaptation.command",
        "Test whether new inputs have shifted, and adapt to them.",
    )
    _add_adapt_flags(adapt)

    writers = preview, predict, export, reproduce, sweep, report, score, calibrate, apply, adapt
    for writer in writers:
        writer.add_argument(
            "--force", action="store_true", help="replace a file that this command did not write"
        )
    for reader in (evaluate, score, calibrate, apply, adapt):
        reader.add_argument(
            "--trust-labels",
            action="store_true",
            help="go on although the labels or classes do not seem to belong to the predictions",
        )
    for opener in commands.choices.values():
        opener.add_argument(
            "--trust-code",
            action="store_true",
            help="run the Python that a run, a calibration or a JSON config names",
        )

    command("list", "cli.listing", "List the configs and experiments.")
    return parser, commands.choices


def _add_reading_flags(parser: argparse.ArgumentParser, needs_labels: bool = True) -> None:
    add = parser.add_argument
    add("--logits", action="store_true", help="the scores are logits")
    if needs_labels:
        add("--labels", metavar="FILE", help="the true labels, if they are kept apart")
    add("--label-column", default="", metavar="NAME", help="the column or array of true labels")
    if needs_labels:
        add("--weight-column", metavar="NAME", help="that of the examples' weights, or none")
        add(
            "--group-column", metavar="NAME", help="that of their groups, such as patients, or none"
        )


def _add_scaled_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scaled",
        action=argparse.BooleanOptionalAction,
        help="apply the run's temperature (default: wherever validation supports it)",
    )


def _add_calibration_flag(parser: argparse.ArgumentParser, use: str) -> None:
    parser.add_argument("--calibration", metavar="CAL", help=f"from `calibrate` or `adapt`: {use}")


def _add_calibrate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE_OR_RUN", help="labelled predictions, or a run folder")
    add("--out", required=True, metavar="CAL", help="the JSON file to write")
    add(
        "--method",
        default="auto",
        help="auto (default), none, temperature, vector, matrix, isotonic, platt or FILE.py:NAME",
    )
    add("--coverage", type=float, metavar="0.9", help="give sets that hold the label so often")
    add("--sets", default="lac", help="their kind: lac (the default), aps or raps")
    add("--by-class", action="store_true", help="hold that coverage within each class")
    add("--risk", type=float, metavar="0.05", help="abstain, to keep the error rate below this")
    add(
        "--false-alarms",
        type=float,
        default=0.05,
        metavar="0.05",
        help="the share of familiar inputs that `predict` may call unfamiliar",
    )
    _add_reading_flags(parser)


def _add_adapt_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN_OR_CAL", help="a run folder, or any model's calibration")
    add("input", metavar="INPUT", help="new inputs for a run; new predictions for a calibration")
    add("--out", metavar="CAL", help="the JSON file to write (default: only report)")
    add("--labels", metavar="FILE", help="the true labels of some of the inputs")
    add("--label-column", default="", metavar="NAME", help="their column or array in that file")
    add("--weight-column", default="", metavar="NAME", help="the predictions' weights, or none")
    add("--group-column", default="", metavar="NAME", help="their groups, as patients, or none")
    add(
        "--shares",
        metavar="cat=0.8,dog=0.1|estimate",
        help="the classes' shares if you know them, or estimate",
    )
    _add_calibration_flag(parser, "for a run, start from this and not from its temperature")
    _add_scaled_flag(parser)
    add("--logits", action="store_true", help="the predictions are logits")
    add("--json", action="store_true", help="print one JSON object")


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
    add("--num-processes", type=_number(int, 1), metavar="N")
    add("--process-id", type=_number(int, 0), metavar="I")
    add(
        "--peer-wait",
        type=_number(int, 1),
        default=120,
        metavar="SECONDS",
        help="for a missing process (default: 120)",
    )


def _add_report_flags(parser: argparse.ArgumentParser, *parts: str) -> None:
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
        help="train the I-th of N shares of the runs, and exit with no report",
    )
    parser.add_argument("--seeds", type=_number(int, 1), metavar="N", help="runs for each row")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and stop")
    parser.add_argument(
        "--jobs",
        type=_number(int, 1, 1024),
        default=1,
        metavar="N",
        help="runs at a time, each on its share of the cores or GPUs (default: 1)",
    )
    add = parser.add_argument_group("Ray Tune").add_argument
    add("--ray", metavar="local|ADDRESS", help="run the grid as trials on Ray")
    add("--cpus-per-trial", type=_number(float, 0.01), default=1, metavar="N", help="(default: 1)")
    add(
        "--gpus-per-trial",
        type=_number(float, 0),
        metavar="N",
        help="(default: 1 if there are any)",
    )
    add(
        "--tpus-per-trial",
        type=_number(int, 0),
        metavar="N",
        help="(default: a host's chips, if there are any and no GPU is taken)",
    )
    add(
        "--retries",
        type=_number(int, 0),
        default=2,
        metavar="N",
        help="after a worker dies (default: 2)",
    )
