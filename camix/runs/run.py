"""One run from config to `result.json`: started, resumed, repaired or found finished."""

import contextlib
import dataclasses
import enum
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from camix.data.dataset import READERS, Dataset
from camix.errors import InputError
from camix.models.pretrained import hub
from camix.models.pretrained.weights import Pretrained
from camix.runs import assemble, migrations, ood, record, shift, summary
from camix.runs.config import ConfigSource, resolve, unused_options
from camix.runs.exposure import Exposure, MissingData, begin_exposure, exposure_of, keys_as_begun
from camix.runs.folder import DERIVED, SPLITS, RunFolder
from camix.runs.from_runs import Teacher
from camix.runs.identity import Config
from camix.runs.learner import Learner
from camix.runs.model import load_model, save_for_loading, weights_of
from camix.runs.network import NeuralNetwork
from camix.runs.record import Record, provenance
from camix.runs.registry import fine_tunes
from camix.runtime import hosts, process
from camix.runtime.progress import say
from camix.tool_table import has_tools, tool
from camix.trained import Trained


def train(
    config: ConfigSource,
    workdir: str | os.PathLike[str],
    rerun: bool = False,
    *,
    reuse: bool = False,
    trust_code: bool = False,
    data: Any = None,
    backbone: Any = None,
    kind: Any = None,
    policy: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    augmentation: Any = None,
    blend: Any = None,
    posterior: Any = None,
) -> dict[str, Any]:
    """Trains `config` (a name, a file or a config) in `workdir` and returns its `result.json`.

    The result has each split's metrics as fractions, with NLL in nats. An unfinished run goes on
    from its last checkpoint. A finished one is not trained again unless `rerun` is set, and then
    it stays whole until the new one is. If the data or the code has changed since the run began, it
    is refused without `rerun` or `reuse`. `trust_code` is as for `load_config`.

    The other arguments replace the config's `data.name`, `model.name`, `ensemble.method`,
    `mixing.method`, `train.loss`, `train.optimizer`, `augment.method`, `mixing.blend` and
    `posterior.method` by Python objects. `data` is a `Source`, a pair of arrays
    `(inputs [N, ...], labels [N])`, or a mapping with an `.npz` file's names.
    """
    given = {"data.name": data, "model.name": backbone, "ensemble.method": kind}
    given |= {"mixing.method": policy, "train.loss": loss, "train.optimizer": optimizer}
    given |= {"augment.method": augmentation, "mixing.blend": blend, "posterior.method": posterior}
    objects = {key: value for key, value in given.items() if value is not None}
    resolved = resolve(config, objects, trust_code)
    for message in unused_options(resolved).values():
        warnings.warn(message, stacklevel=2)
    process.drop_unshared_cache()
    run = RunJob(resolved, RunFolder(workdir), rerun=rerun, reuse=reuse)
    run.complete()
    return run.folder.read("result.json")


class _Task(enum.IntEnum):
    TRAIN = 0
    RERUN = 1
    NOTHING = 2


