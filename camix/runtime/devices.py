"""Data parallelism: the only module that knows `shard_map`.

Outside a mapped function, arrays have a leading axis over the devices.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from camix import augment
from camix.errors import InputError

AXIS = "devices"
Options = tuple[tuple[str, str], ...]  # XLA's, by name.


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices of one run, in the order in which they share a batch."""

    all: tuple[Any, ...]

    @classmethod
    def for_batch(
        cls, batch_size: int, most_cpus: int | None = None, group: int = 0, accumulate: int = 1
    ) -> "Devices":
        """Every accelerator; or, of each host's CPU devices, as many as divide the batch.

        In each of `accumulate` micro-batches, each device gets whole groups of `group` examples.
        """
        unit = (group or 1) * accumulate
        hosts = [jax.local_devices(host) for host in range(jax.process_count())]
        per_host = min(map(len, hosts))
        if jax.default_backend() == "cpu":
            counts = range(1, min(per_host, most_cpus or per_host) + 1)
            per_host = max(
                (n for n in counts if batch_size % (n * len(hosts) * unit) == 0), default=1
            )
        devices = cls(tuple(device for host in hosts for device in host[:per_host]))
        if batch_size % (multiple := len(devices) * unit):
            nearest = max(round(batch_size / multiple), 1) * multiple
            how = f" in groups of model.norm_group={group}" if group else ""
            how += f" in train.accumulate={accumulate} micro-batches" if accumulate > 1 else ""
            raise InputError(
                f"train.batch_size={batch_size} cannot be divided among {len(devices)} devices"
                f"{how}. Use a multiple of {multiple}, such as {nearest}."
            )
        return devices

    @classmethod
    def for_prediction(cls, batch_size: int, most_cpus: int | None = None) -> "Devices":
        """The devices that training would choose; but any number of accelerators will do."""
        is_cpu = jax.default_backend() == "cpu"
        multiple = jax.process_count() if is_cpu else jax.device_count()
        return cls.for_batch(math.lcm(batch_size, multiple), most_cpus)

    def __len__(self) -> int:
        return len(self.all)

    @property
    def local(self) -> list[Any]:
        """Those of this host."""
        return [device for device in self.all if device.process_index == jax.process_index()]

    @property
    def sharding(self) -> NamedSharding:
        """Of every array that a mapped function takes or gives."""
        return NamedSharding(Mesh(self.all, (AXIS,)), PartitionSpec(AXIS))

    def map(
        self, function: Callable[..., Any], donate_first: bool = False, options: Options = ()
    ) -> Any:
        """Compiles `function` to run on every device, with the compiler's `options`."""

        @functools.wraps(function)
        def on_one(*arguments: Any) -> Any:
            outputs = function(*jax.tree.map(lambda x: x[0], arguments))
            return jax.tree.map(lambda x: jnp.expand_dims(x, 0), outputs)

        sharding, spec = self.sharding, PartitionSpec(AXIS)
        finds_nans = jax.config.values["jax_debug_nans"]
        compiled = jax.jit(
            jax.shard_map(
                on_one, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False
            ),
            in_shardings=sharding,
            out_shardings=sharding,
            donate_argnums=(0,) if donate_first and not finds_nans else (),
            compiler_options=dict(options),
        )
        return functools.partial(_trace_nans, compiled, function) if finds_nans else compiled

    def replicate(self, tree: Any) -> Any:
        """A copy of the host's arrays on each device."""
        count = len(self.local)
        return self._put(jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree))

    def shapes(self, tree: Any) -> Any:
        """What `replicate` would give for arrays of these shapes, for compiling ahead."""

        def on_each(x: Any) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            return jax.ShapeDtypeStruct((len(self), *x.shape), dtype, sharding=self.sharding)

        return jax.tree.map(on_each, tree)

    def host_share(self, array: np.ndarray, axis: int) -> np.ndarray:
        """This host's part of a global batch."""
        return np.split(array, jax.process_count(), axis)[jax.process_index()]

    def shard(self, array: np.ndarray, axis: int) -> jax.Array:
        """Deals this host's part of a batch out to its devices."""
        return self._put(np.stack(np.split(array, len(self.local), axis)))

    def _put(self, tree: Any) -> Any:
        return jax.make_array_from_process_local_data(self.sharding, tree)


def _trace_nans(compiled: Callable, function: Callable, *arguments: Any) -> Any:
    """Calls `compiled`. After a NaN, runs `function` an operation at a time, to find its line.

    JAX would do so itself, but loses the line of a gradient's NaN inside `shard_map`.
    """
    with jax.debug_nans(False):
        outputs = compiled(*arguments)
    if any(np.isnan(x).any() for x in jax.tree.leaves(unreplicate(outputs))):
        jax.vmap(function, axis_name=AXIS)(*jax.device_put(jax.device_get(arguments)))
    return outputs


def unreplicate(tree: Any) -> Any:
    """The first device's copy, on the host. It stays valid after the original is donated."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0))[0], tree)


class LazyCopy:
    """A copy of replicated arrays that outlives them, and stays on one device until it is read.

    In a chain of copies, each made after a `previous` one, all but the last two move to the host.
    """

    def __init__(self, tree: Any, previous: "LazyCopy | None" = None) -> None:
        if previous and (older := previous._previous()):
            older.on_host()
        self._previous: Callable[[], Any] = weakref.ref(previous) if previous else lambda: None
        own = jax.tree.map(lambda x: x.addressable_data(0), tree)
        self._tree, self._is_on_host = jax.device_put(own, may_alias=False), False

    def on_host(self) -> Any:
        """The arrays, as `unreplicate` gives them."""
        if not self._is_on_host:
            self._tree, self._is_on_host = unreplicate(self._tree), True
        return self._tree


# These work inside a mapped function.


def own_share(x: jax.Array) -> jax.Array:
    """This device's part of a global batch `[M, B, ...]`."""
    size = x.shape[1] // jax.lax.axis_size(AXIS)
    return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(AXIS) * size, size, axis=1)


def whole_batch(x: jax.Array) -> jax.Array:
    """The global batch `[M, B, ...]` from each device's part."""
    return jax.lax.all_gather(x, AXIS, axis=1, tiled=True)


def partners(x: jax.Array) -> jax.Array:
    """The partners of this device's examples `[M, b, ...]`. If b is odd, pairs straddle devices."""
    if x.shape[1] % 2 and jax.lax.axis_size(AXIS) > 1:
        return own_share(augment.partners(whole_batch(x)))
    return augment.partners(x)


def deal_keys(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Keys for this device's examples `[M, b]`, which do not depend on the number of devices."""
    return own_share(jax.random.split(key, (shape[0], shape[1] * jax.lax.axis_size(AXIS))))


def mean_over_devices(tree: Any) -> Any:
    """Each array's mean over the devices, in its own shape."""
    return jax.lax.pmean(tree, AXIS)


def own_key(key: jax.Array) -> jax.Array:
    """A key that differs on each device."""
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS))
