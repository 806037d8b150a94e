"""The train step, for every ensemble kind and mixing policy."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from camix import augment
from camix.models import Ensemble
from camix.training.devices import mean_over_devices, own_key, own_share, whole_batch
from camix.training.optimizer import Optimizer
from camix.training.views import Views


class TrainState(NamedTuple):
    """All that changes in a run, and so all that a checkpoint holds."""

    step: Any
    key: Any  # The seed's key as raw integers. Each step folds its number into it.
    params: Any
    batch_stats: Any
    optimizer: Any
    policy: Any
    loss_sum: Any  # Over this epoch's steps.


class Batch(NamedTuple):
    """One step's data. A Deep Ensemble has a stream for each member; the other kinds have one."""

    inputs: Any  # [streams, b, ...]: this device's share.
    labels: Any  # [streams, B]: the global batch's.
    ids: Any  # [streams, B]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that is compiled into the step. Runs with equal recipes share one compilation."""

    model: Ensemble
    mean: tuple[float, ...]
    std: tuple[float, ...]
    views: Views
    optimizer: Optimizer
    label_smoothing: float
    draw: Callable[..., jax.Array]
    observe: Callable[..., Any]


def normalize(inputs: jax.Array, mean: tuple[float, ...], std: tuple[float, ...]) -> jax.Array:
    return (inputs - jnp.array(mean)) / jnp.array(std)


def train_step(recipe: Recipe, state: TrainState, batch: Batch) -> TrainState:
    """One update, on one of the devices."""
    step_key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
    view_key, lambda_key, blend_key, dropout_key = jax.random.split(step_key, 4)
    model, views = recipe.model, recipe.views

    shape = (views.members, views.batch_size)
    pairs = augment.Pairs.of(*(jnp.broadcast_to(x, shape) for x in (batch.ids, batch.labels)))
    lam = own_share(recipe.draw(state.policy, lambda_key, pairs))
    inputs, lam = views.mix(blend_key, lam, views.make(view_key, batch.inputs))
    own, partner = (
        augment.smooth_labels(own_share(labels), model.num_classes, recipe.label_smoothing)
        for labels in (pairs.labels, pairs.partner_labels)
    )
    targets = augment.mix(lam, own, partner)

    def objective(params: Any) -> tuple[jax.Array, Any]:
        logits, updated = model.apply(
            {"params": params, "batch_stats": state.batch_stats},
            normalize(inputs, recipe.mean, recipe.std),
            train=True,
            mutable="batch_stats",
            rngs={"dropout": own_key(dropout_key)},
        )
        logits, losses = member_losses(logits, targets, views.jensen_shannon)
        # Independent networks each get the gradient that they would get alone.
        total = losses.sum() if model.method == "deep" else losses.mean()
        return total, (losses.mean(), logits, updated["batch_stats"])

    grads, (loss, logits, batch_stats) = jax.grad(objective, has_aux=True)(state.params)
    grads, loss = mean_over_devices((grads, loss))
    updates, optimizer = recipe.optimizer.build().update(grads, state.optimizer, state.params)
    return state._replace(
        step=state.step + 1,
        params=optax.apply_updates(state.params, updates),
        batch_stats=batch_stats,
        optimizer=optimizer,
        policy=recipe.observe(state.policy, pairs, whole_batch(logits)),
        loss_sum=state.loss_sum + loss,
    )


def member_losses(
    logits: jax.Array, targets: jax.Array, jensen_shannon: float
) -> tuple[jax.Array, jax.Array]:
    """The logits `[M, b, K]` that `targets` are for, and each member's loss `[M]`."""
    consistency: Any = 0.0
    if jensen_shannon:
        of_views = jnp.stack(jnp.split(logits, 3, axis=1))
        logits, consistency = of_views[0], jensen_shannon * augment.jensen_shannon(of_views)
    return logits, (optax.softmax_cross_entropy(logits, targets) + consistency).mean(1)
