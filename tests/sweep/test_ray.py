"""A real Ray, always inside a network namespace that has only loopback."""

import contextlib
import csv
import importlib.util
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import COMMAND, TINY_FLAGS, saved_logits

from camix.sweep import ray

CAMIX = shlex.join(COMMAND)
RAY = shlex.join([sys.executable, "-m", "ray.scripts.scripts"])
# Mixup, in a worker that dies the first time that it finds a checkpoint.
DYING_POLICY = """
import os, pathlib, signal, time
import camix

def dying(alpha):
    here = pathlib.Path(__file__).parent

    def update(table, probs, labels):
        if not (here / "died").exists():
            time.sleep(1)
            if list(here.glob("ray/runs/*dying*/checkpoints/[0-9]")):
                (here / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return table

    return camix.augment.Policy(camix.augment.mixup(alpha).init, update)
"""


@pytest.fixture
def isolated(tmp_path):
    """Runs a shell script with no network and a scratch home, and ends what it leaves running."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    if subprocess.run("unshare -n ip link set lo up", shell=True, capture_output=True).returncode:
        pytest.skip("this machine refuses a network namespace, or lacks `ip`")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Short, for Ray's socket paths.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
        }

        def run(script):
            # Into files: Ray's daemons would hold a pipe open.
            script = f"ip link set lo up; exec >stdout 2>stderr\n{script}"
            command = ["unshare", "-n", "bash", "-c", script]
            status = subprocess.call(command, env=environment, cwd=tmp_path, timeout=1200)
            out, err = ((tmp_path / name).read_text() for name in ("stdout", "stderr"))
            return subprocess.CompletedProcess(command, status, out, err)

        def processes():
            return [p for p in psutil.process_iter(["environ"]) if _is_of(p, home)]

        run.processes = processes
        yield run
        for process in processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _is_of(process, home):
    return (process.info["environ"] or {}).get("RAY_TMPDIR") == home


@pytest.mark.slow
def test_a_cluster_retries_a_killed_trial_to_the_same_numbers(isolated, tmp_path, cli):
    (tmp_path / "policy.py").write_text(DYING_POLICY)
    sweep = [
        "sweep",
        *TINY_FLAGS,
        "--config.train.epochs=6",
        "--grid",
        f"mixing.method={tmp_path}/policy.py:dying",
    ]
    on_ray = f"{CAMIX} {shlex.join(sweep)} --workdir=ray --ray=127.0.0.1:6379"
    result = isolated(
        f"""
        export RAY_AUTH_TOKEN={secrets.token_hex(32)}
        {RAY} start --head --node-ip-address=127.0.0.1 --port=6379 --num-cpus=0 \
            --include-dashboard=false >&2
        {RAY} start --address=127.0.0.1:6379 --node-ip-address=127.0.0.1 --num-cpus=1 >&2
        {on_ray} --cpus-per-trial=64; echo "too large: $?"
        {on_ray} && cp -r ray/runs first && rm died && {on_ray} --rerun --retries=0
        echo "killed rerun: $?"; diff -r --exclude=.rerun first ray/runs && echo "old run is whole"
        {on_ray}
        """
    )
    assert result.returncode == 0, result.stderr
    assert "too large: 2" in result.stdout and "asks for 64 CPUs" in result.stderr
    assert "killed rerun: 1" in result.stdout and "old run is whole" in result.stdout
    assert not list(tmp_path.glob("ray/runs/*/.rerun"))
    assert (tmp_path / "died").exists() and "Resuming after epoch" in result.stderr
    cli(*sweep, f"--workdir={tmp_path}/plain")
    runs = sorted(path.name for path in (tmp_path / "plain/runs").iterdir())
    assert (
        runs == sorted(path.name for path in (tmp_path / "ray/runs").iterdir()) and len(runs) == 1
    )
    for name in runs:
        np.testing.assert_array_equal(
            saved_logits(tmp_path / "ray/runs" / name), saved_logits(tmp_path / "plain/runs" / name)
        )


@pytest.mark.slow
def test_a_local_ray_listens_on_loopback_only_and_stops(isolated, tmp_path):
    """The experiment is tuned, so it starts one Ray for that and another for its seeds."""
    (tmp_path / "forest.py").write_text(
        "import camix\n"
        "rows = [{'model.name': 'forest', 'tune': {'forest.depth': [3, 5]}}]\n"
        "EXPERIMENT = camix.Experiment('F', rows, settings={'data.holdout': 0.1}, seeds=2,"
        " most_trials=2)"
    )
    result = isolated(
        f"""
        (while sleep 0.5; do ss -ltnH >> sockets; done) &
        trap "kill $!; sleep 1" EXIT
        {CAMIX} reproduce forest.py --ray=local
        """
    )
    assert result.returncode == 0, result.stderr
    assert [
        row["status"] for row in csv.DictReader((tmp_path / "results/forest/results.csv").open())
    ] == ["finished"] * 2
    addresses = {
        line.split()[3].rpartition(":")[0]
        for line in (tmp_path / "sockets").read_text().splitlines()
    }
    assert addresses and all(
        "127.0.0.1" in address or address == "[::1]" for address in addresses
    ), addresses
    assert not isolated.processes()


@pytest.mark.slow
def test_an_address_where_no_ray_answers(isolated):
    result = isolated(f"{CAMIX} reproduce forest --config=digits --ray=127.0.0.1:6379")
    assert result.returncode == 2 and "No Ray answers at 127.0.0.1:6379" in result.stderr


def test_a_missing_extra(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "[ray] extra" in cli(
        "reproduce", "forest", "--ray=local", f"--workdir={tmp_path}", status=2
    )


@pytest.mark.slow  # It needs the extra [ray].
@pytest.mark.parametrize(
    ("node", "gpus", "tpus", "expected"),
    [
        ({"TPU": 4}, None, None, {"GPU": 0, "TPU": 4}),
        ({"TPU": 4}, None, 1, {"GPU": 0, "TPU": 1}),
        ({"GPU": 8}, None, None, {"GPU": 1}),
        ({"GPU": 8}, 0, None, {"GPU": 0}),
    ],
)
def test_what_a_trial_asks_for(node, gpus, tpus, expected):
    options = ray.RayOptions("local", 1, gpus, 0, tpus)
    resources = ray.trial_resources([{"CPU": 2}, {"CPU": 2} | node], options)
    assert resources == {"CPU": 1} | expected
    assert ("JAX_PLATFORMS" in ray.trial_environment(resources)) == (gpus == 0)
