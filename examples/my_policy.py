"""A mixing policy of your own, and a config that uses it, in one file.

camix train --config=examples/my_policy.py --workdir=runs/mine
camix reproduce quickstart --config=examples/my_policy.py
"""

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

import camix
from camix.augment import Policy, Table


def hardest_classes(alpha: float, count: int = 3) -> Policy:
    """Mixes the `count` classes with the worst validation NLL. `alpha` is `mixing.alpha`."""

    def init(members: int, classes: int, examples: int) -> Table:
        return Table.full(members, classes, probability=0.0, alpha=alpha)

    def update(table: Table, probs: jax.Array, labels: jax.Array) -> Table:
        in_class = jax.nn.one_hot(labels, probs.shape[-1])
        nll = -jnp.log((probs.mean(0) * in_class).sum(-1) + 1e-12)
        class_nll = nll @ in_class / jnp.maximum(in_class.sum(0), 1)
        hardest = jnp.argsort(class_nll)[-count:]
        return table._replace(probability=jnp.zeros_like(table.probability).at[:, hardest].set(1))

    return Policy(init, update)


def get_config(kind: str = "batch") -> ConfigDict:
    config = camix.load_config("digits", {"ensemble.method": kind})
    config.mixing.method = f"{__file__}:hardest_classes"
    config.mixing.options.count = 2
    return config
