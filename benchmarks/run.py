"""Times camix and PyTorch on the same work: python benchmarks/run.py [CASE ...]

Each contender has a process of its own. They take turns, an epoch at a time, so that a noisy
machine slows all of them alike. It uses a GPU if JAX and PyTorch find one.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

from cases import ACCELERATOR_CASES, CPU_CASES, Case, Contender

PEER_SECONDS = 240  # For a peer's start and first epoch, which compiles.


class Timing(NamedTuple):
    first: float
    rounds: list[float]
    peak_bytes: int


def serve(contender: Contender, pipe: Connection) -> None:
    """In a child process: prepares the work, then does it each time that it is asked."""
    module, _, function = contender.maker.partition(".")
    side = importlib.import_module(module)
    work = getattr(side, function)(*contender.arguments)
    while pipe.recv():
        started = time.perf_counter()
        work()
        pipe.send(time.perf_counter() - started)
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    pipe.send(side.peak_device_bytes() or on_host)


def race(contenders: list[Contender], rounds: int) -> dict[str, Timing]:
    """The timings by name. A peer that cannot get through its first epoch is left out."""
    context = multiprocessing.get_context("spawn")
    pipes: dict[str, Any] = {}
    processes, firsts = [], {}

    def ask(pipe: Any, more: bool = True) -> Any:
        pipe.send(more)
        return pipe.recv()

    for contender in contenders:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(contender, theirs)))
        processes[-1].start()
        theirs.close()  # So that a child's death is an error here, and not a wait.
        try:
            ours.send(True)
            if not ours.poll(PEER_SECONDS if pipes else None):
                raise TimeoutError
            firsts[contender.name] = ours.recv()
        except (EOFError, OSError):
            if not pipes:
                raise
            processes[-1].kill()
            continue
        pipes[contender.name] = ours
        ask(ours)  # Allocators and caches settle in the second pass.
    times = [{name: ask(pipe) for name, pipe in pipes.items()} for _ in range(rounds)]
    peaks = {name: ask(pipe, more=False) for name, pipe in pipes.items()}
    for process in processes:
        process.join()
    return {name: Timing(firsts[name], [x[name] for x in times], peaks[name]) for name in pipes}


def in_child(maker: str, *arguments: Any) -> Any:
    """Calls a function in a process of its own, so that this one never holds a device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call, maker, arguments).result()


@contextlib.contextmanager
def cold_caches() -> Iterator[None]:
    """Meanwhile, new processes compile everything anew."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"JAX_ENABLE_COMPILATION_CACHE": "false", "TORCHINDUCTOR_CACHE_DIR": folder}
        with mock.patch.dict(os.environ, settings):
            yield


def call(maker: str, arguments: tuple[Any, ...]) -> Any:
    """Calls MODULE.FUNCTION."""
    module, _, function = maker.partition(".")
    return getattr(importlib.import_module(module), function)(*arguments)


def measure(case: Case, matmul_rate: dict[str, float], rounds: int | None) -> dict[str, Any]:
    """How closely the contenders agree, and each one's figures."""
    agreement = in_child("agreement.compare", *case.shared_work) if case.shared_work else None
    with cold_caches():
        timings = race(case.contenders, rounds or case.rounds)
    rows: dict[str, Any] = dict.fromkeys(each.name for each in case.contenders)
    firsts = timings[case.contenders[0].name].rounds
    for name, timing in timings.items():
        median = statistics.median(timing.rounds)
        ratios = [own / first for own, first in zip(timing.rounds, firsts, strict=True)]
        rows[name] = {
            "seconds": median,
            "ratio_quartiles": statistics.quantiles(ratios, method="inclusive"),
            "compile_seconds": max(timing.first - median, 0),
            "peak_bytes": timing.peak_bytes,
            "of_matmul": agreement and agreement.flops / median / matmul_rate[agreement.dtype],
        }
    return {"agreement": agreement and agreement._asdict(), "contenders": rows}


def speed_table(measured: dict[str, dict[str, Any]]) -> str:
    """The results of `measure` for these cases."""

    def cells(own: dict[str, Any] | None, is_first: bool) -> list[str]:
        if not own:
            return [f"Failed, or took over {PEER_SECONDS} s to start", *[""] * 4]
        return [
            f"{own['seconds']:.3g}",
            "" if is_first else "{1:.2f} ({0:.2f} to {2:.2f})".format(*own["ratio_quartiles"]),
            f"{own['compile_seconds']:.0f}",
            f"{own['peak_bytes'] / 1e6:,.0f}",
            f"{own['of_matmul']:.0%}" if own["of_matmul"] else "",
        ]

    rows = [
        ["" if index else f"`{name}`", contender, *cells(own, is_first=not index)]
        for name, case in measured.items()
        for index, (contender, own) in enumerate(case["contenders"].items())
    ]
    ratio = "÷ first row (quartiles)"
    return table(["Case", "Contender", "Seconds", ratio, "Compile s", "Peak MB", "Of matmul"], rows)


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def describe(machine: dict[str, Any]) -> str:
    rates = (f"{d} matmul {r / 1e9:,.0f} GFLOP/s" for d, r in machine["matmul_rate"].items())
    return "; ".join([machine["description"], *rates])


def main() -> None:
    cases = CPU_CASES | ACCELERATOR_CASES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--rounds", type=int, help="timed epochs for each contender, two or more")
    args = parser.parse_args()
    if set(args.cases) - set(cases) or (args.rounds or 2) < 2:
        parser.error(f"choose cases from {', '.join(cases)}, and two rounds or more")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share the card.
    machine = in_child("machine.describe")
    if not machine["has_peer"]:
        parser.error(f"PyTorch is missing, or cannot use JAX's {machine['backend']}")
    print(describe(machine))
    for name in args.cases or (CPU_CASES if machine["backend"] == "cpu" else cases):
        print(f"\n{name}: {cases[name].title}. Target: {cases[name].target}.", flush=True)
        measured = measure(cases[name], machine["matmul_rate"], args.rounds)
        if errors := measured["agreement"]:
            print("Logits agree within {logits:.0e}, gradients {gradients:.0e}.".format(**errors))
        print(speed_table({name: measured}), flush=True)


if __name__ == "__main__":
    main()
