"""`camix.adapt`, and the trials of it that a run keeps in its `adaptation.json`."""

import dataclasses
import functools
import os
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from camix.adaptation import trials
from camix.adaptation.adapter import Adaptation, adapt_predictions, adapt_with, check_is_original
from camix.adaptation.given import Known, without_seen
from camix.adaptation.of_run import RunAdapter
from camix.data import marks
from camix.data.corruptions.sets import clean_set, origin
from camix.data.dataset import Dataset
from camix.errors import InputError
from camix.files import as_path
from camix.metrics.arrays import check_lengths
from camix.plugins import trust
from camix.posthoc.calibration import Calibration
from camix.posthoc.reference import MOST_INPUTS
from camix.runs import reference, shift
from camix.runs.data import were_seen
from camix.runs.folder import ADAPTATION, FORMAT, RunFolder
from camix.runs.load import load
from camix.runtime import hosts

Path = str | os.PathLike[str]
_IN_A_SET = 500  # Of the 75 corrupted ones, unless `data.corruption_limit` says.


def adapt(
    model: Path | Calibration,
    inputs: Any,
    labels: Any = None,
    *,
    shares: Any = None,
    groups: Any = None,
    weights: Any = None,
    calibration: Path | Calibration | None = None,
    scaled: bool | None = None,
    logits: bool = False,
    trust_code: bool = False,
) -> Adaptation:
    """Tests whether N new `inputs` differ from validation's, and adapts to them where that is safe.

    `model` is a run's folder, and `inputs` anything that its `predict` takes. It starts from the
    run's temperature, or from a `calibration` with `scaled` as for `decide`. For any other model,
    `model` is its calibration, and `inputs` its probabilities or `logits`, `[N, K]`.

    `labels` has a class for each input, with −1 or None where it is not known, or maps some rows
    to their classes. Known `shares` are K fractions, or map some classes' names to theirs. Of each
    of the `groups [N]`, such as one patient's inputs, only one is used. `weights [N]` says how much
    each input counts.

    >>> import camix
    >>> old = [[0.8, 0.2]] * 50 + [[0.2, 0.8]] * 50
    >>> labels = [0] * 40 + [1] * 10 + [0] * 10 + [1] * 40
    >>> found = adapt(camix.calibrate(old, labels, method="none"), old[:63] * 10)
    >>> found.shifted, found.in_inputs, found.calibration.apply([[0.3, 0.7]]).class_name
    (True, False, ['0'])
    """
    known = Known(labels, shares, groups, weights)
    with trust.everything(trust_code):
        if isinstance(model, Calibration) or not as_path(model).is_dir():
            if calibration:
                raise InputError("A calibration is given twice. The first must be a run's folder.")
            model = _loaded(model, trust_code)
            return adapt_predictions(model, model.unlabelled(inputs, logits), known)
        folder = RunFolder.of_finished_run(model)
        own = run_adapter(folder, calibration and _loaded(calibration, trust_code), scaled)
        return adapt_run(folder, own, own.classifier.model.read(inputs)[1], known)


def run_adapter(
    folder: RunFolder,
    calibration: Any = None,
    scaled: bool | None = None,
    overrides: dict[str, Any] | None = None,
) -> RunAdapter:
    """For the run in `folder`, from its own temperature or from a `calibration`."""
    classifier = load(folder.path)
    if not calibration:
        calibration, scaled = classifier.own_calibration(scaled), None
    check_is_original(calibration)
    validation = reference.reference_of(folder, classifier, calibration, scaled, reads_data=True)
    if not calibration.reference:
        calibration = dataclasses.replace(calibration, reference=validation)
    find_baseline = functools.partial(reference.baseline_in, folder, overrides=overrides)
    copies = folder.config().data.copies
    return RunAdapter(calibration, validation, classifier, find_baseline, scaled, copies)


def adapt_run(folder: RunFolder, adapter: RunAdapter, examples: Any, known: Known) -> Adaptation:
    """As `adapt_with`. The labels of examples that the run has trained on are passed over."""
    names = adapter.classifier.class_names
    if known.shares is not None and np.shape(known.shares) == (len(names),):
        known = known._replace(shares=dict(zip(names, known.shares, strict=True)))
    if known.labels is None:
        return adapt_with(adapter, examples, known)
    check_lengths(len(examples), groups=known.groups)
    contents = adapter.classifier.model.marks(examples)
    own = np.column_stack([contents, marks.of_groups(known.groups, len(examples))])
    labels = without_seen(known.labels, were_seen(folder, own), names)
    found = adapt_with(adapter, examples, known._replace(labels=labels))
    return found.fitted_to(marks.digest(contents[labels != "", 0]))


def try_adapting(
    folder: RunFolder,
    config: ConfigDict,
    dataset: Dataset,
    split: str = "test",
    limit: int | None = None,
    calibration: Calibration | None = None,
    again: bool = True,
) -> dict[str, Any]:
    """The means of every trial on a `split`. Those on test, as the config has it, are saved."""
    data, is_usual = config.data, split == "test" and not (limit or calibration)
    limit = min(limit or data.corruption_limit or _IN_A_SET, MOST_INPUTS)
    source = origin(data.name, data.corruptions)
    asked = {"format": FORMAT, "source": source, "split": split, "limit": limit}
    if not again and asked.items() <= (before := shift.saved(folder, ADAPTATION)).items():
        return before
    read, overrides = shift.check(config, dataset, split), {"data.dir": data.dir}
    adapter = run_adapter(folder, calibration, overrides=overrides)
    found = trials.all_trials(adapter, clean_set(dataset, split), read, limit, config.seed)
    if is_usual:
        hosts.on_writer(lambda: folder.write(ADAPTATION, asked | {"trials": found}))
    return asked | {"trials": found}


def _loaded(calibration: Path | Calibration, trust_code: bool) -> Calibration:
    if isinstance(calibration, Calibration):
        return calibration
    return Calibration.load(calibration, trust_code)
