"""Runs that are made from finished runs: an ensemble that combines them, and a student of one."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from camix import plugins
from camix.data.dataset import DataInfo
from camix.errors import InputError
from camix.metrics import ensemble_log_probs
from camix.metrics.predictions import is_same_model, model_digest
from camix.plugins import short_name
from camix.plugins.sources import trusting_all
from camix.runs import identity, record, schema, summary
from camix.runs.config import ConfigSource, resolve, resolve_untrusted
from camix.runs.exposure import (
    Exposure,
    earlier_of,
    exposure_of,
    holdout_rows_read_by_policy,
    save_exposure,
)
from camix.runs.folder import IMAGE_STATISTICS, PARTS, RERUN, SEEN, SPLITS, RunFolder
from camix.runs.identity import Config
from camix.runs.model import Model, load_model, users_keys
from camix.runs.record import Record, provenance
from camix.runs.registry import BLEND, KIND, LOSS, POLICY, POSTERIOR, has_folds
from camix.runtime.progress import say

_FILES = ("config.json", "run.json", "result.json", SEEN)
_OF_THE_MODEL = ("predictions/posterior.npz", "predictions/probe.npz", IMAGE_STATISTICS)
LARGEST_BYTES = 2**30  # Its weights are constants of the student's compiled step.


def combine(
    runs: Sequence[str | os.PathLike[str]],
    workdir: str | os.PathLike[str],
    rerun: bool = False,
    *,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Makes the finished `runs` one run in `workdir`, and returns its `result.json`.

    Its members are all of theirs, with equal weight, and its temperature is fitted anew. They must
    have the same data and splits, but can differ in all else. It keeps a copy of their weights.
    With `rerun`, it replaces an earlier combination in `workdir`, which stays until it is whole.
    """
    sources, folder = [*map(RunFolder.of_finished_run, runs)], RunFolder(workdir)
    with trusting_all(trust_code):
        _check_fit_together(sources)
        exposure = Exposure.joined(*map(exposure_of, sources))
    saved, digests = _joined_predictions(sources), [*map(record.model_of, sources)]
    folder.settle()
    _check_is_free(folder, sources)
    with folder.lock():
        if folder.finished and not rerun:
            before = Record.of(folder).combines or []
            if len(before) != len(digests) or not all(map(is_same_model, before, digests)):
                raise InputError(
                    f"{folder.path} combines other runs, or these before they changed. Choose "
                    "another --workdir, or add --rerun to replace it."
                )
            say(f"Already finished: {folder.path}")
            return folder.read("result.json")
        try:
            _write(folder.rerun, sources, saved, exposure)
            folder.settle(is_locked=True)
        except OSError as error:
            raise InputError(
                f"Cannot write in {folder.path}: {error}. Free space, or fix the permissions."
            ) from error
        finally:
            if folder.has(RERUN) and not folder.rerun.finished:
                folder.rerun.path.rmtree()
    return folder.read("result.json")


def _write(
    folder: RunFolder, sources: list[RunFolder], saved: dict[str, summary.Arrays], met: Exposure
) -> None:
    """Makes the whole run in `folder`, from which it then moves in as a rerun does."""
    if folder.path.exists():
        folder.path.rmtree()
    _write_records(folder, sources)
    rows = np.unique(np.concatenate([*map(holdout_rows_read_by_policy, sources)]))
    save_exposure(folder, met, earlier_of(sources[0]), rows)
    for source, part in zip(sources, folder.parts(), strict=True):
        _copy_run(source, part)
    if sources[0].has(IMAGE_STATISTICS):
        folder.write_predictions("looks", **sources[0].predictions("looks", "mean"))
    for name, arrays in saved.items():
        folder.write_predictions(name, **arrays)
    result = _result(sources, saved)
    folder.write("asked", {})
    folder.write("result.json", result)


def _check_fit_together(sources: list[RunFolder]) -> None:
    if len(sources) < 2:
        raise InputError("An ensemble needs two runs or more.")
    models, first = dict[str, epath.Path](), sources[0]
    for source in sources:
        if not Record.of(first).data.is_same_data(Record.of(source).data):
            raise InputError(
                f"{source.path} has other data or splits than {first.path}, so one may have "
                "trained on what the other is tested on. Train them with the same `data` keys."
            )
        for digest in map(record.model_of, source.trained_runs()):
            if digest in models:
                raise InputError(
                    f"{models[digest]} and {source.path} hold the same model, which would count "
                    "twice. Train with another --config.seed."
                )
            models[digest] = source.path
    inputs = set()
    for source in sources:
        model = load_model(source)
        inputs.add((model.framing, model.encoder and model.encoder.model.sha256))
        if len(inputs) > 1:
            raise InputError(
                f"{source.path} takes its inputs in another way than {first.path}. They need the "
                "same data.stream, data.image_size and model.pretrained."
            )


def _check_is_free(folder: RunFolder, sources: list[RunFolder]) -> None:
    folder.check_is_free_or_ours()
    is_combined = folder.is_ours() and folder.parts()
    if not is_combined and (folder.has_progress() or folder.has(PARTS)):
        raise InputError(f"{folder.path} holds other work. Choose another --workdir.")
    home = folder.path.resolve()
    for source in sources:
        if source.path.resolve() == home or source.path.resolve().is_relative_to(home / PARTS):
            raise InputError(
                f"{source.path} is among the runs to combine. Choose another --workdir."
            )


