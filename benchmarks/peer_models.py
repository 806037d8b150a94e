"""BatchEnsemble backbones in PyTorch, with layers in the order in which camix makes them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Rank1(nn.Module):
    """A dense layer with a bias or, given a window, a convolution without one."""

    def __init__(self, members: int, inputs: int, outputs: int, window: int = 0, stride: int = 1):
        super().__init__()
        self.window, self.stride = window, stride
        shape = (outputs, inputs, window, window) if window else (outputs, inputs)
        self.kernel = nn.Parameter(nn.init.kaiming_normal_(torch.empty(shape)))
        self.r = nn.Parameter(1 + 0.5 * torch.randn(members, inputs))
        self.s = nn.Parameter(1 + 0.5 * torch.randn(members, outputs))
        self.bias = None if window else nn.Parameter(torch.zeros(members, outputs))

    def forward(self, x: Tensor) -> Tensor:
        def rows(vectors: Tensor, like: Tensor) -> Tensor:
            repeated = vectors.to(like.dtype).repeat_interleave(len(x) // len(vectors), dim=0)
            return repeated[..., None, None] if self.window else repeated

        x = x * rows(self.r, x)
        if self.bias is None:
            y = F.conv2d(x, self.kernel, None, self.stride, self.window // 2)
            return y * rows(self.s, y)
        y = F.linear(x, self.kernel)
        return torch.addcmul(rows(self.bias, y), y, rows(self.s, y))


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
    name: str, depth: int, width: int, members: int, shape: tuple[int, ...], classes: int
) -> nn.Module:
    """A network from channels-last images `[M·B, C, H, W]` to logits `[M·B, K]`."""
    layers: list[nn.Module] = []
    features = shape[-1]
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
    network = nn.Sequential(*layers, Rank1(members, features, classes))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
