"""A finished run's model, with the framing and any frozen encoder that its inputs go through."""

import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from camix.data import arrays, example_hashes, images
from camix.data.dataset import DataInfo
from camix.data.encoder import Encoder
from camix.data.image_files import ImageFiles
from camix.data.images import Framing, naming_all_unreadable
from camix.data.source import EncodedImages
from camix.errors import InputError, TrainingError
from camix.tool_table import tool
from camix.trained import Inputs, Trained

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
    inputs = arrays.as_inputs(
        array[None] if _is_one_example(array.shape, framing.shape) else array, name
    )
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
