"""Cuts a batch into chunks that a convolution takes one at a time, so that each stays in cache."""

import jax


def in_chunks(x: jax.Array, most: int) -> jax.Array:
    """`x [N, …]` as `[N / n, n, …]`, with the largest n up to `most` that divides N."""
    size = max(n for n in range(1, most + 1) if len(x) % n == 0)
    return x.reshape(-1, size, *x.shape[1:])
