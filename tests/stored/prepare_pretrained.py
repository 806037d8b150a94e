"""Writes pretrained.npz: each model's features of some photographs, from its own library.

    python tests/stored/prepare_pretrained.py

It needs timm, transformers, scikit-learn and matplotlib, whose sample photographs these are.
"""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

MODELS = [
    "facebook/dinov2-small",
    "timm/resnet18.a1_in1k",
    "google/vit-base-patch16-224",
    "timm/resnet50.a1_in1k",
]


def photographs(folder):
    """Files of seven shapes in `folder`, in the order of their names."""

    def sample(package, name):
        return Image.open(Path(importlib.util.find_spec(package).origin).parent / name)

    temple, flower = (sample("sklearn", f"datasets/images/{x}.jpg") for x in ("china", "flower"))
    portrait = sample("matplotlib", "mpl-data/sample_data/grace_hopper.jpg")
    pictures = [
        temple,
        portrait,
        flower.resize((3001, 2003), Image.Resampling.BILINEAR),
        temple.crop((0, 150, 640, 271)),
        flower.crop((200, 0, 451, 427)).convert("L"),
        portrait.crop((150, 100, 374, 324)),
        flower.resize((47, 31), Image.Resampling.BOX),
    ]
    for number, picture in enumerate(pictures):
        picture.save(Path(folder) / f"{number}.png", compress_level=0)
    return sorted(Path(folder).glob("*.png"))


def features(name, pictures):
    import timm
    import torch
    import transformers

    if name.startswith("timm/"):
        model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(torch.stack([*map(prepare, pictures)]))
    # Its other backend resizes with torchvision, which rounds some pixels the other way.
    prepare = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokens = model(**prepare(pictures, return_tensors="pt")).last_hidden_state
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) if "dino" in name else tokens[:, 0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pictures = [Image.open(path).convert("RGB") for path in photographs(scratch)]
    found = {name: features(name, pictures).detach().numpy() for name in MODELS}
    np.savez(Path(__file__).with_name("pretrained.npz"), **found)
