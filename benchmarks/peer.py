"""PyTorch's side of the benchmark: channels-last, data on the device, a fused optimiser."""

from collections.abc import Callable, Iterator
from typing import Any

import joblib
import numpy as np
import torch
import torch.nn.functional as F
from cases import photographs, probabilities
from ml_collections import ConfigDict
from peer_augmix import AugMixViews
from peer_models import build
from PIL import Image
from torch import Tensor

import camix
from camix.data.dataset import Dataset, load_dataset
from camix.runs.registry import model_sizes
from camix.runs.schema import flatten

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Batches = Callable[[], Iterator[tuple[Tensor, Tensor]]]  # Views [M, B, H, W, C] and labels [B].


def network(config: ConfigDict, dataset: Dataset) -> torch.nn.Module:
    sizes = dataset.info.shape, len(dataset.info.class_names)
    depth, width = model_sizes(flatten(config)).values()
    members = {"single": 0, "batch": config.ensemble.size}[config.ensemble.method]
    return build(config.model.name, depth, width, members, *sizes, **config.model.options).to(
        DEVICE
    )


def logits_of(model: torch.nn.Module, x: Tensor, norm_group: int) -> Tensor:
    """Logits `[M·B, K]` from `x [M, B, H, W, C]`. Each of BatchNorm's groups is a call."""
    groups = x.split(norm_group or x.shape[1], dim=1)
    logits = [model(each.flatten(0, 1).permute(0, 3, 1, 2)) for each in groups]
    return torch.cat([each.unflatten(0, (len(x), -1)) for each in logits], dim=1).flatten(0, 1)


def epoch(name: str, overrides: dict[str, Any], mode: str) -> Callable[[], None]:
    """`mode` is "eager", or one of `torch.compile`'s."""
    torch.backends.cudnn.benchmark = True
    config = camix.load_config(name, overrides)
    dataset, train = load_dataset(**config.data), config.train
    model, classes = network(config, dataset), len(dataset.info.class_names)
    mean, std = (torch.tensor(x, device=DEVICE) for x in (dataset.info.mean, dataset.info.std))
    optimizer = _optimizer(model, train)
    batches = (_from_loader if config.augment.augmix else _from_device)(config, dataset)
    members, group = (
        1 if config.ensemble.method == "single" else config.ensemble.size,
        config.model.norm_group,
    )
    alpha = torch.full((members, train.batch_size), config.mixing.alpha, device=DEVICE)
    beta = torch.distributions.Beta(alpha, alpha, validate_args=False)
    mixed = torch.ones(members, classes, dtype=torch.bool, device=DEVICE)  # CAMixup's.
    partners = torch.arange(train.batch_size, device=DEVICE) ^ 1

    def loss(views: Tensor, labels: Tensor, lam: Tensor) -> Tensor:
        lam = torch.where(mixed[:, labels], torch.maximum(lam, 1 - lam), 1)
        x, y = (views - mean) / std, F.one_hot(labels, classes).float()
        x = torch.lerp(x[:, partners], x, lam[..., None, None, None])
        y = torch.lerp(y[partners], y, lam[..., None])
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=train.dtype == "bfloat16"):
            logits = logits_of(model, x, group)
        return F.cross_entropy(logits.float(), y.flatten(0, 1))

    step = loss if mode == "eager" else torch.compile(loss, mode=mode)
    weights = [x for x in model.state_dict().values() if x.is_floating_point()]
    average = [x.clone() for x in weights if train.lookahead]

    def work() -> None:
        for number, (views, labels) in enumerate(batches(), 1):
            optimizer.zero_grad()
            step(views, labels, beta.sample()).backward()
            optimizer.step()
            if train.lookahead and number % train.lookahead == 0:
                torch._foreach_lerp_(average, weights, 0.5)
                torch._foreach_copy_(weights, average)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return work


def _optimizer(model: torch.nn.Module, train: ConfigDict) -> torch.optim.Optimizer:
    rank1 = [p for name, p in model.named_parameters() if name.endswith((".r", ".s"))]
    others = [p for name, p in model.named_parameters() if not name.endswith((".r", ".s"))]
    groups = [
        {"params": rank1, "weight_decay": 0},
        {"params": others, "weight_decay": train.weight_decay},
    ]
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, train.learning_rate, fused=True)
    return torch.optim.SGD(
        groups, train.learning_rate, momentum=train.momentum, nesterov=True, fused=True
    )


def _from_device(config: ConfigDict, dataset: Dataset) -> Batches:
    size, pad, (height, width, _) = config.train.batch_size, config.augment.crop, dataset.info.shape
    images = F.pad(torch.tensor(dataset.train.inputs, device=DEVICE), (0, 0, pad, pad, pad, pad))
    labels = torch.tensor(dataset.train.labels, device=DEVICE).long()
    rows, columns = torch.arange(height, device=DEVICE)[:, None], torch.arange(width, device=DEVICE)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(labels), device=DEVICE)
        for ids in order[: len(order) // size * size].view(-1, size):
            if pad or config.augment.flip:
                top, left = torch.randint(2 * pad + 1, (2, size, 1, 1), device=DEVICE)
                flipped = torch.rand(size, 1, 1, device=DEVICE) < 0.5 * config.augment.flip
                across = torch.where(flipped, columns.flip(0), columns)
                yield images[ids[:, None, None], top + rows, left + across][None], labels[ids]
            else:
                yield images[ids][None], labels[ids]

    return batches


def _from_loader(config: ConfigDict, dataset: Dataset) -> Batches:
    loader = torch.utils.data.DataLoader(
        AugMixViews(np.asarray(dataset.train.inputs), dataset.train.labels, config),
        config.train.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=joblib.cpu_count(),
        multiprocessing_context="fork",
        persistent_workers=True,
        pin_memory=DEVICE.type == "cuda",
    )

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for views, labels in loader:
            yield (
                views.to(DEVICE, non_blocking=True).transpose(0, 1),
                labels.to(DEVICE, non_blocking=True),
            )

    return batches


def ece() -> Callable[[], float]:
    from torchmetrics.functional.classification import multiclass_calibration_error

    probs, labels = map(torch.from_numpy, probabilities())
    return lambda: float(
        multiclass_calibration_error(probs.to(DEVICE), labels.to(DEVICE), 100, n_bins=15)
    )


def features() -> Callable[[], object]:
    import transformers

    name, files = "facebook/dinov2-small", photographs()
    prepare = transformers.BitImageProcessorPil.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).to(DEVICE).eval()

    @torch.inference_mode()
    def batch(paths: list[str]) -> Tensor:
        pixels = prepare([*map(Image.open, paths)], return_tensors="pt")["pixel_values"]
        tokens = model(pixels.to(DEVICE)).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).cpu()

    return lambda: [batch(files[start : start + 8]) for start in range(0, len(files), 8)]


def peak_device_bytes() -> int:
    return torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else 0
