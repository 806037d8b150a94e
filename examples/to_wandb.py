"""Gives a run's curves and config to Weights & Biases: python examples/to_wandb.py RUN

It needs `pip install wandb tensorboard`. It has been tried with wandb 0.32 and
`WANDB_MODE=offline`, after which `wandb sync` uploads.
"""

import json
import sys
from pathlib import Path

import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

folder = Path(sys.argv[1])
events = EventAccumulator(str(folder / "tensorboard")).Reload()
curves = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
config = json.loads((folder / "config.json").read_text())
with wandb.init(project="camix", name=folder.name, config=config) as run:
    for epoch in zip(*curves.values(), strict=False):
        run.log({tag: x.value for tag, x in zip(curves, epoch, strict=True)}, step=epoch[0].step)
