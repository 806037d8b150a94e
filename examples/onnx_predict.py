"""Classifies a picture with a model from `camix export`, without camix or JAX.

python examples/onnx_predict.py model.onnx photo.jpg
"""

import json
import sys
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def read_16_bits(path: str) -> np.ndarray | None:
    """The upright pixels of a 16-bit picture, or None if it has 8 bits."""
    image: Any = Image.open(path)
    if image.mode.startswith("I"):  # Grey.
        return np.asarray(ImageOps.exif_transpose(image), np.int32)
    if "RGB;16" not in str(getattr(image, "tile", "")):
        return None
    # Pillow reads one byte of each colour, so the other is read in the opposite byte order.
    again: Any = Image.open(path)
    other = "RGB;16L" if "RGB;16B" in str(again.tile) else "RGB;16B"
    again.tile = [
        tile._replace(args=other if image.format == "PNG" else (other, *tile.args[1:]))
        for tile in again.tile
    ]
    high, low = (np.asarray(ImageOps.exif_transpose(x), np.int32) for x in (image, again))
    return 256 * high + low


def read(path: str, rule: dict[str, Any]) -> Image.Image:
    """The upright picture in 8 bits and the model's channels, on white where it is transparent."""
    pixels = read_16_bits(path)
    if pixels is None:
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    else:
        black, white = rule["range_of_16_bit_pixels"]
        levels = (pixels.clip(black, white) - black) * 256 // (white - black + 1)
        image = Image.fromarray(levels.astype(np.uint8))
    return image.convert("RGB" if rule["channels"] == 3 else "L")


def crop_centre(image: Image.Image, size: Any, margin: str) -> Image.Image:
    """The central `size` pixels. `margin` says how half of an odd margin is rounded."""
    halve = np.floor if margin == "round_down" else np.round
    left, top = halve(np.subtract(image.size, size) / 2)
    return image.crop((left, top, left + size[0], top + size[1]))


def resize(image: Image.Image, rule: dict[str, Any]) -> Image.Image:
    """The picture at the model's size, by the rule that it was trained with."""
    size, resample = (rule["width"], rule["height"]), Image.Resampling[rule["filter"].upper()]
    if rule["rule"] == "stretch":
        return image.resize(size, resample)
    if rule["rule"] == "resize_then_crop":
        image = crop_centre(image, np.minimum(image.size, 16 * min(image.size)), rule["margin"])
        width, height = (rule["shorter_side"] * side // min(image.size) for side in image.size)
        return crop_centre(image.resize((width, height), resample), size, rule["margin"])
    if image.size == size:  # The rule that remains is "crop_then_resize".
        return image
    return ImageOps.fit(image, size, resample, bleed=(1 - rule["central_share"]) / 2)


def predict(model: str, path: str) -> dict[str, float]:
    """Each class's probability for the picture at `path`."""
    session = onnxruntime.InferenceSession(model)
    metadata = session.get_modelmeta().custom_metadata_map
    rule = json.loads(metadata["resize"])
    pixels = np.asarray(resize(read(path, rule), rule))
    pixels = pixels.reshape(1, rule["height"], rule["width"], rule["channels"])
    (probs,) = session.run(None, {"inputs": pixels})[0]
    return dict(zip(json.loads(metadata["class_names"]), probs.tolist(), strict=True))


if __name__ == "__main__":
    print(json.dumps(predict(*sys.argv[1:])))
