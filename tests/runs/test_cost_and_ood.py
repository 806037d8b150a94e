"""What a run measures beside its test set: FLOPs, and OOD detection."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import scipy.stats
import sklearn.metrics
from helpers import (
    TINY_FLAGS,
    cells,
    read_csv,
    saved_logits,
    trainer_for,
)

import camix
from camix.report.study import Analysis, Study
from camix.runs.inspection import count_flops


def test_flops_are_those_of_the_matrix_products():
    def flops(**settings):
        trainer = trainer_for(
            ensemble__method="single", model__width=512, train__batch_size=256, **settings
        )
        return count_flops(trainer.recipe, trainer.dataset)

    first, rest, plain = 2 * 64 * 512, 2 * 512 * (512 + 10), flops()
    assert plain["member"] == pytest.approx(first + rest, 0.01)
    assert plain["training"] == pytest.approx(3 * 3 * 256 * (2 * first + 3 * rest), 0.03)
    assert flops(train__optimizer="sam")["training"] == pytest.approx(2 * plain["training"], 0.03)


@pytest.mark.slow
def test_ood_inputs_are_scored_with_the_run_and_shown_in_tables(tmp_path, cli, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (2, 60, 16, 16, 3), np.uint8)
    np.savez(tmp_path / "noise.npz", images=noise[0])
    given = camix.data.Source(
        *(camix.data.Split(x, np.arange(60) % 2) for x in noise[:1]), ["a", "b"]
    )
    monkeypatch.setitem(camix.data.dataset.READERS, "cifar100", lambda directory: given)
    monkeypatch.chdir(tmp_path)
    words = ["train", *TINY_FLAGS, "--workdir=runs/a"]
    for names, message in {
        "none.npz": "no file",
        "digits": "own data",
        "noise.npz,x/noise.npz": "one name",
    }.items():
        assert message in cli(*words, f"--config.data.ood={names}", status=2)
    assert not Path("runs").exists()
    cli(*words)
    trained = Path("runs/a/result.json").read_bytes()
    assert "60 OOD inputs of noise" in cli(*words, "--config.data.ood=noise.npz,cifar100")
    assert Path("runs/a/result.json").read_bytes() == trained

    def auroc(images):
        both = np.concatenate([saved_logits("runs/a"), camix.load("runs/a").logits(images)], 1)
        confidence = scipy.special.softmax(np.float64(both), -1).mean(0).max(-1)
        return sklearn.metrics.roc_auc_score(
            np.arange(len(confidence)) >= len(confidence) - 60, -confidence
        )

    assert "noise: AUROC %" in cli("report", "runs")
    (run,) = read_csv(Path("runs/report"))
    for name in ("noise", "cifar100"):
        assert float(run[f"ood_{name}_max_probability_auroc"]) == pytest.approx(auroc(noise[0]))
    assert 0 < float(run["aurc"]) < 1 - float(run["accuracy"]) and float(run["training_flops"])
    shutil.copy("runs/report/results.csv", "published.csv")
    cli("report", "runs", "--compare=published.csv", "--calibrator=vector")
    ranking = cells(Study(Path("runs/report"), "", [], Analysis()), "leaderboard")
    shown = {x["Method"].endswith("vector"): x["OOD AUROC %, noise"] for x in ranking}
    assert shown == {False: f"{100 * auroc(noise[0]):.2f}", True: "n/a"}
    assert len(ranking) == 3 and len({x["OOD AUROC %, noise"] for x in ranking}) == 2
    np.savez("noise.npz", images=noise[1])
    found = json.loads(cli("evaluate", "runs/a", "--config.data.ood=noise.npz", "--json"))
    assert found["strangers"]["noise"]["scores"]["max_probability"]["auroc"] == pytest.approx(
        auroc(noise[1])
    )
    assert found["strangers"].keys() == {"noise", "cifar100"}
    assert "60 OOD inputs" in cli("evaluate", "runs/a", "--ood=cifar100")
    np.savez("own.npz", images=np.concatenate(noise), labels=np.arange(120) % 2)
    own = "--config.data.name=own.npz", "--config.data.ood=./own.npz", "--workdir=own"
    assert "own data" in cli("train", *own, status=2)
