"""A finished run's model: loaded from its folder, and applied to inputs."""

import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from camix import plugins
from camix.data import example_hashes, images
from camix.data.dataset import DataInfo, framing_of
from camix.data.encoder import Encoder
from camix.data.image_files import ImageFiles
from camix.data.images import Framing, naming_all_unreadable
from camix.data.source import EncodedImages, as_inputs
from camix.errors import InputError, TrainingError
from camix.models.ensemble import VARIANCE, Variables, draws_noise
from camix.plugins import chosen
from camix.runs import assemble, migrations, schema
from camix.runs.exposure import dataset_of
from camix.runs.folder import RunFolder
from camix.runs.journal import DamagedCheckpoint
from camix.runs.record import Record, file_digests
from camix.runs.registry import KIND, MODEL, Settings, family_of, fine_tunes
from camix.runtime import process
from camix.tool_table import tool
from camix.trained import Inputs, Trained, fitted_to
from camix.training.states import with_frozen

_EXAMPLES = 8
_TOLERANCE = 1e-3  # Of the largest logit, between two devices' float32.
_SAVED_TOLERANCE = 0.05  # Saved predictions may be an accelerator's, in fewer bits.
Named = tuple[list[str], Inputs]  # A name for each of N inputs, and the inputs.


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A run's trained network, behind the frozen pretrained model that feeds it, if any."""

    trained: Trained
    info: DataInfo
    encoder: Encoder | None = None

    @property
    def framing(self) -> Framing:
        """How an image becomes its input."""
        return (self.encoder or self.trained.predictor).framing

    def read(self, inputs: Any) -> Named:
        """A name for each of N inputs, and the inputs, from anything that `predict` takes."""
        dtype = "uint8" if self.encoder else self.info.dtype
        return read_inputs(inputs, dtype, self.framing)

    def logits(self, examples: Inputs) -> np.ndarray:
        """Each member's logits `[M, N, K]`, for examples as `read` gives them."""
        return self.outputs(examples, with_features=False)[0]

    def outputs(self, examples: Inputs, with_features: bool = True) -> list[np.ndarray]:
        """Logits `[M, N, K]`, and features `[N, F]`: a frozen model's, or else the network's."""
        trained, predictor, inputs = self.trained, self.trained.predictor, self.encoded(examples)
        if self.encoder:
            return [self.network_logits(inputs), np.asarray(inputs)]
        if not with_features:
            return [self.network_logits(inputs)]
        with naming_all_unreadable(inputs):
            logits, features = predictor.outputs(
                predictor.devices.replicate(trained.variables), inputs
            )
        has_more = trained.samples or trained.others
        return [
            self.network_logits(inputs) if has_more else checked_logits(logits, "input"),
            features,
        ]

    def encoded(self, examples: Inputs) -> Inputs:
        """What the trained network takes: a frozen model's features, or else the `examples`."""
        if not self.encoder:
            return examples
        with naming_all_unreadable(examples):
            digests = (
                example_hashes.content_digests(examples)
                if isinstance(examples, ImageFiles)
                else None
            )
            return self.encoder.features(examples, digests)

    def network_logits(self, inputs: Inputs) -> np.ndarray:
        """Each member's logits `[M, N, K]`, for `inputs` that are `encoded`."""
        with naming_all_unreadable(inputs):
            return checked_logits(self.trained(inputs), "input")


def checked_logits(logits: np.ndarray, what: str) -> np.ndarray:
    """`logits [M, N, K]`, unless a row holds NaN or +∞, or has no finite value."""
    if not (sound := np.isfinite(logits.max(-1)).all(0)).all():
        raise TrainingError(
            f"The model's logits are not finite for {what} {sound.argmin()} (counting from 0). "
            "Check that it is on the scale of the training data."
        )
    return logits


def read_inputs(source: Any, dtype: str, framing: Framing) -> Named:
    """A name for each of N inputs, and the inputs, from an array, a path or a list of paths."""
    if isinstance(source, EncodedImages):
        check_takes_files(dtype, framing)
        return [str(row) for row in range(len(source))], source
    if isinstance(source, str | os.PathLike):
        return tool("reading inputs from files")(source, dtype, framing)
    array = np.asarray([*source] if isinstance(source, Iterator) else source)
    if array.ndim == 1 and len(array) and isinstance(array[0], str | os.PathLike):
        return tool("reading inputs from files")(array, dtype, framing)
    return from_array(array, "The input", dtype, framing)


def check_takes_files(dtype: str, framing: Framing) -> None:
    """Refuses image files for a model that was trained on other arrays."""
    if dtype != "uint8" or framing.shape[-1] not in (1, 3):
        raise InputError(
            f"This model was trained on {dtype} arrays of {list(framing.shape)}, not on image "
            "files. Give it an .npy or .npz file of such arrays."
        )


def from_array(array: np.ndarray, name: str, dtype: str, framing: Framing) -> Named:
    """The `array`, which messages call `name`, as inputs of this `dtype` and `framing`."""
    is_flat = array.ndim == 2 and array.shape[1] == math.prod(framing.shape)
    if is_flat and len(framing.shape) > 1:  # It would pass for one wide picture.
        raise InputError(f"{name} holds flattened images. Reshape it to {['N', *framing.shape]}.")
    inputs = as_inputs(array[None] if _is_one_example(array.shape, framing.shape) else array, name)
    if inputs.dtype != dtype:
        raise InputError(
            f"{name} must be on the training data's scale, which was "
            f"{'images of whole numbers from 0 to 255' if dtype == 'uint8' else 'floats'}; "
            f"it is {array.dtype} {list(array.shape)}."
        )
    if inputs.dtype == np.uint8 and {inputs.shape[-1], framing.shape[-1]} <= {1, 3}:
        if framing.resize:  # They are enlarged a batch at a time.
            return [str(row) for row in range(len(inputs))], inputs
        inputs = images.to_array(inputs, framing)
    if inputs.shape[1:] != framing.shape:
        raise InputError(
            f"{name} must be shaped {['N', *framing.shape]}; it is {list(array.shape)}."
        )
    return [str(row) for row in range(len(inputs))], inputs


def _is_one_example(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Three axes are either an image `[H, W, C]` or grey images `[N, H, W]`."""
    if len(expected) == 1:
        return len(shape) == 1
    is_grey_batch = (*shape[1:], 1) == expected
    return len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4 and not is_grey_batch)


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


def save_for_loading(folder: RunFolder, config: Settings, trained: Trained, info: DataInfo) -> None:
    """Saves what `load_model` needs beside the checkpoint.

    That is the answers of a user's code, and of each of a posterior's sets of variables, the
    arrays that are not the last step's.
    """
    if users_keys(config):
        folder.write_predictions("probe", logits=_answers(trained, info))
    if config["posterior.method"] == "none":
        return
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


def users_keys(settings: Settings) -> list[str]:
    """The keys that name a user's code which a prediction runs."""
    return [key for key in (MODEL.key, KIND.key) if plugins.is_reference(settings[key])]


def _answers(trained: Trained, info: DataInfo) -> np.ndarray:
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
        found = _answers(model.trained, model.info)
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
