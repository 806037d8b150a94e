"""The rules of docs/architecture.md."""

import ast
import graphlib
import inspect
import pkgutil
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TINY_FLAGS

import camix
from camix import tool_table

PACKAGE = Path(camix.__file__).parent
# Each may import only those before it.
ORDER = """errors tool_table files plugins metrics models augment losses optim posthoc
    runtime data trained posterior training trainer runs report sweep cli tools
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
    assert "camix.runs.folder" in needs["camix.runs.run"]
    graphlib.TopologicalSorter(needs).prepare()


def test_the_core_names_each_tool_in_one_table():
    naming = {
        file.name
        for part, file in sources()
        if part != "tools" and '"camix.tools' in file.read_text()
    }
    assert naming == {"tool_table.py"}
    assert all(callable(pkgutil.resolve_name(name)) for name in tool_table.TOOLS.values())


def test_the_type_stub_has_the_public_names():
    assert {name.rpartition(".")[2] for name in imports(PACKAGE / "__init__.pyi")} == {
        *camix.__all__
    }


@pytest.mark.slow
def test_the_core_works_without_the_tools(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "camix", ignore=shutil.ignore_patterns("tools"))
    for name in ("configs", "experiments"):
        shutil.copytree(ROOT / name, tmp_path / "camix" / name, dirs_exist_ok=True)
    commands = [
        ["reproduce", "quickstart", "--seeds=1", *TINY_FLAGS],
        ["train", *TINY_FLAGS, "--workdir=run"],
        ["evaluate", "run"],
        [
            "sweep",
            "--grid",
            "train.weight_decay=0,0.1",
            "--config.data.holdout=0.1",
            "--seeds=1",
            *TINY_FLAGS,
            "--workdir=sweep",
        ],
        ["report", "results", "sweep"],
        ["train", "--config.data.name=.", "--workdir=photos"],
        ["score", "run"],
    ]
    program = (
        "import sys, camix.cli\n"
        "sys.meta_path[:] = [x for x in sys.meta_path if 'editable' not in repr(x).lower()]\n"
        f"print(*(camix.cli.main(words) for words in {commands!r}), camix.__file__)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.endswith(f"0 0 0 0 0 2 2 {tmp_path}/camix/__init__.py\n"), done.stderr
    assert "has no camix/tools/, which is needed for reading" in done.stderr
    assert "The others need camix/tools/" in done.stderr
    assert (tmp_path / "results/quickstart/report.html").exists()


@pytest.mark.slow
def test_training_on_a_built_in_set_loads_no_tool(tmp_path):
    program = (
        "import sys, camix.cli\n"
        "status = camix.cli.main(sys.argv[1:])\n"
        "unwanted = ('camix.tools', 'matplotlib')\n"
        "print(status, [name for name in sys.modules if name.startswith(unwanted)])"
    )
    words = [sys.executable, "-P", "-c", program, "train", *TINY_FLAGS, f"--workdir={tmp_path}"]
    assert subprocess.check_output(words, text=True).endswith("0 []\n")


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
        fields = getattr(value, "__dataclass_fields__", ())  # The class's docstring has those.
        own = (x for key, x in vars(value).items() if key[0] != "_" and key not in fields)
        methods = [*filter(inspect.isfunction, own)]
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
