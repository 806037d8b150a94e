"""The random forest, with and without Mixup."""

import numpy as np
import pytest
from helpers import read_csv
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import train_test_split

from camix.data.sources import small
from camix.runs import forest


def test_the_forest_without_folds_is_scikit_learns(cli, tmp_path):
    printed = cli(
        "reproduce",
        "forest",
        "--config=digits",
        "--config.forest.trees=10",
        "--config.forest.depth=5",
        f"--workdir={tmp_path}",
    )
    train = small.digits().train
    x, x_held, y, y_held = train_test_split(
        train.inputs.reshape(-1, 64), train.labels, random_state=1, test_size=0.5
    )
    reference = RandomForestRegressor(10, max_depth=5, random_state=1).fit(x, np.eye(10)[y])
    expected = np.mean(reference.predict(x_held).argmax(-1) == y_held)
    plain, mixed = read_csv(tmp_path / "forest")
    assert (
        float(plain["validation_accuracy"]) == pytest.approx(expected)
        and f"{expected:.6f}" in printed
    )
    assert mixed["nll"] != plain["nll"] and "Best by validation.accuracy" in printed


@pytest.mark.parametrize("per_example", [False, True])
def test_a_fold_blends_rows_and_targets_alike(per_example):
    mixed = np.arange(50) < 30
    rows, targets = forest.mixup_fold(
        np.random.RandomState(0), np.eye(50, dtype="f"), np.eye(50), mixed, 1.0, per_example
    )
    np.testing.assert_allclose(rows, targets, atol=1e-6)
    assert targets.argmax(-1).tolist() == list(range(30))
    assert (len(set(targets.max(-1).round(6)) - {1}) > 20) == per_example


def test_a_forests_camixup_decides_out_of_bag():
    generator = np.random.default_rng(0)
    rows, labels = generator.normal(size=(300, 2)).astype("f"), generator.integers(0, 3, 300)
    rows[labels == 0] += 2.5
    fitted = RandomForestRegressor(40, max_depth=2, oob_score=True, random_state=0).fit(
        rows, np.eye(3)[labels]
    )
    gaps = fitted.oob_prediction_.max(-1) - (fitted.oob_prediction_.argmax(-1) == labels)
    expected = np.bincount(labels, gaps) >= 0
    assert expected.any() and not expected.all()
    np.testing.assert_array_equal(forest.over_confident_classes(fitted, rows, labels), expected)
