"""A table as plain text, Markdown, LaTeX or CSV. In each of them, users' text stays text."""

import csv
import dataclasses
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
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
    "−": "$-$",
    "–": r"\textendash{}",
    "×": r"$\times$",
} | {character: "\\" + character for character in "&%$#_{}"}
for _letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ":  # pdfLaTeX has Greek only in formulas.
    _name = unicodedata.name(_letter).split()[-1].replace("LAMDA", "LAMBDA")
    _LATEX[_letter] = rf"$\{_name.title() if _letter.isupper() else _name.lower()}$"
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of text. The first column names the rows, and `name` is that of its files.

    `best` has the places (row, column) of the cells that LaTeX and the page set in bold.
    """

    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    best: Collection[tuple[int, int]] = ()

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

    def latex(self, study: str = "") -> str:
        """A LaTeX `table` labelled `tab:STUDY-NAME`, with the title and the note as its caption."""
        label = re.sub("[^A-Za-z0-9]+", "-", f"{study} {self.name}").strip("-")

        def line(cells: Sequence[str], row: int) -> str:
            texts = enumerate(map(_latex, cells))
            marked = (rf"\textbf{{{x}}}" if (row, i) in self.best else x for i, x in texts)
            return " & ".join(marked) + r" \\"

        header, *rows = (line(x, row) for row, x in enumerate([self.header, *self.rows], -1))
        caption = f"{self.title}. {self.note}" + (
            " The best of a column is bold." if self.best else ""
        )
        return "\n".join(
            [
                r"% Needs \usepackage{booktabs,graphicx}.",
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{_latex(caption)}}}",
                rf"\label{{tab:{label}}}",
                r"\smallskip",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
                r"\toprule",
                header,
                r"\midrule",
                *rows,
                r"\bottomrule",
                r"\end{tabular}}",
                r"\end{table}",
                "",
            ]
        )


def printable(text: str) -> str:
    """`text` on one line. A byte of a file's name that is not UTF-8 is shown as its code."""
    text = re.sub("[\udc80-\udcff]", lambda byte: rf"\x{ord(byte[0]) & 255:x}", text)
    return "".join(character if character.isprintable() else " " for character in text)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", printable(text))


def _latex(text: str) -> str:
    signed = re.sub(r"(?<![\w.-])-(?=\d)", "−", printable(text))
    return re.sub("-(?=-)", "-{}", signed.translate(str.maketrans(_LATEX)))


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
