"""A learner of your own: the linear probe, which is the usual baseline on frozen features.

camix train --config=photos --config.data.name=photos --workdir=runs/probe \
    --config.model.name=examples/probe.py:Probe
"""

import dataclasses
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

import camix


@dataclasses.dataclass(frozen=True)
class Probe(camix.Learner):
    """scikit-learn's logistic regression. A lower `c` is a stronger penalty."""

    c: float = 1.0

    def fit(self, dataset: Any, seed: int, journal: Any) -> Any:
        model = LogisticRegression(C=self.c, max_iter=1000)
        model.fit(dataset.train.inputs, dataset.train.labels)

        def logits(features: np.ndarray) -> np.ndarray:
            found = np.full((len(features), len(dataset.info.class_names)), -np.inf)
            found[:, model.classes_] = model.predict_log_proba(features)  # A fold may lack a class.
            return found

        return logits
