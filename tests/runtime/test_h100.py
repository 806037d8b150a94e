"""Steps compiled for an H100, without a card. `.ci/h100` runs these with the pinned compiler."""

import dataclasses

import compiled
import h100
import hlo
import jax
import pytest

import camix
from camix.plugins.sources import shipped
from camix.runs import registry

needs_compiler = pytest.mark.skipif(
    not (h100.has_compiler() and jax.__version__ == h100.JAX_VERSION),
    reason=f"needs jax[cuda13]=={h100.JAX_VERSION}",
)
SMALL = {"model.width": 8, "model.depth": 2, "data.train_limit": 512, "train.dtype": "bfloat16"}
KEYS = "ensemble.method", "train.optimizer", "posterior.method", "augment.method", "mixing.method"
# Each row has further settings, and the MB that its train and predict steps may move.
METHODS = [
    ("single", "ivon", "ivon", "none", "none", {"train.loss": "focal"}, (6, 13)),
    ("batch", "sam", "swa", "trivial", "mixup", {"mixing.blend": "both"}, (83, 21)),
    ("dropout", "sgd", "swag", "cutout", "forgetting", {"mixing.blend": "cutmix"}, (7, 13)),
    ("deep", "muon", "laplace", "none", "feedback", {"ensemble.size": 2}, (12, 14)),
    ("lora", "adamw", "snapshots", "none", "steered", {"augment.test_time": "flip"}, (67, 120)),
    ("mimo", "adamw", "none", "none", "camixup", {"train.loss": "regmixup"}, (50, 15)),
    ("packed", "sgd", "none", "none", "mixup", {"mixing.blend": "manifold"}, (17, 15)),
    ("rank1", "sgd", "none", "none", "none", {"train.loss": "mit"}, (51, 21)),
    ("sngp", "sgd", "none", "none", "none", {"train.accumulate": 2}, (101, 22)),
    ("tabm", "sgd", "none", "none", "camixup", {"augment.augmix": True}, (256, 21)),
    ("turned", "sgd", "none", "none", "camixup", {}, (26, 22)),
]


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", compiled.CASES)
def test_a_full_size_step_keeps_its_budget_and_fits_the_card(name):
    config, overrides, budgets = compiled.CASES[name]
    for found, budget in zip(compiled.count(config, overrides).values(), budgets, strict=True):
        assert found.faults(budget) == []
        assert found.bytes(in_products=False) > 0.8e9 * budget, "Lower the budget."
        assert found.memory < 0.75 * 80e9  # JAX takes three quarters of a card.


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("row", METHODS, ids=lambda row: row[0])
def test_a_small_step_of_each_method_keeps_its_budget(row):
    *methods, more, budgets = row
    counts = compiled.count("cifar10_small", SMALL | dict(zip(KEYS, methods, strict=True)) | more)
    for found, megabytes in zip(counts.values(), budgets, strict=True):
        assert found.faults(megabytes / 1e3) == []


def test_those_cover_every_method_and_every_config_for_accelerators():
    for place, key in enumerate(KEYS):
        assert {row[place] for row in METHODS} == registry.SEAMS[key].table.keys() - {"combined"}
    for name, file in shipped("camix.configs").items():
        config = camix.load_config(name)
        if "For accelerators" in file.read_text() or config.train.dtype == "bfloat16":
            assert compiled.CASES[name].config == name


@dataclasses.dataclass(frozen=True)
class Printing(camix.losses.CrossEntropy):
    def views(self, key, batch):
        jax.debug.print("{}", batch.clean().lam)
        return super().views(key, batch)


def rejection_sampling(key, image):
    return image * jax.random.beta(key, 2.0, 2.0)


@pytest.mark.slow
@needs_compiler
def test_the_check_finds_each_fault_on_two_cards():
    small = SMALL | {"model.depth": 1, "ensemble.method": "single"}
    with pytest.raises(h100.HostCallback):
        compiled.count("cifar10_small", small | {"train.loss": Printing()})
    counts = compiled.count(
        "cifar10_small", small | {"augment.method": rejection_sampling}, cards=2
    )
    *loops, moved = counts["train"].faults(budget=1e-4)
    assert "loop of unknown length" in loops[0] and "of 0.0001 allowed" in moved
    assert any("all-reduce" in each.name for each in counts["train"].program.kernels)


HLO = """
%inner (p: f32[5]) -> f32[5] {
  %p = f32[5]{0} parameter(0)
  ROOT %twice = f32[5]{0} fusion(%p), kind=kLoop, calls=%unseen, metadata={op_name="double"}
}

%step (x: bf16[2,3]) -> bf16[2,3] {
  %x = bf16[2,3]{1,0} parameter(0)
  %flags = pred[7]{0} constant({...})
  %conv = (bf16[2,3]{1,0}, u8[0]{0}) custom-call(%x, %x), custom_call_target="__cudnn$convForward"
  %y = bf16[2,3]{1,0} get-tuple-element(%conv), index=0
  %w = f32[5]{0} while(%x), condition=%c, body=%inner, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %z = (s8[4]{0}, /*index=1*/f32[]) fusion(%y, %flags), kind=kInput, calls=%unseen
}

ENTRY %main (a: bf16[2,3]) -> bf16[2,3] {
  %a = bf16[2,3]{1,0} parameter(0)
  %b = bf16[2,3]{1,0} copy(%a)
  ROOT %c = bf16[2,3]{1,0} while(%b), body=%step, backend_config={"known_trip_count":{"n":"9"}}
}
"""


def test_the_bytes_of_a_program_that_is_counted_by_hand():
    found = [(x.name, x.bytes, x.times, x.is_product) for x in hlo.read(HLO, steps=9).kernels]
    assert found == [("conv", 36, 1, True), ("twice", 120, 3, False), ("z", 27, 1, False)]
    assert sum(each.bytes for each in hlo.read(HLO).kernels) == 24 + 9 * (36 + 120 + 27)
    assert len(hlo.read(HLO.replace('"known_trip_count":{"n":"3"}', ""), 9).unknown_loops) == 1
