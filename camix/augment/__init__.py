"""Augmentation and mixing policies, on arrays and keys. M members, B batch, K classes."""

from camix.augment.augmentation import Augmentation, Cutout, random_crop, random_flip
from camix.augment.augmix import AugMix, augmix, jensen_shannon
from camix.augment.blend import (
    Blend,
    CutMix,
    ManifoldMixup,
    Mixup,
    cutmix,
    mix,
    partners,
    sample_lambda,
    smooth_labels,
)
from camix.augment.policies.camixup import camixup
from camix.augment.policies.feedback import feedback
from camix.augment.policies.forgetting import forgetting
from camix.augment.policies.policy import Pairs, Policy, Table, mixup, no_mixing
from camix.augment.trivial import TrivialAugment

__all__ = [
    "AugMix",
    "Augmentation",
    "Blend",
    "CutMix",
    "Cutout",
    "ManifoldMixup",
    "Mixup",
    "Pairs",
    "Policy",
    "Table",
    "TrivialAugment",
    "augmix",
    "camixup",
    "cutmix",
    "feedback",
    "forgetting",
    "jensen_shannon",
    "mix",
    "mixup",
    "no_mixing",
    "partners",
    "random_crop",
    "random_flip",
    "sample_lambda",
    "smooth_labels",
]
