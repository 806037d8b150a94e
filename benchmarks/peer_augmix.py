"""AugMix as PyTorch's users run it: through Pillow, in the loader's workers."""

import random

import numpy as np
import torch
from ml_collections import ConfigDict
from PIL import Image, ImageOps


def _operate(image: Image.Image, severity: float) -> Image.Image:
    level, sign, choice = random.uniform(0.1, severity), random.choice([-1, 1]), random.randrange(9)
    shear, shift = sign * 0.03 * level, sign * int(level * image.width / 30)
    match choice:
        case 0:
            return ImageOps.autocontrast(image)
        case 1:
            return ImageOps.equalize(image)
        case 2:
            return ImageOps.posterize(image, 4 - int(0.4 * level))
        case 3:
            return ImageOps.solarize(image, 256 - int(25.6 * level))
        case 4:
            return image.rotate(sign * int(3 * level), Image.Resampling.BILINEAR)
    matrices = [
        (1, shear, 0, 0, 1, 0),
        (1, 0, 0, shear, 1, 0),
        (1, 0, shift, 0, 1, 0),
        (1, 0, 0, 0, 1, shift),
    ]
    return image.transform(
        image.size, Image.Transform.AFFINE, matrices[choice - 5], Image.Resampling.BILINEAR
    )


class AugMixViews(torch.utils.data.Dataset):
    """Each item is an image's views `[M, H, W, C]`, the first one clean, and its label."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, config: ConfigDict):
        self.images, self.labels = images, labels
        self.members, self.augment = config.ensemble.size, config.augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        pixels, pad = self.images[index], self.augment.crop
        if pad:
            top, left = random.randint(0, 2 * pad), random.randint(0, 2 * pad)
            padded = np.pad(pixels, [(pad, pad), (pad, pad), (0, 0)])
            pixels = padded[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        if self.augment.flip and random.random() < 0.5:
            pixels = pixels[:, ::-1]
        image, clean = Image.fromarray(pixels), pixels.astype(np.float32)
        views = [clean, *(self._view(image, clean) for _ in range(self.members - 1))]
        return np.stack(views), int(self.labels[index])

    def _view(self, image: Image.Image, clean: np.ndarray) -> np.ndarray:
        alpha = self.augment.augmix_alpha
        m = random.betavariate(alpha, alpha)
        view = (1 - m) * clean
        for weight in np.random.dirichlet([alpha] * 3):
            chained = image
            for _ in range(random.randint(1, 3)):
                chained = _operate(chained, self.augment.augmix_severity)
            view += np.float32(m * weight) * np.asarray(chained)
        return view
