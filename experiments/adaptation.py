"""Adapting to new inputs without labels: corrupted, with skewed classes, both, and neither.

This goes beyond Wen et al. (2021, https://arxiv.org/abs/2010.09875). docs/shift.md has its results.
"""

from camix import Experiment

EXPERIMENT = Experiment(
    title="Adapting to new inputs",
    rows=Experiment.grid({"ensemble.method": ["deep", "batch"]}),
    tables=["adaptation"],
    config="cifar10_6k",
    settings={"data.try_adapting": True},
    seeds=3,
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
