"""Measures of selective prediction and of OOD detection."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.neighbors import NearestNeighbors

from camix.metrics import Predictions, metric
from camix.metrics.scores import auroc, fpr95, neighbour_distance, uncertainty_scores


@pytest.mark.parametrize("seed", range(5))
def test_aurc_and_augrc_accept_ties_together(seed):
    generator = np.random.default_rng(seed)
    confidence, right = generator.random(60).round(1 + seed), generator.integers(0, 2, 60)
    found = Predictions.from_top_labels(right, confidence, np.ones(60, int))
    wrong = [1 - right[confidence >= level] for level in confidence]
    assert metric.aurc(found) == pytest.approx(np.mean([x.mean() for x in wrong]))
    assert metric.augrc(found) == pytest.approx(np.mean([x.sum() / 60 for x in wrong]))


@pytest.mark.parametrize("digits", [0, 9])
def test_auroc_and_fpr95_are_scikit_learns(digits):
    generator = np.random.default_rng(0)
    familiar, strangers = (generator.normal(mean, 1, 200).round(digits) for mean in (0, 1.5))
    is_familiar, scores = np.arange(400) < 200, -np.concatenate([familiar, strangers])
    assert auroc(familiar, strangers) == pytest.approx(roc_auc_score(is_familiar, scores))
    accepted_strangers, accepted, _ = roc_curve(is_familiar, scores, drop_intermediate=False)
    assert fpr95(familiar, strangers) == accepted_strangers[np.argmax(accepted >= 0.95)]


def test_the_scores_of_strangeness_on_known_values():
    found = uncertainty_scores(np.log([[[1.8, 0.2]], [[0.1, 0.9]]]))
    own = -(0.9 * np.log(0.9) + 0.1 * np.log(0.1))
    wanted = [-0.5, np.log(2), np.log(2) - own, -np.log(2) / 2]
    assert np.concatenate([*found.values()]) == pytest.approx(wanted)
    training, new = np.split(np.random.default_rng(0).normal(size=(2510, 5)), [2500])
    unit = [x / np.linalg.norm(x, axis=1, keepdims=True) for x in (training, new)]
    nearest = NearestNeighbors(n_neighbors=5).fit(unit[0]).kneighbors(unit[1])[0]
    assert np.allclose(neighbour_distance(new, training), nearest.mean(1), atol=1e-5)
