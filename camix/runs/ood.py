"""How well a run tells the sets of `data.ood` from its test split, saved in its `ood.json`."""

import dataclasses
import hashlib
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from camix.data import example_hashes
from camix.data.dataset import Dataset, is_published, read_source
from camix.data.encoder import Encoder
from camix.data.source import Split
from camix.errors import InputError
from camix.models.pretrained.weights import Pretrained
from camix.runs import assemble, registry
from camix.runs.exposure import dataset_of
from camix.runs.folder import FAMILIAR, FORMAT, OOD, RunFolder
from camix.runs.identity import Config
from camix.runs.load import load_model
from camix.runs.model import Model, read_inputs
from camix.runs.novelty import MOST_EXAMPLES, Familiar, separation
from camix.runtime import hosts


def familiar_of(folder: RunFolder, model: Model, overrides: dict | None = None) -> Familiar:
    """What the training data looks like to `model`, which is the one that `folder` holds."""
    if folder.has(FAMILIAR):
        saved = folder.predictions("familiar", *Familiar._fields)
        return Familiar(*map(saved.__getitem__, Familiar._fields))
    dataset = dataset_of(folder, overrides)
    # Its images in memory are framed already.
    predictor = dataclasses.replace(model.trained.predictor, framing=dataset.framing)
    variables = predictor.devices.replicate(model.trained.variables)
    found = Familiar.of(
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
        familiar, (logits, features) = familiar_of(folder, model, where), model.outputs(inputs)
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
