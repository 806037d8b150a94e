"""What a run writes as it goes: a line for each epoch, TensorBoard's events, and checkpoints."""

import json
import time
from typing import Any

import numpy as np
from etils import epath

from camix.errors import InputError
from camix.files import write_atomically
from camix.runs import events
from camix.runs.checkpoints import Checkpoints

EVENTS = "tensorboard/events.out.tfevents.*"


class Journal:
    """`metrics.jsonl` and `tensorboard/` in `directory`, and the run's checkpoints."""

    def __init__(self, directory: epath.Path, checkpoints: Checkpoints) -> None:
        self.directory, self.checkpoints = directory, checkpoints
        self._lines: list[str] = []
        self._events, self._events_file = b"", ""

    def history(self) -> list[dict[str, Any]]:
        """The line that each epoch logged."""
        path = self.directory / "metrics.jsonl"
        try:
            return [*map(json.loads, path.read_bytes().splitlines())] if path.exists() else []
        except ValueError as error:
            raise InputError(
                f"{path} is damaged ({error}). It is only a log; remove it."
            ) from error

    def go_back_to(self, epoch: int) -> None:
        """Forgets what was logged after `epoch`, from which the run goes on."""
        self._lines = [json.dumps(line) for line in self.history() if line["epoch"] <= epoch]
        self._events = events.beginning(step=epoch + 1)
        self._events_file = EVENTS.replace("*", f"{time.time():.6f}")

    def log(self, line: dict[str, Any]) -> None:
        """Logs an epoch's line, as docs/run-folders.md describes it."""
        scalars = {f"train/{key}": line[key] for key in ("loss", "learning_rate")}
        scalars |= {f"train/{key}": value for key, value in line.get("scalars", {}).items()}
        for group in ("validation", "policy"):
            scalars |= {f"{group}/{key}": np.mean(value) for key, value in line[group].items()}
        if not self._events:  # A learner that never resumes need not have called it.
            self.go_back_to(0)
        self._events += events.scalars(line["epoch"], scalars)
        self._lines.append(json.dumps(line))
        # Both are rewritten whole: a bucket cannot append, and a full disk leaves no half line.
        text = "\n".join([*self._lines, ""])
        write_atomically(self.directory / "metrics.jsonl", text.encode())
        write_atomically(self.directory / self._events_file, self._events)
