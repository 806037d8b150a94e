"""What the benchmarks run on."""

import importlib.util
import os
import timeit
from typing import Any

import jax

from camix.runtime.backend import cpu_has


def describe() -> dict[str, Any]:
    """The backend, a description, and the best FLOP/s of a large product in JAX for each dtype.

    "has_peer" is whether PyTorch is there and would run on the same kind of device.
    """
    device = jax.devices()[0]
    is_cpu, versions, has_peer = device.platform == "cpu", f"JAX {jax.__version__}", False
    if importlib.util.find_spec("torch"):
        import torch

        versions += f"; PyTorch {torch.__version__}"
        has_peer = device.platform == ("gpu" if torch.cuda.is_available() else "cpu")
    size, dtypes = (2048, ["float32"]) if is_cpu else (8192, ["float32", "bfloat16"])

    def rate(dtype: str) -> float:
        x = jax.random.normal(jax.random.key(0), (size, size), dtype)
        seconds = timeit.repeat(lambda: (x @ x).block_until_ready(), number=1, repeat=9)
        return 2 * size**3 / min(seconds)

    return {
        "backend": device.platform,
        "description": f"{device.device_kind}, {os.cpu_count()} cores; {versions}",
        "has_peer": has_peer,
        "cpu_has_bfloat16": is_cpu and cpu_has("bf16"),
        "matmul_rate": {dtype: rate(dtype) for dtype in dtypes},
    }
