"""The work that the benchmark times. Slow models get an epoch over part of the training set."""

import importlib.resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Contender(NamedTuple):
    name: str
    maker: str  # MODULE.FUNCTION, which prepares the work and returns a function that does it once.
    arguments: tuple[Any, ...] = ()


class Case(NamedTuple):
    title: str
    target: str
    contenders: list[Contender]
    rounds: int = 7
    shared_work: tuple[str, dict[str, Any]] | None = None


class Agreement(NamedTuple):
    """The relative errors between camix and the peer in float32; an epoch's FLOPs; its dtype."""

    logits: float
    gradients: float
    flops: float
    dtype: str


def against_pytorch(title: str, target: str, config: str, overrides: dict[str, Any]) -> Case:
    # The peer is the published BatchEnsemble, whose head is a rank-1 layer.
    usual = {"mixing.method": "mixup", "ensemble.options.start": "normal", "train.dtype": "float32"}
    work = (config, usual | overrides)
    contenders = [
        Contender("camix", "ours.epoch", work),
        Contender("PyTorch eager", "peer.epoch", (*work, "eager")),
        Contender("PyTorch compiled", "peer.epoch", (*work, "default")),
    ]
    if overrides in (_FULL_FAST, _FULL_FAST_SINGLE):  # So short a step counts kernels' launches.
        contenders.append(
            Contender("PyTorch CUDA graphs", "peer.epoch", (*work, "reduce-overhead"))
        )
    return Case(title, target, contenders, shared_work=work)


def with_bfloat16(case: Case) -> Case:
    """A case against PyTorch in float32, with each contender in bfloat16 too."""
    if not case.shared_work or case.shared_work[1]["train.dtype"] != "float32":
        return case
    more = [
        Contender(f"{name}, bfloat16", maker, (config, own | {"train.dtype": "bfloat16"}, *mode))
        for name, maker, (config, own, *mode) in case.contenders
    ]
    return case._replace(contenders=[*case.contenders, *more])


def dispatches(title: str, config: str, overrides: dict[str, Any]) -> Case:
    contenders = [
        Contender("many steps a dispatch", "ours.epoch", (config, overrides)),
        Contender("one step a dispatch", "ours.epoch_step_by_step", (config, overrides)),
    ]
    return Case(f"the loop of steps, for {title}", "one step at 1 or more", contenders)


def wide_resnet(depth: int, width: int, steps: int) -> dict[str, Any]:
    return {
        "model.depth": depth,
        "model.width": width,
        "train.batch_size": 32,
        "data.train_limit": 32 * steps,
    }


def deep_against_single(title: str, config: str, overrides: dict[str, Any]) -> Case:
    single, deep = ((config, overrides | {"ensemble.method": kind}) for kind in ("single", "deep"))
    contenders = [
        Contender("four single networks", "ours.four_epochs", single),
        Contender("Deep Ensemble", "ours.epoch", deep),
    ]
    return Case(f"a Deep Ensemble of four {title}", "at most 1.1", contenders)


DECODED = 1024
_SMALL_WRN = wide_resnet(10, 1, steps=2) | {"mixing.method": "camixup"}
_FULL_WRN = {"mixing.method": "camixup", "train.dtype": "bfloat16", "data.train_limit": 12_800}
_FULL_FAST = {"mixing.method": "camixup", "train.dtype": "bfloat16"}
_FULL_FAST_SINGLE = _FULL_FAST | {"ensemble.method": "single", "train.batch_size": 1024}
_CPU_TARGET = "the faster PyTorch at {} or more, in at most twice its memory"
_GPU_TARGET = "compiled PyTorch and CUDA graphs at 1.3 or more, and 40% of the matmul rate"

