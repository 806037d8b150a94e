"""Scores of each example, on plain arrays: proper scores, diversity, and OOD detection.

Those that are annotated `Any` take NumPy or JAX arrays, and return the same kind.
"""

import math
from collections.abc import Sequence
from typing import Any

import chex
import jax.numpy as jnp
import numpy as np
import scipy.special

PROBABILITY_FLOOR = 1e-12  # Keeps NLL finite where the label's probability is given as 0.
NEIGHBOURS = 5
_VALUES_PER_CHUNK = 2**22


def log_softmax(logits: Any) -> Any:
    """Log-probabilities from `logits [..., K]`. A logit of −∞ is a probability of 0."""
    xp = logits.__array_namespace__()
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


def finite_logs(log_probs: Any) -> Any:
    """`log_probs` of any shape, with each probability of exactly 0 counted as 10⁻¹²."""
    xp = log_probs.__array_namespace__()
    return xp.where(xp.isneginf(log_probs), math.log(PROBABILITY_FLOOR), log_probs)


def negative_log_likelihood(log_probs: Any, labels: Any) -> Any:
    """How surprising each label is, in nats: −log p(label).

    It takes `log_probs [N, K]` and `labels [N]`, and gives `[N]`.

    >>> import numpy as np
    >>> negative_log_likelihood(np.log([[0.5, 0.5], [0.9, 0.1]]), np.array([0, 1])).round(3)
    array([0.693, 2.303])
    """
    xp = log_probs.__array_namespace__()
    return 0.0 - finite_logs(xp.take_along_axis(log_probs, labels[:, None], axis=-1)[:, 0])


def brier_score(probs: Any, labels: Any) -> Any:
    """The squared distance `[N]` of `probs [N, K]` from the one-hot `labels [N]`.

    It is Σₖ (pₖ − yₖ)² (Brier, 1950): a sum over classes, so it runs from 0 to 2.
    """
    xp = probs.__array_namespace__()
    return xp.square(probs - (labels[:, None] == xp.arange(probs.shape[-1]))).sum(-1)


def average_members(probs: Any) -> Any:
    """An ensemble's prediction: the mean of its members' probabilities, `[M, N, K]` to `[N, K]`.

    It is p = (1 / M) Σᵢ pᵢ (Lakshminarayanan et al., 2017, https://arxiv.org/abs/1612.01474).
    Averaging logits instead would not lower confidence, which is the effect under study.
    """
    chex.assert_rank(probs, 3)
    return probs.mean(0)


def average_logs(log_probs: Any) -> Any:
    """`average_members` on log-probabilities `[M, N, K]`, which `exp` could round to 0."""
    xp = log_probs.__array_namespace__()
    largest = finite_logs(log_probs.max(0))
    with np.errstate(divide="ignore"):
        return xp.log(average_members(xp.exp(log_probs - largest))) + largest


def ensemble_log_probs(logits: Any) -> Any:
    """The log of the members' mean probabilities, `[N, K]`, from their `logits [M, N, K]`.

    It is log((1 / M) Σᵢ softmax(zᵢ)), and can stand for the ensemble's logits, as in
    `fit_temperature`.

    >>> logits = np.log([[[0.9, 0.1]], [[0.5, 0.5]]])
    >>> [f"{p:.1f}" for p in np.exp(ensemble_log_probs(logits))[0]]
    ['0.7', '0.3']
    """
    return average_logs(log_softmax(jnp.asarray(logits)))


def disagreement(logits: Any) -> Any:
    """The fraction `[N]` of pairs of members that name different classes, from `logits [M, N, K]`.

    It is Σᵢⱼ 1(argmax zᵢ ≠ argmax zⱼ) / (M (M − 1)), from 0 to 1, and is 0 for a single network
    (Fort et al., 2019, https://arxiv.org/abs/1912.02757).

    >>> disagreement(jnp.array([[[2.0, 0.0]], [[0.0, 1.0]]]))
    Array([1.], dtype=float32)
    """
    chex.assert_rank(logits, 3)
    predicted = logits.argmax(-1)
    return (predicted[:, None] != predicted).sum((0, 1)) / _ordered_pairs(len(logits))