@dataclasses.dataclass
class RunJob:
    """A resolved config and its folder. `read_data` is like `assemble.dataset`.

    `checks_model` is whether a finished run's checkpoint is read, to find damage. `reuse` takes
    earlier work on trust, where it is stale or cannot be checked. `source` is a run whose training
    includes this one's; if it is finished and current, its weights are taken.
    """

    config: Config
    folder: RunFolder
    read_data: Callable[..., Dataset] = assemble.dataset
    rerun: bool = False
    checks_model: bool = True
    reuse: bool = False
    source: RunFolder | None = None

    @functools.cached_property
    def learner(self) -> Learner:
        """What trains the run."""
        source = self.config.train.init_from
        read = (lambda: weights_of(RunFolder.of_finished_run(source))) if source else None
        return assemble.learner(self.config, read, self.pretrained, self.teacher)

    @functools.cached_property
    def teacher(self) -> Teacher | None:
        """The run that `train.teacher` names. A finished student no longer needs it."""
        path = self.config.train.teacher
        if not path or not (self.is_to_do or RunFolder(path).finished):
            return None
        return Teacher(load_model(RunFolder.of_finished_run(path)))

    @functools.cached_property
    def pretrained(self) -> Pretrained | None:
        """The model that `model.pretrained` names. A run that has begun keeps its revision."""
        if not (name := self.config.model.pretrained):
            return None
        if not (saved := self._has_begun and Record.of(self.folder).pretrained_at(name)):
            return Pretrained.find(name)
        if hub.is_folder(name):
            saved.files()  # Cached features would hide a change.
        return saved

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The run's data. A run that has begun keeps its splits, and its range of 16-bit pixels."""
        keys = assemble.data_keys(self.config, self.pretrained)
        if self._has_begun:
            keys |= keys_as_begun(self.folder)
        else:
            keys |= self._earlier.split_keys()
        dataset = self.read_data(**keys)
        if self._has_begun:
            saved = Record.of(self.folder).data.pixel_range
            if saved != dataset.info.pixel_range:
                return self.read_data(**keys, pixel_range=saved)
        return dataset

    def count_flops(self, dataset: Dataset | None = None) -> dict[str, float]:
        """Those of its "training", and of a "member" on one input, if its learner can tell.

        Heads on a frozen model's features have no count, since most of the cost is that model's.
        """
        is_on_features = self.config.model.pretrained and not fine_tunes(self.config)
        return {} if is_on_features else self.learner.count_flops(dataset or self.dataset)

    def work(self) -> float:
        """A number in proportion to its training time."""
        return self.learner.work(self.dataset)

    @functools.cached_property
    def _earlier(self) -> Exposure:
        """What the runs of `train.init_from` and `train.teacher` have met."""
        paths, found = (run.path for run in record.earlier_runs(self.config).values()), []
        for earlier in map(RunFolder.of_finished_run, paths):
            try:
                found.append(exposure_of(earlier))
            except MissingData as error:
                if not self.reuse:
                    raise InputError(
                        f"Nothing shows what {earlier.path} was trained on, so this run might be "
                        f"tested on that. {error} If all your held-out examples are new to it, add "
                        "--reuse."
                    ) from error
        return Exposure.joined(*found)

    @property
    def _has_begun(self) -> bool:
        folder = self.folder
        return (
            folder.is_ours() and folder.has_progress() and not (self.rerun or folder.awaits_rerun)
        )

    @property
    def is_to_do(self) -> bool:
        """Whether there is training left, as far as the names of its files tell."""
        return self.rerun or self.folder.awaits_rerun or not self.folder.finished

    def check_folder(self) -> None:
        """Refuses a folder that holds other work."""
        if saved := self._saved_config():
            record.check_name_collision(self.folder, saved, self.config, self.dataset.info)

    def what_changed(self) -> str:
        """What has changed since the work that this run would keep began; or nothing."""
        kept = self.folder.rerun if self.folder.awaits_rerun else self.folder
        if self.rerun or not (kept.is_ours() and kept.has_progress()):
            return ""
        return Record.of(kept).what_changed(self.config, self.dataset.info)

    def check_settings(self, on_these_devices: bool = True) -> None:
        """Refuses settings that cannot work, before anything is written or compiled."""
        self.learner.check(self.dataset)
        ood.check(self.config, self.dataset, self.pretrained)
        if self.config.data.try_adapting:
            shift.check(self.config, self.dataset)
        if self.teacher:
            frozen = None if fine_tunes(self.config) else self.pretrained
            self.teacher.check(self.dataset.info, frozen.sha256 if frozen else "")
        if self.config.train.init_from and (self.rerun or not self.folder.has_progress()):
            earlier = RunFolder.of_finished_run(self.config.train.init_from)
            theirs = Record.of(earlier).pretrained
            if theirs and self.pretrained and theirs["sha256"] != self.pretrained.sha256:
                raise InputError(
                    f"{earlier.path} was trained on other weights, {theirs['name']}. Set "
                    "model.pretrained to those, or leave out train.init_from."
                )
        if on_these_devices and self.is_to_do:
            self.learner.count_devices(self.dataset)

    def complete(self, wait: float = 0) -> str:
        """Does whatever is left, after waiting for the folder as `RunFolder.lock` does.

        Returns `what_changed`, if it reused work from before that.
        """
        self.check_folder()
        self.check_settings()
        with hosts.explain_lost_peer(), contextlib.ExitStack() as stack:
            hosts.check_agreement(self.config.key + self.dataset.info.fingerprint)

            def claim() -> int:
                stack.enter_context(self.folder.lock(wait))
                return self._open()

            task = hosts.on_writer(claim)
            if task == _Task.NOTHING:
                say(f"Already finished: {self.folder.path}")
            else:
                self._train(self.folder.rerun if task == _Task.RERUN else self.folder)
                hosts.on_writer(lambda: self.folder.settle(is_locked=True))
            self.evaluate()
        changed = self.reuse and Record.of(self.folder).what_changed(self.config, self.dataset.info)
        return changed or ""

    def evaluate(self) -> None:
        """Adds to the finished run whatever `data.ood` and `data.try_adapting` ask for."""
        ood.evaluate(self.folder, self.config)
        if self.config.data.try_adapting:
            tool("trying adaptation")(self.folder, self.config, self.dataset, again=False)

    def _saved_config(self) -> Config | None:
        return record.check_is_for(self.folder, self.config, self.rerun or self.folder.awaits_rerun)

    def _open(self) -> _Task:
        """Starts the folder afresh, or checks that what it holds can be kept."""
        config, folder, info = self.config, self.folder, self.dataset.info
        folder.settle(is_locked=True)
        saved = self._saved_config()
        if self.rerun:
            folder.ask_for_rerun()
        task, target = (_Task.RERUN, folder.rerun) if folder.awaits_rerun else (_Task.TRAIN, folder)
        if not target.has_progress():
            target.discard()
            Record.new(config, info, self.pretrained).write(target, config)
            begin_exposure(target, config, self.dataset, self._earlier)
            return task
        changed = Record.of(target).what_changed(config, info)
        if changed and not self.reuse and (target.finished or changed != "data"):
            raise record.StaleRun(changed, [str(folder.path)])
        if saved is None or saved.model.pretrained != config.model.pretrained:  # It has moved.
            folder.write_config(config)
        if target.finished and not self._is_damaged():
            return _Task.NOTHING
        if changed == "data":
            raise InputError(
                f"The data has changed since the run in {folder.path} began. "
                "Restore it, or start over with --rerun."
            )
        return task

    def _is_damaged(self) -> bool:
        folder, held_out = self.folder, self.dataset.held_out
        folder.read("run.json")  # What a newer camix wrote is not damage.
        try:
            result = folder.read("result.json")
            for split in (name for name in SPLITS if name in result):
                folder.predictions(split)
            if self.checks_model and folder.checkpoints.folders():
                weights_of(folder)
                if self.config.posterior.method != "none":
                    folder.predictions("posterior", "count")
        except InputError:
            say(f"Repairing {folder.path}, which is damaged.")
            return True
        return not held_out.keys() <= result.keys()

    def _train(self, folder: RunFolder) -> None:
        learner, dataset, started = self.learner, self.dataset, time.monotonic()
        device_count = learner.count_devices(dataset)
        for line in filter(None, [dataset.reading, self._describe(device_count)]):
            say(line)
        with _explain_exhaustion(self.config.train):
            task, known = (dataset, self.config.seed, folder.journal()), {}
            if (source := self._usable_source(folder)) and isinstance(learner, NeuralNetwork):
                say(f"Its weights are taken from {source.path.name}.")
                predict: Any = learner.adopt(weights_of(source), *task)
            elif dataset.folds is None:
                predict = learner.fit(*task)
            else:
                predict, known["validation"] = learner.cross_validate(*task)
            with_train = learner.predicts_training_set
            saved, pace = summary.predict_splits(predict, dataset, with_train, known)

        def finish() -> None:
            result = provenance(device_count, time.monotonic() - started)
            result |= {"parameters": learner.count_parameters(dataset), "prediction_seconds": pace}
            result |= summary.summarize(saved, has_folds=bool(known))
            if migrations.is_known_by_weights(Record.of(folder).format):
                result["model"] = summary.weights_digest(predict, saved)
            if isinstance(predict, Trained):
                save_for_loading(folder, self.config, predict, dataset.info)
                self._save_for_adapting(folder, predict, result["temperature"])
            folder.remove(*DERIVED)
            for name, arrays in (saved | summary.mistakes(saved["test"], dataset)).items():
                folder.write_predictions(name, **arrays)
            folder.write("result.json", result)

        hosts.on_writer(finish)

    def _save_for_adapting(self, folder: RunFolder, trained: Trained, temperature: float) -> None:
        """Saves the summaries of validation that `predict` and `adapt` compare new inputs with.

        BatchNorm's moments cost a compilation. For a benchmark set, which can always be read again,
        and on several hosts, they wait until `adapt` needs them.
        """
        arrays = summary.validation_statistics(self.dataset)
        if self.config.data.name not in READERS and not hosts.has_peers() and has_tools():
            arrays |= tool("preparing to adapt")(trained, self.dataset, temperature)
        folder.write_predictions("looks", **arrays)

    def _usable_source(self, target: RunFolder) -> RunFolder | None:
        source = self.source
        if target.has_progress() or not (source and source.is_ours() and source.finished):
            return None
        is_stale = source.awaits_rerun or Record.of(source).what_changed(
            source.config(), self.dataset.info
        )
        return None if is_stale or not source.checkpoints.epochs() else source

    def _describe(self, device_count: int) -> str:
        info = self.dataset.info
        return (
            f"Training {self.config.name}: {len(self.dataset.train):,} examples of "
            f"{'×'.join(map(str, info.shape))} in {len(info.class_names)} classes, "
            f"on {device_count} {jax.default_backend()} device{'s' if device_count > 1 else ''}."
        )


@contextlib.contextmanager
def _explain_exhaustion(train: Any) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        signs = ("RESOURCE_EXHAUSTED", "Out of memory")
        if not (isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)):
            raise
        raise InputError(
            f"The device ran out of memory. Raise train.accumulate (now {train.accumulate}), lower "
            f"train.batch_size (now {train.batch_size}), or use a smaller model."
        ) from error
