"""The loop over epochs: train, validate, update the policy, log, save."""

import contextlib
import functools
import json
import time
from typing import Any

import jax
import numpy as np
import scipy.special

from camix.errors import InputError, TrainingError
from camix.metrics.summary import headline
from camix.runs.folder import RunFolder
from camix.training import hosts
from camix.training.build import Plan
from camix.training.checkpoints import Checkpoints
from camix.training.devices import unreplicate
from camix.training.epoch import EpochRunner
from camix.training.optimizer import Optimizer
from camix.training.predict import Predictor
from camix.training.progress import Progress, say, tensorboard
from camix.training.step import TrainState

MAP_SIDE = 150


def fit_network(plan: Plan, folder: RunFolder) -> dict[str, dict[str, np.ndarray]]:
    """Trains from the folder's last checkpoint, if any. Returns the predictions to save."""
    dataset = plan.dataset
    predictor = Predictor(plan.config, plan.recipe.model, dataset.info, plan.devices)
    variables = _variables(_run_epochs(plan, folder, predictor))
    predictions = {
        name: {"logits": predictor.logits(variables, split.inputs), "labels": split.labels}
        for name, split in dataset.held_out.items()
    }
    if dataset.info.shape == (2,):  # Points in a plane: save what a map of confidence needs.
        points = np.asarray(dataset.train.inputs)
        margin = np.ptp(points, axis=0) / 5
        x, y = np.linspace(points.min(0) - margin, points.max(0) + margin, MAP_SIDE).T
        grid = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2).astype(np.float32)
        logits = predictor.logits(variables, grid)
        predictions["map"] = {"logits": logits, "x": x, "y": y}
        predictions["map"] |= {"points": points, "labels": dataset.train.labels}
    return predictions


def _run_epochs(plan: Plan, folder: RunFolder, predictor: Predictor) -> TrainState:
    epochs, state = plan.config.train.epochs, plan.initial_state()
    checkpoints = Checkpoints(folder.path / "checkpoints")
    done = hosts.on_writer(lambda: max(checkpoints.epochs(), default=0))
    if done:
        state = checkpoints.restore(done, like=state)
        say(f"Resuming after epoch {done}.")
    state = plan.devices.replicate(state)
    history = [json.dumps(line) for line in folder.history()[:done]]
    runner, progress = EpochRunner(plan), Progress(epochs, plan.steps_per_epoch, done)

    with contextlib.closing(progress), contextlib.ExitStack() as stack:
        if hosts.is_writer():
            log = stack.enter_context(tensorboard(folder.path / "tensorboard", done + 1))

        def record(line: dict[str, Any], state: TrainState) -> None:
            history.append(json.dumps(line))
            folder.write_history(history)
            log(line)
            if line["epoch"] == epochs or checkpoints.is_due():
                checkpoints.save(line["epoch"], unreplicate(state))

        for epoch in range(done + 1, epochs + 1):
            started = time.monotonic()
            state = runner.run(state, runner.feed(epoch), progress.advance)
            state, line = _end_epoch(plan, predictor, state, epoch)
            line["seconds"] = time.monotonic() - started
            hosts.on_writer(functools.partial(record, line, state))
            progress.end_epoch(line)
    return state


def _end_epoch(
    plan: Plan, predictor: Predictor, state: TrainState, epoch: int
) -> tuple[TrainState, dict[str, Any]]:
    """Validates and lets the policy decide. The line logs the policy that this epoch ran under."""
    validation = plan.dataset.held_out["validation"]
    loss_sum, policy = unreplicate((state.loss_sum, state.policy))
    logits = predictor.logits(_variables(state), validation.inputs)
    if not (np.isfinite(loss_sum) and np.isfinite(logits).all()):
        raise TrainingError(
            f"The loss became non-finite in epoch {epoch}, so the run stopped; its last good "
            "checkpoint is kept. Try a lower train.learning_rate."
        )
    line = {
        "epoch": epoch,
        "loss": float(loss_sum) / plan.steps_per_epoch,
        "learning_rate": float(_rate(plan.recipe.optimizer, epoch * plan.steps_per_epoch - 1)),
        "validation": headline(logits, validation.labels),
        "policy": {k: np.asarray(v).tolist() for k, v in plan.policy.describe(policy).items()},
    }
    probs = scipy.special.softmax(logits, axis=-1)
    if plan.recipe.model.method == "dropout":  # One network, judged by the mean of its samples.
        probs = probs.mean(0, keepdims=True)
    updated = plan.policy.update(*jax.device_put((policy, probs, validation.labels)))
    policy, loss_sum = plan.devices.replicate((_shaped_like(policy, updated), np.float32(0)))
    return state._replace(policy=policy, loss_sum=loss_sum), line


_rate = jax.jit(Optimizer.rate, static_argnums=0)


def _shaped_like(old: Any, new: Any) -> Any:
    """The policy's new state in its old types, which the step was compiled for."""
    before, after = (jax.tree.map(np.shape, tree) for tree in (old, new))
    if before != after:
        raise InputError(
            f"The policy's update must keep its state's shapes: {before} became {after}."
        )
    return jax.tree.map(lambda was, now: np.asarray(now, was.dtype), old, new)


def _variables(state: TrainState) -> dict[str, Any]:
    return {"params": state.params, "batch_stats": state.batch_stats}
