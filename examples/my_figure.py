"""A figure of your own. Its docstring becomes its caption.

camix report results --figure=examples/my_figure.py:confidence_when_wrong
"""

import numpy as np
from matplotlib.figure import Figure

from camix.report.study import Study


def confidence_when_wrong(study: Study) -> Figure:
    """How confident the wrong predictions are. Seeds are pooled."""
    figure = Figure(figsize=(5, 3.5))
    axes = figure.subplots()
    for row in study.rows:
        seeds = [run.predictions(study.split) for run in row.finished]
        if wrong := [each.confidence[~each.right] for each in seeds]:
            axes.hist(np.concatenate(wrong), 20, range=(0, 1), histtype="step", label=row.label())
    axes.set(xlabel="Confidence", ylabel="Wrong predictions")
    axes.legend()
    return figure
