"""Ensembles of any backbone: inputs `[M, B, ...]` in, logits `[M, B, K]` out."""

from camix.models.backbones import convnet, mlp, resnet50, wide_resnet
from camix.models.ensemble import Ensemble
from camix.models.layers import Layers

__all__ = ["Ensemble", "Layers", "convnet", "mlp", "resnet50", "wide_resnet"]
