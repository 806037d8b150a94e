"""From a config to the plain values that train: the one place where a config is taken apart.

`blueprint` reads the settings that the methods need, and no others. What it has read is therefore
what a run's identity consists of. `make` then finds each method, which may run a user's file.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from camix import plugins
from camix.augment import AugMix, Policy
from camix.data.dataset import Dataset, load_dataset
from camix.data.encoder import Encoder, load_for_model
from camix.errors import InputError
from camix.losses import Consistency, Distillation
from camix.models import BatchEnsemble
from camix.models.backbones.airbench import IdentityStart, Whitened
from camix.models.ensemble import Variables
from camix.models.pretrained.weights import FineTuned, Pretrained
from camix.runs import registry, schema
from camix.runs.learner import Learner
from camix.runs.network import NeuralNetwork
from camix.runs.registry import KIND, LOSS, MODEL, START, Part, Seam, Settings, fine_tunes
from camix.training.recipe import Recipe


def data_keys(config: Settings, pretrained: Pretrained | None) -> dict[str, Any]:
    """The arguments of `dataset` for a config, and the model that it names."""
    model = {"pretrained": pretrained, "is_frozen": not fine_tunes(config)} if pretrained else {}
    return schema.nest(config)["data"] | model


def dataset(pretrained: Pretrained | None = None, is_frozen: bool = False, **keys: Any) -> Dataset:
    """The data that the `data` keys describe, as a `pretrained` model takes it if there is one."""
    return load_for_model(pretrained, is_frozen, **keys) if pretrained else load_dataset(**keys)


def blueprint(settings: Settings) -> dict[str, Any]:
    """The arguments of a `Recipe`, with a `Part` for each method that is yet to be made."""
    return _model_blueprint(settings) | _training_blueprint(settings)


def _model_blueprint(settings: Settings) -> dict[str, Any]:
    """All that a prediction needs."""
    keys = "train.dtype", "train.batch_size", "model.norm_group", "augment.test_time"
    parts = _by_name(settings, *keys, "train.accumulate", "model.identity_init", "model.whiten")
    if not fine_tunes(settings):
        return parts | {"backbone": MODEL.part(settings), "kind": KIND.part(settings)}
    kind = KIND.part(settings)  # `FineTuned` draws the published start's factors in towards 1.
    return parts | {"kind": kind._replace(settings=kind.settings | {START: "normal"})}


def _training_blueprint(settings: Settings) -> dict[str, Any]:
    keys = "train.epochs", "train.label_smoothing", "train.decay_batch_norm", "train.lookahead"
    parts = _by_name(settings, *keys, "augment.crop", "augment.flip") | {
        "policy": registry.POLICY.part(settings),
        "augmentation": registry.AUGMENTATION.part(settings),
        "loss": LOSS.part(settings),
        "optimizer": registry.OPTIMIZER.part(settings),
        "schedule": registry.SCHEDULE.part(settings),
        "posterior": registry.POSTERIOR.part(settings),
    }
    if parts["crop"]:
        parts |= _by_name(settings, "augment.crop_fill")
    if parts["flip"]:
        parts |= _by_name(settings, "augment.alternate_flips")
    if fine_tunes(settings) and settings["model.finetune"] == "all":
        parts |= _by_name(settings, "train.pretrained_rate_factor")
    has_plain_loss = settings[LOSS.key] == schema.SETTINGS[LOSS.key].default
    if registry.mixes(settings):
        parts |= _by_name(settings, "train.refit_norm")
    if registry.mixes(settings) or not has_plain_loss:  # Any other loss may ask for a blend.
        parts["blend"] = registry.BLEND.part(settings)
    if settings["augment.augmix"] or settings[LOSS.key] not in LOSS.table:
        parts["augmix"] = AugMix(
            settings["augment.augmix_severity"], settings["augment.augmix_alpha"]
        )
    if settings["augment.augmix"]:
        if parts["augmentation"].name != "none":
            raise InputError(
                "augment.augmix and augment.method both follow the crop. Set augment.augmix=false, "
                "and call camix.augment.AugMix() in your own."
            )
        parts["augmentation"] = parts["augmix"]
    if weight := settings["augment.jensen_shannon"]:
        if registry.mixes(settings) or not (settings["augment.augmix"] and has_plain_loss):
            raise InputError(
                "augment.jensen_shannon needs augment.augmix=true, train.loss=cross_entropy and "
                "mixing.method=none: the loss is not defined with mixing."
            )
        parts["loss"] = Consistency(weight)
    return parts


def _by_name(settings: Settings, *keys: str) -> dict[str, Any]:
    return {key.partition(".")[2]: settings[key] for key in keys}


def learner(
    settings: Settings,
    earlier_weights: Callable[[], Variables] | None = None,
    pretrained: Pretrained | None = None,
    teacher: Any = None,
) -> Learner:
    """The learner that `settings` describe. Unknown names and unfit options are refused.

    `earlier_weights` reads those of `train.init_from`, and `teacher` is that of `train.teacher`.
    """
    if not fine_tunes(settings) and isinstance(
        model := make(MODEL.part(settings), settings), Learner
    ):
        return model
    recipe = _recipe(blueprint(settings), settings, pretrained)
    recipe.loss.check(registry.mixes(settings), settings["mixing.blend"])
    if isinstance(recipe.loss, Distillation) and teacher:
        recipe = dataclasses.replace(recipe, loss=dataclasses.replace(recipe.loss, teacher=teacher))
    return NeuralNetwork(recipe, earlier_weights)


def model_recipe(settings: Settings, pretrained: Pretrained | None = None) -> Recipe:
    """A recipe with only what a prediction needs. No other method is looked for."""
    return _recipe(_model_blueprint(settings), settings, pretrained)


def check_keeps_model(settings: Settings) -> None:
    """Refuses a learner, whose run keeps predictions and no model to apply to other inputs."""
    if not fine_tunes(settings):
        model_recipe(settings)


def _recipe(parts: dict[str, Any], settings: Settings, pretrained: Pretrained | None) -> Recipe:
    made = {name: make(x, settings) if isinstance(x, Part) else x for name, x in parts.items()}
    if pretrained and fine_tunes(settings):
        if not made["kind"].keeps_kernels:
            raise InputError(
                f"{plugins.plain_name(settings[KIND.key])} reshapes or rescales kernels, so it "
                "cannot start from pretrained ones. Set model.finetune=frozen, or use another kind."
            )
        side = Encoder(pretrained, settings["data.image_size"]).framing.shape[0]
        made["backbone"] = FineTuned(pretrained, side, settings["model.finetune"] == "adapters")
    if isinstance(made["backbone"], Learner):
        name = plugins.plain_name(settings[MODEL.key])
        raise InputError(f"A run of {name} keeps only its predictions, and no model to apply.")
    has_identity_start, is_whitened = made.pop("identity_init"), made.pop("whiten")
    recipe = Recipe(**made)
    backbone = IdentityStart(recipe.backbone) if has_identity_start else recipe.backbone
    return dataclasses.replace(recipe, backbone=Whitened(backbone) if is_whitened else backbone)


def make(part: Part, settings: Settings) -> Any:
    """The method itself, built-in or a user's alike."""
    seam, name = part.seam, plugins.plain_name(part.name)
    maker = plugins.find(seam.key, part.name, seam.table)
    options = {
        key.removeprefix(seam.options): part.settings[key]
        for key in seam.given_options(part.settings)
        if key != START or _takes_start(maker)
    }
    if isinstance(maker, seam.types) and options:
        raise InputError(f"{name} is already made, so it cannot take {seam.options}{min(options)}.")
    if isinstance(maker, seam.types):
        return _hashable(_with_recipe(maker, part.settings), seam)
    if not callable(maker):
        raise InputError(f"{seam.key} must be {_wanted(seam)}, or make one; {name} is {maker!r}.")

    shared = {name: part.settings[key] for name, key in seam.keys_for(maker, settings).items()}
    if seam is not MODEL:  # What a `functools.partial` has set, it keeps.
        shared = {k: x for k, x in shared.items() if k not in getattr(maker, "keywords", ())}
    elif not registry.is_learner(maker):
        shared = {key: size for key, size in shared.items() if size}  # 0 is the backbone's own.
    arguments = shared | _typed(options, maker, seam)
    is_maker = inspect.isclass(maker) or plugins.takes_nothing(maker) or not seam.called_with
    is_method = seam is registry.OPTIMIZER or not is_maker
    try:
        if seam is registry.OPTIMIZER:  # The trainer passes the schedule and more, by name.
            inspect.signature(maker).bind_partial(**arguments)
        else:
            inspect.signature(maker).bind(*(seam.called_with if is_method else ()), **arguments)
    except TypeError as error:
        raise InputError(f"{seam.options[:-1]} do not fit {name}: {error}.") from error
    if inspect.isabstract(maker):
        raise InputError(f"{name} must define {' and '.join(sorted(maker.__abstractmethods__))}.")
    if is_method:
        if check := getattr(maker, "check", None):
            check(**arguments)
        return _hashable(plugins.Configured(maker, **arguments), seam)
    try:
        method = maker(**arguments)
    except ValueError as error:  # A method's own check of its settings.
        raise error if isinstance(error, InputError) else InputError(f"{name}: {error}") from None
    if not isinstance(method, seam.types) and part.name not in seam.table:
        raise InputError(f"{name} must return {_wanted(seam)}; it returned {method!r}.")
    return _hashable(method, seam)


