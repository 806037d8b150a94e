"""The stages of `accelerator.py` that are whole commands, each in a process of its own."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


def flags(settings: dict[str, Any]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in settings.items()]


def device_tests() -> str:
    """The last line of `pytest -m accelerator`."""
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "accelerator",
        "tests/runtime/test_device.py",
    ]
    done = subprocess.run(words, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError((done.stdout + done.stderr)[-2000:])
    return done.stdout.strip().splitlines()[-1]


def airbench(out: Path, more: list[str]) -> Iterator[dict[str, Any]]:
    """The rows of `camix reproduce airbench`, and its time from start to exit."""
    seconds = {}
    with tempfile.TemporaryDirectory() as cache:
        for how in ("with nothing compiled", "from the compilation cache"):
            started = time.monotonic()
            _camix("reproduce", "airbench", "--rerun", f"--workdir={out}", *more, cache=cache)
            seconds[how] = time.monotonic() - started
            yield {"runs": _rows(out / "airbench"), "seconds": seconds}


def repeat(out: Path, more: list[str]) -> float:
    """The largest difference between the test logits of one seed's two runs, compiled apart."""
    logits = []
    for folder in (out / "repeat/first", out / "repeat/second"):
        with tempfile.TemporaryDirectory() as cache:
            _camix("train", "--config=cifar10_fast", f"--workdir={folder}", *more, cache=cache)
        logits.append(np.load(folder / "predictions/test.npz")["logits"])
    return float(np.abs(logits[0] - logits[1]).max())


def paper(out: Path, more: list[str]) -> list[dict[str, str]]:
    """The rows of `camix reproduce paper`. Its runs resume."""
    _camix("reproduce", "paper", f"--workdir={out}", *more)
    return _rows(out / "paper")


def _camix(*words: str, cache: str = "") -> None:
    own = {"JAX_COMPILATION_CACHE_DIR": cache} if cache else {}
    command = [sys.executable, "-m", "camix", *words]
    subprocess.run(command, env=os.environ | own, stdout=sys.stderr, check=True)


def _rows(report: Path) -> list[dict[str, str]]:
    with (report / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
