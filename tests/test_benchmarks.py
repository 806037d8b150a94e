"""The benchmarks' scripts, at a size that a CPU can try."""

import json
import os
import subprocess
import sys
import time

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow

BENCHMARKS = ROOT / "benchmarks"


def test_the_accelerator_benchmark_runs_small_and_resumes(tmp_path):
    def benchmark(*words):
        command = [sys.executable, BENCHMARKS / "accelerator.py", f"--out={tmp_path}", *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=1500)

    assert "finds no accelerator" in benchmark().stderr
    first = benchmark("--small", "agreement/fast", "profile/fast", "repeat")
    assert first.returncode == 0, first.stderr
    second = benchmark("--small", "agreement/fast", "speed/fast-augmix", "speed/dispatch")
    assert second.returncode == 0 and "agreement/fast ..." not in second.stderr, second.stderr
    stages = json.loads((tmp_path / "accelerator.json").read_bytes())["stages"]
    assert 0 < stages["agreement/fast"]["result"]["float32 gradients"] < 1e-3
    assert stages["speed/fast-augmix"]["result"]["contenders"]["camix"]["seconds"] > 0
    assert 0.5 < sum(stages["profile/fast"]["result"].values()) <= 1 + 1e-9
    assert stages["speed/dispatch"]["result"]["contenders"]["one step a dispatch"]["seconds"] > 0
    assert stages["repeat"]["result"] == 0
    page = (tmp_path / "accelerator.md").read_text(encoding="utf-8")
    assert page.strip() == second.stdout.strip() and "are identical" in page


def test_a_stage_that_fails_or_overruns_is_noted():
    from functools import partial

    from accelerator import within_its_time

    *_, late = within_its_time(partial(time.sleep, 600), 1)
    assert late == {"failure": "Over 1 s."}
    *_, failed = within_its_time(partial(map, int, "12x"), 200)
    assert failed["result"] == 2 and "ValueError" in failed["failure"]
    *_, overrun = within_its_time(partial(map, os.system, ["true", "sleep 600"]), 10)
    assert overrun == {"result": 0, "failure": "Over 10 s."}


def test_a_peer_that_fails_costs_only_its_own_row(monkeypatch, tmp_path):
    (tmp_path / "idle.py").write_text(
        "def work(): return lambda: sum(range(1000))\ndef peak_device_bytes(): return 0\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import run
    from cases import Case, Contender

    contenders = [Contender(name, f"idle.{name}") for name in ("work", "missing")]
    first, *_, measured = run.measure(Case("", "", contenders), {}, rounds=2)
    assert first["contenders"]["work"]["seconds"] > 0
    assert measured["contenders"]["work"]["seconds"] > 0
    assert "| missing | Failed" in run.speed_table({"case": measured})
