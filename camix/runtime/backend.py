"""What each backend does fastest. Every choice gives the same numbers, up to rounding."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import joblib

from camix.models import Layers
from camix.runtime.cpu_convolution import convolve_on_cpu, convolve_with_amx, folds_rank1_on_cpu
from camix.runtime.devices import Devices, Options

_FOR_CPU_CONVOLUTIONS = (
    # Keeps the barriers between Winograd's passes, which XLA would drop before it fuses.
    ("xla_disable_hlo_passes", "cse_barrier_expander"),
    # Leaves convolutions out of YNNPACK, whose kernels for them are slower than Eigen's.
    (
        "xla_cpu_experimental_ynn_fusion_type",
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
    ),
    # The default order of operations keeps several times as many arrays alive.
    ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
)


class BackendChoices(NamedTuple):
    """How to run a step.

    Attributes:
        layers: the plain layers, with the backend's way to convolve.
        steps_per_dispatch: about how many steps one call takes. The count divides an epoch's.
        most_cpu_devices: None for no limit.
        compiler_options: XLA's.
        dtype: of the activations, if not the recipe's.
        devices: those to compile for, if not this host's.
    """

    layers: Layers = Layers()
    steps_per_dispatch: int = 64
    most_cpu_devices: int | None = None
    compiler_options: Options = ()
    dtype: str | None = None
    devices: Devices | None = None


PLAIN = BackendChoices()
ACCELERATOR = BackendChoices(Layers(trims_pixels=True))


def choices_for(convolves: bool, dtype: str = "float32") -> BackendChoices:
    """The choices for this backend, a model that has convolutions or has none, and its `dtype`."""
    if jax.default_backend() != "cpu":
        return ACCELERATOR
    # XLA converts bfloat16 activations to float32 and back around each operation.
    on_cpu = BackendChoices(dtype="float32")
    if not convolves:
        # Its step is so short that averaging gradients over devices costs more than they save.
        return on_cpu._replace(most_cpu_devices=1)
    # A convolution's gradient is 14 to 25 times slower inside a loop (jax-ml/jax#12868).
    choices = on_cpu._replace(steps_per_dispatch=1, layers=Layers(folds_rank1=folds_rank1_on_cpu))
    if not _options_work():
        return choices
    options = dict(_FOR_CPU_CONVOLUTIONS)
    if jax.local_device_count() >= joblib.cpu_count():
        # No core is spare, so a loop that is cut up among threads only waits for another device.
        options["xla_disable_hlo_passes"] += ",cpu-parallel-task-assigner"
    # Without AMX, bfloat16's products gain less than Winograd's algorithm saves in float32.
    own = convolve_with_amx if dtype == "bfloat16" and cpu_has("amx_bf16") else convolve_on_cpu
    layers = Layers(convolve=own, folds_rank1=folds_rank1_on_cpu)
    return choices._replace(layers=layers, compiler_options=tuple(options.items()))


@functools.cache
def cpu_has(instructions: str) -> bool:
    """Whether Linux lists these instructions for this CPU."""
    described = Path("/proc/cpuinfo")
    return described.exists() and instructions in described.read_text()


@functools.cache
def _options_work() -> bool:
    """Whether this XLA knows those options and keeps a barrier. A later one need not."""
    barrier = jax.jit(jax.lax.optimization_barrier, compiler_options=dict(_FOR_CPU_CONVOLUTIONS))
    try:
        return "opt-barrier" in str(barrier.lower(0.0).compile().as_text())
    except jax.errors.JaxRuntimeError:
        return False
