"""`camix.adapt` and `camix adapt`: their arguments, and what the command says of its result."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from camix.data.source import NONE
from camix.errors import InputError, unknown
from camix.files import Name, OutputFiles, as_path
from camix.plugins import sources
from camix.report.formats import printable
from camix.runtime import process
from camix.tools.adaptation.adapter import Adaptation, Adapter, Known
from camix.tools.adaptation.adjustments import ESTIMATE
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.from_arrays import check_lengths, checked_weights, listed
from camix.tools.files.columns import Columns, canonical, respelt
from camix.tools.files.label_files import read_some_labels
from camix.tools.files.prediction_files import other_columns, read_unlabelled

_NOT_KNOWN = ("", "-1", "nan", "none", "null", "na", "n/a", "<na>", "?")


def adapt(
    model: Name | Calibration,
    inputs: Any,
    labels: Any = None,
    *,
    shares: Any = None,
    groups: Any = None,
    weights: Any = None,
    calibration: Name | Calibration | None = None,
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
    sample. `shares` are known class priors: K fractions, or a map from some classes' names to
    theirs; "estimate" takes those that EM finds. Of each of the `groups [N]`, such as one patient's
    inputs, only one is used. `weights [N]` says how much each input counts. For a run's folder or
    `.npz` of inputs, `groups` may name a column or an array there, and either may be "none".

    >>> import camix
    >>> old = [[0.8, 0.2]] * 50 + [[0.2, 0.8]] * 50
    >>> labels = [0] * 40 + [1] * 10 + [0] * 10 + [1] * 40
    >>> found = adapt(camix.calibrate(old, labels, method="none"), old[:63] * 10)
    >>> found.shifted, round(found.estimated_shares["0"], 1), found.calibration.is_adapted
    (True, 1.0, False)
    """
    known = Known(labels, shares, groups, weights, trust_labels)
    with sources.trusting_all(trust_code):
        adapter = _adapter(model, calibration, scaled, trust_code)
        if _is_run(model):
            names, examples = adapter.run.model.read(inputs)
            known = adapter.with_groups(known, inputs, names)
        else:
            examples = adapter.calibration.unlabelled(inputs, logits, trust_labels)
        return adapter.adapt(examples, _checked(known, adapter, len(examples)))


def adapt_command(args: argparse.Namespace) -> None:
    """`camix adapt`."""
    outputs = OutputFiles("adapt", args.force)
    outputs.check(args.out, args.model, args.input, args.labels, args.calibration)
    if not as_path(args.model).exists():
        raise InputError(f"There is no run or calibration {args.model}.")
    priors = _parsed_priors(args.shares) if args.shares else None
    known = Known(None, priors, args.group_column, args.weight_column, args.trust_labels)
    if is_run := _is_run(args.model):
        process.configure()
    adapter = _adapter(args.model, args.calibration, args.scaled)
    if is_run:
        names, examples = adapter.run.model.read(args.input)
        are_files = Path(args.input).suffix.lower() not in (".npy", ".npz")
        known = _with_labels(known, args, len(names), {"": names} if are_files else {})
        known = adapter.with_groups(known, args.input, names)
    else:
        named = Columns(group=args.group_column, weight=args.weight_column)
        examples, reading = read_unlabelled(
            args.input, adapter.calibration, args.logits, named, trust_labels=args.trust_labels
        )
        known = known._replace(groups=examples.groups, weights=reading.extras.weights)
        if reading.extras.seen is not None:
            known = known._replace(is_seen=reading.extras.seen)
        columns = other_columns(reading) if args.labels else []
        ids = {name: x.tolist() for name, x in columns if x.shape == (len(examples),)}
        known = _with_labels(known, args, len(examples), ids)
    found = adapter.adapt(examples, _checked(known, adapter, len(examples)))
    if args.out:
        outputs.write(args.out, f"{found.calibration.to_json()}\n".encode())
    print(json.dumps(_as_json(found)) if args.json else "\n".join(_describe(found)))
    if args.out or found.calibration.is_adapted:
        note = f"Wrote {args.out}" if args.out else "Nothing is saved without --out."
        print(note, file=sys.stderr)


def _is_run(model: Name | Calibration) -> bool:
    return not isinstance(model, Calibration) and as_path(model).is_dir()


