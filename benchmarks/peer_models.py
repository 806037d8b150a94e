"""Single networks and BatchEnsembles in PyTorch, with their layers in camix's order."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Rank1(nn.Module):
    """A dense layer or, given a window, a convolution without a bias. With no members, plain."""

    def __init__(
        self,
        members: int,
        inputs: int,
        outputs: int,
        window: int = 0,
        stride: int = 1,
        bias: bool = True,
    ):
        super().__init__()
        self.members, self.window, self.stride = members, window, stride
        shape = (outputs, inputs, window, window) if window else (outputs, inputs)
        self.kernel = nn.Parameter(nn.init.kaiming_normal_(torch.empty(shape)))
        if members:
            self.r = nn.Parameter(1 + 0.5 * torch.randn(members, inputs))
            self.s = nn.Parameter(1 + 0.5 * torch.randn(members, outputs))
        has_bias = bias and not window
        self.bias = nn.Parameter(torch.zeros(members or 1, outputs)) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        def rows(vectors: Tensor, like: Tensor) -> Tensor:
            repeated = vectors.to(like.dtype).repeat_interleave(len(x) // len(vectors), dim=0)
            return repeated[..., None, None] if self.window else repeated

        x = x * rows(self.r, x) if self.members else x
        if self.window:
            y = F.conv2d(x, self.kernel, None, self.stride, self.window // 2)
        else:
            y = F.linear(x, self.kernel)
        if self.bias is None:
            return y * rows(self.s, y) if self.members else y
        if self.members:
            return torch.addcmul(rows(self.bias, y), y, rows(self.s, y))
        return y + self.bias


class Whitening(nn.Module):
    """The first layer of `model.whiten`, as it is once its bias is frozen."""

    def __init__(self, channels: int):
        super().__init__()
        self.filters = nn.Parameter(torch.randn(8 * channels, channels, 2, 2), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(8 * channels), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(F.conv2d(x, self.filters, self.bias))


class AirbenchPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, x.shape[2:]).flatten(1) / 9


class Shortcut(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _airbench(
    depth: int,
    width: int,
    members: int,
    features: int,
    classes: int,
    width_factors: Sequence[int] = (1, 4),
    residual: bool = False,
    norm_momentum: float = 0.6,
) -> list[nn.Module]:
    def norm(features: int) -> nn.Module:
        layer = nn.BatchNorm2d(features, eps=1e-12, momentum=1 - norm_momentum)
        layer.weight.requires_grad = False
        return layer

    layers: list[nn.Module] = [Whitening(features)]
    features *= 8
    for factor in [*width_factors, *[width_factors[-1]] * depth][:depth]:
        size = width * factor
        layers += [Rank1(members, features, size, 3), nn.MaxPool2d(2), norm(size), nn.GELU()]
        rest = [Rank1(members, size, size, 3), norm(size), nn.GELU()]
        if residual:
            rest = [Shortcut(*rest, Rank1(members, size, size, 3), norm(size)), nn.GELU()]
        layers, features = layers + rest, size
    return [*layers, AirbenchPool(), Rank1(members, features, classes, bias=False)]


class Block(nn.Module):
    def __init__(self, members: int, inputs: int, outputs: int, stride: int):
        super().__init__()
        self.branch = nn.Sequential(
            *_activation(inputs),
            Rank1(members, inputs, outputs, 3, stride),
            *_activation(outputs),
            Rank1(members, outputs, outputs, 3),
        )
        self.shortcut = (
            nn.Identity() if inputs == outputs else Rank1(members, inputs, outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def _activation(features: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(features), nn.ReLU(inplace=True)]


def build(
    name: str,
    depth: int,
    width: int,
    members: int,
    shape: tuple[int, ...],
    classes: int,
    **options: Any,
) -> nn.Module:
    """A network from channels-last images `[M·B, C, H, W]` to logits `[M·B, K]`."""
    layers: list[nn.Module] = []
    features = shape[-1]
    if name == "airbench":
        return _channels_last(_airbench(depth, width, members, features, classes, **options))
    if name == "mlp":  # For grey images, whose pixels are in the same order in both layouts.
        layers, features = [nn.Flatten()], shape[0] * shape[1]
        for _ in range(depth):
            layers += [Rank1(members, features, width), nn.ReLU(inplace=True)]
            features = width
    elif name == "convnet":
        stages = [(width * 2**stage, 3, 2) for stage in range(depth)]
        for outputs, window, stride in [*stages, (stages[-1][0], 1, 1)]:
            layers += [Rank1(members, features, outputs, window, stride), *_activation(outputs)]
            features = outputs
    else:
        layers, features = [Rank1(members, features, 16, 3)], 16
        for stage in range(3):
            for block in range((depth - 4) // 6):
                outputs = 16 * width * 2**stage
                layers.append(Block(members, features, outputs, 2 if stage and not block else 1))
                features = outputs
        layers += _activation(features)
    if name != "mlp":
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return _channels_last([*layers, Rank1(members, features, classes)])


def _channels_last(layers: list[nn.Module]) -> nn.Module:
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
