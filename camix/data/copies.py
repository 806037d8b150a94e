"""Finds copies and near-copies among images, from a pretrained model's features of them."""

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

MOST_SEARCHED = 100_000  # The search compares every pair.
_NEIGHBOURS = 10
_SAME, _NEAR, _SHARE_OF_USUAL = 0.01, 0.15, 0.25
_VALUES_PER_CHUNK = 2**22


def group_copies(features: np.ndarray) -> np.ndarray:
    """A number `[N]` for each row of `features [N, F]`, which copies and near-copies share.

    Distance is one minus the cosine of the centred features. Two images are copies if they are all
    but the same, or are near and also four times nearer than either's tenth neighbour is. So a set
    whose images all look alike is not taken for one group.
    """
    count = len(features)
    points = features - features.mean(0)
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
    distances, neighbours = _nearest(points, min(_NEIGHBOURS, count - 1))
    usual = distances.max(1)
    limit = (_SHARE_OF_USUAL * np.minimum(usual[:, None], usual[neighbours])).clip(_SAME, _NEAR)
    rows, places = np.nonzero(distances < limit)
    links = scipy.sparse.coo_array(
        ([1] * len(rows), (rows, neighbours[rows, places])), (count,) * 2
    )
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]


def _nearest(points: np.ndarray, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances and the rows, each `[N, wanted]`, of every point's nearest others."""
    step, parts = max(_VALUES_PER_CHUNK // len(points), 1), []
    for start in range(0, len(points), step):
        distances = 1 - points[start : start + step] @ points.T
        np.fill_diagonal(distances[:, start:], np.inf)
        rows = distances.argpartition(wanted - 1)[:, :wanted].copy()
        parts.append((np.take_along_axis(distances, rows, 1), rows))
    distances, rows = map(np.concatenate, zip(*parts, strict=True))
    return distances, rows
