"""The learner that runs the `Trainer`, and between its epochs logs, saves and shows progress."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from camix.data.dataset import Dataset
from camix.errors import TrainingError
from camix.metrics import Predictions
from camix.metrics.intervals import accuracy_interval
from camix.metrics.metric import class_gaps, measure
from camix.models.ensemble import Variables
from camix.runs import inspection
from camix.runs.journal import Journal
from camix.runs.learner import Learner, fold_datasets, pooled
from camix.runtime import hosts
from camix.runtime.devices import unreplicate
from camix.runtime.progress import Progress, say
from camix.trained import Trained
from camix.trainer import Epoch, Trainer
from camix.training.recipe import Recipe
from camix.training.states import TrainState, check_finite


@dataclasses.dataclass(frozen=True)
class NeuralNetwork(Learner):
    """A `Recipe`, and a function that reads another run's variables to start from, if any."""

    recipe: Recipe
    earlier_weights: Callable[[], Variables] | None = None

    def fit(self, dataset: Dataset, seed: int, journal: Journal) -> Trained:
        """Trains from the journal's last good checkpoint. The result gives logits `[M, N, K]`."""
        return self._train(Trainer(self.recipe, dataset, seed), journal)

    def cross_validate(
        self, dataset: Dataset, seed: int, journal: Journal
    ) -> tuple[Trained, np.ndarray]:
        """Trains a model for each fold beside the run's own, which they validate in every epoch."""
        folds = FoldModels(Trainer(self.recipe, dataset, seed))
        return self._train(folds.whole, journal, folds.validate), folds.finish()

    def adopt(self, weights: Variables, dataset: Dataset, seed: int, journal: Journal) -> Trained:
        """As `fit`, from the final `weights` of a run that has trained these networks, or more."""
        trainer, networks = Trainer(self.recipe, dataset, seed), self._shapes(dataset)
        own = {k: {x: tree[x] for x in networks if x in tree} for k, tree in weights.items()}
        state = trainer.initial_state(own)
        state = state._replace(step=np.int32(self.recipe.steps(len(dataset.train))))
        hosts.on_writer(lambda: journal.checkpoints.save(self.recipe.epochs, state))
        return trainer.finish(state)

    def _train(self, trainer: Trainer, journal: Journal, validate: Any = None) -> Trained:
        checkpoints, epochs = journal.checkpoints, self.recipe.epochs
        if done := hosts.on_writer(checkpoints.last_good):
            state = checkpoints.restore(done, like=trainer.initial_state())
            say(f"Resuming after epoch {done}.")
        else:
            state = trainer.initial_state(self.earlier_weights and self.earlier_weights())
        hosts.on_writer(lambda: journal.go_back_to(done))
        progress, started = Progress(epochs, trainer.steps_per_epoch, done), time.monotonic()

        def record(line: dict[str, Any], epoch: Epoch, must_save: bool) -> None:
            journal.log(line)
            if must_save or checkpoints.is_due():
                check_finite(epoch.state.variables, "A weight", epoch.number)
                checkpoints.save(epoch.number, epoch.state)

        with contextlib.closing(progress), hosts.stop_requests() as is_asked_to_stop:
            for epoch in trainer.epochs(state, progress.advance, validate):
                is_last = epoch.number == epochs
                line = _line(trainer, epoch) | {"seconds": time.monotonic() - started}
                stops = is_asked_to_stop() and not is_last
                hosts.on_writer(functools.partial(record, line, epoch, stops or is_last))
                progress.end_epoch(_describe(line, epoch.logits.shape[1]))
                if stops:
                    raise TrainingError(
                        f"Stopped by SIGTERM after saving epoch {epoch.number}. Repeat the command "
                        "on every host, less any --rerun, to go on."
                    )
                state, started = epoch.state if is_last else state, time.monotonic()
        if not (epochs or done):  # The earlier run's weights are kept as its only checkpoint.
            state = trainer.refitted(state) if self.recipe.refit_norm else state
            hosts.on_writer(lambda: checkpoints.save(1, state))
        return trainer.finish(state)

    def check(self, dataset: Dataset) -> None:
        """Refuses settings that this data rules out."""
        largest_fold = 0 if dataset.folds is None else np.bincount(dataset.folds).max()
        self.recipe.check(dataset.info, len(dataset.train) - largest_fold)

    def count_devices(self, dataset: Dataset) -> int:
        """How many devices share a batch. A model that cannot fit in their memory is refused."""
        trainer = Trainer(self.recipe, dataset)
        inspection.check_fits(trainer)
        return len(trainer.devices)

    def count_parameters(self, dataset: Dataset) -> int:
        """Those of all members, without any frozen pretrained weights."""
        return sum(x.size for x in jax.tree.leaves(self._shapes(dataset)))

    def count_flops(self, dataset: Dataset) -> dict[str, float]:
        """By XLA's own count."""
        return inspection.count_flops(self.recipe, dataset)

    def _shapes(self, dataset: Dataset) -> dict[str, Any]:
        return self.recipe.summary(dataset.info).shapes["params"]

    def work(self, dataset: Dataset) -> float:
        """How many rows go through the network in training."""
        recipe = self.recipe
        steps = max(recipe.steps(len(dataset.train)), 1)
        return steps * recipe.rows() * recipe.kind.members(train=True)


