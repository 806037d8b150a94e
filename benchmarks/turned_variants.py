"""Variants of the turned ensemble on the holdout.

camix reproduce benchmarks/turned_variants.py

Add --config.data.name=benchmarks/turned_variants.py:without_up for images that have no upright, or
--config=cifar10_12k for the fast network.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from camix import Experiment
from camix.data import Source, Split
from camix.data.sources import cifar
from camix.models.kinds import TurnedEnsemble


@dataclasses.dataclass(frozen=True)
class RolledColours(TurnedEnsemble):
    """The members see the colour channels in different orders, and the image as it stands."""

    def turn(self, images: jax.Array, member: int) -> jax.Array:
        """`images [B, H, W, C]` with their channels rolled by `member` places."""
        return jnp.roll(images, member, axis=-1)


def without_up(directory: str) -> Source:
    """CIFAR-10 with each image turned at random, as a slide or a satellite image would be."""
    source, generator = cifar.read(directory, 10), np.random.default_rng(0)

    def turned(split: Split) -> Split:
        turns = generator.integers(4, size=len(split)).tolist()
        images = list(map(np.rot90, np.asarray(split.inputs), turns))
        return Split(np.stack(images), split.labels)

    assert source.test is not None
    return dataclasses.replace(source, train=turned(source.train), test=turned(source.test))


def row(label: str, kind: str, size: int) -> dict[str, object]:
    """An ensemble of this kind and size."""
    return {"label": label, "ensemble.method": kind, "ensemble.size": size}


EXPERIMENT = Experiment(
    title="Variants of the turned ensemble",
    rows=[
        {"label": "Single", "ensemble.method": "single"},
        row("Two members", "turned", 2),
        row("Four members", "turned", 4),
        row("Two, a softmax each", "turned", 2) | {"ensemble.options.joint": False},
        row("Two, colours rolled", f"{__file__}:RolledColours", 2),
        row("Two, TrivialAugment", "turned", 2) | {"augment.method": "trivial"},
    ],
    tables=["leaderboard"],
    config="cifar10_6k",
    settings={"mixing.method": "none"},
    seeds=1,
    splits=["holdout"],
)
