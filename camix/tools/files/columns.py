"""Matches names: of columns and arrays to their roles, of classes, and of inputs' files."""

import collections
import decimal
import re
import shlex
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from camix.data.source import NONE, plain
from camix.errors import InputError
from camix.report.formats import is_number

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

CONFIG_FLAGS, COMMAND_FLAGS = "--config.data.{}_column", "--{}-column"


class Columns(NamedTuple):
    """The columns that the user has named. Each is empty if not, or "none" if there is none.

    `flags` is the form of the flags that name them, for a message to suggest.
    """

    label: str = ""
    group: str = ""
    weight: str = ""
    flags: str = CONFIG_FLAGS

    def flag(self, kind: str, name: str) -> str:
        """The flag that says that the column of this `kind` is `name`."""
        return f"{self.flags.format(kind)}={shlex.quote(name)}"


NOT_NAMED = Columns()


def _spellings(word: str) -> list[str]:
    """`pred_label` may be written as one word. `proba` may not be split: `prob_a` is class a's."""
    first, _, rest = word.partition("_")
    return [first + gap + end for end in _spellings(rest) for gap in ("_", "")] if rest else [word]


_ROLE_OF = {x: role for role, words in ROLES.items() for w in words.split() for x in _spellings(w)}


def is_called(name: str, asked: str) -> bool:
    """Whether a column is the one that the user has `asked` for, if they have."""
    return asked not in ("", NONE) and plain(name) == plain(asked)


def role_of(name: str) -> str | None:
    """The role that a column of this name has, if any."""
    words = re.sub(r"[\W_]+", "_", name.casefold()).strip("_") or name
    return _ROLE_OF.get(re.sub(r"(?<=^unnamed)_\d+$", "", words))


def may_weigh(name: str) -> bool:
    """Whether a column of this name could hold weights. It may also describe the example."""
    pattern = r"(\w+_)?(weights?|wts?|wgt)|w|counts?|freq|frequency"
    return role_of(name) == "weight" or bool(re.fullmatch(pattern, _words(name)))


def check_has_no_weights(names: Iterable[str], where: object, named: Columns | None) -> None:
    """Refuses data with a column or an array of weights, where all examples would count alike.

    `named` is None for arrays from Python, which are read before any config is.
    """
    asked = named.weight if named else ""
    remedy = f"add {named.flag('weight', NONE)}" if named else "leave them out"
    for name in names:
        if asked != NONE and (may_weigh(name) or is_called(name, asked)):
            raise InputError(
                f"{where} may have weights in {name}, and here all examples count alike. "
                f"To go on without them, {remedy}."
            )


def may_group(name: str) -> bool:
    """Whether a column of this name could say which examples belong together, as `site_id` may."""
    is_known = _is_one_of(f"{_INDIVIDUALS} {_GROUPS}", name)
    return role_of(name) is None and (is_known or _words(name).endswith(("_id", "_ids", "_uid")))


def surely_groups(name: str) -> bool:
    """Whether a column of this name says whose each example is, as `patient_id` does."""
    return _is_one_of(_INDIVIDUALS, name)


def could_be_extra(name: str, named: Columns) -> bool:
    """Whether a column may hold weights, groups, or what `camix predict` says of its rows."""
    is_named = is_called(name, named.group) or is_called(name, named.weight)
    return is_named or role_of(name) in ("origin", "seen") or may_group(name) or may_weigh(name)


def _is_one_of(nouns: str, name: str) -> bool:
    return bool(re.fullmatch(f"(?:{'|'.join(nouns.split())}){_ENDINGS}", _words(name)))


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()).strip("_")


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


def shortened(names: Sequence[str]) -> str:
    """Names for a message, with the middle of a long list left out."""
    return ", ".join(names if len(names) <= 12 else [*names[:6], "...", names[-1]])


class PathIndex:
    """Finds inputs by the end of their path, with or without its suffix.

    `spelling` is applied to both sides, after which names must be equal.
    """

    def __init__(self, paths: Iterable[str], spelling: Callable[[str], str] = str) -> None:
        self._spelling, self._rows = spelling, collections.defaultdict(list)
        for row, path in enumerate(paths):
            for ending in self._endings(path):
                for key in {ending, re.sub(r"(?<=[^/])\.[^./]+$", "", ending)}:
                    self._rows[spelling(key)].append(row)

    def find(self, name: str) -> list[int]:
        """The inputs whose paths end in all of `name`."""
        return self._rows.get(self._spelling(self._endings(name)[0]), [])

    def nearest(self, name: str) -> list[int]:
        """The inputs whose paths end in as much of `name` as any do, as when a set has moved."""
        return next(filter(None, map(self.find, self._endings(name))), [])

    @staticmethod
    def _endings(path: str) -> list[str]:
        parts = unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./").split("/")
        return ["/".join(parts[start:]) for start in range(len(parts))]