def _adapter(model: Any, calibration: Any, scaled: bool | None, trust_code: bool = False) -> Any:
    """A `RunAdapter` if `model` is a run's folder; or else an `Adapter` of that calibration."""

    def loaded(given: Name | Calibration) -> Calibration:
        return given if isinstance(given, Calibration) else Calibration.load(given, trust_code)

    if not _is_run(model):
        if calibration:
            raise InputError(
                "A calibration is given twice. With --calibration, the first must be a run."
            )
        return Adapter(loaded(model))
    from camix.tools.adaptation.run_adapter import RunAdapter  # These are slow to import.
    from camix.tools.predict.classifier import load

    return RunAdapter(load(model).calibrated(calibration and loaded(calibration), scaled))


def _with_labels(
    known: Known, args: argparse.Namespace, count: int, ids: Mapping[str, Sequence[str]]
) -> Known:
    """With any --labels. Their weights and groups are ignored where the inputs have their own."""
    if not args.labels:
        return known
    group = NONE if isinstance(known.groups, np.ndarray) else args.group_column
    weight = NONE if isinstance(known.weights, np.ndarray) else args.weight_column
    named = Columns(args.label_column, group, weight)
    labels, groups, reading = read_some_labels(Path(args.labels), count, ids, named)
    print(reading, file=sys.stderr)
    return known._replace(labels=labels, label_groups=groups)


def _checked(known: Known, adapter: Adapter, count: int) -> Known:
    """The user's arguments for `count` inputs, as the arrays that `Known` describes."""
    check_lengths(count, groups=known.groups, weights=known.weights)
    indices, priors, labels = adapter.indices, known.priors, np.full(count, -1)
    names = [adapter.calibration.class_names[index] for index in indices]
    if isinstance(priors, str) and priors == ESTIMATE:
        priors = ESTIMATE
    elif priors is not None:
        priors = checked_priors(priors, names, adapter.reference.shares[indices])[indices.argsort()]
    if known.labels is not None:
        labels = np.append(indices, -1)[label_indices(known.labels, count, names)]
    groups = None if known.groups is None else np.asarray(known.groups).astype(str)
    weights = None if known.weights is None else checked_weights(known.weights)
    return known._replace(labels=labels, priors=priors, groups=groups, weights=weights)


def label_indices(labels: Any, count: int, class_names: Sequence[str]) -> np.ndarray:
    """Each of `count` inputs' class `[N]` as its index among `class_names`, or −1 if not known.

    `labels` has a value for each input, or maps some inputs' rows to their values. A value is a
    class's name; or, unless the names are numbers, its index; or else None, NaN, −1 or empty.
    """
    if isinstance(labels, Mapping):
        if strays := [row for row in labels if row not in range(count)]:
            raise InputError(f"There is a label for row {strays[0]!r}, of {count:,} inputs.")
        labels = [labels.get(row) for row in range(count)]
    if np.shape(labels) != (count,):
        raise InputError(
            f"There are {count:,} inputs, and labels shaped {list(np.shape(labels))}. Give one for "
            "each input, with −1 where it is not known; or say which input each is for."
        )
    values, codes = np.unique(np.asarray(labels).astype(str), return_inverse=True)
    indices = {name: index for index, name in enumerate(class_names)}
    if not any(canonical(name).lstrip("-").isdigit() for name in class_names):
        indices = {str(index): index for index in indices.values()} | indices

    def index_of(value: str) -> int:
        (name,) = respelt([value], [*indices])
        if name not in indices and canonical(value).casefold() not in _NOT_KNOWN:
            raise unknown("class among the labels:", value, class_names)
        return indices.get(name, -1)

    found = np.array([*map(index_of, values.tolist())])[codes]
    if (found < 0).all():
        raise InputError("None of the inputs has a label. Give some, or leave out the labels.")
    return found


def checked_priors(given: Any, class_names: Sequence[str], old: np.ndarray) -> np.ndarray:
    """The class priors `[K]` from K fractions, or from a mapping of some classes' names to theirs.

    Classes that a mapping leaves out divide the rest in their `old [K]` proportions.
    """
    if not isinstance(given, Mapping):
        if np.shape(given) != (len(class_names),):
            raise InputError(
                f"Give a prior for each of the {len(class_names):,} classes, or name the classes."
            )
        given = dict(zip(class_names, given, strict=True))
    named = dict(zip(respelt([*map(str, given)], class_names), given.values(), strict=True))
    for name in named.keys() - set(class_names):
        raise unknown("class among the priors:", name, class_names)
    priors = np.array([named.get(name, 0) for name in class_names], float)
    others = old * [name not in named for name in class_names]
    if others.any():
        priors += max(1 - priors.sum(), 0) * others / others.sum()
    if not (priors.min() >= 0 and abs(priors.sum() - 1) <= 0.02):
        raise InputError(
            f"Class priors must be fractions that add up to 1; they are {[*named.values()]}."
        )
    return priors / priors.sum()


