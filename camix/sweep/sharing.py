"""Runs that share their training: which take others' weights, go first, and stay in one task."""

import dataclasses
from collections.abc import Sequence

from camix.errors import InputError
from camix.report.study import grouped
from camix.runs import from_runs, record, registry
from camix.runs.config import resolve
from camix.runs.identity import Config
from camix.runs.record import Record
from camix.runs.registry import KIND, POSTERIOR
from camix.runs.run import RunJob
from camix.runtime import hosts
from camix.runtime.progress import say
from camix.sweep.trials import Trial, members_train_apart


@dataclasses.dataclass
class CombinationJob(RunJob):
    """A Deep Ensemble that is made of the single runs `members`, and trains nothing itself.

    It is made again whenever they have changed.
    """

    members: Sequence[RunJob] = ()

    @property
    def is_to_do(self) -> bool:
        """Whether it, or any member, is still to be made."""
        return super().is_to_do or any(member.is_to_do for member in self.members)

    def work(self) -> float:
        """Next to none."""
        return len(self.members)

    def check_folder(self) -> None:
        """Refuses a folder that holds others' files."""
        self.folder.check_is_free_or_ours()

    def what_changed(self) -> str:
        """What has changed for any of its members."""
        return next(filter(None, (member.what_changed() for member in self.members)), "")

    def check_settings(self, on_these_devices: bool = True) -> None:
        """As for any run, but that the members need not fit on a device together."""
        super().check_settings(on_these_devices=False)

    def complete(self, wait: float = 0) -> str:
        """Combines the members, unless that is done, and evaluates the result."""
        hosts.on_writer(lambda: self._combine(wait))
        self.evaluate()
        return self.what_changed()

    def _combine(self, wait: float) -> None:
        for member in self.members:
            with member.folder.lock(wait=-1):  # Another task may be training it for its own row.
                if member.is_to_do:
                    raise InputError(f"Its member {member.folder.path.name} is unfinished.")
        with self.folder.lock(wait):
            if not (self.is_to_do or self._is_damaged()) and self._is_of_its_members():
                return say(f"Already finished: {self.folder.path}")
        say(f"Combining {len(self.members)} runs in {self.folder.path}.")
        from_runs.combine([member.folder.path for member in self.members], self.folder.path, True)

    def _is_of_its_members(self) -> bool:
        """Other test data, or other code for the metrics, can leave their weights as they were."""
        own, first = Record.of(self.folder), Record.of(self.members[0].folder)
        digests = [record.model_of(member.folder) for member in self.members]
        return (own.combines, own.data, own.code) == (digests, first.data, first.code)


def with_members(trials: Sequence[Trial]) -> list[Trial]:
    """Each trial, after the single runs that it combines, unless those are among them already."""
    names = {trial.name for trial in trials}
    return [
        each
        for trial in trials
        for each in [*(x for x in trial.members if x.name not in names), trial]
    ]


def with_sources(trials: Sequence[Trial]) -> list[Trial]:
    """Each trial with the name of a run whose training includes its own, if there is one.

    A Deep Ensemble is the first members of a larger one, and Laplace starts from a plain run.
    """
    sources = {}
    for key, group in grouped(trials, _training_key).items():
        largest = min(group, key=lambda x: (-x.config.ensemble.size, _has_posterior(x.config)))
        for trial in group if key else ():
            if trial.name != largest.name:
                sources[trial.name] = largest.name
            elif _has_posterior(trial.config):
                sources[trial.name] = resolve(trial.config, {POSTERIOR.key: "none"}).name
    return [dataclasses.replace(trial, source=sources.get(trial.name, "")) for trial in trials]


def in_waves(trials: Sequence[Trial]) -> list[list[Trial]]:
    """The distinct runs that train, and after them any that take their weights from those."""
    distinct = {trial.name: trial for trial in with_members(trials)}  # Tuned rows can coincide.
    found = with_sources([*distinct.values()])
    waves = grouped(found, lambda trial: bool(trial.members) or trial.source in distinct)
    return [waves[is_later] for is_later in sorted(waves)]


def trials_of_task(trials: Sequence[Trial], index: int, count: int) -> list[Trial]:
    """The trials of task `index` of `count`, which are dealt out in turn.

    A tuned row stays whole, since its seeds wait for its choice. Runs that share weights go to one
    task too.
    """
    names = {trial.name for trial in trials}

    def unit(trial: Trial) -> str:
        if trial.tune:
            return trial.row_key
        return trial.source if trial.source in names else [*trial.members, trial][0].name

    units = [*map(unit, with_sources(trials))]
    own = list(dict.fromkeys(units))[index::count]
    return [trial for trial, unit in zip(trials, units, strict=True) if unit in own]


def _training_key(trial: Trial) -> str:
    """What runs that can share their training have in common; or nothing."""
    config = trial.config
    trains = KIND.key in config.titles and config["train.epochs"] and not trial.members
    # Other posteriors watch the training, and the folds' models are not kept.
    if not trains or config[POSTERIOR.key] not in ("none", "laplace") or registry.has_folds(config):
        return ""
    one_member = {"ensemble.size": 1} if members_train_apart(config) else {}
    return resolve(config, {POSTERIOR.key: "none", **one_member}).key


def _has_posterior(config: Config) -> bool:
    return config[POSTERIOR.key] != "none"