def _joined_predictions(sources: list[RunFolder]) -> dict[str, summary.Arrays]:
    joined = {}
    for name in (*SPLITS, "map"):
        if all(source.has(f"predictions/{name}.npz") for source in sources):
            each = [source.predictions(name) for source in sources]
            joined[name] = each[0] | {"logits": np.concatenate([own["logits"] for own in each])}
    return joined


def _write_records(folder: RunFolder, sources: list[RunFolder]) -> None:
    """The first run's, which say how to read the data again; and what is true of them all."""
    config = combined_config([run.config() for source in sources for run in source.trained_runs()])
    dataclasses.replace(
        Record.of(sources[0]),
        key=config.key,
        combines=[*map(record.model_of, sources)],
        steered=any(map(record.policy_used_validation, sources)),
    ).write(folder, config)


def combined_config(configs: list[Config]) -> Config:
    """That of the combination of runs with these `configs`."""
    varied = [_values_of(key, configs) for key in identity.differing_keys(configs)]
    flat = {k: x for k, x in configs[0].items() if not k.startswith("posterior.")}
    flat |= {POSTERIOR.key: "combined", f"{POSTERIOR.options}runs": len(configs)}
    flat |= {f"{POSTERIOR.options}differ_in": " and ".join(varied)} if varied else {}
    return resolve_untrusted(flat, {})


def _values_of(key: str, configs: list[Config]) -> str:
    """As in "model.width 256/512"."""
    values = [str(config.with_sizes.get(key, "unset")) for config in configs]
    return f"{key} {'/'.join(map(short_name, values) if key in identity.PATH_KEYS else values)}"


def _copy_run(source: RunFolder, target: RunFolder) -> None:
    """All that loading its model needs."""
    names = [*_FILES, *_OF_THE_MODEL, *([PARTS] if source.parts() else [])]
    if users_keys(source.config()) and not source.has("predictions/probe.npz"):  # To check those.
        names.append("predictions/test.npz")
    names += [f"checkpoints/{epoch}" for epoch in source.checkpoints.epochs()[-1:]]
    for name in filter(source.has, names):
        _copy(source.path / name, target.path / name)


def _copy(source: epath.Path, target: epath.Path) -> None:
    if source.is_dir():
        for child in source.iterdir():
            _copy(child, target / child.name)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.copy(target)


def _result(sources: list[RunFolder], saved: dict[str, summary.Arrays]) -> dict[str, Any]:
    results = [source.read("result.json") for source in sources]
    costs = {
        key: sum(own[key] for own in results) if all(own.get(key) for own in results) else None
        for key in ("seconds", "parameters", "prediction_seconds")
    }
    folds = has_folds(sources[0].config())
    return (
        provenance(1, 0)
        | {"device": results[0]["device"]}
        | {"model": model_digest(" ".join(map(record.model_of, sources)))}
        | costs
        | summary.summarize(saved, folds)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Teacher:
    """The mean prediction of a run's members, before any temperature or test-time augmentation."""

    model: Model

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Log-probabilities `[R, K]` for `inputs [R, ...]` in the data's own units."""
        logits = []
        for trained, variables in self.model.trained.sets():
            network = trained.predictor.model
            x = jnp.broadcast_to(inputs, (network.members(train=False), *inputs.shape))
            logits.append(network.outputs(variables, network.preprocess(x), jax.random.key(0))[0])
        return ensemble_log_probs(jnp.concatenate(logits))

    def check(self, info: DataInfo, features_of: str) -> None:
        """Refuses a student on other inputs. `features_of` is the SHA-256 of any frozen model."""
        own, encoder = self.model.info, self.model.encoder
        is_alike = all(
            getattr(own, x) == getattr(info, x) for x in ("class_names", "shape", "dtype")
        )
        if not is_alike or features_of != (encoder.model.sha256 if encoder else ""):
            raise InputError(
                "A student must have its teacher's classes, inputs and frozen pretrained model. "
                f"The teacher has {len(own.class_names)} classes and {own.dtype} inputs of "
                f"{list(own.shape)}. Keep its data and model.pretrained."
            )
        weights = jax.tree.leaves([variables for _, variables in self.model.trained.sets()])
        if (size := sum(x.nbytes for x in weights)) > LARGEST_BYTES:
            raise InputError(
                f"The teacher's weights take {size / 2**30:.1f} GiB, and the limit is 1. Distil an "
                "ensemble of fewer members."
            )


def student_config(
    teacher: RunFolder, source: ConfigSource | None, overrides: Mapping[str, Any]
) -> Config:
    """A single network that matches the `teacher` on mixed inputs, by its recipe or `source`'s."""
    single = {KIND.key: overrides.get(KIND.key, "single")}
    flat = dict(resolve(source, single) if source else teacher.config())
    if not (flat["train.epochs"] or "train.epochs" in overrides):
        raise InputError(
            f"{teacher.path} was fitted to another run's weights, and has no epochs of its own. "
            "Give the student some, as in --config.train.epochs=40."
        )
    replaced = tuple(seam.options for seam in (KIND, LOSS, POLICY, POSTERIOR))
    flat = {key: value for key, value in flat.items() if not key.startswith(replaced)}
    flat |= {POLICY.key: "mixup", "mixing.alpha": 1.0, POSTERIOR.key: "none"}
    flat |= {LOSS.key: "distillation", "train.teacher": str(teacher.path), "train.init_from": ""}
    flat |= {"train.label_smoothing": 0.0, "augment.jensen_shannon": 0.0, KIND.key: "single"}
    if flat[BLEND.key] == "manifold":
        flat[BLEND.key] = "mixup"
    for key in set(schema.METHOD_KEYS) - overrides.keys():
        plugins.check_trusted(flat[key])
    return resolve(flat, overrides)
