"""Ensembles of any backbone: inputs `[M, B, ...]` in, logits `[M, B, K]` out."""

from camix.models.backbones import Backbone, convnet, mlp, resnet50, wide_resnet
from camix.models.ensemble import Ensemble
from camix.models.kinds import BatchEnsemble, DeepEnsemble, Kind, MCDropout, Network, Single
from camix.models.layers import Layers

__all__ = [
    "Backbone",
    "BatchEnsemble",
    "DeepEnsemble",
    "Ensemble",
    "Kind",
    "Layers",
    "MCDropout",
    "Network",
    "Single",
    "convnet",
    "mlp",
    "resnet50",
    "wide_resnet",
]
