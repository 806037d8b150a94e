"""Confidence minus accuracy by confidence bin: single, Mixup, ensemble, both.

From Wen et al. (2021, https://arxiv.org/abs/2010.09875): the reliability diagrams, which show the
under-confidence.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Where Mixup and ensembles move confidence",
    rows=Experiment.grid(
        {
            "ensemble.method": ["single", "batch"],
            "mixing.method": ["none", "mixup"],
        }
    ),
    figures=["reliability"],
    settings={"train.refit_norm": False},
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