def pairwise_kl(logits: Any) -> Any:
    """How far the members' probabilities are apart, in nats `[N]`, from their `logits [M, N, K]`.

    It is Σᵢⱼ KL(pᵢ ‖ pⱼ) / (M (M − 1)). As in NLL, a probability of 0 counts as 10⁻¹² inside the
    logarithm.

    >>> print(f"{pairwise_kl(np.log([[[0.9, 0.1]], [[0.5, 0.5]]]))[0]:.3f}")
    0.439
    """
    return mean_divergence(log_softmax(jnp.asarray(logits)))


def mean_divergence(log_probs: Any) -> Any:
    """`pairwise_kl` `[N]`, from the members' `log_probs [M, N, K]`."""
    chex.assert_rank(log_probs, 3)
    logs = finite_logs(log_probs)
    # Σᵢⱼ pᵢ (log pᵢ − log pⱼ) = Σᵢ pᵢ (M log pᵢ − Σⱼ log pⱼ), which is linear in M.
    total = log_probs.__array_namespace__().exp(log_probs) * (len(logs) * logs - logs.sum(0))
    return total.sum((0, 2)) / _ordered_pairs(len(logs))


def _ordered_pairs(members: int) -> int:
    return max(members * (members - 1), 1)


def uncertainty_scores(logits: np.ndarray) -> dict[str, np.ndarray]:
    """Four OOD scores, each `[N]`, from the members' `logits [M, N, K]`.

    For the mean p of the members' probabilities pᵢ, they are −maxₖ pₖ; the entropy H(p);
    H(p) − meanᵢ H(pᵢ); and the members' mean energy, −log Σ exp(logits) (Liu et al., 2020,
    https://arxiv.org/abs/2010.03759).
    """
    logits = logits.astype(np.float64)
    members = scipy.special.softmax(logits, axis=-1)
    probs = average_members(members)
    entropy = scipy.special.entr(probs).sum(-1)
    return {
        "max_probability": -probs.max(-1),
        "entropy": entropy,
        "mutual_information": entropy - scipy.special.entr(members).sum(-1).mean(0),
        "energy": -scipy.special.logsumexp(logits, axis=-1).mean(0),
    }


def neighbour_distance(features: np.ndarray, training: np.ndarray) -> np.ndarray:
    """The mean distance `[N]` from each of `features [N, F]` to its 5 nearest in `training [n, F]`.

    Both are scaled to length 1 first, so a distance is √(2 − 2 · cosine), from 0 to 2. Sun et al.
    (2022, https://arxiv.org/abs/2204.06507) take the distance to the k-th nearest alone, which is
    noisier on a small training set.
    """
    features, training = unit_length(features), unit_length(training)
    count, step = min(NEIGHBOURS, len(training)), max(_VALUES_PER_CHUNK // len(training), 1)
    chunks = (features[start : start + step] for start in range(0, len(features), step))
    cosines = [np.partition(chunk @ training.T, -count)[:, -count:].copy() for chunk in chunks]
    return np.sqrt(np.maximum(2 - 2 * np.concatenate(cosines), 0)).mean(1)


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """`vectors [..., F]` scaled to length 1, in float32. A vector of zeros stays as it is."""
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def auroc(
    negatives: np.ndarray, positives: np.ndarray, weights: Sequence[np.ndarray] | None = None
) -> float:
    """The chance that one of `positives [n]` scores above one of `negatives [N]`. A tie is half.

    `weights` has those of the negatives, and then those of the positives.
    """
    levels = np.union1d(negatives, positives)
    below, above = (
        np.bincount(levels.searchsorted(scores), own, len(levels))
        for scores, own in zip((negatives, positives), weights or (None, None), strict=True)
    )
    return float(above @ (below.cumsum() - below / 2) / below.sum() / above.sum())


def fpr95(in_distribution: np.ndarray, ood: np.ndarray) -> float:
    """The fraction of `ood [n]` below the threshold that accepts 95% of `in_distribution [N]`."""
    return float(np.mean(ood <= np.quantile(in_distribution, 0.95, method="inverted_cdf")))
