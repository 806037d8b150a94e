"""All that camix knows of older run folders. Nothing is rewritten: they are upgraded as read.

docs/run-folders.md says what each format lacks.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from camix.data.source import NONE
from camix.errors import InputError
from camix.files import LARGE
from camix.metrics.predictions import model_digest
from camix.runs import schema
from camix.runs.registry import KIND, SEAMS

FORMAT = 3
STEERING = "predictions/steering.npz"  # Format 2 had this beside `seen.npz`.

# The settings whose defaults have changed: the last format that had the former ones, the method,
# and their values until then. The method's signature has today's.
_FORMER: list[tuple[int, str, str, dict[str, Any]]] = [
    (1, "ensemble.method", "batch", {"ensemble.options.start": "normal"}),
    (1, "ensemble.method", "dropout", {"ensemble.options.fixed_noise": False}),
    (1, "ensemble.method", "rank1", {"ensemble.options.start": "normal"}),
    (1, "ensemble.method", "rank1", {"ensemble.options.fixed_noise": False}),
    (1, "ensemble.method", "sngp", {"ensemble.options.projection": 128}),
    (1, "ensemble.method", "sngp", {"ensemble.options.mean_field": 25.0}),
    (1, "mixing.blend", "cutmix", {"mixing.fold_cutmix": True}),
    (1, "mixing.blend", "both", {"mixing.fold_cutmix": True}),
    (2, "train.optimizer", "ivon", {"train.optimizer_options.rescale_rate": False}),
    (2, "train.optimizer", "ivon", {"train.optimizer_options.beta2": 0.99999}),
    (2, "train.optimizer", "muon", {"train.optimizer_options.first_layer": True}),
    (2, "mixing.blend", "manifold", {"mixing.blend_options.last_stage": True}),
]

# Release 0.1.0 had these as examples, which a run names by their files.
_BUILT_IN_SINCE = {
    "ensemble.method": ("examples/mimo.py:MIMO", "mimo"),
    "train.loss": ("examples/regmixup.py:RegMixup", "regmixup"),
}


def former_defaults(settings: Mapping[str, Any], number: int = 1) -> dict[str, Any]:
    """What the methods in these dotted `settings` took by default in format `number`."""
    return {
        key: value
        for last, method_key, name, defaults in _FORMER
        if number <= last and settings.get(method_key) == name
        for key, value in defaults.items()
    }


def present_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Today's defaults of the options among `former_defaults`."""
    return {
        key: inspect.signature(seam.find(settings)).parameters[key[len(seam.options) :]].default
        for key in former_defaults(settings)
        for seam in SEAMS.values()
        if key.startswith(seam.options)
    }


def upgraded(document: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted settings of a config in JSON.

    Format 1 did not number its configs. A run's is complete, as a hand-written one is not, and
    lacks the keys that came later.
    """
    settings = schema.flatten(document)
    is_old = is_complete(document) and "mixing.fold_cutmix" not in settings
    number = settings.pop("format", 1 if is_old else FORMAT)
    if number > FORMAT:
        raise InputError("It was written by a newer camix. Upgrade to open it.")
    for key, (example, built_in) in _BUILT_IN_SINCE.items():
        name = str(settings.get(key))
        if name.endswith(example) and not Path(name.rpartition(":")[0]).exists():
            settings[key] = built_in
    return former_defaults(settings, number) | settings


def kind_as_trained(kind: Any, family: str, settings: Mapping[str, Any], number: int = 1) -> Any:
    """A user's `kind` in a run of format `number`, with the former defaults of its `family`."""
    if (number, family) == (2, "batch"):  # Where its config named no start, that was still so.
        number = 1
    fields = {}
    for key, former in former_defaults({KIND.key: family}, number).items():
        name = key.removeprefix(KIND.options)
        if key not in settings and getattr(kind, name) == getattr(KIND.table[family], name):
            fields[name] = former
    return dataclasses.replace(kind, **fields) if fields else kind


def is_complete(document: Mapping[str, Any]) -> bool:
    """Whether a config has every group of keys of format 1, as any that a run saves does."""
    groups = {"seed", "data", "model", "ensemble", "mixing", "augment", "train", "forest"}
    return groups <= document.keys()


def data_keys(number: int, has_pretrained: bool) -> dict[str, Any]:
    """What splits the data as format `number` did. Format 1 knew no groups, and few copies."""
    copies = {"trusts_given": True} if has_pretrained else {"copies": "apart"}
    return {"group_column": NONE, "weight_column": NONE, **copies} if number == 1 else {}


def is_known_by_weights(number: int) -> bool:
    """Whether a run of format `number` takes its weights' digest, when it ends or is repaired."""
    return number > 2


def former_model_digest(result: Mapping[str, Any], parts: list[str] | None) -> str:
    """What a run was known by before format 3, and still is by its calibrations: two of its NLLs.

    They missed the order of a combined run's `parts`, so the digest of those follows.
    """
    former = model_digest(f"{result['validation']['nll']:.8g}/{result['test']['nll']:.8g}")
    return former + model_digest(" ".join(parts)) if parts else former


def upgraded_exposure(
    seen: dict[str, np.ndarray], steering: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The arrays of `seen.npz` by today's names. Format 2 recorded no held-out examples."""
    if "trained" in seen:
        return seen
    steered = steering.get("marks", np.empty(0, np.uint64))
    return {**steering, **seen, "trained": seen["marks"], "steered": steered}


def former_report(page: epath.Path) -> list[epath.Path]:
    """The files of a report of release 0.1.0, which left no receipts: those as old as its page."""
    is_short = page.exists() and page.stat().length <= LARGE
    if not (is_short and b"; camix 0.1.0, " in page.read_bytes()):
        return []
    files = (path for path in page.parent.iterdir() if not path.is_dir())
    return [path for path in files if abs(path.stat().mtime - page.stat().mtime) <= 60]
