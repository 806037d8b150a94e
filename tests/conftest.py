"""Four CPU devices, a compilation cache for the session, and the fixtures that files share."""

import gc
import os
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
import threadpoolctl
from matplotlib.figure import Figure

import camix
from camix.cli import main
from camix.runs.journal import Checkpoints
from camix.runtime import backend
from camix.tool_table import has_tools

# Set once, in the first process, and inherited by pytest's workers and by commands.
if "CAMIX_TEST_SCRATCH" not in os.environ:
    _scratch = tempfile.TemporaryDirectory()
    os.environ["CAMIX_TEST_SCRATCH"] = _scratch.name
_home = Path(os.environ["CAMIX_TEST_SCRATCH"])
os.environ["CAMIX_DATA_DIR"] = str(_home / "data")
os.environ["XDG_STATE_HOME"] = str(_home / "state")
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_home / "compiled")
# The tests' models are tiny, so compiling takes longer than running.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # This halves it again. XLA aborts on a flag that it lacks.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# The tests' arrays are small too, so a library's further threads would only spin.
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
threadpoolctl.threadpool_limits(1)  # For those that are loaded already.
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_num_cpu_devices", 4)


def pytest_configure(config):
    """`-m accelerator` runs its tests on the host's GPU or TPU. All else is for the CPU."""
    if config.getoption("markexpr") != "accelerator":
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    else:
        del os.environ["XLA_FLAGS"]
    camix.configure()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A fork may delete camix/tools/. What then fails for the lack of it is skipped."""
    report = yield
    if report.failed and not has_tools() and re.search(r"camix[./]tools", report.longreprtext):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "needs camix/tools/")
    return report


pytest_make_collect_report = pytest_runtest_makereport


def pytest_collection_finish():
    """Tracing makes many small objects, and each collection of garbage would visit every import."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True)
def bounded_compiled_code():
    """Compiled programs hold memory maps, and a process that passes Linux's 65,530 crashes."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


_savefig = Figure.savefig


@pytest.fixture(scope="session", autouse=True)
def unrendered_figures():
    """Figures are built but not rendered, which would take longer than training their runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda self, file, **_: file.write(b"Not rendered."))
        yield


@pytest.fixture
def rendered_figures(monkeypatch):
    """Undoes that. Each kind of figure has a test that asks for this."""
    monkeypatch.setattr(Figure, "savefig", _savefig)


@pytest.fixture(scope="module")
def optimized_convolutions():
    """For files that run a convnet much: it takes longer to compile, and runs ten times as fast."""
    options = (*backend._FOR_CPU_CONVOLUTIONS, ("xla_backend_optimization_level", 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_FOR_CPU_CONVOLUTIONS", options)
        yield


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, checks its status, and returns stdout or stderr."""

    def run(*words, status=0):
        returned = main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert returned == status, err
        assert status != 2 or "Traceback" not in err
        return out if status == 0 else err

    return run


@pytest.fixture
def generator():
    """Random numbers that do not depend on which tests ran before."""
    return np.random.default_rng(0)


@pytest.fixture
def real_data():
    """The folder of real predictions, which the repository does not carry."""
    if not os.environ.get("CAMIX_TEST_PREDICTIONS"):
        pytest.skip("set CAMIX_TEST_PREDICTIONS to the folder described in CONTRIBUTING.md")
    return Path(os.environ["CAMIX_TEST_PREDICTIONS"])


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """Keeps features out of the user's cache."""
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("pooch.os_cache", lambda name: home / name)
    return home


@pytest.fixture
def save_every_epoch(monkeypatch):
    monkeypatch.setattr(Checkpoints, "is_due", lambda self: True)
