"""The methods of a run, as one frozen value."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, path_aware_map

from camix import plugins
from camix.augment import Augmentation, AugMix, Blend, Mixup, Policy, no_mixing
from camix.augment.augmentation import AugmentationFunction
from camix.augment.blend import BlendFunction
from camix.data.batches import epoch_order
from camix.data.dataset import DataInfo
from camix.data.images import Framing
from camix.errors import InputError
from camix.losses import CrossEntropy, Loss
from camix.models import Backbone, BatchEnsemble, Ensemble, Kind
from camix.models.backbones.airbench import Whitened
from camix.models.backbones.backbone import BackboneFunction
from camix.models.ensemble import ModelSummary, head_parameters, summarize_model
from camix.models.layers import RANK1
from camix.optim import Cosine, Schedule, UpdateRule, adamw
from camix.optim.update_rules import as_rule
from camix.posterior import Posterior
from camix.runtime.backend import PLAIN, BackendChoices, choices_for
from camix.runtime.devices import AXIS, Devices
from camix.trained import Predictor


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to train. The fields from `epochs` on are the config keys of the same names.

    Attributes:
        backbone: a `Backbone`, or a function `(x, layers) -> features`.
        kind: of ensemble.
        policy: which pairs of examples are mixed, and how much.
        augmentation: an `Augmentation` or a function `(key, image) -> image`, if any.
        blend: a `Blend`, or a function `(key, λ, own, partner) -> (example, its actual λ)`.
        loss: which views a step needs, and each member's loss on them.
        optimizer: a function from `learning_rate` to an optax transformation or an `UpdateRule`.
        schedule: of the learning rate.
        posterior: which weights predict in the end.
        augmix: what a loss gets that asks for a view of AugMix.
    """

    backbone: Any
    kind: Kind = dataclasses.field(default_factory=BatchEnsemble)
    policy: Policy = dataclasses.field(default_factory=no_mixing)
    _: dataclasses.KW_ONLY
    augmentation: Any = None
    blend: Any = dataclasses.field(default_factory=Mixup)
    loss: Loss = dataclasses.field(default_factory=CrossEntropy)
    optimizer: Callable[..., Any] = adamw
    schedule: Schedule = dataclasses.field(default_factory=Cosine)
    posterior: Posterior = dataclasses.field(default_factory=Posterior)
    augmix: AugMix = dataclasses.field(default_factory=AugMix)
    epochs: int = 15
    batch_size: int = 128
    accumulate: int = 1
    crop: int = 0
    crop_fill: str = "black"
    flip: bool = False
    alternate_flips: bool = False
    label_smoothing: float = 0.0
    decay_batch_norm: bool = True
    pretrained_rate_factor: float = 1.0
    lookahead: int = 0
    refit_norm: bool = False
    dtype: str = "float32"
    norm_group: int = 0
    test_time: str = "none"
    _stateful_ids: tuple[int, ...] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name, base, from_function in [
            ("backbone", Backbone, BackboneFunction),
            ("augmentation", Augmentation, AugmentationFunction),
            ("blend", Blend, BlendFunction),
        ]:
            if not isinstance(method := getattr(self, name), base | None):
                object.__setattr__(self, name, from_function(method))
        methods = self.loss, self.posterior, self.schedule, self.blend, self.augmentation
        object.__setattr__(
            self, "_stateful_ids", tuple(id(x) for x in methods if _has_hidden_state(x))
        )
        if not callable(self.optimizer):
            raise InputError(
                "The optimiser must be a function of `learning_rate`, such as optax.adam itself, "
                "since camix passes it the schedule."
            )

    def model(self, info: DataInfo, choices: BackendChoices = PLAIN) -> Ensemble:
        """The Flax module for this data, with a backend's way to convolve."""
        return Ensemble(
            self.backbone,
            len(info.class_names),
            self.kind,
            dtype=jnp.dtype(choices.dtype or self.dtype),
            axis_name=AXIS,
            backend_layers=choices.layers,
            norm_group=self.norm_group,
            moments=(info.mean, info.std),
        )

    def summary(self, info: DataInfo) -> ModelSummary:
        """The model's sizes, and the shapes of its variables."""
        return summarize_model(self.model(info), info.shape)

    def choices(self, info: DataInfo) -> BackendChoices:
        """What this backend does fastest for a model like this one."""
        return choices_for(self.summary(info).convolves, self.dtype)

    def predictor(
        self,
        info: DataInfo,
        framing: Framing,
        seed: int,
        devices: Devices | None = None,
        choices: BackendChoices | None = None,
    ) -> Predictor:
        """Predicts on `devices`, or on those that training would choose here."""
        choices, size = choices or self.choices(info), self.batch_size // self.accumulate
        groups = size // (self.norm_group or 1)
        devices = devices or Devices.for_prediction(groups, choices.most_cpu_devices)
        model, options = self.model(info, choices), choices.compiler_options
        return Predictor(model, framing, devices, size, seed, self.test_time, options)

    def devices(self, choices: BackendChoices) -> Devices:
        """The devices that split each batch. A batch that they cannot divide is refused."""
        size, most, count = self.batch_size, choices.most_cpu_devices, self.accumulate
        devices = choices.devices or Devices.for_batch(size, most, self.norm_group, count)
        if self.blend.acts_inside and count > 1 and size // (len(devices) * count) % 2:
            raise InputError(
                f"With train.accumulate={count}, a micro-batch would split a pair of examples that "
                "Manifold Mixup blends. Choose a value that leaves each device an even number."
            )
        return devices

    def rate(self, step: Any, steps: int) -> Any:
        """The learning rate at `step` of `steps`: the schedule's, as the posterior wants it."""
        return self.posterior.rate_at(self.schedule, step, steps)

    def heads(self, info: DataInfo) -> frozenset[Any]:
        """The paths of the heads' parameters, if the optimiser treats them apart, as Muon does."""
        if not plugins.accepted_by(self.optimizer, {"hidden_kernels": None}):
            return frozenset()
        return head_parameters(self.model(info), info.shape)

    def update_rule(
        self, collections: dict[str, Any], examples: int, heads: frozenset[Any] = frozenset()
    ) -> UpdateRule:
        """The optimiser, for a run on so many `examples`. It is passed what it has parameters for.

        BatchNorm layers are known by their statistics in `collections`, whatever their names.
        """
        statistics = flatten_dict(collections.get("batch_stats", {}))
        norms = {path[:-1] for path in statistics if path[-1] == "var"}
        loaded = self.backbone.loaded()

        def is_decayed(path: tuple[Any, ...], _: Any) -> bool:
            is_spared = path[-1] in RANK1 or in_network(path) in loaded
            return not is_spared and (self.decay_batch_norm or path[:-1] not in norms)

        def is_norm_bias(path: tuple[Any, ...], _: Any) -> bool:
            return path[-1] == "bias" and path[:-1] in norms

        def is_hidden_kernel(path: tuple[Any, ...], weights: Any) -> bool:
            return path[-1] == "kernel" and weights.ndim > 1 and path not in heads

        offered = {
            "hidden_kernels": functools.partial(path_aware_map, is_hidden_kernel),
            "learning_rate": functools.partial(self.rate, steps=self.steps(examples)),
            "mask": functools.partial(path_aware_map, is_decayed),
            "weight_decay_mask": functools.partial(path_aware_map, is_decayed),
            "norm_biases": functools.partial(path_aware_map, is_norm_bias),
            "examples": examples,
            "total_steps": self.steps(examples),
        }
        bound = getattr(self.optimizer, "keywords", {})
        wanted = plugins.accepted_by(self.optimizer, offered)
        if "learning_rate" not in wanted or "learning_rate" in bound:
            raise InputError(
                "The optimiser needs a free parameter `learning_rate`, for the schedule. Set the "
                "peak with train.learning_rate."
            )
        return as_rule(self.optimizer(**wanted | bound))

    def scaled_updates(self, updates: Any) -> Any:
        """Any optimiser's `updates`, with the kind's and the backbone's factors on the rate."""
        by_name, loaded = self.kind.rate_factors(), self.backbone.loaded()

        def scaled(path: tuple[Any, ...], update: Any) -> Any:
            slowed = self.pretrained_rate_factor if in_network(path) in loaded else 1.0
            return update * (by_name.get(path[-1], 1.0) * slowed)

        return path_aware_map(scaled, updates)

    def order(self, examples: int, seed: int, epoch: int) -> np.ndarray:
        """The ids `[steps, 1 or M, B′]` of an epoch's examples, as the kind arranges them."""
        if self.loss.same_batch:
            return epoch_order(seed, epoch, examples, 1, self.batch_size)
        order = epoch_order(seed, epoch, examples, self.kind.streams(), self.batch_size)
        generator = np.random.default_rng([seed, epoch])
        return np.stack([self.kind.arrange(generator, ids) for ids in order]).astype(np.int32)

    def groups(self, rows: int) -> int:
        """How many groups of `norm_group` examples there are in so many `rows` of one device."""
        if not self.norm_group or (self.blend.acts_inside and self.norm_group % 2):
            raise InputError(
                "The optimiser takes a gradient for each group of examples. Set model.norm_group "
                "to their size, such as 32; under Manifold Mixup, to an even one."
            )
        return rows // self.norm_group

    def steps(self, examples: int) -> int:
        """How many steps a run on so many `examples` has. Only whole batches count."""
        return self.epochs * (examples // self.batch_size)

    def rows(self) -> int:
        """B′: each member's examples in a step, which a kind may repeat."""
        return self.order(self.batch_size, seed=0, epoch=1).shape[-1]

    def for_step(self) -> "Recipe":
        """The recipe less what the step does not read, so that Mixup and CAMixup compile once."""
        matters = self.blend.for_policy(True) != self.blend.for_policy(False)
        unused: Any = dict.fromkeys(["init", "update", "describe"])
        own_dominates = self.policy.own_dominates and matters
        policy = dataclasses.replace(self.policy, own_dominates=own_dominates, **unused)
        return dataclasses.replace(self, policy=policy, refit_norm=False)

    def check(self, info: DataInfo, examples: int) -> None:
        """Refuses settings that so many `examples` of this data rule out."""
        if self.batch_size > examples:
            raise InputError(
                f"train.batch_size={self.batch_size} is larger than the {examples} training "
                f"examples. Lower it to {examples} or less."
            )
        self.posterior.check(self.kind, self.optimizer, self.epochs)
        self.update_rule({}, examples)  # An optimiser checks its own options.
        is_whitened = isinstance(self.backbone, Whitened)
        uses_augmix = isinstance(self.augmentation, AugMix)
        needs_pixels = self.augmentation and self.augmentation.needs_pixels
        if is_whitened and min(info.shape[:2]) < 2:
            raise InputError("model.whiten needs images of at least 2×2 pixels.")
        need_images = {
            "model.whiten=false": is_whitened,
            "augment.test_time=none": self.test_time != "none",
            "model.name=mlp": self.backbone.needs_images,
            "augment.crop=0": self.crop,
            "augment.flip=false": self.flip,
            "augment.augmix=false" if uses_augmix else "augment.method=none": needs_pixels,
            "mixing.blend=mixup": self.blend.needs_images,
        }
        remedies = " ".join(f"--config.{key}" for key, needed in need_images.items() if needed)
        if len(info.shape) == 1 and remedies:
            raise InputError(f"This data is rows of features, not images. Add {remedies}.")
        if needs_pixels and info.dtype != "uint8":
            name = type(self.augmentation).__name__
            raise InputError(f"{name} needs images of whole numbers from 0 to 255, not floats.")


def _has_hidden_state(method: Any) -> bool:
    """Whether a method has attributes, such as a teacher's logits, that its inherited `==` ignores.

    Two such methods must not share a compiled step.
    """
    comparing = next(base for base in type(method).__mro__ if "__eq__" in vars(base))
    compared = getattr(comparing, "__dataclass_fields__", {})
    return bool(getattr(method, "__dict__", {}).keys() - compared.keys())


def in_network(path: tuple[Any, ...]) -> str:
    """A parameter's "layer/name", as a backbone knows it, from its path in the ensemble."""
    return "/".join(map(str, path[1:]))
