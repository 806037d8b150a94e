"""Distillation as function matching (Beyer et al., 2022)."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import optax

from camix.errors import InputError
from camix.losses.loss import Loss, View


@dataclasses.dataclass(frozen=True)
class Distillation(Loss):
    """T² · KL(teacher ‖ member) on the very same view (https://arxiv.org/abs/2106.05237).

    Both sides' log-probabilities are first divided by the `temperature` T. It reads no labels.
    `teacher` maps inputs `[R, ...]` in the data's own units to log-probabilities `[R, K]`; in a
    config, `train.teacher` names a finished run for it.
    """

    temperature: float = 1.0
    teacher: Callable[[jax.Array], jax.Array] | None = None

    def __post_init__(self) -> None:
        if self.temperature <= 0:
            raise ValueError("train.loss_options.temperature must be above 0.")

    def check(self, mixes: bool, blend: str) -> None:
        """A teacher has none of the student's hidden layers."""
        if mixes and blend == "manifold":
            raise InputError(
                "A teacher cannot see a blend that is made inside its student. Set "
                "mixing.blend=mixup."
            )

    def __call__(self, logits: Sequence[jax.Array], views: Sequence[View]) -> jax.Array:
        """The loss `[M, b]` in nats, from the one view's `logits [M, b, K]`."""
        if self.teacher is None:
            raise InputError("Distillation needs a teacher.")
        inputs, temperature = views[0].inputs, self.temperature
        taught = self.teacher(inputs.reshape(-1, *inputs.shape[2:])).reshape(logits[0].shape)
        own, wanted = (jax.nn.log_softmax(x / temperature) for x in (logits[0], taught))
        return temperature**2 * optax.losses.kl_divergence_with_log_targets(own, wanted)
