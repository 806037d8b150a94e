"""What each backend does fastest. Every choice gives the same numbers, to float tolerance.

The CPU's choices are measured in docs/performance.md.
"""

from typing import NamedTuple

import jax

from camix.models.cpu_convolution import convolve_on_cpu
from camix.models.layers import Convolve, convolve

STEPS_PER_DISPATCH = 64


class BackendChoices(NamedTuple):
    """How to run a step. `most_cpu_devices` is None for no limit."""

    convolve: Convolve
    steps_per_dispatch: int
    most_cpu_devices: int | None
    augmix_one_at_a_time: bool


PLAIN = BackendChoices(convolve, STEPS_PER_DISPATCH, None, augmix_one_at_a_time=False)


def choices_for(convolves: bool) -> BackendChoices:
    """The choices for this backend, and a model that has convolutions or has none."""
    if jax.default_backend() != "cpu":
        return PLAIN
    if not convolves:
        # Its step is so short that averaging gradients over devices costs more than they save.
        return BackendChoices(convolve, STEPS_PER_DISPATCH, 1, augmix_one_at_a_time=True)
    # A convolution's gradient is 14 to 25 times slower inside a loop (jax-ml/jax#12868).
    return BackendChoices(convolve_on_cpu, 1, None, augmix_one_at_a_time=True)
