"""Packaging. `configs/` and `experiments/` install as subpackages of `camix`."""

from pathlib import Path

from setuptools import find_packages, setup

TFDS = ["tensorflow-datasets>=4.9.10", "importlib_resources"]
RAY = ["ray[tune]>=2.52"]  # The first with token authentication.
# jax2onnx imports Flax's NNX, which in Flax 0.12.12 needs a private name that JAX 0.12 lacks.
EXPORT = ["jax2onnx>=0.17", "onnxruntime", "jax<0.12"]
HEIC = ["pillow-heif"]

setup(
    name="camix",
    version="0.3.0",
    description="Calibrated ensembles in JAX: BatchEnsemble, Mixup and CAMixup.",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[*find_packages(include=["camix*"]), "camix.configs", "camix.experiments"],
    package_dir={"camix.configs": "configs", "camix.experiments": "experiments"},
    package_data={"camix": ["py.typed", "*.pyi"], "camix.report": ["*.html", "*.csv"]},
    entry_points={"console_scripts": ["camix = camix.cli:console"]},
    install_requires=[
        "chex>=0.1.90",
        "etils[epath]>=1.13",
        "filelock>=3.16",
        "flax>=0.12",
        "grain>=0.2.16",
        "huggingface-hub>=1",
        "jax>=0.10.2",
        "jinja2>=3.1",
        "joblib>=1.4",
        "matplotlib>=3.9",
        "ml-collections>=1.1",
        "numpy>=2",
        "optax>=0.2.7",  # Before that, `scale_by_muon` also scaled by a kernel's shape.
        "orbax-checkpoint>=0.11.36",
        "pandas>=2.2.2",
        "pillow>=11",
        "platformdirs>=4",
        "pooch>=1.8",
        "psutil>=6",
        "pyarrow>=16",
        "requests>=2.32",
        "safetensors>=0.5",
        "scikit-learn>=1.6",
        "scipy>=1.14",
        "tqdm>=4.66",
        "urllib3>=2",
    ],
    extras_require={
        "cuda": ["jax[cuda13]"],
        "cuda12": ["jax[cuda12]"],
        "tpu": ["jax[tpu]", "gcsfs"],
        "gcs": ["gcsfs"],
        "tfds": TFDS,
        "tf": [*TFDS, "tensorflow"],
        "ray": RAY,
        "export": EXPORT,
        "heic": HEIC,
        "benchmark": ["torch", "torchmetrics", "transformers", "mapie", "torch-uncertainty"],
        "test": ["pytest", "pytest-xdist", "tensorboardX", *TFDS, *RAY, *EXPORT, *HEIC],
        "lint": ["mypy", "ruff"],
        "docs": ["mkdocs>=1.6,<2", "mkdocs-material>=9.6", "mkdocstrings[python]>=1"],
    },
)
