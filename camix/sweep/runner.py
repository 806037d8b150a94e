"""Runs trials in this process. One that fails does not stop the others."""

import functools
import traceback
from collections.abc import Sequence

import jax
from etils import epath

from camix.data.dataset import Dataset, load_dataset
from camix.errors import InputError, TrainingError
from camix.runs.folder import RunFolder
from camix.sweep.experiment import Trial
from camix.training import run, shift
from camix.training.progress import say


class Runner:
    """Runs trials below `workdir/runs`, reading each data set once."""

    def __init__(self, workdir: epath.Path, rerun: bool, with_shift: bool) -> None:
        self.workdir, self.rerun, self.with_shift = workdir, rerun, with_shift
        self._load = functools.lru_cache(maxsize=1)(load_dataset)

    def folder(self, trial: Trial) -> RunFolder:
        return RunFolder(self.workdir / "runs" / trial.name)

    def dataset(self, trial: Trial) -> Dataset:
        return self._load(**trial.config.data)

    def check(self, trials: Sequence[Trial], on_these_devices: bool = True) -> None:
        """Refuses a mistake in any trial before the first one trains."""
        for trial in {repr(trial.row): trial for trial in trials}.values():
            dataset = self.dataset(trial)
            run.check(trial.config, dataset)
            if on_these_devices:
                run.prepare(trial.config, dataset)
            if self.with_shift:
                shift.check(trial.config, dataset)

    def run_all(self, trials: Sequence[Trial]) -> dict[str, str]:
        """Returns the reason for each failure, by the trial's name."""
        failures = {}
        for number, trial in enumerate(trials, 1):
            try:
                say(f"[{number}/{len(trials)}]", end=" ")
                run.run(trial.config, self.dataset(trial), self.folder(trial), self.rerun)
            except Exception as error:
                if jax.distributed.is_initialized():  # The other hosts may be out of step now.
                    raise
                failures[trial.name] = describe_failure(error)
                say(f"{trial.name} failed: {failures[trial.name]}")
        return failures | self.evaluate_shift([t for t in trials if t.name not in failures])

    def evaluate_shift(self, trials: Sequence[Trial]) -> dict[str, str]:
        """As `run_all`. Trials on the same data go together, so that it is corrupted once."""
        groups: dict[str, list[Trial]] = {}
        for trial in trials if self.with_shift else []:
            if not shift.is_current(self.folder(trial), trial.config):
                groups.setdefault(repr(trial.config.data), []).append(trial)
        failures = {}
        for group in groups.values():
            try:
                folders = [self.folder(trial) for trial in group]
                shift.evaluate_shift(folders, group[0].config, self.dataset(group[0]))
            except Exception as error:
                if jax.distributed.is_initialized():
                    raise
                if len(group) == 1:
                    failures[group[0].name] = describe_failure(error)
                    continue
                for trial in group:  # One at a time, to find which of them fail.
                    failures |= self.evaluate_shift([trial])
        return failures


def describe_failure(error: BaseException) -> str:
    """The message of an error that camix raised; for any other, its traceback goes to stderr."""
    if isinstance(error, InputError | TrainingError):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"
