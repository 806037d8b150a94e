"""Runs trials on this host: in this process, or side by side in the processes of `--jobs`.

A trial that fails does not stop the others.
"""

import collections
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from etils import epath
from tqdm import tqdm

from camix.data.corruptions import SEVERITIES, TYPES
from camix.data.dataset import Dataset
from camix.errors import InputError, TrainingError
from camix.plugins import sources
from camix.report.study import grouped
from camix.runs import assemble, shift
from camix.runs.folder import FolderInUse, RunFolder
from camix.runs.record import OtherRun, Record, StaleRun
from camix.runs.registry import KIND
from camix.runs.run import RunJob
from camix.runtime import hosts, process, progress
from camix.runtime.progress import Display, Piece, say
from camix.sweep.sharing import CombinationJob, with_members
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


class _Work(NamedTuple):
    """One trial to train, or several to evaluate under corruption."""

    name: str
    title: str
    trials: Sequence[Trial]
    is_shift: bool = False
    wait: float = 0  # For another command that has the run.


@dataclasses.dataclass
class Runner:
    """Runs trials below `workdir/runs`. A copy shares the data, but no outcomes or work.

    Without `reuse`, stale runs are refused. A worker's have been checked by its parent.
    """

    workdir: epath.Path
    with_shift: bool
    reuse: bool = True
    read_data: Callable[..., Dataset] = dataclasses.field(
        default_factory=lambda: functools.lru_cache(maxsize=1)(assemble.dataset)
    )

    def __post_init__(self) -> None:
        self.outcomes = Outcomes()
        self.waits = True  # Whether a run that another process has is waited for, or left to it.
        self.pieces: dict[str, Piece] = {}  # The runs that `check` found still to do.

    def folder(self, trial: Trial) -> RunFolder:
        """Where the trial's run is kept."""
        return RunFolder(self.workdir / "runs" / trial.name)

    def job(self, trial: Trial, rerun: bool = False) -> RunJob:
        """The trial's run. Tables need no model, so a finished one's checkpoint is not read."""
        source = RunFolder(self.workdir / "runs" / trial.source) if trial.source else None
        job = trial.config, self.folder(trial), self.read_data, rerun
        if members := [self.job(member, rerun) for member in trial.members]:
            return CombinationJob(*job, checks_model=False, members=members)
        return RunJob(*job, checks_model=False, reuse=self.reuse, source=source)

    def check(self, trials: Sequence[Trial], rerun: bool, on_these_devices: bool) -> None:
        """Refuses a mistake in any trial before the first one trains, and weighs the work."""
        stale: dict[str, list[str]] = {}
        for row, seeds in grouped(with_members(trials), lambda trial: trial.row_key).items():
            runs = {trial.name: self.job(trial, rerun) for trial in seeds}
            to_do = [name for name, run in runs.items() if run.is_to_do]
            first = runs[(to_do or [*runs])[0]]
            first.check_settings(on_these_devices)
            self.pieces |= dict.fromkeys(to_do, Piece(row, first.work()))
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
        for folder in filter(RunFolder.is_ours, map(self.folder, with_members(trials))):
            with contextlib.suppress(FolderInUse), folder.lock():  # It is being trained just now.
                folder.ask_for_rerun()

    def count_flops(self, trials: Sequence[Trial]) -> dict[str, dict[str, float]]:
        """By `row_key`. A method that cannot be traced fails as its own run, and stops no other."""
        flops = {}
        for row, seeds in grouped(trials, lambda trial: trial.row_key).items():
            with contextlib.suppress(Exception):
                flops[row] = self.job(seeds[0]).count_flops()
        return flops

    def run_all(self, trials: Sequence[Trial], jobs: int) -> None:
        """Trains the trials and then evaluates them under shift, so many `jobs` at a time.

        Those that another process is training are waited for last.
        """
        pieces = {t.name: self.pieces[t.name] for t in trials if t.name in self.pieces}
        for work in self._shift_work(trials, jobs):
            pieces[work.name] = Piece("shift", sum(map(self._shift_rows, work.trials)))
        shares = process.of_this_host(jobs) if jobs > 1 else []
        workers = [_Worker(number, share, self) for number, share in enumerate(shares, 1)]
        work_off = functools.partial(self._hand_out, workers) if workers else self._do_all
        with contextlib.ExitStack() as stack:
            display = stack.enter_context(contextlib.closing(Display(pieces, jobs)))
            for worker in workers:
                stack.callback(worker.stop)
            work_off([_Work(trial.name, trial.title, [trial]) for trial in trials], display)
            trained = [t for t in trials if self.waits or not self.job(t).is_to_do]
            sound = [trial for trial in trained if trial.name not in self.outcomes.failures]
            work_off(self._shift_work(sound, jobs), display)

    def _do_all(self, works: list[_Work], display: Display) -> None:
        queue = [*enumerate(works, 1)]
        for number, work in queue:
            with display.doing(work.name, work.title):
                if not work.is_shift:
                    say(f"[{number}/{len(works)}]", end=" ")
                if not self.do(work) and self.waits:
                    queue.append((number, work._replace(wait=-1)))

    def _hand_out(self, workers: list["_Worker"], works: list[_Work], display: Display) -> None:
        """As `_do_all`. A worker's death fails only the work that it had."""
        queue, idle = collections.deque(works), workers[::-1]
        busy: dict[Any, tuple[_Worker, _Work]] = {}
        while queue or busy:
            while queue and idle:
                worker, work = idle.pop(), queue.popleft()
                display.begin(work.name, work.title)
                busy[worker.give(work)] = worker, work
            for pipe in wait(busy):
                worker, work = busy[pipe]
                match message := worker.receive(work):
                    case float():
                        display.advance(work.name, message)
                    case Warning():
                        warnings.warn(message, stacklevel=1)
                    case _:
                        if message is not None:
                            self.outcomes.add(message)
                        elif self.waits:
                            queue.append(work._replace(wait=-1))
                        display.end(work.name)
                        idle.append(busy.pop(pipe)[0])

    def do(self, work: _Work) -> bool:
        """Does the work or notes its failure. False if another process still has its run."""
        if work.is_shift:
            self.evaluate_shift(work.trials)
            return True
        try:
            self.outcomes.changes[work.name] = self.job(work.trials[0]).complete(work.wait)
        except Exception as error:
            if isinstance(error, FolderInUse) and not hosts.has_peers():
                say(f"Another process has {work.name}.")
                return False
            self.outcomes.failures[work.name] = _reason(error)
            say(f"{work.name} failed: {self.outcomes.failures[work.name]}")
        return True

    def evaluate_shift(self, trials: Sequence[Trial]) -> None:
        """Trials on the same data go together, so that it is corrupted once."""
        for group in grouped(filter(self._needs_shift, trials), self._data_key).values():
            try:
                folders, dataset = [*map(self.folder, group)], self.job(group[0]).dataset
                shift.evaluate_shift(folders, group[0].config, dataset, again=False)
            except Exception as error:
                if len(group) == 1 or hosts.has_peers():
                    self.outcomes.failures[group[0].name] = _reason(error)
                    continue
                for trial in group:  # One at a time, to find which of them fail.
                    self.evaluate_shift([trial])

    def _needs_shift(self, trial: Trial) -> bool:
        folder = self.folder(trial)
        is_wanted = self.with_shift and not trial.is_member
        return is_wanted and (folder.awaits_rerun or not shift.is_current(folder, trial.config))

    def _shift_work(self, trials: Sequence[Trial], jobs: int) -> list[_Work]:
        """One piece of work for each job, since each corrupts its data once."""
        wanted = [*filter(self._needs_shift, trials)]
        parts = range(min(jobs, len(wanted)))
        return [_Work(f"shift {i}", "corruptions", wanted[i::jobs], is_shift=True) for i in parts]

    def _shift_rows(self, trial: Trial) -> float:
        """Its cost in rows of training, of which a prediction costs about a third."""
        members = assemble.make(KIND.part(trial.config), trial.config).members(train=False)
        examples = len(self.job(trial).dataset.held_out["test"])
        return len(TYPES) * len(SEVERITIES) * examples * members / 3

    def _data_key(self, trial: Trial) -> str:
        """Beside its keys, a pretrained model and an earlier run have a say in the splits."""
        config, folder = trial.config, self.folder(trial)
        begun = folder.is_ours() and Record.of(folder).data.fingerprint
        return repr((config.data, config.model.pretrained, begun))


