"""Do guarantees hold on the folds of `photos`? python benchmarks/fold_guarantees.py [--help]

Each draw trains the config's heads on a few CIFAR-10 images, fits a calibration to the folds'
predictions as `camix calibrate` does, and judges it on the images that were not drawn. Those also
serve as a holdout, on which starts can be compared. No test image is used.
"""

import argparse
import tempfile
import warnings
from typing import Any

import numpy as np
from etils import epath

import camix
from camix.data import Source, Split, example_hashes, splits
from camix.data.dataset import Dataset, describe, read_source
from camix.data.encoder import Encoder
from camix.data.images import Framing
from camix.metrics import Predictions
from camix.metrics.intervals import mean_interval
from camix.metrics.metric import measure
from camix.models.pretrained.weights import Pretrained
from camix.posthoc import Temperature
from camix.runs import assemble, schema
from camix.runs.journal import Checkpoints, Journal
from camix.tools.calibration import fitting
from camix.tools.calibration.calibration import decision_measures

RISK, HALVINGS = 0.1, 8
COVERAGES = 0.9, 0.7  # The second is below the accuracy, as 0.9 is on an easier task.


def features(config: Any, count: int, side: int) -> tuple[Split, Source]:
    """The pretrained model's features of the last `count` training images."""
    source = read_source("cifar10")
    images = source.train.take(np.arange(-count, 0))
    encoder = Encoder(Pretrained.find(config.model.pretrained), side)
    found = Split(
        encoder.features(images.inputs, example_hashes.content_digests(images.inputs)),
        images.labels,
    )
    return found, Source(found, source.class_names)


def one_draw(config: Any, pool: Split, source: Source, size: int, seed: int) -> dict[str, float]:
    """Means over several ways to halve the folds' predictions, for one training set."""
    generator = np.random.default_rng(seed)
    train, unseen = map(pool.take, np.split(generator.permutation(len(pool)), [size]))
    folds = splits.deal_folds(np.arange(size), train.labels, config.data.folds)
    # The pool's statistics serve every draw, so that all share one compilation.
    info = describe(source, {"train": pool}, Framing(np.shape(pool.inputs)[1:]))  # type: ignore[arg-type]
    dataset = Dataset(train, {"validation": train}, info, folds=folds)
    with tempfile.TemporaryDirectory() as name:
        journal = Journal(epath.Path(name), Checkpoints(epath.Path(name, "checkpoints")))
        learner = assemble.learner(schema.flatten(config))
        predict, logits = learner.cross_validate(dataset, seed, journal)
    validation = Predictions.from_logits(logits, train.labels)
    new = Predictions.from_logits(predict(unseen.inputs), unseen.labels)
    found: dict[float, list[dict[str, Any]]] = {coverage: [] for coverage in COVERAGES}
    for _ in range(HALVINGS):
        shuffled = validation.take(generator.permutation(size))
        for coverage, own in found.items():
            fitted = fitting.fit(shuffled, fitting.Request(coverage=coverage, risk=RISK))
            own.append(decision_measures(fitted, fitted.calibrated(new)))
    scaled = measure(Temperature().fit(validation).apply(new))
    return {
        "accuracy": scaled["accuracy"],
        "scaled NLL": scaled["nll"],
        **{
            f"coverage {k}": float(np.mean([x["coverage"] for x in own]))
            for k, own in found.items()
        },
        "risk exceeded": float(np.mean([each["risk"] > RISK for each in found[COVERAGES[0]]])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 400], help="training images")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--starts", nargs="+", default=[None], help="by default, the config's")
    parser.add_argument("--pool", type=int, default=2400, help="images to draw from and judge on")
    parser.add_argument("--side", type=int, default=112, help="of the model's input")
    args = parser.parse_args()
    camix.configure()
    warnings.simplefilter("ignore")
    pool, source = features(camix.load_config("photos"), args.pool, args.side)
    for size in args.sizes:
        for start in args.starts:
            config = camix.load_config("photos", start and {"ensemble.options.start": start})
            draws = [one_draw(config, pool, source, size, seed) for seed in range(args.draws)]
            means = {k: mean_interval(np.array([x[k] for x in draws])) for k in draws[0]}
            shown = ("{} {:.4f} ({:.4f} to {:.4f})".format(k, *x) for k, x in means.items())
            print(f"{size} images, {config.ensemble.options.start}: {'; '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
