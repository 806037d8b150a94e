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
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from cases import ACCELERATOR_CASES, CPU_CASES, Case, Contender, with_bfloat16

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
        seconds = time.perf_counter() - started
        pipe.send((seconds, side.peak_device_bytes() or peak_host_bytes()))


def peak_host_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def race(
    contenders: list[Contender], rounds: int, together: bool, settle: Callable[[], object]
) -> Iterator[dict[str, Timing]]:
    """The timings so far by name, whenever there are more: the last has all the rounds.

    Until the rounds begin, a contender's second pass stands in for them. A peer that cannot get
    through its first is left out. `together`, all compile side by side. `settle()` waits for any
    other work before the rounds.
    """
    context = multiprocessing.get_context("spawn")
    pipes: dict[str, Any] = {}
    processes, timings = [], {}

    def start(contender: Contender) -> tuple[str, Any, Any, float]:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(contender, theirs)))
        ours.send(True)
        processes[-1].start()
        theirs.close()  # So that a child's death is an error here, and not a wait.
        return contender.name, processes[-1], ours, time.monotonic() + PEER_SECONDS

    def ask(pipe: Any) -> tuple[float, int]:
        pipe.send(True)
        return pipe.recv()

    started = map(start, contenders)
    for name, process, pipe, deadline in list(started) if together else started:
        try:
            if not pipe.poll(max(deadline - time.monotonic(), 0) if pipes else None):
                raise TimeoutError
            first, _ = pipe.recv()
        except (EOFError, OSError):
            for each in [process] if pipes else processes:
                each.kill()
            if not pipes:
                raise
            continue
        pipes[name] = pipe
        second, peak = ask(pipe)  # Allocators and caches settle in this pass.
        timings[name] = Timing(first, [second], peak)
        yield timings
    settle()
    for number in range(rounds):
        for name, pipe in pipes.items():
            seconds, peak = ask(pipe)
            first, earlier, _ = timings[name]
            timings[name] = Timing(first, [*earlier[:number], seconds], peak)
        yield timings
    for pipe in pipes.values():
        pipe.send(False)
    for process in processes:
        process.join()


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


def measure(
    case: Case, matmul_rate: dict[str, float], rounds: int | None, together: bool = False
) -> Iterator[Any]:
    """How closely the contenders agree, and each one's figures so far, whenever there are more.

    `together`, the contenders and that comparison all compile side by side, for a host with cores
    to spare. Their times to compile then include any waits for each other.
    """
    with cold_caches(), ThreadPoolExecutor(1) as pool:
        work = case.shared_work
        compared = pool.submit(lambda: work and in_child("agreement.compare", *work))
        if not together:
            compared.result()
        for timings in race(case.contenders, rounds or case.rounds, together, compared.result):
            agreement = compared.result() if compared.done() else None
            rows: dict[str, Any] = dict.fromkeys(each.name for each in case.contenders)
            for name, timing in timings.items():
                median = statistics.median(timing.rounds)
                ratios = np.divide(timing.rounds, timings[case.contenders[0].name].rounds)
                rate = agreement and agreement.flops / median / matmul_rate[agreement.dtype]
                rows[name] = {
                    "seconds": median,
                    "ratio_quartiles": np.percentile(ratios, [25, 50, 75]).tolist(),
                    "compile_seconds": max(timing.first - median, 0),
                    "peak_bytes": timing.peak_bytes,
                    "of_matmul": rate,
                }
            yield {"agreement": agreement and agreement._asdict(), "contenders": rows}


def best_against_best(contenders: dict[str, Any]) -> float | None:
    """The fastest PyTorch's median time over that of the fastest camix, if both are there."""
    ours, theirs = (
        [x["seconds"] for name, x in contenders.items() if x and name.startswith(side)]
        for side in ("camix", "PyTorch")
    )
    return min(theirs) / min(ours) if ours and theirs else None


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
        case = with_bfloat16(cases[name]) if machine["cpu_has_bfloat16"] else cases[name]
        *_, measured = measure(case, machine["matmul_rate"], args.rounds)
        if errors := measured["agreement"]:
            print("Logits agree within {logits:.0e}, gradients {gradients:.0e}.".format(**errors))
        print(speed_table({name: measured}), flush=True)
        if ratio := best_against_best(measured["contenders"]):
            print(f"At each side's best, camix is {ratio:.2f} times as fast.", flush=True)


if __name__ == "__main__":
    main()
