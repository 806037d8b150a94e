"""Where a config names a method, and which keys are that method's settings.

A *seam* is a config key that names a method, such as `mixing.method`. The name leads to the
method's *maker*, which is a dataclass or a function. That is called with those of the seam's shared
keys for which it has a parameter, such as `alpha`, and with the seam's options. So its signature is
all that the config, a run's name and a row's label need to know of it.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from camix import plugins
from camix.augment import Augmentation, Blend, Cutout, Policy, TrivialAugment
from camix.augment.blend import BLENDS
from camix.augment.policies import POLICIES
from camix.losses import LOSSES, Loss
from camix.models import Backbone, Kind
from camix.models.backbones import BACKBONES
from camix.models.kinds import KINDS
from camix.optim import OPTIMIZERS, SCHEDULES, Schedule
from camix.posterior import POSTERIORS, Posterior
from camix.runs.forest import Forest
from camix.runs.learner import Learner

Settings = Mapping[str, Any]  # A config with dotted keys.
START = "ensemble.options.start"
# The keys that name a finished run to learn from, and where `run.json` has that model's digest.
EARLIER = {"train.init_from": "started_from", "train.teacher": "taught_by"}


class Seam(NamedTuple):
    """A config key that names a method, with the keys that such a method may take."""

    key: str
    table: Mapping[str, Any]  # The built-in makers, by name.
    types: tuple[type, ...]  # What a maker may give.
    options: str  # Keys that begin so are a method's own.
    shared: tuple[str, ...] = ()
    called_with: tuple[str, ...] = ()  # Where a plain function can be the method: its arguments.

    def find(self, settings: Settings) -> Any:
        """The maker that `settings` name, or the finished method."""
        return plugins.find(self.key, settings[self.key], self.table)

    def part(self, settings: Settings) -> "Part":
        """The method that `settings` name, with the settings that it takes.

        A user's method counts as taking them all, so that a run's identity needs no file.
        """
        name, keys = settings[self.key], [*self.shared, *self.given_options(settings)]
        if (maker := self.table.get(name)) is not None:
            ignored = self.unused_options(settings)
            own = (key for key in self.given_options(settings) if key not in ignored)
            keys = [*self.keys_for(maker, settings).values(), *own]
        return Part(self, name, {key: settings[key] for key in keys})

    def keys_for(self, maker: Any, settings: Settings) -> dict[str, str]:
        """For each parameter of `maker` that a shared key sets, that key."""
        keys = maker.config_keys(settings) if is_learner(maker) else self.shared
        return plugins.accepted_by(maker, {key.rpartition(".")[2]: key for key in keys})

    def given_options(self, settings: Settings) -> list[str]:
        """The keys of this seam's options in `settings`."""
        return [key for key in settings if key.startswith(self.options)]

    def unused_options(self, settings: Settings) -> list[str]:
        """The options that a built-in method has no use for. A user's is passed them all."""
        if (maker := self.table.get(settings[self.key])) is None:
            return []
        own = set(inspect.signature(maker).parameters) - set(self.keys_for(maker, settings))
        own = set() if is_learner(maker) else own - {*self.called_with, *_NOT_OPTIONS}
        return [k for k in self.given_options(settings) if k.removeprefix(self.options) not in own]


class Part(NamedTuple):
    """A method that is yet to be made: its name at a seam, and its settings by their keys."""

    seam: Seam
    name: str
    settings: dict[str, Any]


# camix sets these itself.
_NOT_OPTIONS = (
    *("mask", "norm_biases", "hidden_kernels", "examples", "total_steps"),
    *("own_dominates", "teacher"),
)
MODEL = Seam(
    "model.name",
    {**BACKBONES, "forest": Forest},
    (Backbone, Learner),
    "model.options.",
    shared=("model.depth", "model.width"),
    called_with=("x", "layers"),
)
KIND = Seam(
    "ensemble.method",
    KINDS,
    (Kind,),
    "ensemble.options.",
    shared=("ensemble.size", "ensemble.dropout_rate", "train.rank1_learning_rate_factor"),
)
POLICY = Seam(
    "mixing.method",
    POLICIES,
    (Policy,),
    "mixing.options.",
    shared=("mixing.method", "mixing.alpha", "mixing.decide_by", "mixing.blend"),
)
LOSS = Seam("train.loss", LOSSES, (Loss,), "train.loss_options.")
OPTIMIZER = Seam(
    "train.optimizer",
    OPTIMIZERS,
    (),
    "train.optimizer_options.",
    shared=("train.momentum", "train.weight_decay", "train.norm_bias_rate_factor"),
    called_with=("learning_rate",),
)
SCHEDULE = Seam(
    "train.schedule",
    SCHEDULES,
    (Schedule,),
    "train.schedule_options.",
    shared=(
        *("train.learning_rate", "train.warmup", "train.decay_at", "train.decay_factor"),
        *("train.first_rate_factor", "train.last_rate_factor"),
    ),
)
AUGMENTATION = Seam(
    "augment.method",
    {"none": lambda: None, "trivial": TrivialAugment, "cutout": Cutout},
    (Augmentation,),
    "augment.options.",
    called_with=("key", "image"),
)
BLEND = Seam(
    "mixing.blend",
    BLENDS,
    (Blend,),
    "mixing.blend_options.",
    shared=("mixing.fold_cutmix",),
    called_with=("key", "lam", "own", "partner"),
)
POSTERIOR = Seam("posterior.method", POSTERIORS, (Posterior,), "posterior.options.")
MAIN_SEAMS = (MODEL, KIND, POLICY, LOSS)  # Tables call these by their titles alone.
SEAMS = {x.key: x for x in (*MAIN_SEAMS, OPTIMIZER, SCHEDULE, AUGMENTATION, BLEND, POSTERIOR)}


def family_of(kind: str) -> str:
    """The name of the built-in kind that the one called `kind` is, or extends; else `kind`."""
    maker = plugins.find(KIND.key, kind, KINDS)
    names = {built_in: name for name, built_in in KINDS.items()}
    bases = inspect.getmro(maker if inspect.isclass(maker) else type(maker))
    return next((names[base] for base in bases if base in names), kind)


def mixes(settings: Settings) -> bool:
    """Whether the run has a mixing policy."""
    return settings[POLICY.key] != "none"


def ood_names(settings: Settings) -> list[str]:
    """The names of the sets in `data.ood`."""
    return [name.strip() for name in settings["data.ood"].split(",") if name.strip()]


def fine_tunes(settings: Settings) -> bool:
    """Whether a pretrained network trains, and so is the backbone in place of `model.name`."""
    return bool(settings["model.pretrained"]) and settings["model.finetune"] != "frozen"


def has_folds(settings: Settings) -> bool:
    """Whether the run validates by cross-validation, as heads on a frozen model can."""
    is_frozen = settings["model.pretrained"] and not fine_tunes(settings)
    return bool(is_frozen and settings["data.folds"])


def is_learner(maker: Any) -> bool:
    """Whether what `model.name` names is a learner, or its class, and not a backbone."""
    return issubclass(maker if inspect.isclass(maker) else type(maker), Learner)


def model_sizes(settings: Settings) -> dict[str, int]:
    """`model.depth` and `model.width`, with a built-in backbone's own in place of 0.

    A config keeps the zeros, so that one which changes `model.name` gets the new backbone's sizes.
    """
    backbone = BACKBONES.get(settings["model.name"], lambda: None)
    own = {f"model.{name}": x.default for name, x in inspect.signature(backbone).parameters.items()}
    return {key: settings[key] or own.get(key, 0) for key in MODEL.shared}
