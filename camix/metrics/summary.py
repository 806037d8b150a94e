"""All the numbers that a run reports, from its members' logits `[M, N, K]`, as plain Python."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from camix.metrics.ensemble import disagreement, ensemble_log_probs, pairwise_kl
from camix.metrics.evaluator import Evaluator
from camix.metrics.temperature import fit_temperature

HEADLINE = ("accuracy", "nll", "brier", "ece", "confidence_gap")


@jax.jit
def _of_ensemble(logits: Any, labels: Any, temperature: Any) -> dict[str, jax.Array]:
    empty = Evaluator.empty(logits.shape[-1])
    return empty.update_from_logits(ensemble_log_probs(logits) / temperature, labels).compute()


@jax.jit
def _diversity(logits: Any) -> dict[str, jax.Array]:
    return {"disagreement": disagreement(logits).mean(), "pairwise_kl": pairwise_kl(logits).mean()}


@jax.jit
def _temperature(logits: Any, labels: Any) -> jax.Array:
    return fit_temperature(ensemble_log_probs(logits), jnp.asarray(labels))


def _plain(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {key: np.asarray(value).tolist() for key, value in arrays.items()}


def headline(logits: np.ndarray, labels: np.ndarray, temperature: float = 1.0) -> dict[str, float]:
    """The ensemble's five main metrics. The temperature applies after averaging the members."""
    metrics = _of_ensemble(logits, labels, temperature)
    return _plain({key: metrics[key] for key in HEADLINE})


def summarize(predictions: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, Any]:
    """The temperature fitted on `predictions["validation"]`, and each split's metrics."""
    validation = predictions["validation"]
    temperature = float(_temperature(validation["logits"], validation["labels"]))
    summary: dict[str, Any] = {"temperature": temperature}
    for name, split in predictions.items():
        logits, labels = split["logits"], split["labels"]
        summary[name] = _plain(_of_ensemble(logits, labels, 1.0) | _diversity(logits)) | {
            "scaled": headline(logits, labels, temperature),
            "members": [headline(member[None], labels) for member in logits],
        }
    return summary
