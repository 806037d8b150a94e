"""What every mixing policy has, and the two fixed ones: no mixing, and Mixup.

An example becomes λ · itself + (1 − λ) · its partner. `mixing.alpha` reaches that λ as follows:

    mixup(alpha), camixup(alpha)   the config's α is an argument of the function that it names
    Policy.init                    puts α in the policy's state, a `Table`, in `TrainState.policy`
    Policy.draw                    in each step, `draw_from_table` reads α and calls `sample_lambda`
    sample_lambda                  draws λ ~ Beta(α, α), and by default takes max(λ, 1 − λ)
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from camix.augment.blend import partners, sample_lambda
from camix.plugins import titled


class Pairs(NamedTuple):
    """The examples of a step and their partners, each `[M, B]`. Ids index the training set."""

    ids: jax.Array
    labels: jax.Array
    partner_ids: jax.Array
    partner_labels: jax.Array

    @classmethod
    def of(cls, ids: jax.Array, labels: jax.Array) -> "Pairs":
        """Pairs each of `ids [M, B]` and `labels [M, B]` with its neighbour, as `partners` does."""
        return cls(ids, labels, partners(ids), partners(labels))


class Table(NamedTuple):
    """How often each member mixes each class, and with which α. Both are `[M, K]`."""

    probability: jax.Array
    alpha: jax.Array

    @classmethod
    def full(cls, members: int, classes: int, probability: float, alpha: float) -> "Table":
        """The table `[members, classes]` with one `probability` and one `alpha` throughout."""
        shape = (members, classes)
        return cls(jnp.full(shape, probability, jnp.float32), jnp.full(shape, alpha, jnp.float32))


def draw_from_table(table: Table, key: jax.Array, pairs: Pairs) -> jax.Array:
    """λ `[M, B]`: a Beta draw where the example's own class is mixed, and 1 elsewhere."""
    probability = jnp.take_along_axis(table.probability, pairs.labels, axis=1)
    alpha = jnp.take_along_axis(table.alpha, pairs.labels, axis=1)
    switch_key, lambda_key = jax.random.split(key)
    mixed = jax.random.bernoulli(switch_key, probability)
    return jnp.where(mixed, sample_lambda(lambda_key, alpha), 1.0)


def keep_state(state: Any, *_: Any) -> Any:
    """The default `update` and `observe`, which change nothing."""
    return state


def same_lambda(state: Any, pairs: Pairs, lam: jax.Array) -> jax.Array:
    """The default `label_lambda`: labels are mixed by the inputs' own `lam [M, b]`."""
    return lam


def describe_table(state: Any) -> dict[str, jax.Array]:
    """The default `describe`: a `Table`'s two arrays `[M, K]`, and nothing of another state."""
    return state._asdict() if isinstance(state, Table) else {}


@dataclasses.dataclass(frozen=True)
class Policy:
    """Pure functions over a pytree of arrays, as an optax optimiser is.

    The state is part of the train state: it is checkpointed, and changing it never recompiles.
    A policy whose state is a `Table` needs only `init` and `update`.

    Attributes:
        init: `(members, classes, examples) -> state`.
        update: `(state, probs [M, N, K], labels [N]) -> state`, on validation between epochs.
        draw: `(state, key, pairs) -> λ [M, B]`, in the step. λ = 1 leaves an example unmixed.
        observe: `(state, pairs, logits [M, B, K]) -> state`, in the step.
        describe: `state -> {name: array}`, logged each epoch. Figures read `probability [M, K]`.
        label_lambda: `(state, pairs, λ) -> λ`, each `[M, b]` for one device's examples: what the
            labels are mixed by, given what the inputs were.
        own_dominates: whether an example must keep the larger part of a CutMix image, as it must
            where its own class or history has decided how it is mixed.
    """

    init: Callable[[int, int, int], Any]
    update: Callable[[Any, jax.Array, jax.Array], Any] = keep_state
    draw: Callable[[Any, jax.Array, Pairs], jax.Array] = draw_from_table
    observe: Callable[[Any, Pairs, jax.Array], Any] = keep_state
    describe: Callable[[Any], dict[str, jax.Array]] = describe_table
    label_lambda: Callable[[Any, Pairs, jax.Array], jax.Array] = same_lambda
    own_dominates: bool = True


@titled("no mixing")
def no_mixing() -> Policy:
    """The policy whose λ `[M, B]` is always 1. Its state is a `Table` of zero probabilities."""
    return Policy(lambda members, classes, examples: Table.full(members, classes, 0.0, 1.0))


@titled("Mixup")
def mixup(alpha: float = 1.0) -> Policy:
    """Blends every example with a partner, in its input and in its label (Mixup).

    Each becomes λ · own + (1 − λ) · partner's, with λ from Beta(α, α) (Zhang et al., 2018,
    https://arxiv.org/abs/1710.09412). Each example and member has a draw of its own, `[M, B]`,
    folded to at least ½. α = 1 is uniform, and a smaller α mixes less.

    >>> mixup(alpha=0.2).init(1, 3, 100).probability
    Array([[1., 1., 1.]], dtype=float32)
    """

    def init(members: int, classes: int, examples: int) -> Table:
        return Table.full(members, classes, probability=1.0, alpha=alpha)

    return Policy(init, own_dominates=False)
