"""What an experiment's runs will cost, for `--dry-run`. Nothing is downloaded or compiled."""

import functools
from typing import NamedTuple

from ml_collections import ConfigDict

from camix.data.dataset import Dataset, load_dataset
from camix.data.sizes import SIZES, blank_dataset
from camix.runs import assemble, identity, schema
from camix.runs.config import load_config
from camix.runs.learners import footprint
from camix.runs.learners.network import NeuralNetwork
from camix.trainer import Trainer

_PREFIXES = {"E": 1e18, "P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6}


class Cost(NamedTuple):
    """The FLOPs of a run's training steps, and the least memory that a step takes of a device."""

    flops: float
    memory: float


def costs_of(configs: list[ConfigDict]) -> list[Cost | None]:
    """Each run's. A forest has none, nor has a run that needs another model or TFDS to be read."""
    read, found = functools.lru_cache(maxsize=1)(_dataset), dict[str, Cost | None]()
    keys = [identity.run_key(load_config(config, {"seed": 0})) for config in configs]
    for key, config in dict(zip(keys, configs, strict=True)).items():
        found[key] = None
        if config.model.pretrained or config.train.teacher or config.data.name.startswith("tfds:"):
            continue
        learner = assemble.learner(schema.flatten(config))
        if isinstance(learner, NeuralNetwork):
            dataset = read(**config.data)
            memory = footprint.least_bytes(Trainer(learner.recipe, dataset))
            found[key] = Cost(learner.count_flops(dataset)["training"], memory)
    return [found[key] for key in keys]


def with_prefix(number: float, unit: str) -> str:
    """Three digits of `number`, with the prefix that suits it.

    >>> with_prefix(1.234e15, "FLOP")
    '1.23 PFLOP'
    """
    prefix = next((name for name, size in _PREFIXES.items() if number >= 0.9995 * size), "M")
    return f"{number / _PREFIXES[prefix]:.3g} {prefix}{unit}"


def _dataset(name: str, **keys: object) -> Dataset:
    return (blank_dataset if name in SIZES else load_dataset)(name, **keys)  # type: ignore[arg-type]
