"""Kinds of ensemble: ways to build, feed and call one backbone so that it has members."""

from camix.models.kinds.baselines import DeepEnsemble, MCDropout, Single
from camix.models.kinds.batch_ensemble import BatchEnsemble, TabM
from camix.models.kinds.lora import LoRAEnsemble
from camix.models.kinds.mimo import MIMO
from camix.models.kinds.packed import PackedEnsemble
from camix.models.kinds.rank1 import Rank1BNN
from camix.models.kinds.sngp import SNGP
from camix.models.kinds.turned import TurnedEnsemble

KINDS = {
    "batch": BatchEnsemble,
    "single": Single,
    "dropout": MCDropout,
    "deep": DeepEnsemble,
    "lora": LoRAEnsemble,
    "mimo": MIMO,
    "packed": PackedEnsemble,
    "rank1": Rank1BNN,
    "sngp": SNGP,
    "tabm": TabM,
    "turned": TurnedEnsemble,
}
