"""What a column or an array is for, by its name: one table of roles and their spellings.

The text of a table's lines and cells. It needs no pandas, so training can use it.
"""

import decimal
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from camix.csv_text import is_number
from camix.data import arrays
from camix.data.source import NONE, plain
from camix.errors import InputError

# Spellings are compared in any letter case, and with any punctuation or none for each "_".
ROLES = {
    "truth": """true_label true_labels y_true true true_class true_y truth ground_truth gt gt_label
        ground_truth_label actual actual_class actual_label y_actual observed obs gold gold_label
        reference y_test label_true class_true""",
    # These are usually the truth, but some tools put their prediction there.
    "label": "label labels target targets y outcome class_label label_id label_ids label_name",
    "prediction": """pred_label predicted_label y_pred prediction predicted pred preds predictions
        pred_labels pred_class predicted_class prediction_label y_hat y_predicted estimate response
        label_pred""",
    # The truth in a data set's table, and the prediction in what `camix predict` writes.
    "class": "class class_name class_id category",
    "confidence": "confidence conf confidences max_prob top_prob prediction_confidence",
    "probability": """probs prob proba probas probability probabilities p y_prob y_probs y_proba
        y_score y_scores score scores pred_prob pred_probs pred_proba y_pred_prob y_pred_proba
        predicted_probability prediction_score softmax""",
    "logit": "logits logit y_logit y_logits log_probs log_odds",
    "split": "split set subset partition usage",
    "bookkeeping": """id idx index row no nr file file_name path file_path input image image_id
        sample sample_id fold epoch seed disagreement # unnamed""",
    "weight": """sample_weight sample_weights sampling_weight case_weight case_weights row_weight
        example_weight instance_weight survey_weight importance_weight ipw""",
    # What `camix predict` and `camix apply` add.
    "origin": "made_by",
    "seen": "seen_in_training",
}


_INDIVIDUALS = "patient subject participant person individual speaker donor animal"
_GROUPS = """group groups cluster user customer client author household family case study exam visit
    session recording video slide specimen lesion scan series site hospital"""
_ENDINGS = r"(?:_?(?:ids?|uid|no|nr|num|number|code|name))?"


class Columns(NamedTuple):
    """The columns that the user has named. Each is empty if not, or "none" if there is none."""

    label: str = ""
    group: str = ""
    weight: str = ""


NOT_NAMED = Columns()
FEWEST_GROUPS = 10
GROUP_FLAG, WEIGHT_FLAG = "--config.data.group_column", "--config.data.weight_column"


def _spellings(word: str) -> list[str]:
    """`pred_label` may be written as one word. `proba` may not be split: `prob_a` is class a's."""
    first, _, rest = word.partition("_")
    return [first + gap + end for end in _spellings(rest) for gap in ("_", "")] if rest else [word]


_ROLE_OF = {x: role for role, words in ROLES.items() for w in words.split() for x in _spellings(w)}


def role_of(name: str) -> str | None:
    """The role that a column of this name has, if any."""
    words = re.sub(r"[\W_]+", "_", name.casefold()).strip("_") or name
    return _ROLE_OF.get(re.sub(r"(?<=^unnamed)_\d+$", "", words))


def may_weigh(name: str) -> bool:
    """Whether a column of this name could hold weights. It may also describe the example."""
    return bool(re.fullmatch(r"(\w+_)?(weights?|wts?|wgt)|w|counts?|freq|frequency", _words(name)))


def may_group(name: str) -> bool:
    """Whether a column of this name could say which examples belong together, as `site_id` may."""
    is_known = _is_one_of(f"{_INDIVIDUALS} {_GROUPS}", name)
    return role_of(name) is None and (is_known or _words(name).endswith(("_id", "_ids", "_uid")))


def surely_groups(name: str) -> bool:
    """Whether a column of this name says whose each example is, as `patient_id` does."""
    return _is_one_of(_INDIVIDUALS, name)


def _is_one_of(nouns: str, name: str) -> bool:
    return bool(re.fullmatch(f"(?:{'|'.join(nouns.split())}){_ENDINGS}", _words(name)))


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()).strip("_")


SEPARATORS = ",;\t| "


def read_lines(path: Path) -> list[str]:
    """A small table's lines, with their endings. Bytes stay as those of a file's name do."""
    arrays.check_bytes(str(path), path.stat().st_size, arrays.TABLE_BYTES, "Move it away.")
    return path.read_text("utf-8-sig", "surrogateescape").splitlines(keepends=True)


def canonical(label: str) -> str:
    """A class's name in one spelling: 3.0 and 3.000e+00 are 3, and accents are composed."""
    label = label.strip()
    if is_number(label) and (number := decimal.Decimal(label.replace(",", "."))).adjusted() < 30:
        return str(int(number)) if number == int(number) else label
    # An apostrophe keeps a spreadsheet from running the name as a formula.
    return unicodedata.normalize("NFC", re.sub(r"^'(?=[=+@-])", "", label))


def respelt(names: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """`names`, with each that is one of `known` in another spelling or case written as there."""
    for spelling in (lambda name: canonical(name).casefold(), canonical):
        spellings = {spelling(name): name for name in known}
        if len(spellings) == len(known) and len({*map(spelling, names)}) == len(names):
            return tuple(spellings.get(spelling(name), name) for name in names)
    return tuple(names)


def choose_column(distinct: Mapping[str, int], rows: int, where: str, flag: str) -> str:
    """The column that groups a table's `rows`, or "" if none does.

    `distinct` has each candidate's number of different values. One that names people comes first.
    Of the others, a handful of groups may as well be a property such as a treatment, and two
    columns may cut across each other. The user settles those with `flag`.
    """
    grouping = [name for name, count in distinct.items() if 1 < count < rows]
    people = [name for name, count in distinct.items() if count > 1 and surely_groups(name)]
    if people:
        return min(people, key=distinct.__getitem__)
    if len(grouping) > 1 or (grouping and distinct[grouping[0]] < FEWEST_GROUPS):
        name = max(grouping, key=distinct.__getitem__)
        raise unclear_column(name, distinct[name], where, flag)
    return grouping[0] if grouping else ""


def unclear_column(name: str, count: int, where: str, flag: str) -> InputError:
    """The error for a column that may or may not group the examples."""
    return InputError(
        f"{name} in {where} puts the rows into {count:,} groups. If the examples of a group belong "
        f"together, as one patient's do, add {flag}={name}. If not, add {flag}={NONE}."
    )


def check_has_no_weights(
    names: Iterable[str], where: str, weight_column: str | None, flag: str = WEIGHT_FLAG
) -> None:
    """Refuses data with a column or an array of weights, where all examples would count alike.

    `weight_column` is None for arrays from Python, which are read before any config is.
    """
    remedy = "leave them out" if weight_column is None else f"add {flag}={NONE}"
    for name in names:
        is_named = weight_column and plain(name) == plain(weight_column)
        if (role_of(name) == "weight" or may_weigh(name) or is_named) and weight_column != NONE:
            raise InputError(
                f"{where} may have weights in {name}, and here all examples count alike. "
                f"To go on without them, {remedy}."
            )
