"""Follows each tutorial: saves its files, runs its commands, and looks for its output."""

import itertools
import json
import os
import re
import runpy
import shlex
from pathlib import Path

import pytest
from helpers import ROOT

TUTORIALS = sorted((ROOT / "docs/tutorials").glob("*.md"))
BLOCK = re.compile(r"(?:`(\S+\.py)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
FIGURE = re.compile(r"[+-]?\d[\d,]*(?:\.\d+)?")


def agrees(shown, printed):
    """The same words, and figures no further apart than processors' rounding takes a training.

    Counts are equal. A percentage may be off by 0.6 points, and an NLL by 0.015.
    """
    if FIGURE.sub("", shown).split() != FIGURE.sub("", printed).split():
        return False
    pairs = list(
        itertools.zip_longest(FIGURE.findall(shown), FIGURE.findall(printed), fillvalue="nan")
    )
    return all(
        abs(float(a.replace(",", "")) - float(b.replace(",", "")))
        <= {0: 0, 3: 0.015, 4: 0.015}.get(len(a.partition(".")[2]), 0.6)
        for a, b in pairs
    )


def test_that_comparison_notices_a_wrong_figure():
    line = "Mixup  1  98.33  -9.85  0.149  (n=539)"
    assert agrees(line, "Mixup 1 98.14 -9.91 0.152 (n=539)")
    for old, new in [("98.33", "97.33"), ("-9.85", "+9.85"), ("0.149", "0.170"), ("539", "540")]:
        assert not agrees(line, line.replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
@pytest.mark.usefixtures("rendered_figures")
def test_a_tutorial_does_what_it_says(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, printed, compared = page.read_text(encoding="utf-8"), "", 0
    if cifar := os.environ.get("CAMIX_TEST_CIFAR"):
        monkeypatch.setenv("CAMIX_DATA_DIR", cifar)
    else:
        text = text.partition("## Meet the published rivals")[0]
    for name, language, content in BLOCK.findall(text):
        if language == "python":
            Path(name).write_text(content)
        elif language == "sh":
            for program, *words in map(shlex.split, content.replace("\\\n", "").splitlines()):
                printed = cli(*words) if program == "camix" else runpy.run_path(*words)
        else:
            for line in content.splitlines():
                assert any(agrees(line, each) for each in printed.splitlines()), (line, printed)
            compared += 1
    assert compared
    for file in re.findall(r"`((?:results/\S+|\w+)\.(?:html|tex|png|csv))`", text):
        assert Path(file).exists()


@pytest.mark.slow
def test_the_calibration_tutorial_works_with_named_classes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (page,) = (page for page in TUTORIALS if page.stem == "calibrate")
    program = BLOCK.search(page.read_text(encoding="utf-8"))[3]
    naming = "import numpy\ny = numpy.array(['owl', 'cat', 'dog'])[y]\nmodel ="
    exec(program.replace("model =", naming))
    assert json.loads(cli("score", "check.csv", "--json"))["accuracy"] > 0.75
