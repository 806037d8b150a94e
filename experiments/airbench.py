"""The published airbench94 recipe, which reports 94.0%: an outside check of a trained network."""

from camix import Experiment

EXPERIMENT = Experiment(
    title="The airbench94 recipe",
    rows=[{"ensemble.method": "single", "label": "airbench94"}],
    config="cifar10_fast",
    settings={
        "train.batch_size": 1024,
        "train.learning_rate": 1.5,
        "train.label_smoothing": 0.2,
        "augment.test_time": "flip_and_shift",
    },
    seeds=1,
)

if __name__ == "__main__":
    EXPERIMENT.main(__file__)