def _wanted(seam: Seam) -> str:
    """The seam's types by their public names."""
    homes = (each.__module__.split(".")[1] for each in seam.types)
    names = (f"camix.{home}.{x.__name__}" for home, x in zip(homes, seam.types, strict=True))
    return f"a {' or '.join(names).replace('runs.', '') or 'function'}"


def _takes_start(maker: Any) -> bool:
    """The shipped configs set a start, which another kind of ensemble may have no use for."""
    if isinstance(maker, KIND.types) or not callable(maker):
        return False
    return "start" in inspect.signature(maker).parameters.keys() - getattr(maker, "keywords", ())


def _with_recipe(method: Any, settings: Settings) -> Any:
    """A BatchEnsemble that was made without a start or a rate takes the config's."""
    if not isinstance(method, BatchEnsemble):
        return method
    keys = {"start": START, "rank1_learning_rate_factor": "train.rank1_learning_rate_factor"}
    unset: Any = {
        name: settings.get(key) for name, key in keys.items() if getattr(method, name) is None
    }
    return dataclasses.replace(method, **unset)


def _typed(options: dict[str, Any], maker: Any, seam: Seam) -> dict[str, Any]:
    """A dataclass's options, each in the type that its field declares, and lists as tuples."""
    if not dataclasses.is_dataclass(maker):
        return options
    types = {field.name: field.type for field in dataclasses.fields(maker)}
    return {
        name: schema.converted(seam.options + name, value, types.get(name))
        for name, value in options.items()
    }


def _hashable(method: Any, seam: Seam) -> Any:
    """Compiled steps are looked up by their methods."""
    try:
        if not isinstance(method, Learner | Policy):
            hash(method)
    except TypeError as error:
        raise InputError(
            f"{seam.key} must be hashable ({error}). Declare {type(method).__name__} with "
            "dataclass(frozen=True), and use tuples in place of lists. If it holds arrays, add "
            "eq=False."
        ) from error
    return method
