"""Runs trials side by side on this host, in a process for each share of its cores or GPUs."""

import collections
import contextlib
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from etils import epath
from tqdm import tqdm

from camix.plugins import sources
from camix.runtime import progress, resources
from camix.runtime.progress import Display
from camix.sweep.runner import Outcomes, Runner, title_of
from camix.sweep.trials import Trial


class _Task(NamedTuple):
    """One trial to train, or several to evaluate under corruption."""

    name: str
    title: str
    trials: Sequence[Trial]
    is_shift: bool = False
    wait: float = 0  # For another command that has the run.


def run_in_jobs(runner: Runner, trials: Sequence[Trial], count: int) -> None:
    """As `runner.run_all`, with `count` runs at a time. A job's death fails only its own task."""
    jobs = [_Job(i, share, runner) for i, share in enumerate(resources.of_this_host(count), 1)]
    pieces = runner.pieces_of(trials) | {
        name: runner.shift_piece(part) for name, part in _shift_parts(runner, trials, count).items()
    }
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(contextlib.closing(Display(pieces, count)))
        for job in jobs:
            stack.callback(job.stop)
        _work_off([_Task(t.name, title_of(t), [t]) for t in trials], jobs, runner, display)
        parts = _shift_parts(runner, [*filter(runner.is_sound, trials)], count).items()
        tasks = [_Task(name, "corruptions", part, is_shift=True) for name, part in parts]
        _work_off(tasks, jobs, runner, display)


def _shift_parts(runner: Runner, trials: Sequence[Trial], count: int) -> dict[str, list[Trial]]:
    """One part for each job, since a part corrupts its data once."""
    wanted = [*filter(runner.needs_shift, trials)]
    return {f"shift {i}": wanted[i::count] for i in range(min(count, len(wanted)))}


def _work_off(tasks: list[_Task], jobs: list["_Job"], runner: Runner, display: Display) -> None:
    queue, idle = collections.deque(tasks), jobs[::-1]
    busy: dict[Any, tuple[_Job, _Task]] = {}
    while queue or busy:
        while queue and idle:
            job, task = idle.pop(), queue.popleft()
            display.begin(task.name, task.title)
            busy[job.give(task)] = job, task
        for pipe in wait(busy):
            job, task = busy[pipe]
            match message := job.receive(task):
                case float():
                    display.advance(task.name, message)
                case Warning():
                    warnings.warn(message, stacklevel=1)
                case _:
                    if message is not None:
                        runner.outcomes.add(message)
                    elif runner.waits:
                        queue.append(task._replace(wait=-1))
                    display.end(task.name)
                    idle.append(busy.pop(pipe)[0])


class _Job:
    """A process that keeps its data and compiled steps from one task to the next."""

    def __init__(self, number: int, share: resources.Share, runner: Runner) -> None:
        self.arguments = number, share, runner.workdir, runner.with_shift
        self.process: Any = None

    def give(self, task: _Task) -> Connection:
        if not (self.process and self.process.is_alive()):
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, *self.arguments))
            self.process.start()
            theirs.close()  # So that its death ends the pipe.
        with contextlib.suppress(OSError):  # `receive` tells of that.
            self.pipe.send(task)
        return self.pipe

    def receive(self, task: _Task) -> float | Warning | Outcomes | None:
        """A share done, a warning or the task's outcome; None if another command has the run."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            reason = (
                f"Its process ended with status {self.process.exitcode}, perhaps for want of "
                "memory. Repeat the command to resume it, with fewer --jobs if so."
            )
            return Outcomes(failures={trial.name: reason for trial in task.trials})

    def stop(self) -> None:
        if self.process:
            self.process.kill()  # Every file is written whole or not at all.
            self.process.join()


def _serve(
    pipe: Connection, number: int, share: resources.Share, workdir: epath.Path, with_shift: bool
) -> None:
    """A job's process. It lives no longer than the command, which alone answers Ctrl-C."""
    share.take()
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leak.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warnings.showwarning = lambda message, *_, **__: pipe.send(UserWarning(str(message)))
    progress.begin_lines_with(f"[job {number}] ")
    runner = Runner(workdir, with_shift)
    with (
        sources.everything(True),  # The command has checked what its configs name.
        progress.watched_by(lambda done: pipe.send(float(done))),
        contextlib.suppress(EOFError),
    ):
        while task := pipe.recv():
            runner.outcomes = Outcomes()
            if task.is_shift:
                runner.evaluate_shift(task.trials)
            is_done = task.is_shift or runner.attempt(task.trials[0], task.wait)
            pipe.send(runner.outcomes if is_done else None)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
