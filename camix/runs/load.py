"""From a finished run's folder to its trained model."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from camix.data.dataset import framing_of
from camix.data.encoder import Encoder
from camix.errors import InputError
from camix.evaluation.classifier import Classifier, Model
from camix.evaluation.novelty import Familiar
from camix.models.ensemble import VARIANCE
from camix.plugins import chosen, trust
from camix.runs import assemble, migrations, probe, record, schema
from camix.runs.checkpoints import DamagedCheckpoint
from camix.runs.data import dataset_of, familiar_of
from camix.runs.folder import RunFolder
from camix.runs.registry import KIND, family_of, fine_tunes
from camix.runtime import process
from camix.trained import Trained, Variables, fitted_to
from camix.training.states import with_frozen


def load(
    workdir: str | os.PathLike[str],
    *,
    backbone: Any = None,
    kind: Any = None,
    trust_code: bool = False,
) -> Classifier:
    """The classifier that the run in `workdir` trained, from inputs `[N, ...]` to `[N, K]`.

    If its `backbone` or `kind` was a Python object of another process, pass that again. If the run
    names code that you have never named, that is run only with `trust_code`.
    """
    folder = RunFolder.of_finished_run(workdir)
    with trust.everything(trust_code):
        model = load_model(folder, backbone, kind)

    def find_familiar() -> Familiar:
        with trust.everything(trust_code):
            return familiar_of(folder, model)

    result = folder.read("result.json") | {"model": record.model_of(folder)}
    return Classifier(model, result, find_familiar)


def load_model(folder: RunFolder, backbone: Any = None, kind: Any = None) -> Model:
    """A finished run's model. Pretrained weights or a user's code that have changed are refused."""
    if parts := folder.parts():
        first, *others = (load_model(part, backbone, kind) for part in parts)
        further = [*first.trained.others, *(each.trained for each in others)]
        return dataclasses.replace(
            first, trained=dataclasses.replace(first.trained, others=further)
        )
    settings, info = schema.flatten(folder.config()), record.data_of(folder)
    for key, method in {"model.name": backbone, "ensemble.method": kind}.items():
        settings[key] = settings[key] if method is None else chosen(schema.checked(key, method), {})
    process.drop_unshared_cache()
    pretrained = record.pretrained_of(folder, settings["model.pretrained"])
    recipe = assemble.model_recipe(settings, pretrained)
    if (number := folder.read("run.json")["format"]) < migrations.FORMAT:
        family = family_of(settings[KIND.key])
        kind = migrations.kind_as_trained(recipe.kind, family, settings, number)
        recipe = dataclasses.replace(recipe, kind=kind)
    variables = with_frozen(weights_of(folder), recipe.backbone)
    variables = fitted_to(recipe.summary(info).shapes, variables, f"The weights in {folder.path}")
    size = settings["data.image_size"]
    encoder = Encoder(pretrained, size, info.pixel_range) if pretrained else None
    framing = framing_of(info, settings["data.stream"])
    if encoder and fine_tunes(settings):
        framing, encoder = encoder.framing, None
    elif encoder:
        encoder.model.files()
    samples = [] if settings["posterior.method"] == "none" else _samples(folder, variables)
    predictor = recipe.predictor(info, framing, settings["seed"])
    trained = Trained(predictor, variables, lambda: dataset_of(folder).train, samples)
    model = Model(trained, info, encoder)
    probe.check(folder, settings, model)
    return model


def save_samples(folder: RunFolder, trained: Trained) -> None:
    """Keeps the posterior's sets of variables: of each, the arrays that are not the last step's."""
    last, arrays = jax.tree.leaves(trained.variables), dict[str, Any]()
    for number, sample in enumerate(trained.samples):
        own = jax.tree.leaves({name: sample[name] for name in trained.variables})
        changed = {i: x for i, x in enumerate(own) if not np.array_equal(x, last[i])}
        arrays |= {f"{number}.{k}": x for k, x in (changed | sample.get(VARIANCE, {})).items()}
    folder.write_predictions("posterior", count=len(trained.samples), **arrays)


def _samples(folder: RunFolder, variables: Variables) -> list[Variables]:
    saved, (last, tree) = folder.predictions("posterior", "count"), jax.tree.flatten(variables)

    def sample(number: int) -> Variables:
        own = jax.tree.unflatten(tree, [saved.get(f"{number}.{i}", x) for i, x in enumerate(last)])
        if f"{number}.basis" in saved:
            own[VARIANCE] = {name: saved[f"{number}.{name}"] for name in ("basis", "table")}
        return own

    return [*map(sample, range(saved["count"]))]


def weights_of(folder: RunFolder) -> Variables:
    """A finished run's final Flax variables, on the host."""
    if folder.parts():
        raise InputError(f"{folder.path} combines several runs. Start from one of those.")
    if not folder.checkpoints.folders():
        advice = f"{folder.advice('checkpoints')} --rerun"
        raise InputError(f"{folder.path} holds predictions, but no checkpoint. {advice}")
    try:
        return folder.checkpoints.variables(max(folder.config().train.epochs, 1))
    except DamagedCheckpoint as error:
        raise InputError(f"{error} {folder.advice('checkpoints')}") from error
