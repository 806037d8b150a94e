"""One display for all the runs of an experiment, with the time left and the time in all."""

import contextlib
import functools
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


class _Running(NamedTuple):
    piece: Piece
    title: str
    began: float
    marks: list[tuple[float, float]]  # The time and the share done: the first, and the latest.


class ExperimentProgress:
    """A bar on a terminal. Elsewhere each run has its own lines, and the estimate follows them."""

    def __init__(self, pieces: Mapping[str, Piece], jobs: int = 1) -> None:
        self.waiting, self.count, self.jobs = dict(pieces), len(pieces), jobs
        self.running: dict[str, _Running] = {}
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
        """Follows the piece called `name`, which this process does."""
        self.begin(name, title)
        with progress.watched_by(functools.partial(self.advance, name)):
            yield
        self.end(name)

    def begin(self, name: str, title: str) -> None:
        """Starts a piece's clock. One that was not expected counts for nothing."""
        if piece := self.waiting.pop(name, None):
            title = f"{self.count - len(self.waiting)}/{self.count} {title}"
            self.running[name] = _Running(piece, title, time.monotonic(), [])
            self._show()

    def advance(self, name: str, share: float) -> None:
        """Notes that `share` of a piece is done."""
        if name not in self.running:
            return
        piece, _, began, marks = self.running[name]
        marks[1:] = [(time.monotonic(), share)]
        (first, first_share), (now, _) = marks[0], marks[-1]
        if now - first >= _SECONDS_TO_TELL and share > first_share:
            whole = (now - first) / (share - first_share)
            self.seconds_per_work[piece.row] = (first - began + whole) / piece.work
        self._show()

    def end(self, name: str) -> None:
        """Learns a row's pace from a piece that has ended."""
        if name not in self.running:
            return
        piece, _, began, marks = self.running.pop(name)
        # A run says little if it was resumed late, or if another process had just finished it.
        seconds = time.monotonic() - began
        if (marks[0][1] <= 0.5) if marks else (seconds > 1):
            self.seconds_per_work[piece.row] = seconds / piece.work
        if self.bar.disable and self.waiting and (left := self.seconds_left()) is not None:
            progress.say(f"The experiment has {self._times(left)}.")

    def seconds_left(self) -> float | None:
        """For the running and waiting pieces; None until something has been timed."""
        if not (rates := self.seconds_per_work):
            return None
        usual = statistics.median(rates.values())
        left = [(piece, 1.0) for piece in self.waiting.values()]
        left += [(x.piece, 1 - x.marks[-1][1] if x.marks else 1) for x in self.running.values()]
        each = [share * piece.work * rates.get(piece.row, usual) for piece, share in left]
        return max([sum(each) / self.jobs, *each])

    def close(self) -> None:
        """Clears the bar."""
        self.bar.close()

    def _show(self) -> None:
        if self.bar.disable:
            return
        left, spent = self.seconds_left(), time.monotonic() - self.started
        times = "timing" if left is None else self._times(left)
        title = [*self.running.values()][-1].title
        self.bar.set_description_str(f"{times}; {title}", refresh=False)
        self.bar.n = 0 if left is None else spent / (spent + left)
        if time.monotonic() - self.drawn > 0.2:
            self.drawn = time.monotonic()
            self.bar.refresh()

    def _times(self, left: float) -> str:
        total = time.monotonic() - self.started + left
        return f"{tqdm.format_interval(left)} left of about {tqdm.format_interval(total)}"
