"""Kinds of ensemble: ways to build, feed and call one backbone so that it has members."""

from camix.models.kinds.batch import BatchEnsemble
from camix.models.kinds.deep import DeepEnsemble
from camix.models.kinds.dropout import MCDropout
from camix.models.kinds.kind import Kind, Network
from camix.models.kinds.lora import LoRAEnsemble
from camix.models.kinds.single import Single

__all__ = ["KINDS", "BatchEnsemble", "DeepEnsemble", "Kind", "MCDropout", "Network", "Single"]

KINDS = {
    "batch": BatchEnsemble,
    "single": Single,
    "dropout": MCDropout,
    "deep": DeepEnsemble,
    "lora": LoRAEnsemble,
}
