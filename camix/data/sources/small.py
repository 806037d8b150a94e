"""Three small sets: scikit-learn's digits, five clusters in the plane, and Fashion-MNIST.

Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) is read from its idx files, gzipped or not.
"""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np

from camix.data.source import Source, Split
from camix.data.sources.download import data_directory, download
from camix.data.splits import carve
from camix.errors import InputError

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
SHA256 = {
    "train-images-idx3-ubyte": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASS_NAMES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def digits() -> Source:
    """The UCI handwritten digits (Alpaydin and Kaynak, 1998): 1,797 images of 8×8."""
    from sklearn.datasets import load_digits  # Slow to import.

    bunch = load_digits()
    images = np.round(bunch.images * 255 / 16).astype(np.uint8)[..., None]
    test, train = carve(Split(images, bunch.target), 0.3)
    return Source(train, [str(digit) for digit in range(10)], test)


def five_clusters() -> Source:
    """Five Gaussians on a ring. Their unequal spreads make some classes easy and some hard."""
    generator = np.random.RandomState(0)
    angles = 2 * np.pi * np.arange(5) / 5
    centres = 3 * np.stack([np.sin(angles), np.cos(angles)], axis=1)
    spreads = np.array([0.3, 0.5, 0.9, 1.3, 0.7])

    def sample(per_class: int) -> Split:
        labels = np.repeat(np.arange(5), per_class)
        points = centres[labels] + spreads[labels, None] * generator.randn(len(labels), 2)
        return Split(points.astype(np.float32), labels)

    return Source(sample(200), list("ABCDE"), test=sample(1000))


def fashion_mnist(directory: str) -> Source:
    """Reads the four files, downloading those that neither `directory` nor Debian has."""
    home = data_directory(directory)
    folders = [home, home / "fashion-mnist", home / "FashionMNIST" / "raw"]
    folders += [] if directory else [DEBIAN_FOLDER]

    def find(name: str) -> Path:
        candidates = (folder / f"{name}{suffix}" for folder in folders for suffix in ("", ".gz"))
        found = next(filter(Path.is_file, candidates), None)
        return found or download(f"{URL}/{name}.gz", SHA256[name], home / "fashion-mnist")

    def split(part: str) -> Split:
        files = find(f"{part}-images-idx3-ubyte"), find(f"{part}-labels-idx1-ubyte")
        images, labels = _read_idx(files[0], rank=3), _read_idx(files[1], rank=1)
        if len(images) != len(labels):
            raise InputError(f"{files[0]} and {files[1]} differ in length. Replace them.")
        return Split(images[..., None], labels)

    return Source(split("train"), CLASS_NAMES.split(","), test=split("t10k"))


def _read_idx(path: Path, rank: int) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + rank}I", content)
        if magic != 0x800 + rank:
            raise ValueError("not an idx file of bytes")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(
            f"{path} is truncated or damaged ({error}). Delete it to download it again."
        ) from error
