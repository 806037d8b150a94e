"""Runs trials in this process. One that fails does not stop the others."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Sequence

from etils import epath

from camix.data.corruptions import SEVERITIES, TYPES
from camix.errors import InputError, TrainingError
from camix.report import study
from camix.runs import assemble, shift
from camix.runs.folder import FolderInUse, RunFolder
from camix.runs.record import OtherRun, Record, StaleRun
from camix.runs.registry import KIND
from camix.runs.run import RunJob
from camix.runtime import hosts
from camix.runtime.progress import Display, Piece, say
from camix.sweep.trials import Trial


@dataclasses.dataclass
class Outcomes:
    """By a trial's name: why it failed, and what has changed since a reused run began."""

    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    changes: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, other: "Outcomes") -> None:
        """Takes in a worker's."""
        self.failures |= other.failures
        self.changes |= other.changes


class Runner:
    """Runs trials below `workdir/runs`, reading each data set once."""

    def __init__(self, workdir: epath.Path, with_shift: bool, reuse: bool = True) -> None:
        """Without `reuse`, stale runs are refused. A worker's have been checked by its parent."""
        self.workdir, self.with_shift, self.reuse = workdir, with_shift, reuse
        self.outcomes = Outcomes()
        self.waits = True  # Whether a run that another process has is waited for, or left to it.
        self._read_data = functools.lru_cache(maxsize=1)(assemble.dataset)
        self.pieces: dict[str, Piece] = {}  # The runs that `check` found still to do.

    def next_stage(self, with_shift: bool) -> "Runner":
        """A runner with no outcomes or work yet, which does not read the data again."""
        other = Runner(self.workdir, with_shift, self.reuse)
        other._read_data = self._read_data
        return other

    def folder(self, trial: Trial) -> RunFolder:
        """Where the trial's run is kept."""
        return RunFolder(self.workdir / "runs" / trial.name)

    def run(self, trial: Trial, rerun: bool = False) -> RunJob:
        """The trial's run. Tables need no model, so a finished one's checkpoint is not read."""
        source = RunFolder(self.workdir / "runs" / trial.source) if trial.source else None
        job = trial.config, self.folder(trial), self._read_data, rerun
        return RunJob(*job, checks_model=False, reuse=self.reuse, source=source)

    def check(self, trials: Sequence[Trial], rerun: bool, on_these_devices: bool) -> None:
        """Refuses a mistake in any trial before the first one trains, and weighs the work."""
        stale: dict[str, list[str]] = {}
        for row, seeds in _grouped(trials, lambda trial: repr(trial.row)).items():
            runs = {trial.name: self.run(trial, rerun) for trial in seeds}
            to_do = [name for name, run in runs.items() if run.is_to_do]
            first = runs[(to_do or [*runs])[0]]
            first.check_settings(on_these_devices)
            work = first.learner.work(first.dataset)
            self.pieces |= dict.fromkeys(to_do, Piece(row, work))
            if self.with_shift:
                shift.check(first.config, first.dataset)
            for name, run in runs.items():
                try:
                    run.check_folder()
                    if not self.reuse and (changed := run.what_changed()):
                        stale.setdefault(changed, []).append(name)
                except OtherRun:
                    raise
                except InputError:
                    continue  # Damage, which is this run's failure alone.
        if stale:
            raise StaleRun(*stale.popitem())

    def ask_for_rerun(self, trials: Sequence[Trial]) -> None:
        """Marks all runs first, so that a resumed command knows which results are the old ones."""
        for folder in filter(RunFolder.is_ours, map(self.folder, trials)):
            with contextlib.suppress(FolderInUse), folder.lock():  # It is being trained just now.
                folder.ask_for_rerun()

    def run_all(self, trials: Sequence[Trial]) -> None:
        """Completes every trial. Those that another process is training are waited for last."""
        shift_piece = self.shift_piece([*filter(self.needs_shift, trials)])
        pieces = self.pieces_of(trials) | ({"shift": shift_piece} if shift_piece.work else {})
        with contextlib.closing(Display(pieces)) as display:
            queue = [(number, trial, 0) for number, trial in enumerate(trials, 1)]
            for number, trial, wait in queue:
                with display.doing(trial.name, title_of(trial)):
                    say(f"[{number}/{len(trials)}]", end=" ")
                    if not self.attempt(trial, wait) and self.waits:
                        queue.append((number, trial, -1))
            with display.doing("shift", "corruptions"):
                self.evaluate_shift([*filter(self.is_sound, trials)])

    def pieces_of(self, trials: Sequence[Trial]) -> dict[str, Piece]:
        """The work that is left of these trials, by name."""
        return {t.name: self.pieces[t.name] for t in trials if t.name in self.pieces}

    def is_sound(self, trial: Trial) -> bool:
        """Whether it has not failed, nor been left unfinished to another process."""
        return trial.name not in self.outcomes.failures and (
            self.waits or not self.run(trial).is_to_do
        )

    def attempt(self, trial: Trial, wait: float) -> bool:
        """Completes a trial or notes its failure. False if another process has it after `wait`."""
        try:
            self.outcomes.changes[trial.name] = self.run(trial).complete(wait)
        except Exception as error:
            if hosts.has_peers():  # The other hosts may be out of step now.
                raise
            if isinstance(error, FolderInUse):
                say(f"Another process has {trial.name}.")
                return False
            self.outcomes.failures[trial.name] = describe_failure(error)
            say(f"{trial.name} failed: {self.outcomes.failures[trial.name]}")
        return True

    def evaluate_shift(self, trials: Sequence[Trial]) -> None:
        """Trials on the same data go together, so that it is corrupted once."""
        wanted = [trial for trial in trials if self.needs_shift(trial)]
        for group in _grouped(wanted, self._Record).values():
            try:
                folders, dataset = [*map(self.folder, group)], self.run(group[0]).dataset
                shift.evaluate_shift(folders, group[0].config, dataset, again=False)
            except Exception as error:
                if hosts.has_peers():
                    raise
                if len(group) == 1:
                    self.outcomes.failures[group[0].name] = describe_failure(error)
                    continue
                for trial in group:  # One at a time, to find which of them fail.
                    self.evaluate_shift([trial])

    def needs_shift(self, trial: Trial) -> bool:
        """Whether the trial is yet to be evaluated under corruption."""
        folder = self.folder(trial)
        return self.with_shift and (
            folder.awaits_rerun or not shift.is_current(folder, trial.config)
        )

    def shift_piece(self, trials: Sequence[Trial]) -> Piece:
        """The work of evaluating these trials under corruption."""
        return Piece("shift", sum(map(self._shift_work, trials)))

    def _Record(self, trial: Trial) -> str:
        """Beside its keys, a pretrained model and an earlier run have a say in the splits."""
        config, folder = trial.config, self.folder(trial)
        begun = folder.is_ours() and Record.of(folder).data.fingerprint
        return repr((config.data, config.model.pretrained, begun))

    def _shift_work(self, trial: Trial) -> float:
        """In rows of training, of which a prediction costs about a third."""
        run = self.run(trial)
        members = assemble.make(KIND.part(run.config), run.config).members(train=False)
        return len(TYPES) * len(SEVERITIES) * len(run.dataset.held_out["test"]) * members / 3


def describe_failure(error: BaseException) -> str:
    """The message of an error that camix raised; for any other, its traceback goes to stderr."""
    if isinstance(error, InputError | TrainingError):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"


def title_of(trial: Trial) -> str:
    """What the progress display calls a trial."""
    return trial.label or f"{study.describe(trial.row, {})}, seed {trial.config.seed}"


def _grouped(trials: Sequence[Trial], key: Callable[[Trial], str]) -> dict[str, list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(key(trial), []).append(trial)
    return groups
