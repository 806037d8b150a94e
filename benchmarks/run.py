"""Times camix and PyTorch on the same work: python benchmarks/run.py [CASE ...]

Each contender has a process of its own. They take turns, an epoch at a time, so that a noisy
machine slows all of them alike. It uses a GPU if JAX and PyTorch find one.
"""

import argparse
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from cases import ACCELERATOR_CASES, CPU_CASES, Case, Contender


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


def race(contenders: list[Contender], rounds: int) -> list[Timing]:
    context = multiprocessing.get_context("spawn")
    pipes, processes, firsts = [], [], []

    def ask(pipe: Any, more: bool = True) -> Any:
        pipe.send(more)
        return pipe.recv()

    for contender in contenders:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(contender, theirs)))
        processes[-1].start()
        theirs.close()  # So that a child's death is an error here, and not a wait.
        pipes.append(ours)
        firsts.append(ask(ours))
        ask(ours)  # Allocators and caches settle in the second pass.
    times = [[ask(pipe) for pipe in pipes] for _ in range(rounds)]
    peaks = [ask(pipe, more=False) for pipe in pipes]
    for process in processes:
        process.join()
    return [Timing(firsts[i], [each[i] for each in times], peaks[i]) for i in range(len(pipes))]


def in_child(maker: str, *arguments: Any) -> Any:
    """Calls a function in a process of its own, so that this one never holds a device."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_call, (maker, arguments))


def _call(maker: str, arguments: tuple[Any, ...]) -> Any:
    module, _, function = maker.partition(".")
    return getattr(importlib.import_module(module), function)(*arguments)


def report(name: str, case: Case, matmul_rate: dict[str, float], rounds: int | None) -> None:
    print(f"\n{name}: {case.title}. Target: {case.target}.")
    flops = None
    if case.shared_work:
        logits, gradients, flops, dtype = in_child("agreement.compare", *case.shared_work)
        print(f"  Same weights: logits within {logits:.0e}, gradients within {gradients:.0e}.")
    timings = race(case.contenders, rounds or case.rounds)
    print(
        f"  {'':<22}{'median s':>9}{'÷ first row (quartiles)':>25}"
        f"{'compile s':>11}{'peak MB':>9}{'of matmul':>11}"
    )
    for contender, timing in zip(case.contenders, timings, strict=True):
        median = statistics.median(timing.rounds)
        ratios = [own / first for own, first in zip(timing.rounds, timings[0].rounds, strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        share = f"{flops / median / matmul_rate[dtype]:.0%}" if flops else ""
        print(
            f"  {contender.name:<22}{median:>9.3f}{f'{middle:.3f} ({low:.3f} to {high:.3f})':>25}"
            f"{max(timing.first - median, 0):>11.1f}{timing.peak_bytes / 1e6:>9.0f}{share:>11}",
            flush=True,
        )


def main() -> None:
    cases = CPU_CASES | ACCELERATOR_CASES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--rounds", type=int, help="timed epochs for each contender, two or more")
    args = parser.parse_args()
    if set(args.cases) - set(cases) or (args.rounds or 2) < 2:
        parser.error(f"choose cases from {', '.join(cases)}, and two rounds or more")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share the card.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Compile times are to be cold ones.
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        backend, machine, matmul_rate = in_child("agreement.describe_machine")
        print(
            machine,
            *(f"{d} matmul {r / 1e9:,.0f} GFLOP/s" for d, r in matmul_rate.items()),
            sep="; ",
        )
        for name in args.cases or (CPU_CASES if backend == "cpu" else cases):
            report(name, cases[name], matmul_rate, args.rounds)


if __name__ == "__main__":
    main()
