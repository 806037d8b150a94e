"""BatchNorm whose statistics cover groups of a fixed size: "ghost" BatchNorm."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class BatchNorm(nn.BatchNorm):
    """Flax's layer in training, with its name and variables, over `group` examples at a time.

    The rows hold `examples` examples of one member after another. A group takes the same examples
    of every member, as one device of the paper's runs did. No device waits for another here, so
    the caller averages the running statistics over them.
    """

    group: int = 1
    examples: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        shape, groups = x.shape[-1:], self.examples // self.group
        split = x.astype(jnp.float32).reshape(len(x) // self.examples, groups, -1, *shape)
        mean = split.mean(2, keepdims=True).mean(0)
        variance = jnp.maximum(jnp.square(split).mean(2, keepdims=True).mean(0) - mean**2, 0)
        for name, start, now in [("mean", jnp.zeros, mean), ("var", jnp.ones, variance)]:
            running = self.variable("batch_stats", name, start, shape)
            if not self.is_initializing():
                running.value += (1 - self.momentum) * (now.mean((0, 1)) - running.value)
        factor = jax.lax.rsqrt(variance + self.epsilon)
        if self.use_scale:
            factor *= self.param("scale", self.scale_init, shape)
        y = (split - mean) * factor
        if self.use_bias:
            y += self.param("bias", self.bias_init, shape)
        return y.reshape(x.shape).astype(x.dtype)
