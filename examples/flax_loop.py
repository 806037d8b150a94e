"""CAMixup and the ECE evaluator inside a plain Flax loop: python examples/flax_loop.py"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

from camix import augment
from camix.metrics import Evaluator

CLASSES, BATCH, EPOCHS = 10, 50, 30


def train(policy: augment.Policy) -> dict[str, jax.Array]:
    """Trains a small network on digits under `policy`, and returns its test metrics."""
    images, labels = load_digits(return_X_y=True)
    x, y = jnp.asarray(images / 16), jnp.asarray(labels)
    generator = np.random.default_rng(0)
    training, validation, test = np.split(generator.permutation(len(y)), [1000, 1300])

    model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(CLASSES)])
    params = model.init(jax.random.key(0), x[:1])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(5e-3))
    mixing = policy.init(1, CLASSES, len(y))  # One member: arrays have a leading axis of 1.

    @jax.jit
    def step(state: TrainState, mixing: Any, ids: jax.Array) -> TrainState:
        key = jax.random.fold_in(jax.random.key(1), state.step)
        lam = policy.draw(mixing, key, augment.Pairs.of(ids, y[ids]))
        inputs, targets = (
            augment.mix(lam, batch, augment.partners(batch))
            for batch in (x[ids], jax.nn.one_hot(y[ids], CLASSES))
        )

        def loss(params: Any) -> jax.Array:
            return optax.softmax_cross_entropy(state.apply_fn(params, inputs), targets).mean()

        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    for _ in range(EPOCHS):
        for ids in generator.permutation(training).reshape(-1, 1, BATCH):
            state = step(state, mixing, ids)
        probs = jax.nn.softmax(state.apply_fn(state.params, x[validation]))
        mixing = policy.update(mixing, probs[None], y[validation])

    evaluator = Evaluator.empty(CLASSES)
    for ids in np.array_split(test, 7):
        evaluator = evaluator.update_from_logits(state.apply_fn(state.params, x[ids]), y[ids])
    return evaluator.compute()


if __name__ == "__main__":
    for name, policy in [("Mixup", augment.mixup()), ("CAMixup", augment.camixup())]:
        metrics = train(policy)
        print(f"{name}: accuracy {metrics['accuracy']:.3f}, ECE {metrics['ece']:.3f}")
