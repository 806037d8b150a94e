"""Losses: which views of a batch a step needs, and each member's loss on them."""

from camix.losses.consistency import Consistency
from camix.losses.distillation import Distillation
from camix.losses.focal import Focal
from camix.losses.loss import Batch, CrossEntropy, Loss, View
from camix.losses.mit import MIT
from camix.losses.regmixup import RegMixup

__all__ = ["Batch", "Consistency", "CrossEntropy", "Distillation", "Loss", "View"]

LOSSES = {
    "cross_entropy": CrossEntropy,
    "focal": Focal,
    "regmixup": RegMixup,
    "mit": MIT,
    "distillation": Distillation,
}
