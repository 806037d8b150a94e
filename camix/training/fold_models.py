"""The models of a cross-validation, which train in step with the run's own."""

import numpy as np

from camix.training.epoch import EpochRunner
from camix.training.folds import pooled
from camix.training.loop import end_epoch
from camix.training.plan import Plan
from camix.training.predict import Predictor


class FoldModels:
    """A model for each fold. Their policies, and the run's, all decide from the pooled predictions.

    They are not saved. They depend on nothing that the run's model does, so a resumed run trains
    them again up to where it stands.
    """

    def __init__(self, whole: Plan, plans: list[Plan], predictor: Predictor) -> None:
        self.whole, self.predictor, self.runners = whole, predictor, [*map(EpochRunner, plans)]
        self.states = [plan.devices.replicate(plan.initial_state()) for plan in plans]
        self.epoch, self.latest = 0, np.empty(0)

    def logits(self, epoch: int) -> np.ndarray:
        """After `epoch`, each training example's logits `[M, N, K]` from the model without it."""
        while self.epoch < epoch:
            self.epoch += 1
            parts = []
            for index, runner in enumerate(self.runners):
                state = runner.run(self.states[index], runner.feed(self.epoch), lambda steps: None)
                unseen = runner.plan.dataset.held_out["validation"].inputs
                parts.append(self.predictor.logits(state.variables, unseen))
                self.states[index] = state
            self.latest = pooled(self.whole.dataset, parts)
            self.states = [end_epoch(self.whole, x, self.latest, self.epoch) for x in self.states]
        return self.latest
