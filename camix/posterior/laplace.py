"""The Laplace approximation of a network's last layer (Kristiadi et al., 2020)."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from camix.errors import InputError
from camix.models import Kind
from camix.models.ensemble import VARIANCE, Variables
from camix.posterior.posterior import Posterior
from camix.trained import Trained

_EXAMPLES_AT_A_TIME = 8_192


@dataclasses.dataclass(frozen=True)
class Laplace(Posterior):
    """A Gaussian over each member's last layer, fitted to the unmixed training set.

    With the features φ, which end in a 1 for the bias, and the probabilities p, its precision is
    (Σ φφᵀ) ⊗ mean(diag p − ppᵀ) + τ I. A logit z with the variance v then becomes
    z / √(1 + π v / 8) (https://arxiv.org/abs/2002.10118). The prior's precision τ is `prior`, or by
    default that of the highest marginal likelihood. It reads no labels.
    """

    prior: float = 0.0

    def __post_init__(self) -> None:
        if self.prior < 0:
            raise ValueError("prior must be above 0, or 0 to choose it by marginal likelihood.")

    def check(self, kind: Kind, optimizer: Any, epochs: int) -> None:
        """The head must be one fixed linear layer."""
        if not kind.has_linear_head:
            raise InputError(
                f"posterior.method=laplace needs logits that are linear in the features, and "
                f"{type(kind).__name__}'s head has a posterior of its own. Use another kind."
            )

    def members(self, state: Any, trained: Trained) -> list[Variables]:
        """The last weights, with what gives each logit's variance: `Ensemble.outputs` reads it."""
        sums = [0.0] * 3
        for features, logits in _outputs(trained):
            probs = scipy.special.softmax(logits, axis=-1)
            spread = probs.sum(1)[..., None] * np.eye(probs.shape[-1]) - probs.mT @ probs
            terms = features.mT @ features, features.mT @ logits, spread
            sums = [total + term for total, term in zip(sums, terms, strict=True)]
        bases, tables = zip(*map(self._fit, *sums), strict=True)  # type: ignore[call-overload]
        return [{VARIANCE: {"basis": np.array(bases, "f4"), "table": np.array(tables, "f4")}}]

    def _fit(self, gram: np.ndarray, cross: np.ndarray, spread: np.ndarray) -> tuple[Any, Any]:
        """From one member's Σ φφᵀ, Σ φzᵀ and Σ (diag p − ppᵀ): U and T, so that v = (φ U)² T."""
        (of_features, basis), count = np.linalg.eigh(gram), gram[-1, -1]
        of_classes, directions = np.linalg.eigh(spread / count)
        curvatures = np.outer(of_features.clip(0), of_classes.clip(0))
        # The layer as the member applies it, with any rank-1 factors or adapters multiplied in.
        # The weights of a feature that is always 0 count as 0, as they would at the optimum.
        weights = np.linalg.pinv(gram, 1e-10, hermitian=True) @ cross
        prior = self.prior or best_prior(curvatures, np.square(weights).sum())
        return basis, (1 / (curvatures + prior)) @ np.square(directions).T


def best_prior(curvatures: np.ndarray, square_norm: float) -> float:
    """The τ that minimises τ ‖θ‖² + Σ log(1 + λ / τ), for the likelihood's `curvatures` λ."""

    def cost(log_prior: float) -> float:
        prior = np.exp(log_prior)
        return prior * square_norm + np.log1p(curvatures / prior).sum()

    return float(np.exp(scipy.optimize.minimize_scalar(cost, bounds=(-15, 15)).x))


def _outputs(trained: Trained) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each chunk of the training set, `φ [M, n, F + 1]` and logits `[M, n, K]`."""
    train = trained.training_set()
    predictor = dataclasses.replace(trained.predictor, test_time="none")
    variables = predictor.devices.replicate(trained.variables)
    for rows in np.array_split(np.arange(len(train)), -(-len(train) // _EXAMPLES_AT_A_TIME)):
        logits, features = predictor.member_outputs(variables, train.take(rows).inputs)
        features = np.broadcast_to(features, (len(logits), *features.shape[1:]))
        with_bias = np.pad(features.astype(float), [(0, 0), (0, 0), (0, 1)], constant_values=1)
        yield with_bias, logits.astype(float)
