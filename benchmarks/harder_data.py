"""Two harder forms of Fashion-MNIST, at 14×14 pixels an item, to try a policy on untuned.

camix reproduce feedback --config=fashion_mnist --config.data.name=benchmarks/harder_data.py:pairs
"""

import numpy as np

from camix.data import Source, Split
from camix.data.sources.small import fashion_mnist


def pairs(directory: str) -> Source:
    """100 classes: two items side by side, to be named in order."""
    source = _small_fashion(directory)

    def paired(split: Split) -> Split:
        images, labels = np.asarray(split.inputs), split.labels
        return Split(
            np.concatenate([images[::2], images[1::2]], axis=2), 10 * labels[::2] + labels[1::2]
        )

    names = [f"{left} + {right}" for left in source.class_names for right in source.class_names]
    return Source(paired(source.train), names, source.test and paired(source.test))


def long_tail(directory: str) -> Source:
    """Imbalanced classes, in every split: the last has a twentieth of the first's examples."""
    source = _small_fashion(directory)

    def thinned(split: Split) -> Split:
        chance = np.geomspace(1, 1 / 20, 10)[split.labels]
        return split.take(np.flatnonzero(np.random.RandomState(0).rand(len(split)) < chance))

    return Source(thinned(source.train), source.class_names, source.test and thinned(source.test))


def _small_fashion(directory: str) -> Source:
    def halved(split: Split) -> Split:
        blocks = np.asarray(split.inputs).reshape(-1, 14, 2, 14, 2, 1)
        return Split(blocks.mean((2, 4)).astype(np.uint8), split.labels.astype(int))

    source = fashion_mnist(directory)
    return Source(halved(source.train), source.class_names, source.test and halved(source.test))
