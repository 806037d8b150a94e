"""Tells people how a run is going, on stderr."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

from camix.runtime import hosts

SECONDS_BETWEEN_LINES = 10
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
    """Meanwhile, work tells `watcher` what share of it is done, and draws no bar of its own."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


def tell_watcher(share: float) -> None:
    """Passes on that `share`, from 0 to 1, of the present piece of work is done."""
    for watcher in _watchers[-1:]:
        watcher(share)


class Progress:
    """A bar on a terminal; elsewhere a plain line now and then. Both give rate and time left."""

    def __init__(self, epochs: int, steps_per_epoch: int, epochs_done: int) -> None:
        self.epochs, self.steps_per_epoch = epochs, steps_per_epoch
        self.first = self.done = epochs_done * steps_per_epoch
        self.total = epochs * steps_per_epoch
        self.started = self.last_line = time.monotonic()
        self.is_compiled, self.note = False, ""
        shown = shows_bars() and not _watchers
        self.bar = tqdm(
            total=self.total, initial=self.done, unit="step", leave=False, disable=not shown
        )

    def advance(self, steps: int) -> None:
        """Counts finished steps."""
        self.done += steps
        self.bar.update(steps)
        tell_watcher(self.done / self.total)
        if not self.is_compiled and self.done < self.total:  # Compiling says nothing of the rate.
            self.is_compiled, self.first = True, self.done
            self.started = self.last_line = time.monotonic()
        elif time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self._print_line()

    def end_epoch(self, epoch: int, note: str) -> None:
        """Shows `note`, on how the epoch went, from now on."""
        self.note = note
        self.bar.set_description(f"epoch {epoch}/{self.epochs}", refresh=False)
        self.bar.set_postfix_str(note, refresh=False)
        if self.done == self.total:
            self._print_line()

    def close(self) -> None:
        """Clears the bar."""
        self.bar.close()

    def _print_line(self) -> None:
        self.last_line = time.monotonic()
        if self.bar.disable:
            rate = (self.done - self.first) / (self.last_line - self.started)
            left = tqdm.format_interval((self.total - self.done) / rate)
            epoch = f"epoch {self.done / self.steps_per_epoch:.1f}/{self.epochs}"
            say(", ".join(filter(None, [epoch, f"{rate:.3g} steps/s", f"{left} left", self.note])))
