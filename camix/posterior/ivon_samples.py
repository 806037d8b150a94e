"""Samples of the Gaussian that the optimiser IVON has learnt."""

import dataclasses
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, path_aware_map

from camix.errors import InputError
from camix.models import Kind
from camix.models.ensemble import Variables
from camix.optim import ivon
from camix.posterior.posterior import Posterior, check_other_weights
from camix.trained import Trained


@dataclasses.dataclass(frozen=True)
class IvonSamples(Posterior):
    """So many `samples` m + σ ε of the weights (Shen et al., https://arxiv.org/abs/2402.17641).

    They share BatchNorm's statistics, which training gathered under the same noise.
    """

    samples: int = 30

    def __post_init__(self) -> None:
        if self.samples < 1:
            raise ValueError("samples must be at least 1.")

    def check(self, kind: Kind, optimizer: Any, epochs: int) -> None:
        """Only IVON has a σ to give."""
        if getattr(optimizer, "func", optimizer) is not ivon:
            raise InputError(
                "posterior.method=ivon samples what train.optimizer=ivon has learnt. Set that too, "
                "or set posterior.method=none."
            )
        check_other_weights("ivon", kind, epochs)

    def members(self, state: Any, trained: Trained) -> list[Variables]:
        """The samples. Weights that were frozen from the start stay as they are."""
        generator = np.random.RandomState(trained.predictor.seed)
        deviations = flatten_dict(trained.optimizer.deviations())
        frozen = trained.model.backbone.frozen(1)

        def draw(path: tuple[Any, ...], mean: np.ndarray) -> np.ndarray:
            if "/".join(path[1:]) in frozen:
                return mean
            return mean + deviations[path] * generator.normal(size=mean.shape).astype(mean.dtype)

        params = trained.variables["params"]
        return [{"params": path_aware_map(draw, params)} for _ in range(self.samples)]
