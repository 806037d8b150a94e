"""The form and the size that arrays of inputs and labels must have."""

import numpy as np

from camix.errors import InputError
from camix.runtime import resources

# The largest inputs that camix accepts. Each is checked before the memory is allocated.
ARRAY_BYTES = 16 * 2**30
TABLE_BYTES = 4 * 2**30
IMAGE_PIXELS = 160_000_000
CLASSES = 100_000


def check_bytes(what: str, size: int, limit: int, remedy: str) -> None:
    """Refuses `size` bytes that are past `limit`, or more than the memory that is left."""
    if size > limit:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB; "
            f"the limit is {limit / 2**30:g} GiB. {remedy}"
        )
    resources.check_fits(what, size, remedy)


def as_inputs(array: np.ndarray, name: str) -> np.ndarray:
    """Images `[N, H, W, C]`, uint8 if they are whole numbers that fit, or float32 rows `[N, F]`."""
    if array.ndim == 5:
        raise volumes(name, array)
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or not array.size:
        raise InputError(
            f"{name} must be numbers shaped [N, H, W], [N, H, W, C] or [N, F]; "
            f"it is {array.dtype} {list(array.shape)}."
        )
    if array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[3] > 4:
        raise InputError(f"{name} has its channels first. Save it as x.transpose(0, 2, 3, 1).")
    array = array[..., None] if array.ndim == 3 else array
    if array.ndim == 4 and array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255:
        return array.astype(np.uint8, copy=False)
    if array.dtype != np.float32:
        check_bytes(f"{name}, as float32,", 4 * array.size, ARRAY_BYTES, "Use less.")
    array = array.astype(np.float32, copy=False)
    axes = tuple(range(1, array.ndim))
    finite = np.isfinite(array.min(axes)) & np.isfinite(array.max(axes))
    if not finite.all():
        raise InputError(f"Row {finite.argmin()} of {name} holds NaN or infinity. Fill or drop it.")
    return array


def volumes(name: str, array: np.ndarray) -> InputError:
    """The error for an array of 3D examples."""
    return InputError(
        f"{name} is {list(array.shape)}: 3D volumes or videos, and camix classifies 2D images "
        "[N, H, W, C]. Save one slice of each, or flatten each to a row of features."
    )


def as_labels(array: np.ndarray, name: str) -> np.ndarray:
    """Labels `[N]`, as int64 or text."""
    is_indicator = array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all()
    if is_indicator and (several := array.sum(1) != 1).any():
        raise InputError(
            f"{name} holds multi-label targets: row {several.argmax()} does not mark exactly one "
            "class. camix gives each example one class; choose one column as the label."
        )
    if array.ndim not in (1, 2) or array.shape[1:] not in ((), (1,)):
        raise InputError(
            f"{name} must hold one label for each example, as [N] or [N, 1]; it is "
            f"{list(array.shape)}. For one-hot labels, save y.argmax(1)."
        )
    labels = array.ravel()
    if labels.dtype.kind == "O":  # As pandas gives names.
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "US":
        return (
            np.strings.decode(labels, "utf-8", "surrogateescape")
            if labels.dtype.kind == "S"
            else labels
        )
    whole = np.isfinite(labels) & (labels == np.floor(labels))
    if not whole.all():
        row = whole.argmin()
        raise InputError(
            f"Row {row} of {name} is {labels[row]}: neither a whole number nor a name."
        )
    return labels.astype(np.int64)
