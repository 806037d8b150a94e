"""Tables that give each score's class beside it, as timm's and transformers' pipelines' do."""

import ast
import itertools
import re

import numpy as np
import pandas as pd

from camix.data.column_names import plain
from camix.errors import InputError
from camix.metrics import Predictions
from camix.scoring import scores, table
from camix.scoring.reading import Labels, Reading, shortened

_CLASS_WORDS, _SCORE_WORDS = ("index", "label", "class"), ("prob", "score", "confidence")
_RECORDS = re.compile(r"""\[?\s*\{\s*['"](label|score)['"]\s*:""")


def read(reading: Reading, frame: pd.DataFrame, labels: Labels) -> Predictions | None:
    """From `index_0, prob_0, index_1, ...`, or from cells of `{label, score}`; else None."""
    if nested := [name for name in frame if _RECORDS.match(str(frame[name].iloc[0]))]:
        columns = _unnested(reading, frame[nested])
        classes, values, used = [*columns][::2], [*columns][1::2], nested
    else:
        columns, sets = frame, _pairs([*frame])
        if not sets:
            return None
        # Of classes' numbers and their names, those in the labels' form are read.
        best = max(sets, key=lambda x: len({*map(str, frame[min(x)][:100])} & {*labels.names}))
        classes, values = [*best], [*best.values()]
        used = [*{name: None for pairs in sets for pair in pairs.items() for name in pair}]
    numbers = np.stack([table.numbers(columns[name], reading.path) for name in values], -1)
    each = [reading.labels(columns[name]).spelt_as(labels.names) for name in classes]
    names = sorted({name for own in each for name in own.names}, key=lambda x: x.zfill(20))
    place_of = {name: place for place, name in enumerate(names)}
    places = np.stack([np.array([*map(place_of.get, x.names)])[x.codes] for x in each], -1)
    are_marks = names == ["0", "1"] and (np.diff(numbers) > 0).any() and not nested
    if are_marks or (np.diff(np.sort(places)) == 0).any():  # Such as labels that are one-hot.
        return None
    reading.scores += used
    reading.notes.append(f"{shortened(used)}, each score with its class,")
    if len(names) == len(classes) > 1:
        in_order = np.take_along_axis(numbers, places.argsort(-1), -1)
        return scores.from_classes(reading, in_order[None], names, labels, False)
    reading.notes[-1] += " by the highest alone, since some classes are missing"
    top = np.take_along_axis(places, numbers.argmax(-1)[:, None], -1)[:, 0]
    return scores.from_top_labels(reading, Labels(top, names), numbers.max(-1), labels)


def _pairs(names: list[str]) -> list[dict[str, str]]:
    """Each set of numbered columns of classes, with the column of each one's score."""
    sets: dict[tuple[str, str], dict[str, str]] = {}
    numbered = {plain(name): name for name in names if re.search(r"\d", name)}
    in_order = sorted(numbered, key=lambda key: key.zfill(40))
    for key, ours, theirs in itertools.product(in_order, _CLASS_WORDS, _SCORE_WORDS):
        if ours in key and (partner := numbered.get(key.replace(ours, theirs))):
            sets.setdefault((ours, theirs), {})[numbered[key]] = partner
    # A lone pair, as `class_1` and `prob_1` are, is a ranking only if it is a record's.
    return [x for x in sets.values() if len(x) > 1 or min(x).endswith(".label")]


def _unnested(reading: Reading, frame: pd.DataFrame) -> pd.DataFrame:
    """A label's column and a score's for each record of a row, from Python's text or JSON."""
    rows = []
    for line, *cells in frame.itertuples():
        try:
            found = [ast.literal_eval(cell) for cell in cells]
            records = [x for own in found for x in (own if isinstance(own, list) else [own])]
            rows.append([x[key] for x in records for key in ("label", "score")])
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError) as error:
            raise InputError(
                f"Line {line} of {reading.path} must hold a label and a score for each class, as "
                "the first row does."
            ) from error
    found = pd.DataFrame(rows, frame.index)
    return found.rename(columns=lambda i: f"{('label', 'score')[i % 2]} {i // 2 + 1}")
