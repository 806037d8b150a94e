"""Fits a report to a paper: which rows and columns it shows, by what names, and how wide."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence

from camix.data.source import plain
from camix.errors import InputError, unknown
from camix.metrics.metric import METRICS
from camix.report.formats import Table
from camix.report.metric_tables import column, legend
from camix.report.study import Study


@dataclasses.dataclass(frozen=True)
class Selection:
    """The flags `--rows`, `--columns`, `--rename` and `--width` of `camix report`.

    Attributes:
        rows: a regular expression. A row is shown if its label has a match, in any letter case.
        columns: headings, or their beginnings, in the order in which to show them.
        renames: each is `OLD=NEW`, and replaces those whole words in labels and headings.
        width: of every figure, in inches.
    """

    rows: str = ""
    columns: Sequence[str] = ()
    renames: Sequence[str] = ()
    width: float | None = None

    def shows(self, label: str) -> bool:
        """Whether the row of this `label` is wanted."""
        try:
            return bool(re.search(self.rows, label, re.IGNORECASE))
        except re.error as error:
            raise InputError(
                f"--rows takes a regular expression, as in 'Single|Deep.*Mixup': {error}."
            ) from error

    def of_study(self, study: Study) -> Study:
        """The study with the wanted rows alone, under their new labels."""
        rename = self._renamer(labels_of(study))
        rows = [x for x in study.rows if self.shows(x.label())]
        published = [label for label in study.published if self.shows(label)]
        for labels in ([row.label() for row in rows], published):
            if len({*map(rename, labels)}) < len({*labels}):
                raise InputError("--rename gives two rows one label. Rename them apart.")
        return dataclasses.replace(
            study,
            rows=[dataclasses.replace(row, rename=rename) for row in rows],
            baseline=rename(study.baseline),
            published={rename(label): study.published[label] for label in published},
            unlike={rename(label): x for label, x in study.unlike.items() if self.shows(label)},
        )

    def of_tables(self, tables: Sequence[Table], study: Study) -> list[Table]:
        """The whole `study`'s `tables`, with the wanted columns alone, under their new headings.

        That is for those with means over seeds. One that has none of the columns keeps its own.
        """
        headings = [x for table in tables if _has_means(table) for x in table.header]
        wanted = [_heading_called(name, headings) for name in self.columns]
        texts = [*labels_of(study), *headings]
        for item in self.renames:
            if not _pair_in(item, texts):
                raise InputError(
                    "--rename takes OLD=NEW, where OLD is words of a label or a heading. None has "
                    f"those of {item!r}. The labels are: {'; '.join(labels_of(study))}."
                )

        def shown(table: Table) -> Table:
            if places := [table.header.index(x) for x in wanted if x in table.header[1:]]:
                table = _with_columns(table, [0, *places])
            return dataclasses.replace(table, header=[*map(self._renamer(texts), table.header)])

        return [shown(table) if _has_means(table) else table for table in tables]

    def _renamer(self, texts: Sequence[str]) -> Callable[[str], str]:
        """It replaces in one pass, so that two names can swap, and the longest match first."""
        new = dict(pair for item in self.renames if (pair := _pair_in(item, texts)))
        if not new:
            return str
        pattern = _as_words(sorted(new, key=len, reverse=True))
        return lambda text: pattern.sub(lambda match: new[match[0]], text)


def labels_of(study: Study) -> list[str]:
    """Those of its own rows, and of any published ones."""
    return [*dict.fromkeys([*(row.label() for row in study.rows), *study.published])]


def _has_means(table: Table) -> bool:
    return table.header[0] == "Method" and "Seeds" in table.header


def _as_words(phrases: Iterable[str]) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, phrases))})(?!\w)")


def _pair_in(item: str, texts: Sequence[str]) -> tuple[str, str] | None:
    """OLD and NEW, for the longest OLD that is among the `texts`. Either may hold an "=" itself."""
    for place in reversed([place for place, x in enumerate(item) if x == "=" and place]):
        if any(map(_as_words([item[:place]]).search, texts)):
            return item[:place], item[place + 1 :]
    return None


def _heading_called(name: str, headings: Sequence[str]) -> str:
    """The heading that `name` is, begins, or has as its metric. Case and punctuation are free."""
    wanted = plain(column(name).heading if name in METRICS else name)
    begun = {x for x in headings if plain(x).startswith(wanted)}
    found = {x for x in begun if plain(x) == wanted} or begun
    if len(found) != 1:
        names = (re.sub(r"\W+", "_", x.lower()).strip("_") for x in found or headings)
        raise unknown("column", name, dict.fromkeys(names))
    return found.pop()


def _with_columns(table: Table, places: list[int]) -> Table:
    """Its note explains only the columns that are left."""
    header, *rows = ([line[place] for place in places] for line in (table.header, *table.rows))
    best = {(row, places.index(place)) for row, place in table.best if place in places}
    note = table.note.replace(legend(table.header), legend(header))
    return Table(table.name, table.title, header, rows, note, best)
