"""How transformers and timm describe a network, name its tensors and prepare its images."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from PIL import Image

from camix.models.backbones.backbone import Backbone, BackboneFunction
from camix.models.backbones.resnet import BLOCKS, resnet18, resnet50
from camix.models.backbones.vit import VisionTransformer

Settings = Mapping[str, Any]
Place = tuple[str, str]  # Of an array in a backbone's variables: its layer, and its name there.

_TENSORS = {  # By the type of layer: Flax's name for each array, and the ending of PyTorch's.
    "Linear": {"kernel": ".weight", "bias": ".bias"},
    "LayerNorm": {"scale": ".weight", "bias": ".bias"},
    "BatchNorm": {
        "scale": ".weight",
        "bias": ".bias",
        "mean": ".running_mean",
        "var": ".running_var",
    },
    "LayerScale": {"scale": ".lambda1"},
    "Embedding": {"embedding": ""},
}


class Preparation(NamedTuple):
    """How a model's images are made: `side` is the input's, and the rest a `Resize`'s fields."""

    side: int
    shorter_side: int
    resample: int
    rounds_margin: bool
    mean: tuple[float, ...]  # Of each channel, from 0 to 255.
    std: tuple[float, ...]


class Architecture(NamedTuple):
    """A backbone, its tensors' names, the side that they were trained at, and its preparation."""

    backbone: Backbone
    features: int
    tensors: dict[Place, str]
    trained_side: int
    preparation: Preparation


def architecture_of(config: Settings) -> str:
    """What `config.json` calls its network."""
    return str(config.get("architecture") or config.get("model_type") or "unnamed")


def _transformer(config: Settings, preprocessor: Settings) -> Architecture:
    is_dinov2, width = config["model_type"] == "dinov2", config["hidden_size"]
    usual = {"hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False, "num_channels": 3}
    for key, value in usual.items():
        if config.get(key, value) != value:
            raise ValueError(f"its {key} is {config[key]!r}, and camix builds only {value!r}")
    backbone = VisionTransformer(
        config["num_hidden_layers"],
        width,
        config["num_attention_heads"],
        config["patch_size"],
        int(config["mlp_ratio"] * width) if is_dinov2 else config["intermediate_size"],
        config["layer_norm_eps"],
        is_dinov2,
    )
    attention = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    attention.append("attention.output.dense")
    block = {
        "Linear": [*attention, "intermediate.dense", "output.dense"],
        "LayerNorm": ["layernorm_before", "layernorm_after"],
    }
    if is_dinov2:
        block = {
            "Linear": [*attention, "mlp.fc1", "mlp.fc2"],
            "LayerNorm": ["norm1", "norm2"],
            "LayerScale": ["layer_scale1", "layer_scale2"],
        }
    layers = [
        ("Linear", "embeddings.patch_embeddings.projection"),
        ("Embedding", "embeddings.cls_token"),
        ("Embedding", "embeddings.position_embeddings"),
        *(
            (kind, f"encoder.layer.{index}.{name}")
            for index in range(backbone.depth)
            for kind, names in block.items()
            for name in names
        ),
        ("LayerNorm", "layernorm"),
    ]
    features, side = width * (1 + is_dinov2), config["image_size"]
    return Architecture(backbone, features, _numbered(layers), side, _processor(preprocessor))


def _processor(settings: Settings) -> Preparation:
    def side(size: Any) -> int:
        if isinstance(size, Mapping) and size.get("height") != size.get("width"):
            raise ValueError("its images are not square")
        return int(size.get("shortest_edge") or size["height"] if hasattr(size, "get") else size)

    crops, size = settings.get("do_center_crop"), settings["size"]
    if bool(crops) != (isinstance(size, Mapping) and bool(size.get("shortest_edge"))):
        raise ValueError("it neither stretches images nor resizes their shorter side and crops")
    unit = 1 / settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    moments = settings["image_mean"], settings["image_std"]
    mean, std = moments if settings.get("do_normalize", True) else ([0] * 3, [1] * 3)
    sides = (side(settings["crop_size"]), side(size)) if crops else (side(size), 0)
    resample = int(settings.get("resample", Image.Resampling.BILINEAR))
    return Preparation(*sides, resample, False, _times(unit, mean), _times(unit, std))


def _resnet(config: Settings, preprocessor: Settings) -> Architecture:
    depth, settings = int(config["architecture"][-2:]), config["pretrained_cfg"]
    pairs = [("conv1", "bn1")]
    for stage, blocks in enumerate(BLOCKS[depth], 1):
        for block in range(blocks):
            name, convolutions = f"layer{stage}.{block}", (1, 2) if depth == 18 else (1, 2, 3)
            pairs += [(f"{name}.conv{i}", f"{name}.bn{i}") for i in convolutions]
            if block == 0 and (stage > 1 or depth == 50):
                pairs.append((f"{name}.downsample.0", f"{name}.downsample.1"))
    layers = (layer for pair in pairs for layer in zip(("Linear", "BatchNorm"), pair, strict=True))
    side, resample = settings["input_size"][-1], Image.Resampling[settings["interpolation"].upper()]
    mean, std = (_times(255, settings[key]) for key in ("mean", "std"))
    preparation = Preparation(side, int(side / settings["crop_pct"]), resample, True, mean, std)
    network, features = (resnet18, 512) if depth == 18 else (resnet50, 2048)
    return Architecture(BackboneFunction(network), features, _numbered(layers), side, preparation)


def _numbered(layers: Iterable[tuple[str, str]]) -> dict[Place, str]:
    """Flax numbers the layers of each type in the order in which the backbone makes them."""
    counts: collections.Counter[str] = collections.Counter()
    tensors: dict[Place, str] = {}
    for kind, name in layers:
        tensors |= {(f"{kind}_{counts[kind]}", own): name + x for own, x in _TENSORS[kind].items()}
        counts[kind] += 1
    return tensors


def _times(factor: float, values: Iterable[float]) -> tuple[float, ...]:
    return tuple(factor * value for value in values)


ARCHITECTURES = {
    "dinov2": _transformer,
    "vit": _transformer,
    "resnet18": _resnet,
    "resnet50": _resnet,
}
