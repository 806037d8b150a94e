"""What each backend does fastest. Every choice gives the same numbers, to float tolerance.

The CPU's choices are measured in docs/performance.md.
"""

from typing import NamedTuple

import jax

from camix.models.cpu_convolution import convolve_on_cpu
from camix.models.layers import Convolve, convolve

STEPS_PER_DISPATCH = 64


class Tuning(NamedTuple):
    convolve: Convolve
    steps_per_dispatch: int
    most_cpu_devices: int | None
    augmix_one_at_a_time: bool


PLAIN = Tuning(convolve, STEPS_PER_DISPATCH, None, augmix_one_at_a_time=False)


def tuning_for(backbone: str) -> Tuning:
    """The choices for this backend and the backbone of this name."""
    if jax.default_backend() != "cpu":
        return PLAIN
    if backbone == "mlp":
        # Its step is so short that averaging gradients over devices costs more than they save.
        return Tuning(convolve, STEPS_PER_DISPATCH, 1, augmix_one_at_a_time=True)
    # A convolution's gradient is 14 to 25 times slower inside a loop (jax-ml/jax#12868).
    return Tuning(convolve_on_cpu, 1, None, augmix_one_at_a_time=True)
