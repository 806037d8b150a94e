"""Winograd's 3×3 convolution, in the notation of Lavin and Gray (2016): y = Aᵀ [(G w) ∘ (Bᵀ x)].

F(m, 3) gives a tile of m outputs for m + 2 multiplications in place of 3m, in each direction.
Shapes have N images of T × U tiles, P = (m + 2)² points, C channels and F features.

Each transform is two passes over memory, one for each direction, with a barrier after each. Fused,
they would be computed many times over, so this is fast only where the compiler keeps barriers.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_WORKSPACE = 2**19  # The values in a chunk's largest array, so that it stays in the cache.
_FEWEST_TILES = 256  # In a chunk, to amortise reading the kernel.

_Pair = tuple[jax.Array, jax.Array]
_barrier = jax.lax.optimization_barrier


class _Line(NamedTuple):
    """How a line of pixels is cut into `tiles` of m, and the three matrices of F(m, 3)."""

    m: int
    tiles: int
    a: np.ndarray  # [m + 2, m]
    g: np.ndarray  # [m + 2, 3]
    bt: np.ndarray  # [m + 2, m + 2]


@functools.cache
def _line(size: int) -> _Line:
    """Toom and Cook's construction, at points evenly spaced in angle, where it rounds little.

    Rounding grows with m. In float32 it is 1e-6 of the output at 4, and 2e-5 at 7.
    """
    m = size if size < 8 else 5 if size % 5 == 0 else 4
    angles = np.pi * (np.arange(m + 2)[:, None] + 0.5) / (m + 2)

    def evaluation(terms: int) -> np.ndarray:
        return np.sin(angles) ** np.arange(terms) * np.cos(angles) ** np.arange(terms)[::-1]

    return _Line(m, -(-size // m), evaluation(m), evaluation(3), np.linalg.inv(evaluation(m + 2)).T)


@jax.custom_vjp
def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`ops.convolve` of `x [N, H, W, C]` with `kernel [3, 3, C, F]`, at stride 1."""
    lines = _line(x.shape[1]), _line(x.shape[2])
    kernels = _kernels(kernel, *lines)

    def of_chunk(x: jax.Array) -> jax.Array:
        return _image(_windows(x, *lines) @ kernels, x.shape, *lines)

    return jax.lax.map(of_chunk, _chunks(x, kernel)).reshape(*x.shape[:3], -1)


def _gradients(saved: _Pair, gradient: jax.Array) -> _Pair:
    """x's is a convolution of the output's with the turned kernel. The kernel's shares its windows.

    Only the inputs are kept for this, and none of the larger transforms.
    """
    x, kernel, gradient = _barrier((*saved, gradient))  # Or x would be transformed far too soon.
    lines = down, across = _line(x.shape[1]), _line(x.shape[2])
    kernels = _kernels(_barrier(kernel[::-1, ::-1].swapaxes(2, 3)), *lines)

    def of_chunk(sums: jax.Array, chunk: _Pair) -> _Pair:
        x, windows = chunk[0], _windows(chunk[1], *lines)
        sums += jax.lax.dot_general(_tiles(x, *lines), windows, (([1], [1]), ([0], [0])))
        return sums, _image(windows @ kernels, x.shape, *lines)

    chunks = _chunks(x, kernel), _chunks(gradient, kernel)
    sums, of_x = jax.lax.scan(of_chunk, jnp.zeros((len(kernels), *kernel.shape[2:])), chunks)
    sums = _barrier(sums.reshape(down.m + 2, across.m + 2, *kernel.shape[2:]))
    sums = _combine(down.g.T[::-1], jnp.unstack(sums), 0)
    return of_x.reshape(x.shape), _combine(across.g.T[::-1], jnp.unstack(sums, axis=1), 1)


convolve.defvjp(lambda x, kernel: (convolve(x, kernel), (x, kernel)), _gradients)


def in_chunks(x: jax.Array, tiles: int, values: int) -> jax.Array:
    """`x [N, …]` as `[N / n, n, …]`, with the largest n that divides N and fits the workspace.

    An image has so many `tiles`, or pixels, and each needs so many `values` of the workspace.
    """
    most = max(_WORKSPACE // values, _FEWEST_TILES, tiles) // tiles
    size = max(n for n in range(1, most + 1) if len(x) % n == 0)
    return x.reshape(-1, size, *x.shape[1:])


def _chunks(x: jax.Array, kernel: jax.Array) -> jax.Array:
    down, across = _line(x.shape[1]), _line(x.shape[2])
    tiles, points = down.tiles * across.tiles, (down.m + 2) * (across.m + 2)
    return in_chunks(x, tiles, points * max(kernel.shape))


def _kernels(kernel: jax.Array, down: _Line, across: _Line) -> jax.Array:
    """G w Gᵀ: `[P, C, F]`."""
    rows = _combine(down.g, jnp.unstack(kernel), 0)
    return _combine(across.g, jnp.unstack(rows, axis=1), 1).reshape(-1, *kernel.shape[2:])


def _windows(x: jax.Array, down: _Line, across: _Line) -> jax.Array:
    """Bᵀ x B of each tile with its border: `[P, N·T·U, C]`."""
    x = _padded(x, down, across, border=1)
    for axis, to, line in [(1, 0, down), (3, 1, across)]:
        span = line.m * (line.tiles - 1) + 1
        shifts = [jax.lax.slice_in_dim(x, i, i + span, line.m, axis) for i in range(line.m + 2)]
        x = _combine(line.bt, shifts, to)
    return x.reshape(x.shape[0] * x.shape[1], -1, x.shape[-1])


def _tiles(x: jax.Array, down: _Line, across: _Line) -> jax.Array:
    """A x Aᵀ of each tile: `[P, N·T·U, C]`."""
    x = _padded(x, down, across, border=0)
    x = _barrier(x.reshape(len(x), down.tiles, down.m, across.tiles, across.m, -1))
    x = _combine(down.a, jnp.unstack(x, axis=2), 0)
    x = _combine(across.a, jnp.unstack(x, axis=4), 1)
    return x.reshape(x.shape[0] * x.shape[1], -1, x.shape[-1])


def _image(products: jax.Array, shape: tuple[int, ...], down: _Line, across: _Line) -> jax.Array:
    """Aᵀ y A of each tile of `products [P, N·T·U, F]`, put together as `[N, H, W, F]`."""
    images, height, width, _ = shape
    y = _barrier(products.reshape(down.m + 2, across.m + 2, images, down.tiles, across.tiles, -1))
    y = _combine(across.a.T, jnp.unstack(y, axis=1), 4)
    y = _combine(down.a.T, jnp.unstack(y), 2)
    y = _barrier(y.reshape(images, down.tiles * down.m, across.tiles * across.m, -1))
    return y[:, :height, :width]


def _padded(x: jax.Array, down: _Line, across: _Line, border: int) -> jax.Array:
    ends = [line.tiles * line.m - x.shape[1 + i] + border for i, line in enumerate([down, across])]
    return _barrier(jnp.pad(x, [(0, 0), *[(border, end) for end in ends], (0, 0)]))


def _combine(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Σⱼ matrix[i, j] · parts[j], with i along a new `axis`. A CPU's matrix product is slower."""
    columns = matrix.T.astype(np.float32).reshape(len(parts), -1, *[1] * (parts[0].ndim - axis))
    terms = [jnp.expand_dims(part, axis) * each for part, each in zip(parts, columns, strict=True)]
    return _barrier(functools.reduce(jnp.add, terms))