def _reason(error: BaseException) -> str:
    """The message of an error that camix raised; for any other, its traceback goes to stderr."""
    if hosts.has_peers():  # The other hosts may be out of step now.
        raise error
    if isinstance(error, InputError | TrainingError):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"


class _Worker:
    """A process that keeps its data and compiled steps from one piece of work to the next."""

    def __init__(self, number: int, share: process.Share, runner: Runner) -> None:
        self.arguments = number, share, runner.workdir, runner.with_shift
        self.process: Any = None

    def give(self, work: _Work) -> Connection:
        if not (self.process and self.process.is_alive()):
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, *self.arguments))
            self.process.start()
            theirs.close()  # So that its death ends the pipe.
        with contextlib.suppress(OSError):  # `receive` tells of that.
            self.pipe.send(work)
        return self.pipe

    def receive(self, work: _Work) -> float | Warning | Outcomes | None:
        """The fraction done, a warning or the outcome; None if another command has the run."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            reason = (
                f"Its process ended with status {self.process.exitcode}, perhaps for want of "
                "memory. Repeat the command to resume it, with fewer --jobs if so."
            )
            return Outcomes(failures={trial.name: reason for trial in work.trials})

    def stop(self) -> None:
        if self.process:
            self.process.kill()  # Every file is written whole or not at all.
            self.process.join()


def _serve(
    pipe: Connection, number: int, share: process.Share, workdir: epath.Path, with_shift: bool
) -> None:
    """A worker's process. It lives no longer than the command, which alone answers Ctrl-C."""
    share.take()
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leak.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warnings.showwarning = lambda message, *_, **__: pipe.send(UserWarning(str(message)))
    progress.begin_lines_with(f"[job {number}] ")
    runner = Runner(workdir, with_shift)
    with (
        sources.trusting_all(True),  # The command has checked what its configs name.
        progress.watched_by(lambda done: pipe.send(float(done))),
        contextlib.suppress(EOFError),
    ):
        while work := pipe.recv():
            runner.outcomes = Outcomes()
            pipe.send(runner.outcomes if runner.do(work) else None)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
