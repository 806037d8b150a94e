"""A finished run as a teacher, and the config of its student."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from camix import plugins
from camix.data.dataset import DataInfo
from camix.errors import InputError
from camix.metrics import ensemble_log_probs
from camix.runs import schema
from camix.runs.config import ConfigSource, resolve
from camix.runs.folder import RunFolder
from camix.runs.identity import Config
from camix.runs.model import Model
from camix.runs.registry import BLEND, KIND, LOSS, POLICY, POSTERIOR

LARGEST_BYTES = 2**30  # Its weights are constants of the student's compiled step.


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
