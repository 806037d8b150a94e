"""When two configs are the same run, and whether the code behind a run has changed."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from camix import plugins
from camix.plugins import digests
from camix.runs import assemble, migrations, registry, schema
from camix.runs.registry import KIND, LOSS, MODEL, POLICY, START, Settings

# The code behind every network's result is what these reach, and what its own methods do.
_ALGORITHM = [
    ("camix.trainer", "Trainer"),
    ("camix.training.recipe", "Recipe"),
    ("camix.data.dataset", "Dataset"),
    ("camix.runs.assemble", "blueprint"),
]
_ONLY_FINDING = ("camix.runs.registry", "camix.runs.schema", "camix.plugins.lookup")
_RESULTS = [("camix.runs.summary", "summarize")]
_SWITCHED_ON_BY = {
    "model.whiten": ("camix.models.backbones.initializers", "Whitened"),
    "model.identity_init": ("camix.models.backbones.initializers", "IdentityStart"),
    "model.pretrained": ("camix.models.pretrained.weights", "FineTuned"),
    "augment.augmix": ("camix.augment.augmix", "AugMix"),
    "augment.jensen_shannon": ("camix.losses.consistency", "Consistency"),
    "train.teacher": ("camix.runs.teacher", "Teacher"),
    "data.folds": ("camix.runs.network", "FoldModels"),
}
# These say how to find the examples, or are for evaluation.
_NOT_THE_EXAMPLES = (
    *("dir", "layout", "weight_column"),
    *("corruptions", "corruption_limit", "ood", "try_adapting"),
)
PATH_KEYS = (*schema.METHOD_KEYS, *registry.EARLIER, "model.pretrained")


class _Noting(dict):
    """Settings that note each key that is read. `get` looks without noting."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)


def used_keys(settings: Settings, is_learner: bool = False) -> set[str]:
    """The keys that the run's data and methods are made from.

    A user's `model.name` counts as a backbone, unless it `is_learner`.
    """
    noting, fine_tunes = _Noting(settings), registry.fine_tunes(settings)
    if not fine_tunes and (is_learner or registry.is_learner(MODEL.table.get(settings[MODEL.key]))):
        MODEL.part(noting)
    else:
        assemble.blueprint(noting)
        noting.read.update(registry.EARLIER)
    keys = {"seed", "model.pretrained", *noting.read}
    keys |= {
        key for key in settings if key.startswith("data.") and key[5:] not in _NOT_THE_EXAMPLES
    }
    if fine_tunes or not settings["model.pretrained"]:
        return keys - {"data.folds", START if fine_tunes else ""}
    # A frozen model's features are held in memory, and folds replace the validation split.
    return keys - {"data.stream", "data.validation" if settings["data.folds"] else ""}


def effective_settings(config: ConfigDict) -> dict[str, Any]:
    """The used settings that differ from their defaults, less any folders.

    The defaults are those of format 1, so that a stored run keeps its name when one changes.
    """
    flat = schema.flatten(config)
    former = migrations.former_defaults(flat)
    flat = migrations.present_defaults(flat) | flat
    used = used_keys(flat)
    flat |= {key: plugins.short_name(flat[key]) for key in PATH_KEYS} | registry.model_sizes(flat)
    defaults = {key: setting.default for key, setting in schema.SETTINGS.items()} | former
    return {
        key: value
        for key, value in flat.items()
        if key in used and (key not in defaults or value != defaults[key])
    }


def differing_keys(configs: Sequence[ConfigDict]) -> list[str]:
    """The keys, beside the seed, by which these configs are different runs."""
    settings = [*map(effective_settings, configs)]
    keys = {key for own in settings for key in own} - {"seed"}
    return sorted(key for key in keys if len({repr(own.get(key)) for own in settings}) > 1)


def run_key(config: ConfigDict) -> str:
    """A digest of `effective_settings`. Keys added by later releases do not change it."""
    text = json.dumps(effective_settings(config), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def run_name(config: ConfigDict) -> str:
    """A readable folder name, such as `digits-mlp-batch-camixup-seed0-0123456789`."""
    flat, settings = schema.flatten(config), effective_settings(config)
    used = used_keys(flat)
    words = {key: plugins.plain_name(flat[key]) for key in schema.METHOD_KEYS}
    shown = [words["data.name"]]
    if flat["model.pretrained"]:
        shown += [flat["model.pretrained"].rpartition("/")[2], flat["model.finetune"]]
    if MODEL.key in used:
        shown.append(words[MODEL.key])
    if "forest.trees" in used:
        shown.append(f"{flat['forest.trees']}trees")
    if KIND.key in used:
        augmix = ["augmix"] if flat["augment.augmix"] else []
        shown += [words[KIND.key], *augmix, words[POLICY.key]]
    if LOSS.key in settings:
        shown.append(words[LOSS.key])
    if "train.label_smoothing" in settings:
        shown.append(f"smooth{flat['train.label_smoothing']:g}")
    safe = ("".join(c if c.isalnum() or c == "." else "_" for c in word)[:30] for word in shown)
    return "-".join([*safe, f"seed{config.seed}", run_key(config)])


def titles(config: ConfigDict) -> dict[str, str]:
    """What tables call each method that the run uses, by its key."""
    flat = schema.flatten(config)
    used = used_keys(flat, registry.is_learner(MODEL.find(flat)))
    seams = (seam for seam in registry.MAIN_SEAMS if seam.key in used)
    return {seam.key: plugins.title_of(flat[seam.key], seam.table) for seam in seams}


def idle_keys(config: ConfigDict) -> list[str]:
    """Those of the kinds' shared keys, such as `ensemble.size`, that this kind does not take.

    A run's identity counts them for a user's kind, but no table should show them.
    """
    flat = schema.flatten(config)
    maker = KIND.find(flat)
    if isinstance(maker, KIND.types):
        return [key for key in KIND.shared if key.startswith("ensemble.")]
    return [key for key in KIND.shared if key not in KIND.keys_for(maker, flat).values()]


def code_fingerprint(config: ConfigDict) -> str:
    """A digest of the source that this run's training uses: camix's, and the user's that it names.

    The readers of data do not count, since the data has a fingerprint of its own. A user's method
    may build on any of ours, so then all of those count.
    """
    flat = schema.flatten(config)
    used, names = used_keys(flat), [flat[key] for key in schema.METHOD_KEYS]
    theirs = [plugins.code_digest(name) for name in names if plugins.is_reference(name)]
    seams = [seam for seam in registry.SEAMS.values() if seam.key in used]
    makers = (maker for seam in registry.SEAMS.values() for maker in seam.table.values())
    every = {*map(digests.place_of, makers), *_SWITCHED_ON_BY.values()}
    own = [place for key, place in _SWITCHED_ON_BY.items() if key in used and flat[key]]
    for seam in seams:
        maker = seam.table.get(flat[seam.key])
        own += every if maker is None else [digests.place_of(maker)]
    common = [*_RESULTS, *(_ALGORITHM if KIND.key in used else [])]
    ours = digests.digest(common, {*every, *_ONLY_FINDING}), digests.digest(own, _ONLY_FINDING)
    defaults = [
        (key, schema.SETTINGS[key].default) for key in sorted(used & schema.SETTINGS.keys())
    ]
    return digests.of_parts([*ours, repr(defaults), *theirs])
