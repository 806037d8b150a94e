"""Variants of the turned ensemble on the holdout of `cifar10_12k`.

camix reproduce benchmarks/turned_variants.py

Most have two members, which halves their cost, so compare them with the row "Two members".
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from camix import Experiment
from camix.losses import Loss, View
from camix.models.kinds.turned import TurnedEnsemble
from camix.models.layers import Layers


@dataclasses.dataclass(frozen=True)
class JointSoftmax(TurnedEnsemble):
    """One softmax over every pair of turn and class, as Lee, Hwang and Shin train it.

    It has no factors, which would tell the network the turn that it is to recognise.
    """

    factors: bool = False

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        """Each row's log p(its own turn, class), `[M·B, K]`. Its softmax is p(class | turn)."""
        joint = jax.nn.log_softmax(layers.dense(features * self.size**0.5, self.size * classes))
        joint = joint.reshape(self.size, -1, self.size, classes)
        return jnp.concatenate([joint[m, :, m] for m in range(self.size)])


@dataclasses.dataclass(frozen=True)
class JointCrossEntropy(Loss):
    """The loss of a `JointSoftmax`, whose logits are log-probabilities already."""

    def __call__(self, logits: Sequence[jax.Array], views: Sequence[View]) -> jax.Array:
        """−log p(turn, class), `[M, b]`."""
        return -(views[0].targets * logits[0]).sum(-1)


TWO = {"ensemble.method": "turned", "ensemble.size": 2}
JOINT = {
    "ensemble.method": f"{__file__}:JointSoftmax",
    "train.loss": f"{__file__}:JointCrossEntropy",
}
WIDER = {"model.width": 36}  # Two such members have about the FLOPs of four.
EXPERIMENT = Experiment(
    title="Variants of the turned ensemble",
    rows=[
        {"label": "Two members", **TWO},
        {"label": "Two, wider", **TWO, **WIDER},
        {"label": "Two, joint softmax", **TWO, **JOINT},
        {"label": "Two, joint softmax, wider", **TWO, **JOINT, **WIDER},
        {"label": "Four, joint softmax", **JOINT},
        {"label": "Two, TrivialAugment", **TWO, "augment.method": "trivial"},
    ],
    tables=["leaderboard"],
    config="cifar10_12k",
    settings={"mixing.method": "none"},
    seeds=1,
    splits=["holdout"],
)
