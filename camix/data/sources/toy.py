"""Data that needs no files: scikit-learn's digits, and five clusters in the plane."""

import numpy as np

from camix.data.source import Source, Split
from camix.data.splits import carve


def digits() -> Source:
    """The UCI handwritten digits (Alpaydin and Kaynak, 1998): 1,797 images of 8×8."""
    from sklearn.datasets import load_digits  # Slow to import.

    bunch = load_digits()
    images = np.round(bunch.images * 255 / 16).astype(np.uint8)[..., None]
    test, train = carve(Split(images, bunch.target), 0.3)
    return Source(train, [str(digit) for digit in range(10)], test)


def five_clusters() -> Source:
    """Five Gaussians on a ring. Their unequal spreads make some classes easy and some hard."""
    generator = np.random.RandomState(0)
    angles = 2 * np.pi * np.arange(5) / 5
    centres = 3 * np.stack([np.sin(angles), np.cos(angles)], axis=1)
    spreads = np.array([0.3, 0.5, 0.9, 1.3, 0.7])

    def sample(per_class: int) -> Split:
        labels = np.repeat(np.arange(5), per_class)
        points = centres[labels] + spreads[labels, None] * generator.randn(len(labels), 2)
        return Split(points.astype(np.float32), labels)

    return Source(sample(200), list("ABCDE"), test=sample(1000))
