"""Tells people how a run is going: on stderr, and in TensorBoard."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from tqdm import tqdm

from camix.runs.folder import is_remote
from camix.training import hosts

SECONDS_BETWEEN_LINES = 10


def say(message: str, end: str = "\n") -> None:
    """A line on stderr, from the first host only."""
    if hosts.is_writer():
        tqdm.write(message, file=sys.stderr, end=end)


class Progress:
    """A bar on a terminal; elsewhere a plain line now and then. Both give rate and time left."""

    def __init__(self, epochs: int, steps_per_epoch: int, epochs_done: int) -> None:
        self.epochs, self.steps_per_epoch = epochs, steps_per_epoch
        self.first = self.done = epochs_done * steps_per_epoch
        self.total = epochs * steps_per_epoch
        self.started = self.last_line = time.monotonic()
        self.note = ""
        shown = sys.stderr.isatty() and hosts.is_writer()
        self.bar = tqdm(
            total=self.total, initial=self.done, unit="step", leave=False, disable=not shown
        )

    def advance(self, steps: int) -> None:
        self.done += steps
        self.bar.update(steps)
        if time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self._print_line()

    def end_epoch(self, line: dict[str, Any]) -> None:
        validation = line["validation"]
        self.note = (
            f"loss {line['loss']:.3f}, validation accuracy {validation['accuracy']:.1%}, "
            f"ECE {validation['ece']:.1%}"
        )
        if "probability" in line["policy"]:
            self.note += f", mixing {np.mean(line['policy']['probability']):.0%}"
        self.bar.set_description(f"epoch {line['epoch']}/{self.epochs}", refresh=False)
        self.bar.set_postfix_str(self.note, refresh=False)
        if self.done == self.total:
            self._print_line()

    def close(self) -> None:
        self.bar.close()

    def _print_line(self) -> None:
        self.last_line = time.monotonic()
        if self.bar.disable:
            rate = (self.done - self.first) / (self.last_line - self.started)
            left = tqdm.format_interval((self.total - self.done) / rate)
            epoch = f"epoch {self.done / self.steps_per_epoch:.1f}/{self.epochs}"
            say(", ".join(filter(None, [epoch, f"{rate:.3g} steps/s", f"{left} left", self.note])))


@contextlib.contextmanager
def tensorboard(directory: epath.Path, first_epoch: int) -> Iterator[Callable[[dict], None]]:
    """Yields a function that logs an epoch's line. Events from `first_epoch` on are replaced."""
    from tensorboardX import SummaryWriter

    with tempfile.TemporaryDirectory() as staging:
        # tensorboardX has its own client for buckets; copying keeps to one path library.
        local = staging if is_remote(directory) else str(directory)

        def log(line: dict[str, Any]) -> None:
            scalars = {f"train/{key}": line[key] for key in ("loss", "learning_rate")}
            for group in ("validation", "policy"):
                scalars |= {f"{group}/{key}": np.mean(value) for key, value in line[group].items()}
            for name, value in scalars.items():
                writer.add_scalar(name, value, line["epoch"])
            writer.flush()
            upload()

        def upload() -> None:
            for file in Path(staging).iterdir():
                (directory / file.name).write_bytes(file.read_bytes())

        with SummaryWriter(
            local, purge_step=first_epoch, comet_config={"disabled": True}
        ) as writer:
            yield log
        upload()
