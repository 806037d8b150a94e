"""Backbones map inputs `[R, ...]` to features `[R, F]`. The R rows are all members' examples."""

from camix.models.backbones.airbench import Airbench
from camix.models.backbones.backbone import Backbone
from camix.models.backbones.convnet import ConvNet, convnet
from camix.models.backbones.head import Head
from camix.models.backbones.mlp import MLP, mlp
from camix.models.backbones.resnet import ResNet18, ResNet50, resnet50
from camix.models.backbones.vit import VisionTransformer
from camix.models.backbones.wide_resnet import WideResNet, wide_resnet

__all__ = ["BACKBONES", "Backbone", "convnet", "mlp", "resnet50", "wide_resnet"]

BACKBONES = {
    "mlp": MLP,
    "convnet": ConvNet,
    "wide_resnet": WideResNet,
    "resnet18": ResNet18,
    "resnet50": ResNet50,
    "vit": VisionTransformer,
    "airbench": Airbench,
    "head": Head,
}
