"""The words for a row of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from camix import plugins
from camix.runs.registry import MAIN_SEAMS, MODEL, OPTIMIZER, POLICY, POSTERIOR, SEAMS

_AUGMIX_NAMES = {"no mixing": "AugMix", "Mixup": "AugMixup", "CAMixup": "AugCAMixup"}
_TITLES = {
    ("train.optimizer", "sam"): "SAM",
    ("train.optimizer", "muon"): "Muon",
    ("train.optimizer", "ivon"): "IVON",
    ("posterior.method", "swa"): "weight averaging",
    ("posterior.method", "swag"): "SWAG",
    ("posterior.method", "snapshots"): "snapshots",
    ("posterior.method", "laplace"): "Laplace",
    ("posterior.method", "ivon"): "IVON's samples",
    ("augment.method", "trivial"): "TrivialAugment",
}


def describe(settings: Mapping[str, Any], titles: Mapping[str, str]) -> str:
    """The `settings` in the paper's words, such as "BatchEnsemble, AugCAMixup"."""
    words = {key: word(key, value, titles) for key, value in settings.items() if value != ""}
    if settings.get(POSTERIOR.key) == "combined":
        words = {key: x for key, x in words.items() if not key.startswith(POSTERIOR.options)}
        count = settings.get(f"{POSTERIOR.options}runs")
        words[POSTERIOR.key] = f"{count} runs combined" if count else "combined"
    is_implied = settings.get(POSTERIOR.key) in ("none", settings.get(OPTIMIZER.key, "none"))
    if len(words) > 1 and is_implied:
        del words[POSTERIOR.key]
    if POLICY.key in words and words.pop("augment.augmix", None) == "augmix True":
        words[POLICY.key] = _AUGMIX_NAMES.get(words[POLICY.key], f"AugMix + {words[POLICY.key]}")
    return ", ".join(words.values()) or "all runs"


def word(key: str, value: Any, titles: Mapping[str, str]) -> str:
    """One setting in words. A method has the title that its run recorded; no file is imported."""
    if key in (seam.key for seam in MAIN_SEAMS):
        plain = plugins.plain_name(value)
        is_built_in = value in SEAMS[key].table
        title = titles.get(key) or (
            plugins.title_of(value, SEAMS[key].table) if is_built_in else plain
        )
        return f"model {title}" if key == MODEL.key and title == plain else title
    if isinstance(value, str) and (key, value) in _TITLES:
        return _TITLES[key, value]
    group, _, name = key.rpartition(".")
    is_method = key in SEAMS or (isinstance(value, str) and value.startswith("object:"))
    shown = plugins.plain_name(value) if is_method else _short(value)
    return f"{group if name in ('name', 'method') else name.replace('_', ' ')} {shown}"


def distinctions(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """For rows that would share a label, what each adds: the settings in which they differ."""
    keys = dict.fromkeys(key for row in rows for key in row)
    differing = [key for key in keys if len({repr(row.get(key, ...)) for row in rows}) > 1]
    for spell in (_short, str):
        found = [", ".join(f"{k}={spell(row[k])}" for k in differing if k in row) for row in rows]
        if len(set(found)) == len(rows):
            break
    return [f" ({each})" if each else "" for each in found]


def _short(value: Any) -> str:
    if isinstance(value, float):
        return repr(float(f"{value:.12g}"))  # Or three times 0.006 would be 0.018000000000000002.
    return plugins.short_name(value) if isinstance(value, str) else repr(value)
