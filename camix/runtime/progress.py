"""Tells people how a run is going, on stderr."""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tqdm import tqdm

from camix.runtime import hosts

SECONDS_BETWEEN_LINES = 10
_SECONDS_TO_TELL = 2  # Of steps, after the first has compiled.
_watchers: list[Callable[[float], None]] = []
_prefix = ""


def say(message: str, end: str = "\n") -> None:
    """A line on stderr, from the first host only. A watcher's bar takes its place on a terminal."""
    if hosts.is_writer() and not (_watchers and sys.stderr.isatty()):
        # A file's name need not be UTF-8, and a notebook's stderr may insist on it.
        text = (_prefix + message).encode(errors="backslashreplace").decode()
        tqdm.write(text + end, file=sys.stderr, end="")  # In one piece, beside other jobs' lines.


def begin_lines_with(prefix: str) -> None:
    """Marks this process's lines, where several write to one log."""
    global _prefix
    _prefix = prefix


def shows_bars() -> bool:
    """Whether someone is watching this process on a terminal."""
    return sys.stderr.isatty() and hosts.is_writer()


@contextlib.contextmanager
def watched_by(watcher: Callable[[float], None]) -> Iterator[None]:
    """Meanwhile, work tells `watcher` what fraction of it is done, and draws no bar of its own."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


def tell_watcher(done: float) -> None:
    """Passes on which fraction, from 0 to 1, of the present piece of work is `done`."""
    for watcher in _watchers[-1:]:
        watcher(done)


class Progress:
    """One run's steps. They go to a watcher, or else to a `Display` of its own; and into lines."""

    def __init__(self, epochs: int, steps_per_epoch: int, epochs_done: int) -> None:
        self.epochs, self.steps_per_epoch = epochs, steps_per_epoch
        self.first = self.done = epochs_done * steps_per_epoch
        self.total = epochs * steps_per_epoch
        self.started = self.last_line = time.monotonic()
        self.is_compiled, self.note = False, ""
        self.display = Display({} if _watchers else {"run": Piece("run", 1)})
        self.display.begin("run", "compiling")

    def advance(self, steps: int) -> None:
        """Counts finished steps."""
        self.done += steps
        epoch = f"epoch {self.done / self.steps_per_epoch:.1f}/{self.epochs}"
        self.display.advance("run", self.done / self.total, f"{epoch}, {self.note}".strip(", "))
        tell_watcher(self.done / self.total)
        if not self.is_compiled and self.done < self.total:  # Compiling says nothing of the rate.
            self.is_compiled, self.first = True, self.done
            self.started = self.last_line = time.monotonic()
        elif time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self._print_line()

    def end_epoch(self, note: str) -> None:
        """Shows `note`, on how the epoch went, from now on."""
        self.note = note
        if self.done == self.total:
            self._print_line()

    def close(self) -> None:
        """Clears the bar."""
        self.display.close()

    def _print_line(self) -> None:
        self.last_line = time.monotonic()
        if self.display.bar.disable:
            rate = (self.done - self.first) / (self.last_line - self.started)
            left = tqdm.format_interval((self.total - self.done) / rate)
            epoch = f"epoch {self.done / self.steps_per_epoch:.1f}/{self.epochs}"
            say(", ".join(filter(None, [epoch, f"{rate:.3g} steps/s", f"{left} left", self.note])))


class Piece(NamedTuple):
    """A run, or a pass over corruptions. Pieces of one `row` do their `work` equally fast."""

    row: str
    work: float


class _Running(NamedTuple):
    piece: Piece
    title: str
    began: float
    readings: list[tuple[float, float]]  # The time and the fraction done: first and latest.


class Display:
    """The time left of some pieces of work: a bar on a terminal, or else a line after each."""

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
            disable=not (pieces and shows_bars()),
        )

    @contextlib.contextmanager
    def doing(self, name: str, title: str) -> Iterator[None]:
        """Follows the piece called `name`, which this process does."""
        self.begin(name, title)
        with watched_by(functools.partial(self.advance, name)):
            yield
        self.end(name)

    def begin(self, name: str, title: str) -> None:
        """Starts a piece's clock. One that was not expected counts for nothing."""
        if piece := self.waiting.pop(name, None):
            title = f"{self.count - len(self.waiting)}/{self.count} {title}"
            self.running[name] = _Running(piece, title, time.monotonic(), [])
            self._show()

    def advance(self, name: str, done: float, title: str = "") -> None:
        """Notes which fraction of a piece is `done`, and any new `title`."""
        if name not in self.running:
            return
        self.running[name] = self.running[name]._replace(title=title or self.running[name].title)
        piece, _, began, readings = self.running[name]
        readings[1:] = [(time.monotonic(), done)]
        (first, first_done), (now, _) = readings[0], readings[-1]
        if now - first >= _SECONDS_TO_TELL and done > first_done:
            whole = (now - first) / (done - first_done)
            self.seconds_per_work[piece.row] = (first - began + whole) / piece.work
        self._show()

    def end(self, name: str) -> None:
        """Learns a row's pace from a piece that has ended."""
        if name not in self.running:
            return
        piece, _, began, readings = self.running.pop(name)
        # A run says little if it was resumed late, or if another process had just finished it.
        seconds = time.monotonic() - began
        if (readings[0][1] <= 0.5) if readings else (seconds > 1):
            self.seconds_per_work[piece.row] = seconds / piece.work
        if self.bar.disable and self.waiting and (left := self.seconds_left()) is not None:
            say(f"The experiment has {self._times(left)}.")

    def seconds_left(self) -> float | None:
        """For the running and waiting pieces; None until something has been timed."""
        if not (rates := self.seconds_per_work):
            return None
        usual = statistics.median(rates.values())
        left = [(piece, 1.0) for piece in self.waiting.values()]
        for piece, _, _, readings in self.running.values():
            left.append((piece, 1 - readings[-1][1] if readings else 1))
        each = [rest * piece.work * rates.get(piece.row, usual) for piece, rest in left]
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
