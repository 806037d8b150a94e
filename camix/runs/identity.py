"""A resolved config, and what follows from it: the keys that count, and the run's name."""

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ml_collections import FrozenConfigDict

from camix import plugins
from camix.runs import assemble, migrations, registry, schema
from camix.runs.registry import KIND, LOSS, MODEL, POLICY, START, Settings

# These `data` keys say where to find the examples, or are for evaluation.
_NOT_THE_EXAMPLES = (
    *("dir", "layout", "weight_column"),
    *("corruptions", "corruption_limit", "ood", "try_adapting"),
)
PATH_KEYS = (*schema.METHOD_KEYS, *registry.EARLIER, "model.pretrained")


class Config(Mapping[str, Any]):
    """Every setting of a run, frozen. Read one as `config["data.name"]` or `config.data.name`.

    `config.resolve` makes it once from what a user gives, and all else takes it as it is.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = dict(sorted(schema.flatten(settings).items()))

    def __getitem__(self, key: str) -> Any:
        return self._settings[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __getattr__(self, group: str) -> Any:
        return getattr(self._groups, group)

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (self._settings,)

    @functools.cached_property
    def _groups(self) -> FrozenConfigDict:
        """An option that is a list is read by its key alone: it may hold what cannot be frozen."""
        own = {key: x for key, x in self.items() if not isinstance(x, list)}
        return FrozenConfigDict(schema.nest(own))

    @functools.cached_property
    def with_sizes(self) -> dict[str, Any]:
        """The settings, with a built-in backbone's own depth and width in place of 0."""
        return self._settings | registry.model_sizes(self)

    @functools.cached_property
    def used(self) -> set[str]:
        """The keys that the run's data and methods are made from."""
        return used_keys(self)

    @functools.cached_property
    def effective(self) -> dict[str, Any]:
        """The used settings that differ from their defaults, with files by their names alone.

        The defaults are those of the first release, so a stored run keeps its name if one changes.
        """
        settings = migrations.present_defaults(self) | self.with_sizes
        used = used_keys(settings)
        settings |= {key: plugins.short_name(self[key]) for key in PATH_KEYS}
        defaults = schema.defaults() | migrations.former_defaults(self)
        return {
            key: value
            for key, value in settings.items()
            if key in used and (key not in defaults or value != defaults[key])
        }

    @property
    def key(self) -> str:
        """A digest of the `effective` settings: two configs with one key are the same run."""
        return hashlib.sha256(json.dumps(self.effective, sort_keys=True).encode()).hexdigest()[:10]

    @functools.cached_property
    def name(self) -> str:
        """A readable folder name, such as `digits-mlp-batch-camixup-seed0-0123456789`."""
        words = {key: plugins.plain_name(self[key]) for key in schema.METHOD_KEYS}
        shown = [words["data.name"]]
        if self["model.pretrained"]:
            shown += [self["model.pretrained"].rpartition("/")[2], self["model.finetune"]]
        if MODEL.key in self.used:
            shown.append(words[MODEL.key])
        if "forest.trees" in self.used:
            shown.append(f"{self['forest.trees']}trees")
        if KIND.key in self.used:
            augmix = ["augmix"] if self["augment.augmix"] else []
            shown += [words[KIND.key], *augmix, words[POLICY.key]]
        if LOSS.key in self.effective:
            shown.append(words[LOSS.key])
        if "train.label_smoothing" in self.effective:
            shown.append(f"smooth{self['train.label_smoothing']:g}")
        safe = ("".join(c if c.isalnum() or c == "." else "_" for c in x)[:30] for x in shown)
        return "-".join([*safe, f"seed{self['seed']}", self.key])

    @functools.cached_property
    def titles(self) -> dict[str, str]:
        """What tables call each method that the run uses, by its key. It may run a user's file."""
        used = used_keys(self, registry.is_learner(MODEL.find(self)))
        seams = (seam for seam in registry.MAIN_SEAMS if seam.key in used)
        return {seam.key: plugins.title_of(self[seam.key], seam.table) for seam in seams}

    @functools.cached_property
    def idle(self) -> list[str]:
        """Those of the kinds' shared keys, such as `ensemble.size`, that this kind does not take.

        A run's key counts them for a user's kind, but no table should show them.
        """
        maker = KIND.find(self)
        if isinstance(maker, KIND.types):
            return [key for key in KIND.shared if key.startswith("ensemble.")]
        return [key for key in KIND.shared if key not in KIND.keys_for(maker, self).values()]

    @property
    def policy_reads_validation(self) -> bool:
        """Whether the mixing policy looks at the validation split, as CAMixup does."""
        return POLICY.key in self.used and self[POLICY.key] not in ("none", "mixup", "forgetting")


def differing_keys(configs: Sequence[Config]) -> list[str]:
    """The keys, beside the seed, by which these configs are different runs."""
    keys = {key for config in configs for key in config.effective} - {"seed"}
    return sorted(key for key in keys if len({repr(x.effective.get(key)) for x in configs}) > 1)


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
