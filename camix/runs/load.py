"""From a finished run's folder to its trained model, and to its saved predictions."""

import dataclasses
from typing import Any

import jax
import numpy as np

from camix import plugins
from camix.data.dataset import DataInfo, framing_of
from camix.data.encoder import Encoder
from camix.errors import InputError
from camix.metrics.predictions import RAW, Origin, Predictions
from camix.models.ensemble import VARIANCE, Variables, draws_noise
from camix.plugins import chosen
from camix.runs import assemble, migrations, schema
from camix.runs.checkpoints import DamagedCheckpoint
from camix.runs.exposure import dataset_of
from camix.runs.folder import RunFolder
from camix.runs.model import Model
from camix.runs.record import Record, file_digests, model_of
from camix.runs.registry import KIND, MODEL, Settings, family_of, fine_tunes
from camix.runs.summary import as_predictions
from camix.runtime import process
from camix.trained import Trained, fitted_to
from camix.training.states import with_frozen


def load_model(folder: RunFolder, backbone: Any = None, kind: Any = None) -> Model:
    """A finished run's model. Pretrained weights or a user's code that have changed are refused."""
    if parts := folder.parts():
        first, *others = (load_model(part, backbone, kind) for part in parts)
        further = [*first.trained.others, *(each.trained for each in others)]
        return dataclasses.replace(
            first, trained=dataclasses.replace(first.trained, others=further)
        )
    settings, record = dict(folder.config()), Record.of(folder)
    info = record.data
    for key, method in {"model.name": backbone, "ensemble.method": kind}.items():
        settings[key] = settings[key] if method is None else chosen(schema.checked(key, method), {})
    process.drop_unshared_cache()
    pretrained = record.pretrained_at(settings["model.pretrained"])
    recipe = assemble.model_recipe(settings, pretrained)
    kind = migrations.kind_as_trained(
        recipe.kind, family_of(settings[KIND.key]), settings, record.format
    )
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
    _check_same_function(folder, settings, model)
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


_EXAMPLES = 8
_TOLERANCE = 1e-3  # Of the largest logit, between two devices' float32.
_SAVED_TOLERANCE = 0.05  # Saved predictions may be an accelerator's, in fewer bits.


def users_keys(settings: Settings) -> list[str]:
    """The keys that name a user's code which a prediction runs."""
    return [key for key in (MODEL.key, KIND.key) if plugins.is_reference(settings[key])]


def answers(trained: Trained, info: DataInfo) -> np.ndarray:
    """The float32 logits `[M, 8, K]` for fixed random inputs, which say nothing of the data."""
    noise = np.random.RandomState(0).normal(size=(_EXAMPLES, *info.shape))
    with jax.default_matmul_precision("highest"):
        inputs = np.float32(info.mean + noise * info.std)
        return np.asarray(jax.jit(trained.forward)(trained.variables, inputs))


def _check_same_function(folder: RunFolder, settings: Settings, model: Model) -> None:
    """Refuses a `model` whose answers are no longer those that the run in `folder` recorded.

    A user's backbone or kind lives outside the run's folder, and may have been edited since.
    Comparing answers, and not source, lets a harmless edit pass.
    """
    if not (keys := users_keys(settings)):
        return
    if folder.has("predictions/probe.npz"):
        found = answers(model.trained, model.info)
        is_same = _agree(found, folder.predictions("probe", "logits")["logits"], _TOLERANCE)
    else:
        is_same = _gives_saved_predictions(folder, keys, model)
    if not is_same:
        names = " or ".join(plugins.short_name(settings[key]) for key in keys)
        raise InputError(
            f"The code of {names} has changed since {folder.path} was trained, and gives other "
            "answers. Restore it, or train again with --rerun."
        )


def _gives_saved_predictions(folder: RunFolder, keys: list[str], model: Model) -> bool:
    """Without saved answers: by the test split where that can tell, or else by the files."""
    then, now = Record.of(folder).files or {}, file_digests(folder.config())
    has_same_files = all(then[key] == now.get(key) for key in keys if key in then)
    if draws_noise(model.trained.model, model.info.shape):  # The saved predictions had other noise.
        return has_same_files
    try:
        test = dataset_of(folder).held_out["test"]
    except InputError:
        return has_same_files
    first = test.take(np.arange(min(len(test), 64)))
    found = model.trained(first.inputs)
    return _agree(found, folder.predictions("test")["logits"][:, : len(first)], _SAVED_TOLERANCE)


def _agree(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    is_alike = found.shape == expected.shape
    return is_alike and np.allclose(found, expected, 0, tolerance * largest, equal_nan=True)


def saved_predictions(folder: RunFolder, split: str) -> Predictions:
    """The members' logits on one of the run's splits, with its class names."""
    predictions = as_predictions(folder.predictions(split), Record.of(folder).data.class_names)
    model = model_of(folder) if folder.finished else ""
    return dataclasses.replace(predictions, origin=Origin(model, RAW))
