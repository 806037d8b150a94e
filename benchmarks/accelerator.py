"""Measures camix on one accelerator: python benchmarks/accelerator.py

In order: the tests that need a device, the step beside PyTorch's, the whole airbench command,
whether one seed repeats exactly, and the paper's table; then the device against the CPU, and
profiles. Each figure is saved at once, the first speed within five minutes, so the command can be
repeated to go on. The results are accelerator.json and, for the docs, accelerator.md.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import accelerator_report
import commands
import numpy as np
import run
from cases import ACCELERATOR_CASES, Case, against_pytorch, dispatches

SECONDS = {"tests": 120, "paper": 7200}  # For a stage. Any other has ten minutes.
_UNFINISHED = "It was interrupted."
Stage = Callable[[], Any]


def stages(out: Path, machine: dict[str, Any], is_small: bool) -> dict[str, Stage]:
    """Every stage by its name, in the order in which they run."""
    small = _small_size(out) if is_small else {}
    cases = {name: _sized(case, small, machine) for name, case in ACCELERATOR_CASES.items()}
    work = {name: case.contenders[0].arguments for name, case in cases.items()}
    rates, rounds = machine["matmul_rate"], 2 if is_small else 5
    fast, wide = (commands.flags(small.get(name, {})) for name in ("cifar10_fast", "cifar10"))
    found: dict[str, Stage] = {"tests": commands.device_tests}
    for name, case in cases.items():
        found[f"speed/{name}"] = functools.partial(run.measure, case, rates, rounds, together=True)
    found["airbench"] = functools.partial(commands.airbench, out, fast)
    found["repeat"] = functools.partial(commands.repeat, out, fast)
    found["paper"] = functools.partial(commands.paper, out, [*wide, *["--seeds=1"] * is_small])
    networks = [name for name, case in ACCELERATOR_CASES.items() if case.shared_work]
    for name in (name for name in networks if "augmix" not in name):
        found[f"agreement/{name}"] = functools.partial(
            run.call, "inspection.against_the_cpu", work[name]
        )
    for name in networks:
        found[f"profile/{name}"] = functools.partial(run.call, "inspection.profile", work[name])
    return found


def _small_size(out: Path) -> dict[str, dict[str, Any]]:
    """Each config's overrides for a trial of this script: tiny models, on noise."""
    generator, file = np.random.default_rng(0), out / "noise.npz"
    images = generator.integers(0, 256, (200, 16, 16, 3), np.uint8)
    np.savez(file, x=images, y=np.arange(len(images)) % 2)
    common = {"data.name": str(file), "data.train_limit": 32, "ensemble.size": 2}
    common |= {
        "data.corruption_limit": 8,
        "train.batch_size": 16,
        "train.epochs": 2,
        "train.dtype": "float32",
    }
    return {
        "cifar10_fast": common | {"model.depth": 1, "model.width": 16},
        "cifar10": common | {"model.depth": 10, "model.width": 1},
    }


def _sized(case: Case, small: dict[str, dict[str, Any]], machine: dict[str, Any]) -> Case:
    config, overrides = case.contenders[0].arguments
    if not case.shared_work:  # It has no peer.
        return dispatches(config, config, overrides | small[config]) if small else case
    if small:
        case = against_pytorch(case.title, case.target, config, overrides | small[config])
    if not machine["has_peer"]:
        return case._replace(contenders=case.contenders[:1], shared_work=None)
    return case._replace(contenders=case.contenders[:2]) if small else case  # Nothing to compile.


def within_its_time(stage: Stage, seconds: float) -> Generator[dict[str, Any], None, None]:
    """The stage's outcome so far, from a process that ends with all its children.

    Each has a "result", a "failure" or both. A stage that yields keeps what it last yielded.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process: Any = context.Process(target=_do, args=(stage, theirs))
    process.start()
    theirs.close()
    deadline, outcome = time.monotonic() + seconds, {"failure": _UNFINISHED}
    try:
        while outcome.get("failure") == _UNFINISHED:
            yield outcome
            is_late = not ours.poll(max(deadline - time.monotonic(), 0))
            outcome |= {"failure": f"Over {seconds:.0f} s."} if is_late else ours.recv()
        yield {key: value for key, value in outcome.items() if value is not None}
    except EOFError:
        yield outcome | {"failure": "Its process died, perhaps for want of memory."}
    finally:
        process.kill()  # It may not have made its group yet.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _do(stage: Stage, pipe: Any) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            found = stage()
            for result in found if isinstance(found, Iterator) else [found]:
                pipe.send({"result": result})
            pipe.send({"failure": None})
    except Exception as error:
        traceback.print_exc()
        pipe.send({"failure": f"{type(error).__name__}: {error}"})


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _save(saved: dict[str, Any], file: Path) -> None:
    file.with_suffix(".partial").write_text(json.dumps(saved, indent=1))
    file.with_suffix(".partial").replace(file)
    file.with_suffix(".md").write_text(accelerator_report.markdown(saved), encoding="utf-8")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "stages", nargs="*", metavar="STAGE", help="such as speed, speed/fast or paper; default all"
    )
    add("--out", type=Path, default=Path("results/accelerator"), metavar="DIR")
    add("--small", action="store_true", help="tiny models on noise, to try the script on a CPU")
    add("--no-peer", action="store_true", help="time camix alone, where PyTorch cannot run")
    add("--seconds", type=float, help="for each stage; repeat the command to go on")
    args = parser.parse_args(argv)
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share the card.
    machine, file = run.in_child("machine.describe"), args.out / "accelerator.json"
    if machine["backend"] == "cpu" and not args.small:
        parser.error("JAX finds no accelerator. Install camix's [cuda] extra, or add --small")
    machine["has_peer"] &= not args.no_peer
    if not (machine["has_peer"] or args.no_peer or args.small):
        parser.error("PyTorch is missing or finds no GPU. Install its CUDA build, or add --no-peer")
    new = {"machine": machine, "small": args.small, "stages": {}}
    saved = json.loads(file.read_bytes()) if file.exists() else new
    is_same = all(saved["machine"][key] == machine[key] for key in ("description", "has_peer"))
    if not is_same or saved["small"] != args.small:
        parser.error(f"{file} is of another machine, peer or size. Give another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    every = stages(args.out.resolve(), saved["machine"], args.small)
    chosen = [x for x in every if not args.stages or {x, x.partition("/")[0]} & {*args.stages}]
    if {*args.stages} - {*every, *(name.partition("/")[0] for name in every)}:
        parser.error(f"choose stages from {', '.join(every)}")

    if not args.small:  # A slow download must not count against a stage's time.
        run.in_child("ours.fetch_cifar10")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    for name in chosen:
        earlier = saved["stages"].get(name, {"failure": _UNFINISHED, "seconds": 0})
        if "failure" in earlier:
            print(f"{name} ...", file=sys.stderr, flush=True)
            started = time.monotonic() - earlier["seconds"]  # Earlier attempts count too.
            kept = {key: earlier[key] for key in earlier.keys() & {"result"}}
            seconds = args.seconds or SECONDS.get(name, 600)
            with contextlib.closing(within_its_time(every[name], seconds)) as outcomes:
                for outcome in outcomes:
                    saved["stages"][name] = kept | outcome | {"seconds": time.monotonic() - started}
                    _save(saved, file)
    print(accelerator_report.markdown(saved))
    return int(any("failure" in saved["stages"][name] for name in chosen))


if __name__ == "__main__":
    sys.exit(main())
