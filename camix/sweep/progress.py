"""One display for all the runs of an experiment, with the time left and the time in all."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tqdm import tqdm

from camix.runtime import progress

_SECONDS_TO_TELL = 2  # Of steps, after the first has compiled.


class Piece(NamedTuple):
    """A run, or a pass over corruptions. Pieces of one `row` do their `work` equally fast."""

    row: str
    work: float


class ExperimentProgress:
    """A bar on a terminal. Elsewhere each run has its own lines, and the estimate follows them."""

    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        self.waiting, self.count = dict(pieces), len(pieces)
        self.seconds_per_work: dict[str, float] = {}
        self.started, self.drawn = time.monotonic(), 0.0
        self.bar = tqdm(
            total=1,
            bar_format="{percentage:3.0f}%|{bar:16}| {desc}",
            desc="starting",
            leave=False,
            dynamic_ncols=True,
            disable=not (pieces and progress.shows_bars()),
        )

    @contextlib.contextmanager
    def doing(self, name: str, title: str) -> Iterator[None]:
        """Follows the piece called `name`. One that was not expected counts for nothing."""
        if name not in self.waiting:
            with progress.watched_by(lambda share: None):
                yield
            return
        piece, began = self.waiting.pop(name), time.monotonic()
        marks: list[tuple[float, float]] = []
        title = f"{self.count - len(self.waiting)}/{self.count} {title}"

        def watch(share: float) -> None:
            marks[1:] = [(time.monotonic(), share)]  # The first and the latest.
            (first, first_share), (now, _) = marks[0], marks[-1]
            if now - first >= _SECONDS_TO_TELL and share > first_share:
                whole = (now - first) / (share - first_share)
                self.seconds_per_work[piece.row] = (first - began + whole) / piece.work
            self._show(title, (1 - share) * piece.work, piece.row)

        self._show(title, piece.work, piece.row)
        with progress.watched_by(watch):
            yield
        # A run says little if it was resumed late, or if another process had just finished it.
        seconds = time.monotonic() - began
        if (marks[0][1] <= 0.5) if marks else (seconds > 1):
            self.seconds_per_work[piece.row] = seconds / piece.work
        if self.bar.disable and self.waiting and (left := self.seconds_left()) is not None:
            progress.say(f"The experiment has {self._times(left)}.")

    def seconds_left(self, work: float = 0, row: str = "") -> float | None:
        """For the waiting pieces and `work` more of `row`; None until something has been timed."""
        if not (rates := self.seconds_per_work):
            return None
        usual, pieces = (
            statistics.median(rates.values()),
            [*self.waiting.values(), Piece(row, work)],
        )
        return sum(piece.work * rates.get(piece.row, usual) for piece in pieces)

    def close(self) -> None:
        """Clears the bar."""
        self.bar.close()

    def _show(self, title: str, work: float, row: str) -> None:
        if self.bar.disable:
            return
        left, spent = self.seconds_left(work, row), time.monotonic() - self.started
        times = "timing" if left is None else self._times(left)
        self.bar.set_description_str(f"{times}; {title}", refresh=False)
        self.bar.n = 0 if left is None else spent / (spent + left)
        if time.monotonic() - self.drawn > 0.2:
            self.drawn = time.monotonic()
            self.bar.refresh()

    def _times(self, left: float) -> str:
        total = time.monotonic() - self.started + left
        return f"{tqdm.format_interval(left)} left of about {tqdm.format_interval(total)}"
