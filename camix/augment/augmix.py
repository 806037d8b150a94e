"""AugMix (Hendrycks et al., 2020), whole, in JAX. It needs only `image_ops.py` beside it."""

import chex
import jax
import jax.numpy as jnp

from camix.augment import image_ops

TONES = ("autocontrast", "equalize", "posterize", "solarize")
WARPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
OPERATIONS = TONES + WARPS
_SKIP = len(OPERATIONS)


def apply_operation(
    image: jax.Array, operation: jax.Array, level: jax.Array, sign: jax.Array
) -> jax.Array:
    """`OPERATIONS[operation]` at a `level` from 0 to 10. `sign` is a warp's direction."""

    def whole(x: jax.Array) -> jax.Array:
        return x.astype(jnp.int32)

    def tone() -> jax.Array:
        tables = [
            lambda: image_ops.autocontrast_table(image),
            lambda: image_ops.equalize_table(image),
            lambda: image_ops.posterize_table(image, 4 - whole(0.4 * level)),
            lambda: image_ops.solarize_table(image, 256 - whole(25.6 * level)),
        ]
        return image_ops.look_up(image, jax.lax.switch(operation, tables))

    def warp() -> jax.Array:
        height, width, _ = image.shape
        identity = jnp.eye(2, 3)
        matrices = [
            image_ops.rotation_matrix(image, sign * whole(3 * level)),
            identity.at[0, 1].set(sign * 0.03 * level),
            identity.at[1, 0].set(sign * 0.03 * level),
            identity.at[0, 2].set(sign * whole(level * width / 30)),
            identity.at[1, 2].set(sign * whole(level * height / 30)),
        ]
        return image_ops.warp(image, jnp.stack(matrices)[operation - len(TONES)])

    kind = whole(operation >= len(TONES)) + whole(operation == _SKIP)
    return jax.lax.switch(kind, [tone, warp, lambda: image])


def augmix(
    key: jax.Array,
    image: jax.Array,
    severity: float = 3.0,
    alpha: float = 1.0,
    width: int = 3,
    depth: int = 3,
) -> jax.Array:
    """One AugMix view of a uint8 `image [H, W, C]`, as float32 from 0 to 255.

    `width` chains of one to `depth` operations are summed with Dirichlet(α) weights, then blended
    with the image by m ~ Beta(α, α). Batch it with `vmap` on an accelerator, and with `lax.map`
    on the CPU, where only the chosen operations then run.

    >>> augmix(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8)).shape
    (32, 32, 3)
    """
    chex.assert_rank(image, 3)
    chex.assert_type(image, jnp.uint8)
    keys = jax.random.split(key, 3)
    choice, level, sign, length = jax.random.uniform(keys[0], (4, width, depth))
    in_chain = jnp.arange(depth) <= length[:, :1] * depth
    operations = jnp.where(in_chain, (choice * len(OPERATIONS)).astype(jnp.int32), _SKIP)
    steps = operations, 0.1 + level * (severity - 0.1), jnp.where(sign < 0.5, -1.0, 1.0)

    def chain(steps: tuple[jax.Array, ...]) -> jax.Array:
        return jax.lax.scan(lambda x, step: (apply_operation(x, *step), None), image, steps)[0]

    weights = jax.random.dirichlet(keys[1], jnp.full(width, alpha))
    mixture = (weights[:, None, None, None] * jax.lax.map(chain, steps)).sum(0)
    m = jax.random.beta(keys[2], alpha, alpha)
    return (1 - m) * image + m * mixture


def jensen_shannon(logits: jax.Array) -> jax.Array:
    """The Jensen-Shannon divergence among the views' predictions: `[V, ..., K]` to `[...]`."""
    log_probs = jax.nn.log_softmax(logits)
    log_mean = jax.nn.logsumexp(log_probs, axis=0) - jnp.log(len(logits))
    return (jnp.exp(log_probs) * (log_probs - log_mean)).sum(-1).mean(0)
