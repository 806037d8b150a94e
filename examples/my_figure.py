"""A figure of your own. Its docstring becomes its caption.

camix report results --figure=examples/my_figure.py:risk_coverage
"""

import numpy as np
from matplotlib.figure import Figure

from camix.report import Study


def risk_coverage(study: Study) -> Figure:
    """Error among the most confident predictions, against their share; means over seeds."""
    figure = Figure(figsize=(5, 3.5))
    axes = figure.subplots()
    for row in study.rows:
        curves = []
        for run in row.finished:
            predictions = run.predictions(study.split)
            wrong = ~predictions.right[np.argsort(-predictions.confidence, kind="stable")]
            curves.append(100 * np.cumsum(wrong) / np.arange(1, len(wrong) + 1))
        if curves:
            risk = np.mean(curves, axis=0)
            axes.plot(100 * np.arange(1, len(risk) + 1) / len(risk), risk, label=row.label())
    axes.set(xlabel="Predictions kept (%)", ylabel="Error among them (%)")
    axes.legend()
    return figure
