"""The rules of docs/architecture.md."""

import ast
import graphlib
import inspect
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

import camix

PACKAGE = Path(camix.__file__).parent
# Each may import only those before it.
ORDER = """errors files outputs plugins metrics models augment losses optim posthoc runtime data
    trained posterior training trainer evaluation adaptation scoring runs report sweep cli
    __main__""".split()  # noqa: SIM905


def imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources():
    for file in sorted(PACKAGE.rglob("*.py")):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if part not in ("__init__", "configs", "experiments"):
            yield part, file


def test_imports_run_one_way():
    upward = [
        f"{file}: {name}"
        for part, file in sources()
        for name in imports(file)
        if name.startswith("camix.") and ORDER.index(name.split(".")[1]) > ORDER.index(part)
    ]
    assert upward == []


def test_no_files_import_each_other_in_a_ring():
    """A package's `__init__.py` only gathers its names."""
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file
        for _, file in sources()
    }
    needs = {
        module: {x for name in imports(file) for x in (name, name.rpartition(".")[0]) if x in files}
        for module, file in files.items()
    }
    assert "camix.sweep.trials" in needs["camix.sweep.runner"]
    graphlib.TopologicalSorter(needs).prepare()


def test_the_config_goes_no_further_down_than_runs():
    users = {part for part, file in sources() if any("ml_collections" in x for x in imports(file))}
    assert "runs" in users and users <= {"runs", "sweep"}


def test_no_shared_code_asks_which_kind_it_has():
    asking = re.compile(r"""(==|!=| in) \(?["'](single|batch|dropout|deep|mlp|forest)["']""")
    files = [file.name for _, file in sources() if asking.search(file.read_text())]
    assert files == [] and asking.search('if kind == "deep":')


@pytest.mark.parametrize(
    "home",
    ["", "augment", "losses", "metrics", "models", "optim", "posterior", "posthoc", "report"],
)
def test_public_names_are_documented(home):
    module = getattr(camix, home) if home else camix
    manual = (Path(__file__).parents[1] / "docs/api.md").read_text()
    for name in module.__all__:
        value = getattr(module, name)
        methods = [x for key, x in vars(value).items() if inspect.isfunction(x) and key[0] != "_"]
        assert all(each.__doc__ for each in [value, *methods * inspect.isclass(value)]), name
        assert re.search(rf"[`.]{name}[`(]", manual), name
        if inspect.isfunction(value) and home:
            assert re.search(r"`[^`]*\[|shape", value.__doc__), f"{name} gives no shapes"


@pytest.mark.slow
def test_importing_changes_no_setting_and_loads_nothing_heavy():
    program = (
        "import os, sys, jax; before = dict(jax.config.values), dict(os.environ)\n"
        "import camix; camix.ece, camix.train, camix.load, camix.Experiment\n"
        "assert not {'tensorflow', 'ray', 'matplotlib', 'pandas'} & set(sys.modules)\n"
        "assert all(jax.config.values[k] == v for k, v in before[0].items())\n"
        "assert dict(os.environ) == before[1]"
    )
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_the_commands_imports_leave_the_allocator_one_arena():
    """With a second, made by a library's thread, each step faults its scratch memory in anew."""
    program = (
        "import ctypes, camix.cli.runs, camix.tools.predict.predict_command\n"
        "import camix.cli.experiments\n"
        "ctypes.CDLL(None).malloc_stats()"
    )
    stats = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert "Arena 0" in stats.stderr and "Arena 1" not in stats.stderr