CPU_CASES = {
    "mlp": against_pytorch(
        "BatchEnsemble MLP with Mixup, a Fashion-MNIST epoch",
        "the peer at 2 or more",
        "fashion_mnist",
        {},
    ),
    "fast-32-single": against_pytorch(
        "cifar10_fast at width 32 with Mixup, a single network, 2,048 images",
        _CPU_TARGET.format(1.2),
        "cifar10_fast",
        {"model.width": 32, "ensemble.method": "single", "data.train_limit": 2048},
    ),
    "fast-32-batch": against_pytorch(
        "the same as a BatchEnsemble, 512 images",
        _CPU_TARGET.format(1.2),
        "cifar10_fast",
        {"model.width": 32, "data.train_limit": 512},
    ),
    "wrn-10-1": against_pytorch(
        "BatchEnsemble WRN-10-1 with Mixup, 640 CIFAR-10 images",
        _CPU_TARGET.format(1),
        "cifar10",
        wide_resnet(10, 1, steps=20),
    ),
    "wrn-10-1-groups": against_pytorch(
        "the same with BatchNorm over groups of 16",
        _CPU_TARGET.format(1),
        "cifar10",
        wide_resnet(10, 1, steps=20) | {"model.norm_group": 16},
    ),
    "wrn-16-4": against_pytorch(
        "BatchEnsemble WRN-16-4 with Mixup, 64 CIFAR-10 images",
        _CPU_TARGET.format(1),
        "cifar10",
        wide_resnet(16, 4, steps=2),
    ),
    "augmixup": against_pytorch(
        "cifar10_small with AugMixup, 1,280 images",
        "the peer at 1.5 or more",
        "cifar10_small",
        {"augment.augmix": True, "data.train_limit": 1280},
    ),
    "sampling": Case(
        "the cost of mixing in the WRN-10-1 step",
        "under 1.03",
        [
            Contender("mixing code removed", "ours.epoch_without_mixing", ("cifar10", _SMALL_WRN)),
            Contender("Mixup or CAMixup", "ours.epoch", ("cifar10", _SMALL_WRN)),
        ],
        rounds=60,
    ),
    "deep-mlp": deep_against_single("MLPs", "fashion_mnist", {"data.train_limit": 12_800}),
    "deep-convnet": deep_against_single("convnets", "cifar10_small", {"data.train_limit": 1280}),
    "dispatch-mlp": dispatches("an MLP", "fashion_mnist", {"data.train_limit": 12_800}),
    "decoding": Case(
        f"random crops to 224 pixels of {DECODED:,} JPEG files of 640×427",
        "as many times as fast as there are cores",
        [
            Contender("one core", "ours.decoding", (1, False)),
            Contender("all cores, threads", "ours.decoding", (0, False)),
            Contender("all cores, processes", "ours.decoding", (0, True)),
        ],
        rounds=5,
    ),
    "features": Case(
        "DINOv2-small's features of 24 JPEG files of 640×427 pixels",
        "transformers at 1 or more",
        [Contender("camix", "ours.features"), Contender("transformers", "peer.features")],
    ),
    "ece": Case(
        "ECE of 1,000,000 × 100 probabilities, which take 400 MB",
        "torchmetrics at 2 or more",
        [Contender("camix", "ours.ece"), Contender("torchmetrics", "peer.ece")],
    ),
}
ACCELERATOR_CASES = {
    "fast": against_pytorch(
        "cifar10_fast as a BatchEnsemble with CAMixup, bfloat16, an epoch",
        _GPU_TARGET,
        "cifar10_fast",
        _FULL_FAST,
    ),
    "fast-single": against_pytorch(
        "the same as a single network", _GPU_TARGET, "cifar10_fast", _FULL_FAST_SINGLE
    ),
    "fast-augmix": against_pytorch(
        "the same with AugCAMixup, 12,800 images",
        "compiled PyTorch at 1.3 or more",
        "cifar10_fast",
        _FULL_FAST | {"augment.augmix": True, "data.train_limit": 12_800},
    ),
    "wrn-28-10": against_pytorch(
        "BatchEnsemble WRN-28-10 with CAMixup, bfloat16, 12,800 images",
        _GPU_TARGET,
        "cifar10",
        _FULL_WRN,
    ),
    "wrn-28-10-augmix": against_pytorch(
        "the same with AugCAMixup", _GPU_TARGET, "cifar10", _FULL_WRN | {"augment.augmix": True}
    ),
    "dispatch": dispatches("cifar10_fast", "cifar10_fast", _FULL_FAST),
}


def photographs() -> list[str]:
    """The input of the case "features": the two sample photographs of scikit-learn, repeated."""
    home = Path(str(importlib.resources.files("sklearn")), "datasets", "images")
    return [str(home / name) for name in ("china.jpg", "flower.jpg")] * 12


def probabilities() -> tuple[np.ndarray, np.ndarray]:
    """The input of the case "ece", made in place so that peak memory shows the metric's own."""
    generator = np.random.default_rng(0)
    probs = generator.random((1_000_000, 100), np.float32)
    probs **= 40
    probs /= probs.sum(-1, keepdims=True)
    return probs, generator.integers(0, 100, len(probs))
