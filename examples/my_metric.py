"""A metric of your own: how well confidence tells right answers from wrong ones.

camix report results --metric=examples/my_metric.py:AUROC
camix score predictions.csv --metric=examples/my_metric.py:AUROC
camix sweep --grid ensemble.size=2,4 --metric=examples/my_metric.py:AUROC
"""

import numpy as np
import scipy.stats

from camix.metrics import Metric, Predictions


def failure_auroc(predictions: Predictions) -> float:
    """The chance that a right answer is more confident than a wrong one; ties count half.

    It is the area under the ROC curve for detecting mistakes (Hendrycks and Gimpel, 2017).
    """
    right, ranks = predictions.right, scipy.stats.rankdata(predictions.confidence)
    if right.all() or not right.any():
        return np.nan
    return (ranks[right].mean() - (right.sum() + 1) / 2) / (~right).sum()


AUROC = Metric("auroc", failure_auroc, higher_is_better=True, heading="AUROC", percent=True)
