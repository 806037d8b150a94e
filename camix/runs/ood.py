"""Detects out-of-distribution (OOD) inputs, and saves a run's figures on those of `data.ood`."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from camix.data import example_hashes
from camix.data.dataset import Dataset, is_published, read_source
from camix.data.encoder import Encoder
from camix.data.source import Split
from camix.errors import InputError
from camix.metrics import scores
from camix.models.pretrained.weights import Pretrained
from camix.runs import assemble, registry
from camix.runs.exposure import dataset_of
from camix.runs.folder import FORMAT, OOD, TRAINING_FEATURES, RunFolder
from camix.runs.identity import Config
from camix.runs.model import Model, load_model, read_inputs
from camix.runtime import hosts

MOST_EXAMPLES = 10_000  # Of each split.
_MOST_VALUES = 2**24


class TrainingFeatures(NamedTuple):
    """Features `[n, F]` of training examples, and the distances from them of unseen ones `[N]`."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, features: Callable[[Any], np.ndarray]) -> "TrainingFeatures":
        """From a run's data, and the function that gives the `features` of a split's inputs."""
        most = min(MOST_EXAMPLES, _MOST_VALUES // features(_first(dataset.train)).shape[1])

        def sample(split: Split) -> tuple[np.ndarray, np.ndarray]:
            rows = np.sort(np.random.RandomState(0).permutation(len(split))[:most])
            return rows, features(split.take(rows).inputs)

        rows, found = sample(dataset.train)
        training = scores.unit_length(found).astype(np.float16)
        if dataset.folds is None:
            pairs = [(sample(dataset.held_out["validation"])[1], training)]
        else:
            folds = dataset.folds[rows]
            pairs = [(found[folds == fold], training[folds != fold]) for fold in np.unique(folds)]
        validation = np.concatenate([scores.neighbour_distance(*pair) for pair in pairs])
        test = scores.neighbour_distance(sample(dataset.held_out["test"])[1], training)
        return cls(training, validation, test)

    def distances(self, features: np.ndarray) -> np.ndarray:
        """How far `[N]` each of `features [N, F]` is from the training data."""
        return scores.neighbour_distance(features, self.training)


def separation(
    familiar: tuple[np.ndarray, np.ndarray], ood: tuple[np.ndarray, np.ndarray]
) -> dict[str, dict[str, float]]:
    """AUROC and FPR95 of each score, from each side's logits `[M, N, K]` and distances."""
    ours, theirs = (
        scores.uncertainty_scores(logits) | {"distance": distances}
        for logits, distances in (familiar, ood)
    )
    measures: dict[str, Any] = {"auroc": scores.auroc, "fpr95": scores.fpr95}
    return {x: {name: f(ours[x], theirs[x]) for name, f in measures.items()} for x in ours}


def _first(split: Split) -> Any:
    return split.take(np.arange(1)).inputs


def training_features_of(
    folder: RunFolder, model: Model, overrides: dict | None = None
) -> TrainingFeatures:
    """What the training data looks like to `model`, which is the one that `folder` holds."""
    if folder.has(TRAINING_FEATURES):
        saved = folder.predictions("familiar", *TrainingFeatures._fields)
        return TrainingFeatures(*map(saved.__getitem__, TrainingFeatures._fields))
    dataset = dataset_of(folder, overrides)
    # Its images in memory are framed already.
    predictor = dataclasses.replace(model.trained.predictor, framing=dataset.framing)
    variables = predictor.devices.replicate(model.trained.variables)
    found = TrainingFeatures.of(
        dataset, np.asarray if model.encoder else lambda x: predictor.outputs(variables, x)[1]
    )
    folder.cache("familiar", found._asdict())
    return found


def ood_inputs(name: str, config: Config) -> Any:
    """What `Model.read` takes: a path as it is, or up to 10,000 of a built-in set's examples."""
    if Path(name).resolve() == Path(config.data.name).resolve():
        raise InputError(f"{name} is the run's own data, so it holds no OOD inputs. Name another.")
    if not is_published(name):
        return name
    source = read_source(name, config.data.dir)
    split: Split = source.test or source.validation or source.train
    rows = np.sort(np.random.RandomState(0).permutation(len(split))[:MOST_EXAMPLES])
    return split.take(rows).inputs


def check(config: Config, dataset: Dataset, pretrained: Pretrained | None) -> None:
    """Refuses, before training, sets that cannot be read or a run that will keep no model."""
    if not (sets := _sets(config)):
        return
    assemble.check_keeps_model(config)
    dtype, framing = dataset.info.dtype, dataset.framing
    if pretrained:
        dtype, framing = "uint8", Encoder(pretrained, config.data.image_size).framing
    for name in sets.values():
        read_inputs(ood_inputs(name, config), dtype, framing)


def evaluate(folder: RunFolder, config: Config) -> None:
    """Brings a finished run's `ood.json` up to date for the sets of `data.ood`. Others stay."""
    if not (sets := _sets(config)):
        return
    model, before = load_model(folder), saved(folder)
    found, where = dict(before), {"data.dir": config.data.dir}
    for title, name in sets.items():
        inputs = model.read(ood_inputs(name, config))[1]
        digest = hashlib.sha256(example_hashes.of_inputs(inputs).tobytes()).hexdigest()[:16]
        if before.get(title, {}).get("digest") == digest:
            continue
        familiar, (logits, features) = (
            training_features_of(folder, model, where),
            model.outputs(inputs),
        )
        ours = folder.predictions("test")["logits"], familiar.test
        scores = separation(ours, (logits, familiar.distances(features)))
        found[title] = {"n": len(inputs), "digest": digest, "scores": scores}
    if found != before:
        hosts.on_writer(lambda: folder.write(OOD, {"format": FORMAT, "sets": found}))


def saved(folder: RunFolder) -> dict[str, Any]:
    """Each set's figures by its title."""
    return folder.evaluation(OOD).get("sets", {})


def _sets(config: Config) -> dict[str, str]:
    """The names in `data.ood`, by what tables call them."""
    names = registry.ood_names(config)
    titles = [(x if is_published(x) else PurePath(x).stem).replace(".", "_") for x in names]
    if len(set(titles)) < len(titles):
        raise InputError(f"Two sets of data.ood have one name: {', '.join(titles)}. Rename one.")
    return dict(zip(titles, names, strict=True))
