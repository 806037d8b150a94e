"""What a study's runs were trained on, and how."""

import contextlib
from typing import Any

from ml_collections import ConfigDict

from camix import plugins
from camix.errors import InputError
from camix.report.formats import printable
from camix.report.study import Study
from camix.runs import identity, schema, seams
from camix.runs.folder import RunFolder
from camix.runs.seams import KIND
from camix.training.learner import Learner

_TERMS = {
    "data.name": "Data",
    "data.train_limit": "Training examples, at most",
    "model.pretrained": "Pretrained model",
    "model.name": "Model",
    "model.depth": "Depth",
    "model.width": "Width",
    "ensemble.size": "Members",
    "mixing.alpha": "Mixing's α",
    "mixing.blend": "Blend",
    "train.loss": "Loss",
    "train.epochs": "Epochs",
    "train.batch_size": "Batch",
    "train.optimizer": "Optimiser",
    "train.learning_rate": "Learning rate",
}


def describe_setup(study: Study) -> dict[str, str]:
    """The main settings by what a page calls them, each with every value that a row uses."""
    rows = []
    for run in (row.finished[0] for row in study.rows if row.finished):
        with contextlib.suppress(InputError):  # The results do not need their config.
            config = run.folder.config()
            used, sizes = (
                used_settings(run.folder, config),
                seams.model_sizes(schema.flatten(config)),
            )
            rows.append({key: sizes.get(key, value) for key, value in used.items()})
    values = {term: [row[key] for row in rows if row.get(key)] for key, term in _TERMS.items()}
    return {term: ", ".join(dict.fromkeys(map(_shown, x))) for term, x in values.items() if x}


def used_settings(folder: RunFolder, config: ConfigDict) -> dict[str, Any]:
    """The settings of the run's `config` that could affect it, by dotted key."""
    flat, titles = schema.flatten(config), folder.read("run.json").get("titles")
    unused = identity.unused_keys(flat)
    if titles and KIND.key not in titles:  # A user's learner, which only its run could tell.
        unused |= {key for key in flat if key.startswith(tuple(Learner.ignores(flat)))}
    return {key: value for key, value in flat.items() if key not in unused}


def _shown(value: Any) -> str:
    return printable(plugins.plain_name(value)) if isinstance(value, str) else f"{value:,.10g}"
