"""Optimisers and the schedules of their learning rate."""

from camix.optim.ivon import ivon
from camix.optim.muon import muon
from camix.optim.sam import sam
from camix.optim.schedules import Cosine, Linear, Schedule, Steps
from camix.optim.update_rules import Pass, UpdateRule, adamw, sgd

__all__ = [
    "Cosine",
    "Linear",
    "Pass",
    "Schedule",
    "Steps",
    "UpdateRule",
    "adamw",
    "ivon",
    "muon",
    "sam",
    "sgd",
]

OPTIMIZERS = {"adamw": adamw, "sgd": sgd, "sam": sam, "muon": muon, "ivon": ivon}
SCHEDULES = {"cosine": Cosine, "steps": Steps, "linear": Linear}
