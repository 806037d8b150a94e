"""`camix.adapt`, and the trials of it that a run keeps in its `adaptation.json`."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from camix.data import example_hashes
from camix.data.corrupted_sets import clean_set, origin
from camix.data.dataset import Dataset
from camix.data.source import NONE
from camix.data.splits import MOST_INPUTS
from camix.errors import InputError
from camix.files import as_path
from camix.plugins import sources
from camix.runs import shift
from camix.runs.exposure import uses_of
from camix.runs.folder import ADAPTATION, FORMAT, RunFolder
from camix.runs.identity import Config
from camix.runtime import hosts
from camix.tools.adaptation import evaluation
from camix.tools.adaptation.adapter import (
    Adaptation,
    adapt_predictions,
    adapter_of,
    check_is_original,
    fitted_to,
)
from camix.tools.adaptation.given import Known
from camix.tools.adaptation.of_run import RunAdapter
from camix.tools.adaptation.validation import baseline_in, groups_in, reference_of
from camix.tools.calibration import file_format
from camix.tools.calibration.arrays import check_lengths
from camix.tools.calibration.calibration import Calibration
from camix.tools.files.columns import GROUP_FLAG, WEIGHT_FLAG, Columns
from camix.tools.predict.classifier import load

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
    trust_labels: bool = False,
    trust_code: bool = False,
) -> Adaptation:
    """Tests whether N new `inputs` differ from validation's, and adapts to them where that is safe.

    `model` is a run's folder, and `inputs` anything that its `predict` takes. It starts from the
    run's temperature, or from a `calibration` with `scaled` as for `decide`. For any other model,
    `model` is its calibration, and `inputs` its probabilities or `logits`, `[N, K]`.

    `labels` has a class for each input, with −1 or None where it is not known, or maps some rows
    to their classes. Unless you `trust_labels`, they must fit the predictions, and be a random
    sample. Known `shares` are K fractions, or map some classes' names to theirs; "estimate" takes
    those that EM finds. Of each of the `groups [N]`, such as one patient's inputs, only one is
    used. `weights [N]` says how much each input counts. For a run's folder or `.npz` of inputs,
    `groups` may name a column or an array there, and either may be "none".

    >>> import camix
    >>> old = [[0.8, 0.2]] * 50 + [[0.2, 0.8]] * 50
    >>> labels = [0] * 40 + [1] * 10 + [0] * 10 + [1] * 40
    >>> found = adapt(camix.calibrate(old, labels, method="none"), old[:63] * 10)
    >>> found.shifted, round(found.estimated_shares["0"], 1), found.calibration.is_adapted
    (True, 1.0, False)
    """
    known = Known(labels, shares, groups, weights, trust_labels)
    with sources.everything(trust_code):
        if isinstance(model, Calibration) or not as_path(model).is_dir():
            if calibration:
                raise InputError("A calibration is given twice. The first must be a run's folder.")
            model = _loaded(model, trust_code)
            return adapt_predictions(
                adapter_of(model), model.unlabelled(inputs, logits, trust_labels), known
            )
        folder = RunFolder.of_finished_run(model)
        own = run_adapter(folder, calibration and _loaded(calibration, trust_code), scaled)
        return adapt_run(folder, own, inputs, *own.classifier.model.read(inputs), known)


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
    validation = reference_of(folder, classifier, calibration, scaled, reads_data=True)
    if not calibration.reference:
        calibration = dataclasses.replace(calibration, reference=validation)
    find_baseline = functools.partial(baseline_in, folder, overrides=overrides)
    return RunAdapter(calibration, validation, classifier, find_baseline, scaled)


def adapt_run(
    folder: RunFolder,
    adapter: RunAdapter,
    source: Any,
    names: list[str],
    examples: Any,
    known: Known,
) -> Adaptation:
    """For the `names` and `examples` that the run's model has read from `source`."""
    classes, count = adapter.classifier.class_names, len(examples)
    known = _with_groups(known, source, names, classes, folder.config().data.group_column)
    check_lengths(count, groups=known.groups)
    contents, is_seen = adapter.classifier.model.marks(examples, known.labels is not None), None
    own = example_hashes.of_examples(contents, example_hashes.of_groups(known.groups, count))
    if known.labels is not None:
        uses, of_calibration = (
            uses_of(folder, own),
            file_format.unpacked(adapter.calibration.fitted),
        )
        is_seen = uses.trained | uses.steered | uses.validation
        is_seen |= example_hashes.are_among(own, of_calibration)
    rule = folder.config().data.copies
    copies = None if rule == "apart" else example_hashes.connected(contents)
    found, used = adapter.adapt(examples, known, is_seen, copies)
    return fitted_to(found, example_hashes.to_keep(own[used], rule)) if len(used) else found


def _with_groups(
    known: Known, source: Any, names: list[str], classes: Sequence[str], usual: str
) -> Known:
    """With the groups that a table among the images, or their `.npz`, has. Weights are refused.

    `known` may name either's column. If not, the groups' is the `usual` one where there is such.
    """
    group, weight = (x if isinstance(x, str) else "" for x in (known.groups, known.weights))
    if weight not in ("", NONE):
        raise InputError(
            "`adapt` takes --weight-column only for a file of predictions. To count all inputs "
            f"alike, add --weight-column={NONE}."
        )
    own, weights = (None if isinstance(x, str) else x for x in (known.groups, known.weights))
    columns = Columns(
        group=group or usual if own is None else NONE,
        weight=weight if weights is None else NONE,
    )
    try:
        found = groups_in(source, names, classes, columns)
    except InputError as error:
        message = str(error).replace(GROUP_FLAG, "--group-column")
        raise InputError(message.replace(WEIGHT_FLAG, "--weight-column")) from error
    if found is None and group not in ("", NONE):
        raise InputError(f"The inputs have no {group!r}, which --group-column names.")
    return known._replace(groups=found if own is None else own, weights=weights)


def try_adapting(
    folder: RunFolder,
    config: Config,
    dataset: Dataset,
    split: str = "test",
    limit: int | None = None,
    calibration: Calibration | None = None,
    again: bool = True,
) -> dict[str, Any]:
    """The means of every trial on a `split`. Those on test, as the config has it, are saved.

    No set has more images than `limit`.
    """
    data, is_usual = config.data, split == "test" and not (limit or calibration)
    most, limit = (
        limit or MOST_INPUTS,
        min(limit or data.corruption_limit or _IN_A_SET, MOST_INPUTS),
    )
    source = origin(data.name, data.corruptions)
    asked = {"format": FORMAT, "source": source, "split": split, "limit": limit}
    if not again and asked.items() <= (before := folder.evaluation(ADAPTATION)).items():
        return before
    read, overrides = shift.check(config, dataset, split), {"data.dir": data.dir}
    adapter = run_adapter(folder, calibration, overrides=overrides)
    found = evaluation.all_trials(
        adapter, clean_set(dataset, split), read, limit, most, config.seed
    )
    if is_usual:
        hosts.on_writer(lambda: folder.write(ADAPTATION, asked | {"trials": found}))
    return asked | {"trials": found}


def _loaded(calibration: Path | Calibration, trust_code: bool) -> Calibration:
    if isinstance(calibration, Calibration):
        return calibration
    return Calibration.load(calibration, trust_code)
