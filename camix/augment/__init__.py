"""Augmentation and mixing policies, on arrays and keys. M members, B batch, K classes."""

from camix.augment.augmix import augmix, jensen_shannon
from camix.augment.blend import cutmix, mix, partners, sample_lambda, smooth_labels
from camix.augment.camixup import camixup
from camix.augment.crop import random_crop, random_flip
from camix.augment.feedback import feedback
from camix.augment.forgetting import forgetting
from camix.augment.policy import Pairs, Policy, Table, mixup, no_mixing

__all__ = [
    "Pairs",
    "Policy",
    "Table",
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
