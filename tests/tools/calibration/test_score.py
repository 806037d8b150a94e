"""`camix score`, on saved predictions."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.special
from helpers import numpy_ece, random_predictions
from PIL import Image

import camix
from camix.data import source as limits

TOP = "true_label,pred_label,confidence\n0,0,0.95\n1,0,1.0\n2,2,0.625\n"
PER_CLASS = "label,cat,dog\ncat,0.95,0.05\ndog,1.0,0.0\ndog,0.375,0.625\n"
ECE = (0.95 + 0.375) / 3


@pytest.fixture
def score(cli, tmp_path):
    def run(content, *flags, status=0):
        if isinstance(content, dict):
            np.savez(path := tmp_path / "predictions.npz", **content)
        else:
            (path := tmp_path / "predictions.csv").write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        output = cli("score", path, "--json", *flags, status=status)
        return output if status else json.loads(output)

    return run


def with_index(text, name):
    return "".join(
        f"{index - 1 if index else name},{line}" for index, line in enumerate(text.splitlines(True))
    )


@pytest.mark.parametrize("clean", [TOP, PER_CLASS], ids=["top label", "per class"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: with_index(text, ""),
        lambda text: with_index(text, "ID"),
        lambda text: text.split("\n")[0].upper() + text[text.index("\n") :],
        lambda text: text.replace("\n", "\n\n,,\n  \n"),
        lambda text: "Results, final\n\n" + text,
        lambda text: text.replace("\n", ",,\n"),
        lambda text: text.replace("0.95", "95%"),
        lambda text: text.replace("0.95", '"0,95"'),
        lambda text: text.replace("\n2,2", "\n2.0,2"),
    ],
)
def test_a_table_as_people_save_it(score, clean, saved):
    assert score(saved(clean)) == score(clean)
    assert score(clean)["ece"] == pytest.approx(ECE)


@pytest.mark.parametrize(
    "table",
    [
        "true_label,pred_label,confidence\nNA,NA,0.95\nNone,NA,1\nnull,null,0.625",
        "file,label,prob_cat,prob_dog\na,0,0.95,0.05\nb,1,1,0\nc,1,0.375,0.625",
        "label,note,é,b\ne\u0301,seen,0.95,0.05\nb,,1,0\nb,again,0.375,0.625",
        "y_true,p2,p1\n1,0.05,0.95\n2,0,1\n2,0.625,0.375",
        "label,class_1,class_0\n0,0.05,0.95\n1,0,1\n1,0.625,0.375",
    ],
)
def test_labels_by_name_or_number(score, table):
    assert score(table)["ece"] == pytest.approx(ECE)


def test_a_stray_column_among_logits_is_refused(score):
    assert "'height'" in score("label,a,b,height\na,1,2,70\nb,0,3,80", "--logits", status=2)
    assert score("label,logit_a,logit_b,height\na,1,2,70\nb,0,3,80")["accuracy"] == 0.5


def test_logits_are_known_by_name_or_flag(score):
    for table, flags in [
        ("label,logit_0,logit_1\n1,0.2,0.8", []),
        ("label,0,1\n1,1.2,1.8", ["--logits"]),
        ({"logits": [[0.2, 0.8]], "labels": [1]}, []),
    ]:
        assert score(table, *flags)["ece"] == pytest.approx(1 - 0.6457, abs=1e-4)
    assert score("label,0,1\n1,0.2,0.8")["ece"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TOP.replace("1.0", "nan"), "Line 3"),
        ("A title\n\n" + TOP.replace("1.0", ""), "Line 5"),
        (TOP.replace("0.625", "62.5"), "Line 4"),
        (TOP.replace("\n1,0", "\n-1,0"), "Line 3"),
        (TOP.replace("0.625", "0,625"), "Line 4"),
        (TOP.replace("0.95", "0,9,5"), "more fields than its header"),
        (TOP.replace("\n2,2,", "\n2,"), "Line 4"),
        (TOP.encode("utf-16"), "not UTF-8"),
        (TOP.split("\n")[0], "no rows"),
        ("", "no header"),
        (PER_CLASS.replace("0.375", "0.3"), "Line 4 of"),
        (PER_CLASS.replace("\ndog,1", "\nfox,1"), "'fox' is none of the classes"),
        ("label,a,b\n0,2.5,-1", "--logits"),
        ("label,a,b\n2,0.5,0.5", "Line 2"),
        ({"probs": [[0.5, 0.5], [np.nan, 1]], "labels": [0, 1]}, "Row 1"),
        ({"probs": [[0.5, 0.5], [0.5, 0.5]], "labels": [0, 2]}, "Row 1"),
        ({"probs": [[0.5, 0.5]], "labels": [0, 1]}, "1 rows of probs but 2 labels"),
        ({"probs": [0.5, 0.5, 0.5], "labels": [0, 1, 2]}, "a column for each"),
        ({"probs": [[0.5, 0.5]], "labels": np.array([0], object)}, "Python objects"),
    ],
)
def test_faults_are_refused_with_their_place(score, content, message):
    assert message in score(content, status=2)


def test_a_table_past_the_limit(score, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_BYTES", 10)
    assert "the limit is" in score(TOP, status=2)


def test_measures_of_an_ensemble_match_numpy(score):
    members = (
        np.stack([random_predictions(seed, 600)[0] for seed in range(3)]).astype(float) * 0.993
        + 0.001
    )
    labels, probs = random_predictions(0, 600)[1], members.mean(0)
    confidence, right, one_hot = probs.max(-1), probs.argmax(-1) == labels, np.eye(7)[labels]
    bins = np.ceil(15 * confidence)
    expected = {
        "n": 600,
        "accuracy": right.mean(),
        "nll": -np.log(probs[one_hot > 0]).mean(),
        "brier": np.square(probs - one_hot).sum(-1).mean(),
        "ece": numpy_ece(probs, labels),
        "ece_equal_mass": np.abs(
            (confidence - right)[confidence.argsort()].reshape(15, 40).mean(1)
        ).mean(),
        "ece_classwise": np.mean(
            [
                np.abs(
                    np.histogram(probs[:, k], 15, (0, 1), weights=(probs - one_hot)[:, k])[0]
                ).sum()
                / 600
                for k in range(7)
            ]
        ),
        "mce": max(abs((confidence - right)[bins == m].mean()) for m in set(bins)),
        "confidence_gap": (confidence - right).mean(),
    }
    for arrays in ({"probs": members}, {"logits": np.log(members) + 3}):
        card = score(arrays | {"labels": labels})
        assert {key: card[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_one_hot_rows_and_ties(score):
    card = score({"probs": np.eye(3), "labels": np.arange(3)})
    assert [card[key] for key in ("ece", "ece_classwise", "nll", "mce")] == [0, 0, 0, 0]
    for labels in (np.arange(100) % 2, np.arange(100) // 50):
        assert score({"probs": [[0.9, 0.1]] * 100, "labels": labels})[
            "ece_equal_mass"
        ] == pytest.approx(0.4)


@pytest.mark.usefixtures("rendered_figures")
def test_verdicts_and_a_paired_comparison(cli, tmp_path):
    generator = np.random.default_rng(0)
    logits = 2 * generator.normal(size=(4000, 5))
    labels = generator.multinomial(1, scipy.special.softmax(logits, -1)).argmax(-1)
    for name, factor in [("sharp", 2), ("true", 1), ("$flat", 0.5)]:
        np.savez(tmp_path / f"{name}.npz", logits=factor * logits, labels=labels)
    sharp, true, flat = (tmp_path / f"{name}.npz" for name in ("sharp", "true", "$flat"))
    assert "is under-confident" in cli("score", flat, f"--plot={tmp_path}/diagram.png")
    assert Image.open(tmp_path / "diagram.png").height > 500
    text = cli("score", sharp, true)
    assert (
        "is over-confident" in text
        and "cannot be told from a calibrated" in text
        and "true.npz has the lower ECE" in text
    )
    both = json.loads(cli("score", sharp, true, "--json"))
    assert both["difference"]["ece"] == pytest.approx(both["ece"] - both["other"]["ece"])
    np.savez(true, logits=logits[::-1], labels=labels[::-1])
    assert "same examples in the same order" in cli("score", sharp, true, status=2)


FOUR = pd.DataFrame({"true_label": [1, 0, 0, 1], "y_prob": [0.9, 0.8, 0.2, 0.7]})


@pytest.mark.parametrize("name", ["oof_prob", "oof_pred", "xgb_proba", "prob_test"])
def test_a_score_that_is_named_for_its_source(name, score):
    card = score(FOUR.rename(columns={"y_prob": name}).to_csv(index=False))
    assert (card["accuracy"], card["ece"]) == pytest.approx((0.75, 0.25))


def test_a_score_that_may_be_the_other_classs_is_told_how_to_say_so(score):
    refused = score(FOUR.rename(columns={"y_prob": "prob_normal"}).to_csv(index=False), status=2)
    assert "prob_1 or prob_0" in refused


@pytest.mark.parametrize("form", ["columns", "list", "object"])
@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_parquet_and_json_lines(form, suffix, cli, tmp_path):
    cells = {
        "columns": lambda p: p,
        "list": lambda p: [1 - p, p],
        "object": lambda p: {"0": 1 - p, "1": p},
    }
    table = FOUR.assign(y_prob=FOUR["y_prob"].map(cells[form]), note="=A1")
    file, cal, out = (tmp_path / name for name in (f"a.{suffix}", "cal.json", "out.csv"))
    if suffix == "parquet":
        table.to_parquet(file)
    else:
        table.to_json(file, orient="records", lines=True)
    card = json.loads(cli("score", file, "--json"))
    assert (card["accuracy"], card["ece"]) == pytest.approx((0.75, 0.25))
    camix.calibrate([0.2, 0.8] * 5, [0, 1] * 5, method="none").save(cal)
    cli("apply", cal, file, f"--out={out}")
    found = pd.read_csv(out)
    assert np.allclose(found["prob_1"], FOUR["y_prob"]) and set(found["note"]) == {"'=A1"}


@pytest.mark.parametrize("cell", ["True", "Y"])
@pytest.mark.parametrize("probs", ["0.25,0.75", "0,1"])
def test_a_cell_is_not_taken_for_a_header(cell, probs, cli, tmp_path):
    file, cal, out = (tmp_path / name for name in ("a.csv", "cal.json", "out.csv"))
    file.write_text(
        "id,member,prob_0,prob_1\n" + "".join(f"{i},{cell},{probs}\n" for i in (7, 8, 9))
    )
    camix.calibrate([0.2, 0.8] * 5, [0, 1] * 5, method="none").save(cal)
    cli("apply", cal, file, f"--out={out}")
    assert pd.read_csv(out)[["id", "pred_label"]].to_numpy().tolist() == [[7, 1], [8, 1], [9, 1]]
    assert "It has: id, member" in cli("score", file, status=2)


def test_what_transformers_trainer_gives(score):
    logits = np.stack([np.zeros(4), scipy.special.logit(FOUR["y_prob"])], 1) - 1
    card = score({"predictions": logits, "label_ids": FOUR["true_label"]})
    assert (card["accuracy"], card["ece"]) == pytest.approx((0.75, 0.25))
    tokens = {"predictions": np.zeros((4, 6, 3)), "label_ids": np.full((4, 6), -100)}
    assert "each token" in score(tokens, status=2)


@pytest.mark.slow
def test_scoring_without_a_plot_does_not_import_matplotlib():
    program = "import sys, camix; camix.score([0.2], [0]); assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
