"""Writes CSV files in which a spreadsheet runs no cell as a formula."""

import csv
import io
import itertools
import re
from collections.abc import Iterable
from typing import Any

_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def is_number(text: str) -> bool:
    """Whether `text` is a number, with a decimal point or a decimal comma."""
    return bool(_NUMBER.fullmatch(text))


def inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not is_number(cell)
    return f"'{cell}" if is_formula else cell


def to_csv(header: Iterable[str], rows: Iterable[Iterable[Any]], escapes: bool = True) -> bytes:
    """A CSV file, which if it `escapes` has every cell made `inert`."""
    file, lines = io.StringIO(), itertools.chain([header], rows)
    csv.writer(file).writerows((map(inert, line) for line in lines) if escapes else lines)
    return file.getvalue().encode(errors="backslashreplace")
