"""A table as plain text, Markdown, LaTeX and CSV. In each of them, users' text stays text."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
} | {character: "\\" + character for character in "&%$#_{}"}


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of text. The first column names the rows, and `name` is that of its files."""

    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def text(self) -> str:
        """The title and the table, aligned for a terminal."""
        lines = [[printable(cell) for cell in line] for line in (self.header, *self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        padded = (
            "  ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)]) for line in lines
        )
        return "\n".join([self.title, *map(str.rstrip, padded)])

    def markdown(self) -> str:
        """The table as Markdown, between its title and its note."""

        def line(cells: Iterable[str]) -> str:
            return "| " + " | ".join(cells) + " |"

        rule = line([":--", *["--:"] * (len(self.header) - 1)])
        header, *rows = (line(map(_markdown, cells)) for cells in (self.header, *self.rows))
        return "\n".join(
            [f"### {_markdown(self.title)}", "", header, rule, *rows, "", _markdown(self.note), ""]
        )

    def latex(self) -> str:
        """A LaTeX `table`, with the title and the note as its caption."""
        header, *rows = (
            " & ".join(map(_latex, cells)) + r" \\" for cells in (self.header, *self.rows)
        )
        return "\n".join(
            [
                r"% Needs \usepackage{booktabs,adjustbox}.",
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{_latex(self.title)}. {_latex(self.note)}}}",
                r"\begin{adjustbox}{max width=\linewidth}",
                rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
                r"\toprule",
                header,
                r"\midrule",
                *rows,
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{adjustbox}",
                r"\end{table}",
                "",
            ]
        )


def to_csv(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """CSV in which text that a spreadsheet would run as a formula has an apostrophe before it."""

    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell)
        return f"'{cell}" if is_formula and not re.fullmatch(r"[+-][\d.]+", cell) else cell

    file = io.StringIO()
    csv.writer(file).writerows(map(inert, row) for row in (header, *rows))
    return file.getvalue().encode(errors="backslashreplace")


def printable(text: str) -> str:
    """`text` on one line. A byte of a file's name that is not UTF-8 is shown as its code."""
    text = re.sub("[\udc80-\udcff]", lambda byte: rf"\x{ord(byte[0]) & 255:x}", text)
    return "".join(character if character.isprintable() else " " for character in text)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", printable(text))


def _latex(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX))