class FoldModels:
    """A model for each fold. Their policies, and the run's, all decide from the pooled predictions.

    They are not saved. They depend on nothing that the run's model does, so a resumed run trains
    them again up to where it stands.
    """

    def __init__(self, whole: Trainer) -> None:
        self.whole, self.epoch, self.logits = whole, 0, np.empty(0)
        self.trainers = [Trainer(whole.recipe, x, whole.seed) for x in fold_datasets(whole.dataset)]
        self.states = [each.devices.replicate(each.initial_state()) for each in self.trainers]

    def validate(self, _: TrainState | None, epoch: int) -> np.ndarray:
        """After `epoch`, each training example's logits `[M, N, K]` from the model without it."""
        while self.epoch < epoch:
            self.epoch += 1
            parts = []
            for index, trainer in enumerate(self.trainers):
                self.states[index], _scalars = trainer.train_epoch(self.states[index], self.epoch)
                parts.append(trainer.validate(self.states[index], self.epoch))
            self.logits = pooled(self.whole.dataset, parts)
            self.states = [self.whole.end_epoch(x, self.logits, self.epoch) for x in self.states]
        return self.logits

    def finish(self) -> np.ndarray:
        """Those logits from the finished models, each with its own posterior."""
        self.validate(None, self.whole.recipe.epochs)
        parts = [
            trainer.finish(unreplicate(state))(trainer.dataset.held_out["validation"].inputs)
            for trainer, state in zip(self.trainers, self.states, strict=True)
        ]
        return pooled(self.whole.dataset, parts)


def _line(trainer: Trainer, epoch: Epoch) -> dict[str, Any]:
    """What an epoch logs, with the policy that it ran under."""
    recipe, dataset = trainer.recipe, trainer.dataset
    predictions = Predictions.from_logits(epoch.logits, dataset.held_out["validation"].labels)
    means = {name: float(values.mean(dtype=np.float64)) for name, values in epoch.scalars.items()}
    step = np.int32(epoch.number * trainer.steps_per_epoch - 1)
    rate = _rate(recipe.for_step(), step, recipe.steps(len(dataset.train)))
    described = recipe.policy.describe(epoch.policy)
    return {
        "epoch": epoch.number,
        "loss": means.pop("loss"),
        "learning_rate": float(rate),
        "scalars": means,
        "validation": measure(predictions),
        "class_gap": class_gaps(predictions).tolist(),
        "member_class_gap": [class_gaps(member).tolist() for member in predictions.members],
        "policy": {name: np.asarray(value).tolist() for name, value in described.items()},
    }


_rate = jax.jit(Recipe.rate, static_argnums=(0, 2))


def _describe(line: dict[str, Any], examples: int) -> str:
    accuracy, low, high = accuracy_interval(line["validation"]["accuracy"], examples)
    note = (
        f"loss {line['loss']:.3f}, validation accuracy {accuracy:.1%} ({low:.0%} to {high:.0%}, "
        f"n={examples:,}), ECE {line['validation']['ece']:.1%}"
    )
    if "probability" in line["policy"]:
        note += f", mixing {np.mean(line['policy']['probability']):.0%}"
    return note
