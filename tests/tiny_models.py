"""A pretrained model of a few thousand random weights, saved as transformers saves one."""

import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

WIDTH = 16
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def tensors(seed=0):
    layers = {f"attention.attention.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
    layers |= {"attention.output.dense": (WIDTH, WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
    layers |= {"mlp.fc1": (2 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 2 * WIDTH)}
    layers = {f"encoder.layer.0.{name}": shape for name, shape in layers.items()}
    layers |= {"embeddings.patch_embeddings.projection": (WIDTH, 3, 4, 4), "layernorm": (WIDTH,)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    shapes |= {f"encoder.layer.0.layer_scale{i}.lambda1": (WIDTH,) for i in (1, 2)}
    shapes |= {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.mask_token": (1, WIDTH)}
    shapes |= {"embeddings.position_embeddings": (1, 1 + 5 * 5, WIDTH)}
    generator = np.random.default_rng(seed)
    return {
        name: np.float32(generator.normal(len(shape) == 1 and "bias" not in name, 0.2, shape))
        for name, shape in shapes.items()
    }


def write_model(folder, weights=None, **settings):
    config = {"model_type": "dinov2", "hidden_size": WIDTH, "num_hidden_layers": 1, "mlp_ratio": 2}
    config |= {"num_attention_heads": 2, "patch_size": 4, "image_size": 20, "layer_norm_eps": 1e-6}
    preprocessor = {"do_center_crop": True, "crop_size": {"height": 12, "width": 12}, "resample": 3}
    preprocessor |= {"size": {"shortest_edge": 14}, "image_mean": [0.5] * 3, "image_std": [0.3] * 3}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    save_file(weights or tensors(), folder / "model.safetensors")
    return folder


def write_photos(root, each=20, seed=0, colours=COLOURS):
    """Blotchy pictures of 30×24 pixels, each class with its own tint."""
    generator = np.random.default_rng(seed)
    for name, colour in colours.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(each):
            pixels = np.uint8(generator.normal(colour, 110, (4, 5, 3)).clip(0, 255))
            Image.fromarray(pixels).resize((30, 24)).save(root / name / f"{seed}-{index}.png")
    return root
