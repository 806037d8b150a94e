"""Adapts a run, which adds two things to predictions: its images, and its BatchNorm layers."""

import dataclasses
import functools
from typing import Any

import numpy as np

from camix.data import example_hashes
from camix.data.source import NONE, take
from camix.data.splits import MOST_INPUTS
from camix.errors import InputError
from camix.metrics import Predictions
from camix.tools.adaptation.adapter import Adaptation, Adapter, Known
from camix.tools.adaptation.adjustments import Adjustment, NewInputs
from camix.tools.adaptation.batch_norm import Baseline, baseline_in
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.shift_test import MOST_IMAGES
from camix.tools.files.columns import COMMAND_FLAGS, Columns
from camix.tools.files.inputs import groups_in
from camix.tools.predict.classifier import CalibratedRun

_WEIGHT_OF_OLD = 16  # The stored statistics count as so many inputs (Schneider et al., 2020).


class RunAdapter(Adapter):
    """Its examples are as `Model.read` gives them. `overrides` say where the run's data is."""

    def __init__(self, run: CalibratedRun, overrides: dict[str, Any] | None = None) -> None:
        validation, calibration = run.validation_reference(reads_data=True), run.calibration
        if not calibration.reference:
            calibration = dataclasses.replace(calibration, reference=validation)
        super().__init__(calibration)
        self.run, self.reference, self.indices = run, validation, run.indices
        self._overrides = overrides
        if len(run.model.framing.shape) == 3:  # Rows of features cost little, so all are read.
            self.most_inputs = MOST_INPUTS

    def new_inputs(self, examples: Any, rows: np.ndarray, distinct: np.ndarray) -> NewInputs:
        """With their image statistics, and a way to re-estimate any BatchNorm layers on them."""
        run, model, norms = self.run, self.run.model, self.run.classifier.norms
        inputs = model.encoded(take(examples, rows))

        @functools.cache
        def reestimated(priors: tuple[float, ...], is_shallow: bool) -> Adjustment:
            moments, of_shallow = self._baseline
            strength = of_shallow if is_shallow else 1
            weight = len(rows) / (len(rows) + _WEIGHT_OF_OLD)
            target = norms.target(moments[run.order], np.array(priors), strength, weight)
            logits, renewal = norms.reestimate(inputs, model.trained.predictor.framing, target)
            return Adjustment(run.of_logits(logits), renewal)

        return NewInputs(
            run.of_logits(model.network_logits(inputs)),
            self.reference,
            distinct,
            run.classifier.image_statistics(take(inputs, distinct[:MOST_IMAGES])),
            (lambda priors, x: reestimated(tuple(priors), x)) if len(norms.depths) else None,
        )

    def predict(self, examples: Any, rows: np.ndarray, calibration: Calibration) -> Predictions:
        """With any statistics that `calibration` has re-estimated."""
        run = dataclasses.replace(self.run, calibration=calibration)
        return run.of_logits(run.model.logits(take(examples, rows)))

    def adapt(self, examples: Any, known: Known) -> Adaptation:
        """It recognises `examples` by their contents and groups, and copies among them too."""
        classifier, has_labels = self.run.classifier, bool((known.labels >= 0).any())
        hashes, _ = classifier.identify(examples, known.groups, by_pixels=has_labels)
        if has_labels:
            known = known._replace(is_seen=self.run.was_fitted_to(hashes, with_validation=True))
        if (rule := classifier.folder.config().data.copies) != "apart":
            contents = hashes[:, :-3]  # The rest are of the group, and of the neighbouring rows.
            known = known._replace(copies=example_hashes.connected(contents))
        return self.adapt_to(examples, known, lambda x: example_hashes.to_keep(hashes[x], rule))

    def with_groups(self, known: Known, source: Any, names: list[str]) -> Known:
        """With the groups that a table among the images, or their `.npz`, has. It refuses weights.

        `known` may name either's column. If not, the groups' is the run's, where there is such.
        """
        group, weight = (x if isinstance(x, str) else "" for x in (known.groups, known.weights))
        if weight not in ("", NONE):
            raise InputError(
                "`adapt` takes --weight-column only for a file of predictions. To count all inputs "
                f"alike, add --weight-column={NONE}."
            )
        groups, weights = (None if isinstance(x, str) else x for x in (known.groups, known.weights))
        classifier = self.run.classifier
        columns = Columns(
            group=group or classifier.folder.config().data.group_column if groups is None else NONE,
            weight=weight if weights is None else NONE,
            flags=COMMAND_FLAGS,
        )
        found = groups_in(source, names, classifier.class_names, columns)
        if found is None and group not in ("", NONE):
            raise InputError(f"The inputs have no {group!r}, which --group-column names.")
        return known._replace(groups=found if groups is None else groups, weights=weights)

    @functools.cached_property
    def _baseline(self) -> Baseline:
        return baseline_in(self.run.classifier.folder, self.run.classifier.norms, self._overrides)
