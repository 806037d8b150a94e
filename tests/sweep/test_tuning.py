"""A search that goes on past the edge of its range."""

import pytest
from helpers import read_csv

from camix.sweep.trials import past_the_edge

SCRIPT = """import dataclasses
import numpy as np
import camix

@dataclasses.dataclass(frozen=True)
class Noisy(camix.Learner):
    # Nearest class means, with noise that grows with the distance of `knob` from `best`.
    knob: float = 1.0
    best: float = 1.0

    def __post_init__(self):
        if self.knob > 100:
            raise ValueError("knob must be at most 100.")

    def fit(self, dataset, seed, journal):
        print("fitting", self.knob)
        x, y = dataset.train.inputs, dataset.train.labels
        means = np.stack([x[y == k].mean(0) for k in range(10)])
        spread = abs(np.log(self.knob / self.best))

        def predict(x):
            noise = np.random.default_rng(0).normal(size=(len(x), 10))
            return spread * noise - np.square(x[:, None] - means).sum((2, 3, 4)) / 1e5

        return predict

rows = [{"label": "A", "tune": {"model.options.knob": KNOBS}}]
settings = {"model.name": __file__ + ":Noisy", "data.holdout": 0.2}
EXPERIMENT = camix.Experiment("Knob", rows, settings=settings, seeds=1)
"""


@pytest.mark.parametrize(
    ("values", "best", "expected"),
    [
        ([1.0, 0.4, 4.0], 1.0, None),
        ([1.0, 0.4, 4.0], 0.4, 0.16),
        ([0.01, 0.1, 1.0], 1.0, 10.0),
        ([1e-9, 1.0], 1.0, 10.0),
        ([0.0, 0.4], 0.4, 0.8),
        ([4, 2, 8], 8, 16),
        ([1, 2], 1, None),
        ([3], 3, None),
        (["a", "b"], "a", None),
        ([False, True], True, None),
    ],
)
def test_the_next_value_continues_the_last_step(values, best, expected):
    assert past_the_edge(values, best) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("knobs", "best", "tried", "chosen"),
    [
        ([1.0, 2.0, 4.0], 2, [1, 2, 4], 2),
        ([1.0, 2.0, 4.0], 4, [1, 2, 4, 8], 4),
        ([1.0, 2.0, 4.0], 64, [1, 2, 4, 8, 16], 16),
        ([20.0, 80.0], 100, [20, 80], 80),  # The method refuses 320.
    ],
)
def test_a_search_steps_past_an_edge_up_to_five_trials(knobs, best, tried, chosen, tmp_path, cli):
    (tmp_path / "knob.py").write_text(SCRIPT.replace("KNOBS", repr(knobs)))
    words = ["reproduce", tmp_path / "knob.py", f"--workdir={tmp_path}"]
    words.append(f"--config.model.options.best={best}")
    assert cli(*words).count("fitting") == len(tried)
    trials, (run,) = (read_csv(tmp_path / name) for name in ("knob_tuning", "knob"))
    assert [float(x["model.options.knob"]) for x in trials] == tried
    assert float(run["model.options.knob"]) == chosen
    assert cli(*words, "--dry-run").count("finished") == len(tried)
    assert "fitting" not in cli(*words)
    assert cli(*words, "--rerun").count("fitting") == len(tried)
