"""What a step costs an H100, counted without a card: python benchmarks/compiled.py [CASE ...]

XLA's GPU compiler gives each step's kernels, the bytes that they move, and its memory. The least
time follows from those and the card's rates, and is no measurement. It fails if a step is
over its budget of bytes, has a loop of unknown length, or calls back to the host.
"""

import argparse
import math
import sys
from typing import Any, NamedTuple

import h100
import hlo
import numpy as np

import camix
from camix.data.dataset import blank_dataset
from camix.experiments import airbench, paper
from camix.runs import assemble, inspection, schema
from camix.runtime.backend import ACCELERATOR
from camix.training import states


class Case(NamedTuple):
    """A config, and the GB that its train and predict steps may move outside their products."""

    config: str
    overrides: dict[str, Any]
    budgets: tuple[float, float]


class Counts(NamedTuple):
    """Of one step. `resident` bytes are operands from which it reads only a batch."""

    program: hlo.Program
    resident: int
    flops: float
    memory: int
    dtype: str

    def bytes(self, in_products: bool) -> int:
        own = sum(each.bytes for each in self.program.kernels if each.is_product == in_products)
        return own if in_products else own - self.resident

    def least_seconds(self) -> float:
        """Kernels run in turn. A product waits for its FLOPs or its bytes, the rest for bytes."""
        products = self.bytes(True) / h100.BYTES_PER_SECOND
        products = max(products, self.flops / h100.FLOPS_PER_SECOND[self.dtype])
        return products + self.bytes(False) / h100.BYTES_PER_SECOND

    def faults(self, budget: float) -> list[str]:
        found = [f"a loop of unknown length, {each}" for each in self.program.unknown_loops]
        moved = self.bytes(in_products=False) / 1e9
        return found + ([f"{moved:.3g} GB moved, of {budget} allowed"] if moved > budget else [])


SINGLE, DEEP = {"ensemble.method": "single"}, {"ensemble.method": "deep"}
_FAST = SINGLE | {"train.batch_size": 1024}
_AIRBENCH_96 = {**airbench.EXPERIMENT.settings, **SINGLE, **airbench.AIRBENCH_96}
_PAPER = dict(paper.EXPERIMENT.settings)
CASES = {
    "fast-single": Case("cifar10_fast", _FAST, (1.94, 1.07)),
    "fast-single-first-epochs": Case("cifar10_fast", _FAST | {"train.epochs": 3}, (2.28, 1.07)),
    "cifar10_fast": Case("cifar10_fast", {}, (2.16, 0.952)),
    "cifar100_fast": Case("cifar100_fast", {}, (2.17, 0.963)),
    "airbench96": Case("cifar10_fast", _AIRBENCH_96 | {"mixing.method": "none"}, (5.43, 15.9)),
    "paper-single": Case("cifar10", _PAPER | SINGLE, (4.31, 2.02)),
    "paper-batch": Case("cifar10", _PAPER, (6.99, 2.99)),
    "paper-deep": Case("cifar10", _PAPER | DEEP, (17.2, 8.02)),
    "wrn-16-10": Case("cifar10", {"model.depth": 16, "train.dtype": "bfloat16"}, (15, 7.36)),
    "cifar10": Case("cifar10", {}, (56.9, 29.1)),
    "cifar100": Case("cifar100", SINGLE, (42.2, 19.4)),
    "imagenet": Case("imagenet", {"train.accumulate": 8}, (1190, 63.4)),
}


def count(name: str, overrides: dict[str, Any], cards: int = 1) -> dict[str, Counts]:
    """Of the last epoch's train step, with CAMixup unless overridden, and of one batch's logits."""
    devices = h100.devices(cards)
    config = camix.load_config(name, {"mixing.method": "camixup"} | overrides)
    learner: Any = assemble.learner(schema.flatten(config))
    recipe, dataset = learner.recipe, blank_dataset(**config.data)
    trainer = camix.Trainer(recipe, dataset, choices=ACCELERATOR._replace(devices=devices))
    state = devices.shapes(states.abstract_state(recipe, dataset))
    flops = inspection.count_flops(recipe, dataset, ACCELERATOR)

    def counts(traced: Any, steps: int, resident: int, flops: float) -> Counts:
        compiled = h100.compile_for_card(traced)
        program, memory = hlo.read(compiled.as_text(), steps), inspection.bytes_of(compiled)
        return Counts(program, resident, flops / cards, memory, recipe.dtype)

    program, data = trainer.feed.abstract_dispatch(trainer.step(recipe.epochs), trainer.order(1))
    traced, resident = program.trace(state, data), getattr(dataset.train.inputs, "nbytes", 0)
    steps = traced.out_info[1]["loss"].shape[1]
    train = counts(traced, steps, resident, flops["training"] / recipe.steps(len(dataset.train)))

    predictor = trainer.predictor
    batches = math.ceil(len(dataset.held_out["validation"]) / predictor.size)
    shape = 1 if config.data.stream else batches, predictor.size // cards, *dataset.info.shape
    arguments = devices.shapes((np.broadcast_to(np.uint8(0), shape), np.zeros(2, np.int32)))
    rows = predictor.size * predictor.model.members(train=False)
    traced = predictor.program().trace(state.variables, *arguments)
    return {"train": train, "predict": counts(traced, shape[0], 0, rows * flops["member"])}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--top", type=int, default=0, metavar="N", help="list the largest kernels")
    args = parser.parse_args(argv)
    if set(args.cases) - set(CASES):
        parser.error(f"choose cases from {', '.join(CASES)}")
    if not h100.has_compiler():
        parser.error(f"XLA's GPU compiler is missing. Install 'jax[cuda13]=={h100.JAX_VERSION}'")
    titles = "GB outside products | GB in products | GFLOP | Memory GB"
    print(f"| Case | Step | Kernels | {titles} | Least ms |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    notes, status = [], 0
    for name in args.cases or CASES:
        config, overrides, budgets = CASES[name]
        for (step, found), budget in zip(count(config, overrides).items(), budgets, strict=True):
            own = found.program.kernels
            sizes = found.bytes(False), found.bytes(True), found.flops, found.memory
            cells = [f"`{name}`", step, f"{sum(each.times for each in own):,}"]
            cells += [f"{size / 1e9:,.2f}" for size in sizes]
            print(f"| {' | '.join(cells)} | {1e3 * found.least_seconds():.2f} |", flush=True)
            for each in sorted(own, key=lambda each: -each.bytes)[: args.top]:
                notes.append(
                    f"{name}, {step}: {each.bytes / 1e6:,.1f} MB for {each.result}, {each.source}"
                )
            notes += [f"{name}, {step}, FAILS: {fault}" for fault in found.faults(budget)]
            status |= bool(found.faults(budget))
    print(*notes, sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
