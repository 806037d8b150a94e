"""What every backbone has, and the functions that several of them use."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from flax.traverse_util import path_aware_map

from camix.models.layers import Layers

Function = TypeVar("Function", bound=Callable[..., jax.Array])


class Backbone(abc.ABC):
    """A network without its head. Subclass this as a frozen dataclass of its settings.

    A plain function `(x, layers, **settings) -> features` will do instead, unless it needs its
    own preprocessing or starting weights.
    """

    needs_images: ClassVar[bool] = False  # Whether rows of features are to be refused.
    head_has_bias: ClassVar[bool] = True

    @abc.abstractmethod
    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """Features `[R, F]` from preprocessed inputs `[R, ...]`, built with `layers`."""

    def preprocess(self, x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
        """Standardises inputs `[..., C]`, given in the data's own units, such as 0 to 255.

        `mean` and `std`, both `[C]`, are the training set's.
        """
        return (x - mean) / std

    def initialize(self, variables: dict[str, Any], examples: Callable[[int], Any]) -> Any:
        """One network's starting weights, from its random ones: to load some, or fit them to data.

        `variables` maps each Flax collection, such as "params", to the network's layers by name.
        `examples(n)` gives up to n preprocessed training inputs `[n, ...]`.
        """
        return variables

    def frozen(self, epoch: int) -> tuple[str, ...]:
        """The parameters that do not train in `epoch`, which counts from 1, as "layer/name".

        One that is frozen in every epoch costs no gradient.
        """
        return ()

    def loaded(self) -> tuple[str, ...]:
        """The pretrained parameters, as "layer/name". Weight decay spares them."""
        return ()

    def frozen_weights(self) -> dict[str, Any]:
        """One network's arrays for `Layers.for_adapters`, by layer, which no checkpoint holds."""
        return {}


@dataclasses.dataclass(frozen=True, repr=False)
class BackboneFunction(Backbone):
    """A plain function as a backbone."""

    function: Callable[..., jax.Array]

    def __post_init__(self) -> None:
        plain = getattr(self.function, "func", self.function)
        object.__setattr__(self, "needs_images", getattr(plain, "needs_images", False))

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """The function's features `[R, F]`."""
        return self.function(x, layers)

    def __repr__(self) -> str:  # The same in every process, since cached features are named by it.
        return getattr(self.function, "__name__", repr(self.function))


def for_images(check: Callable[..., None] | None = None) -> Callable[[Function], Function]:
    """Marks a backbone that needs images. `check(**settings)` runs before any data is fetched."""

    def mark(function: Function) -> Function:
        vars(function).update(needs_images=True, check=check)
        return function

    return mark


def gelu(x: jax.Array) -> jax.Array:
    """x · Φ(x), in the shape of `x`. JAX's exact GELU takes Φ from the slower `erfc`."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def average_pool(x: jax.Array) -> jax.Array:
    """The mean over pixels, `[R, H, W, C]` to `[R, C]`, summed in float32."""
    return x.mean((1, 2), dtype=jnp.float32).astype(x.dtype)


def map_kernels(variables: dict[str, Any], function: Callable[[str, Any], Any]) -> dict[str, Any]:
    """One network's `variables`, with `function(its layer's name, kernel)` for each kernel."""

    def replace(path: tuple[Any, ...], weights: Any) -> Any:
        return function(path[0], weights) if path[-1] == "kernel" else weights

    return variables | {"params": path_aware_map(replace, variables["params"])}
