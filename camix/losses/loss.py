"""What every loss has and is given, and cross-entropy. A device holds b of a batch's B examples."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from camix.errors import InputError


class View(NamedTuple):
    """One way of seeing this device's examples.

    Attributes:
        inputs: `[M, b, ...]`, float32 in the data's own units, such as 0 to 255.
        targets: `[M, b, K]`, each row a distribution. Label smoothing is already applied.
        lam: `[M, b]`, the λ that each input was mixed by; 1 where it is unmixed.
        ids: `[M, b]`, each example's place in the training set.
        partner_ids: `[M, b]`, that of the example which it is blended with.
        features: `[M, b, F]`, what each member's head took, for a loss that `needs_features`.
        place: `[M, b]`, the `layers.mark` at which Manifold Mixup is yet to blend it; 0 for none.
    """

    inputs: jax.Array
    targets: jax.Array
    lam: jax.Array
    ids: Any = None
    partner_ids: Any = None
    features: Any = None
    place: Any = None


class Batch(Protocol):
    """The views that a loss can ask for. All are cropped and flipped alike."""

    @property
    def shape(self) -> tuple[int, int]:
        """(M, B), over all devices: the shape of a λ for each member and example."""

    def mixed(self) -> View:
        """The run's own view: augmented, and mixed as the policy decides."""

    def blend(self, lam: ArrayLike) -> View:
        """Like `mixed`, but by `lam`, a scalar or `[M, B]`. `blend(1)` is unmixed."""

    def clean(self) -> View:
        """Without further augmentation or mixing."""

    def augmix(self, index: int) -> View:
        """An unmixed AugMix view for every member. Each `index` from 0 is another draw."""


class Loss(abc.ABC):
    """A training loss. Subclass this as a frozen dataclass, set by `train.loss_options.NAME`.

    Members see different examples, crops and blends. A loss that compares their logits must set
    `same_batch = True`: all members then get the first one's views. With `needs_features = True`,
    each view that it is called with has the members' features.
    """

    same_batch: ClassVar[bool] = False
    needs_features: ClassVar[bool] = False

    def views(self, key: jax.Array, batch: Batch) -> Sequence[View]:
        """The V views to run the model on, in one pass. A policy observes the first.

        `key` is new in each step and the same on every device.
        """
        return [batch.mixed()]

    def check(self, mixes: bool, blend: str) -> None:  # noqa: B027
        """Raises `InputError` if it cannot work with a policy that `mixes`, or this `blend`."""

    @abc.abstractmethod
    def __call__(self, logits: Sequence[jax.Array], views: Sequence[View]) -> Any:
        """Each member's loss on each example, `[M, b]`, from each view's `logits [M, b, K]`.

        It may return a pair instead: that, and a dictionary of arrays whose means are logged.
        """


def apply_loss(
    loss: Loss, views: Sequence[View], logits: jax.Array, features: jax.Array | None
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The losses `[M, b]` and the scalars to log, from all views' `logits [M, V·b, K]`."""
    if features is not None:
        parts = jnp.split(features, len(views), axis=1)
        views = [view._replace(features=own) for view, own in zip(views, parts, strict=True)]
    found = loss(jnp.split(logits, len(views), axis=1), views)
    losses, scalars = found if isinstance(found, tuple) else (found, {})
    if losses.shape != (wanted := views[0].inputs.shape[:2]):
        raise InputError(f"A loss must return [M, b], {wanted}; this one returns {losses.shape}.")
    if taken := scalars.keys() & {"loss", "gradient_norm", "learning_rate"}:
        raise InputError(f"camix logs {min(taken)!r} itself. Give the loss's scalar another name.")
    means = {name: jnp.mean(x, dtype=jnp.float32) for name, x in scalars.items()}
    return losses, means | {"loss": losses.mean()}


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Loss):
    """The ordinary loss, on the view that the policy mixed: −Σₖ targetₖ · log pₖ."""

    def __call__(self, logits: Sequence[jax.Array], views: Sequence[View]) -> jax.Array:
        """The loss `[M, b]` in nats, from the one view's `logits [M, b, K]`."""
        return optax.softmax_cross_entropy(logits[0], views[0].targets)
