"""Backbones map inputs `[R, ...]` to features `[R, F]`. The R rows are all members' examples."""

from typing import Any

from camix.models.backbones.airbench import Airbench
from camix.models.backbones.resnet import resnet18, resnet50, wide_resnet
from camix.models.backbones.small import Head, convnet, mlp
from camix.models.backbones.vit import VisionTransformer

BACKBONES: dict[str, Any] = {
    "mlp": mlp,
    "convnet": convnet,
    "wide_resnet": wide_resnet,
    "resnet18": resnet18,
    "resnet50": resnet50,
    "vit": VisionTransformer,
    "airbench": Airbench,
    "head": Head,
}