def _parsed_priors(text: str) -> Any:
    """From `estimate`, `0.9,0.1` or `cat=0.9,dog=0.05`."""
    if text == ESTIMATE:
        return text
    try:
        if "=" not in text:
            return [*map(float, text.split(","))]
        items = [item.rpartition("=") for item in text.split(",")]
        priors = {name.strip(): float(prior) for name, _, prior in items}
    except ValueError:
        raise InputError(
            f"--shares takes estimate, or fractions as 0.9,0.1 or cat=0.9,dog=0.1; it is {text!r}."
        ) from None
    if len(priors) < len(items):
        raise InputError(f"--shares names a class twice: {text!r}.")
    return priors


def _as_json(found: Adaptation) -> dict[str, Any]:
    calibration, correction = found.calibration, found.calibration.correction
    return {
        "tested": found.tested,
        "shifted": found.shifted,
        "p_value": found.p_value,
        "in_inputs": found.in_inputs,
        "in_shares": found.shares is not None,
        "renewed_statistics": calibration.renewal is not None,
        "shares": found.shares,
        "estimated_shares": found.estimated_shares,
        "share_intervals": found.share_intervals,
        "temperature": correction.temperature if correction else 1.0,
        "n": found.examples,
        "n_labelled": found.labelled,
        "coverage": calibration.sets and calibration.sets.coverage,
        "risk": calibration.abstention and calibration.abstention.risk,
        "before": {name: before for name, (before, _) in found.measures.items()},
        "now": {name: now for name, (_, now) in found.measures.items()},
    }


def _describe(found: Adaptation) -> Iterator[str]:
    """Lines on what differs, what was done about it, and what has become of the guarantees."""
    calibration, these = found.calibration, f"These {found.examples:,} inputs"
    if not found.tested:
        yield "There are too few inputs to test for a shift."
    elif not found.shifted:
        yield f"{these} cannot be told from validation's."
    else:
        extent = ", by more than label shift explains" if found.in_inputs else ""
        yield f"{these} are shifted{extent}."
    for name, (before, now) in found.measures.items():
        was = "was" if name == "accuracy" else "was promised at"
        past = "" if before is None else f" {was} {before:.1%}, and"
        yield f"The {name}{past} is {now:.1%} on these labels."
    if not calibration.is_adapted:
        yield from _advice(found) if found.shifted else ["The predictions stay as they are."]
        return
    if calibration.renewal is not None:
        yield "BatchNorm's statistics are re-estimated."
    if found.shares:
        yield f"The predictions are corrected for these class priors: {_listed(found.shares)}."
    if found.labelled and calibration.correction:
        yield f"This was chosen by {found.labelled:,} labels, which also fit a temperature."
    for name in calibration.guarantees:
        yield f"{name.title()} are renewed, and hold for inputs like these."
    for name in calibration.lapsed:
        yield f"{name.title()} are left out. Their guarantee needs enough new --labels."
    if calibration.abstention and calibration.abstention.threshold is None:
        yield "No threshold proves the risk on these labels, so it always abstains."
    if not found.labelled:
        yield "Without labels, nothing shows how accurate the predictions now are."


def _advice(found: Adaptation) -> Iterator[str]:
    """For a shift that nothing was done about."""
    advice = "Give a hundred labels to --labels"
    if priors := found.estimated_shares:
        yield f"If only the class priors have changed, they are: {_listed(priors)}."
        advice += "; or, if you know that only the priors have changed, add --shares=estimate"
    if found.calibration.is_top_label:
        advice = "With new labels, run `camix calibrate` again"
    yield f"The predictions stay as they are, since no step is safe. {advice}."
    if found.calibration.guarantees:
        yield "The calibration's guarantees do not hold for these inputs."


def _listed(priors: Mapping[str, float]) -> str:
    largest = sorted(priors.items(), key=lambda item: item[1], reverse=True)
    return listed([f"{printable(name)}={x:.{3 if x < 0.1 else 2}f}" for name, x in largest], 10)
