"""Ensembles of any backbone: inputs `[M, B, ...]` in, logits `[M, B, K]` out."""

from camix.models.backbones.backbone import Backbone
from camix.models.backbones.resnet import resnet50, wide_resnet
from camix.models.backbones.small import convnet, mlp
from camix.models.ensemble import Ensemble
from camix.models.kinds.baselines import DeepEnsemble, MCDropout, Single
from camix.models.kinds.batch_ensemble import BatchEnsemble
from camix.models.kinds.kind import Kind, Network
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
