"""AugMix (Hendrycks et al., 2020, https://arxiv.org/abs/1912.02781), whole, in JAX."""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from camix.augment import image_ops
from camix.augment.augmentation import Augmentation
from camix.augment.image_ops import TONES, WARPS

OPERATIONS = TONES + WARPS
_SKIP = len(OPERATIONS)


def apply_operation(
    image: jax.Array, operation: jax.Array, level: jax.Array, sign: jax.Array
) -> jax.Array:
    """`OPERATIONS[operation]` at a `level` from 0 to 10. `sign` is a warp's direction."""

    def whole(x: jax.Array) -> jax.Array:
        return x.astype(jnp.int32)

    # Made here, since under `vmap` a `switch` copies its constants, of 2 MiB, for each image.
    stretched = image_ops.autocontrast_table(image)

    def tone() -> jax.Array:
        tables = [
            lambda: stretched,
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


class Choices(NamedTuple):
    """All that is random in one view."""

    steps: tuple[jax.Array, ...]  # Each step's operation, level and sign: [width, depth].
    weights: jax.Array  # [width]: of the chains.
    m: jax.Array  # The chains' weight against the original image.


def draw_choices(
    key: jax.Array, severity: float, alpha: float, width: int = 3, depth: int = 3
) -> Choices:
    """Chains of one to `depth` operations, Dirichlet(α) weights, and m ~ Beta(α, α)."""
    steps_key, gamma_key = jax.random.split(key)
    choice, level, sign, length = jax.random.uniform(steps_key, (4, width, depth))
    in_chain = jnp.arange(depth) <= length[:, :1] * depth
    operations = jnp.where(in_chain, (choice * len(OPERATIONS)).astype(jnp.int32), _SKIP)
    steps = operations, 0.1 + level * (severity - 0.1), jnp.where(sign < 0.5, -1.0, 1.0)
    gammas = _log_gamma(gamma_key, alpha, width + 2)  # Normalised gammas are Dirichlet or Beta.
    return Choices(steps, jax.nn.softmax(gammas[:width]), jax.nn.softmax(gammas[width:])[0])


def _log_gamma(key: jax.Array, alpha: float, count: int) -> jax.Array:
    """Logs of Gamma(α) draws, by Marsaglia and Tsang (2000), with the tries made side by side.

    `jax.random.gamma` loops over each draw on the CPU. All eight tries fail once in 10¹⁰ draws.
    """
    u, normal, boost = jax.random.uniform(key, (3, count, 8), minval=1e-30)
    d, x = alpha + 2 / 3, jax.scipy.special.ndtri(normal)
    log_v = 3 * jnp.log(jnp.maximum(1 + x / jnp.sqrt(9 * d), 1e-30))
    accepted = jnp.log(u) < x**2 / 2 + d * (1 - jnp.exp(log_v) + log_v)
    first = log_v[jnp.arange(count), accepted.argmax(-1)]
    return jnp.log(d) + first + jnp.log(boost[:, 0]) / alpha  # Gamma(α + 1) · U^(1/α).


def run_chains(choices: Choices, image: jax.Array) -> jax.Array:
    """The image after each chain of operations: `[width, H, W, C]`."""
    chex.assert_rank(image, 3)
    chex.assert_type(image, jnp.uint8)

    def chain(steps: tuple[jax.Array, ...]) -> jax.Array:
        return jax.lax.scan(lambda x, step: (apply_operation(x, *step), None), image, steps)[0]

    return jax.lax.map(chain, choices.steps)


def blend_chains(choices: Choices, image: jax.Array, chains: jax.Array) -> jax.Array:
    """(1 − m) · image + m · Σ weight · chain."""
    # Written out: on the CPU, a reduction over this axis costs as much as all the operations.
    mixture = sum(weight * chain for weight, chain in zip(choices.weights, chains, strict=True))
    return (1 - choices.m) * image + choices.m * mixture


def augmix(
    key: jax.Array,
    image: jax.Array,
    severity: float = 3.0,
    alpha: float = 1.0,
    width: int = 3,
    depth: int = 3,
) -> jax.Array:
    """One AugMix view (Hendrycks et al., 2020) of a uint8 `image [H, W, C]`.

    The view has the same shape, as float32 from 0 to 255.
    `width` chains of one to `depth` operations are summed with Dirichlet(α) weights, then blended
    with the image by m ~ Beta(α, α). Batch it with `vmap` on an accelerator, and with `lax.map`
    on the CPU, where only the chosen operations then run.

    >>> augmix(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8)).shape
    (32, 32, 3)
    """
    choices = draw_choices(key, severity, alpha, width, depth)
    return blend_chains(choices, image, run_chains(choices, image))


@dataclasses.dataclass(frozen=True)
class AugMix(Augmentation):
    """`augmix` as a run's augmentation. The defaults are those of Wen et al. (2021)."""

    severity: float = 3.0
    alpha: float = 0.5
    needs_pixels = True

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        """One view of an `image [H, W, C]` of whole numbers from 0 to 255."""
        return augmix(key, image.astype(jnp.uint8), self.severity, self.alpha)

    def on_batch(self, keys: jax.Array, images: jax.Array) -> jax.Array:
        """The views `[n, H, W, C]`. A CPU takes them in turn, and runs only what was chosen."""
        rows = jax.vmap(lambda key: draw_choices(key, self.severity, self.alpha))(keys), images
        chains = jax.lax.platform_dependent(
            rows,
            cpu=lambda rows: jax.lax.map(lambda row: run_chains(*row), rows),
            default=lambda rows: jax.vmap(run_chains)(*rows),
        )
        return jax.vmap(blend_chains)(*rows, chains)


def jensen_shannon(logits: jax.Array) -> jax.Array:
    """The Jensen-Shannon divergence in nats, `[...]`, among V views' `logits [V, ..., K]`.

    It is the mean over views of KL(view ‖ the views' mean), from 0 to log V: the consistency term
    of AugMix (Hendrycks et al., 2020).
    """
    log_probs = jax.nn.log_softmax(logits)
    log_mean = jax.nn.logsumexp(log_probs, axis=0) - jnp.log(len(logits))
    return (jnp.exp(log_probs) * (log_probs - log_mean)).sum(-1).mean(0)
