"""What every kind of ensemble has."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import jax
import numpy as np

from camix.models.layers import Layers


class Network(Protocol):
    """The backbone and the kind's head, as a kind calls them."""

    def __call__(self, rows: jax.Array, index: int = 0) -> jax.Array:
        """The head's output for `rows [R, ...]`. Each `index` is a network of its own weights."""


class Kind(abc.ABC):
    """A kind of ensemble. Subclass this as a frozen dataclass of its settings.

    Only `members` must be written. The defaults send all members' rows through one network, train
    every member on the same B examples, and minimise the mean of the members' losses. A field
    called `size` is given `ensemble.size`, and any other is set by `ensemble.options.NAME`.
    """

    keeps_kernels: ClassVar[bool] = True  # Whether it can start from pretrained kernels.
    has_linear_head: ClassVar[bool] = True  # Whether a member's logits are linear in its features.

    @abc.abstractmethod
    def members(self, train: bool) -> int:
        """M, in training or in prediction."""

    # The model.

    def layers(self, plain: Layers) -> Layers:
        """The layers that the backbone is to build with: `plain`, or a variant or subclass."""
        return plain

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        """Logits `[R, K]`, or whatever `__call__` expects, from float32 `features [R, F]`."""
        return layers.dense(features, classes)

    def __call__(self, network: Network, x: jax.Array) -> jax.Array:
        """Logits `[M, B, K]` from each member's inputs `x [M, B, ...]`."""
        return network(x.reshape(-1, *x.shape[2:])).reshape(*x.shape[:2], -1)

    def as_rows(self, examples: jax.Array) -> jax.Array:
        """`examples [n, ...]` as the network sees them, for a backbone that starts from data."""
        return examples

    # The data.

    def streams(self) -> int:
        """How many shuffles of the training set feed a step: 1, or one for each member."""
        return 1

    def arrange(self, generator: np.random.Generator, ids: np.ndarray) -> np.ndarray:
        """The examples of one step, `[1 or M, B′]`, from the streams' next `ids [streams, B]`.

        It may repeat and reorder them. B′ must be the same multiple of B in every step.
        """
        return ids

    def clean_members(self) -> int:
        """How many members, counting from the first, train without AugMix or the like."""
        return 0

    # Training.

    def objective(self, losses: jax.Array) -> jax.Array:
        """The scalar to minimise, from each member's mean loss `[M]`."""
        return losses.mean()

    def penalty(self, params: Any, progress: jax.Array, examples: int) -> Any:
        """A scalar to add to the objective, such as a prior's KL divergence.

        `progress` runs from 0 to 1 over the run, and `examples` is the training set's size.
        """
        return 0.0

    def rate_factors(self) -> Mapping[str, float]:
        """Factors on the learning rate, for the parameters of these names."""
        return {}

    def end_epoch(self, variables: dict[str, Any], is_last: bool) -> dict[str, Any]:
        """The Flax variables to go on with, in the same shapes, after an epoch is validated."""
        return variables

    @property
    def acts_between_epochs(self) -> bool:
        """Whether it has its own `end_epoch`. Otherwise the weights stay on the devices."""
        return type(self).end_epoch is not Kind.end_epoch


@dataclasses.dataclass(frozen=True)
class SizedKind(Kind):
    """A kind that has the same number of members in training and in prediction."""

    size: int = 4

    def members(self, train: bool) -> int:
        """`size`."""
        return self.size
