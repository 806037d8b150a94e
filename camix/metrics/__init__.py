"""One definition of each measure, on arrays. M members, N examples, K classes."""

from camix.metrics.evaluator import Evaluator, ece, fit_temperature
from camix.metrics.metric import Metric
from camix.metrics.predictions import Predictions
from camix.metrics.scores import disagreement, ensemble_log_probs, pairwise_kl

__all__ = [
    "Evaluator",
    "Metric",
    "Predictions",
    "disagreement",
    "ece",
    "ensemble_log_probs",
    "fit_temperature",
    "pairwise_kl",
]
