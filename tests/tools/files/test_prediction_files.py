"""Prediction files as other tools write them: read right, or refused with sound advice."""

import io
import json
import shlex

import numpy as np
import pandas as pd
import pytest
import scipy.special
import sklearn.metrics
from helpers import numpy_ece

from camix.cli import main

ROWS = [(1, 0.9), (0, 0.8), (0, 0.2), (1, 0.7)]  # Accuracy 0.75 and ECE 0.25.
Y, P = map(np.array, zip(*ROWS, strict=True))
BOTH = np.stack([1 - P, P], -1).round(2)


def table(header, line):
    lines = (line(y, p, round(1 - p, 2), int(p > 0.5)) for y, p in ROWS)
    return "\n".join([header, *lines]).lstrip("\n") + "\n"


def pet(label):
    return ["cat", "dog"][label]


@pytest.fixture
def score(tmp_path, capsys, monkeypatch):
    """Gives the JSON with the line on how the file was read; or, for a refusal, its message."""
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, status=0):
        if isinstance(content, dict):
            np.savez(path := "file.npz", **content)
        elif isinstance(content, np.ndarray):
            np.save(path := "file.npy", content)
        else:
            (tmp_path / (path := "file.csv")).write_text(content)
        returned = main(["score", path, "--json", *flags])
        out, err = capsys.readouterr()
        assert returned == status, f"{err or out}{str(content)[:300]}"
        return err if status else json.loads(out) | {"reading": err}

    return run


def figures(card):
    return pytest.approx((card["accuracy"], card["ece"]))


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("y_true,y_prob", lambda y, p, q, k: f"{y},{p}"),
        ("Actual;Score", lambda y, p, q, k: f"{y};{p}".replace(".", ",")),
        ("y_true,y_pred", lambda y, p, q, k: f"{y},{p}"),
        ("id,target,prediction,probability", lambda y, p, q, k: f"7,{y},{k},{p}"),
        ("id,target,prediction,probability", lambda y, p, q, k: f"7,{y},{k},{max(p, q)}"),
        ("label,prob", lambda y, p, q, k: f"{bool(y)},{p}"),
        ("label,prob", lambda y, p, q, k: f"{2 * y - 1},{p}"),
        ("label,prob_cat", lambda y, p, q, k: f"{pet(y)},{q}"),
        ("obs,dog", lambda y, p, q, k: f"{pet(y)},{p}"),
        ("label,logit", lambda y, p, q, k: f"{y},{np.log(p / q)}"),
        ("truth,.pred_cat,.pred_dog,.pred_class", lambda y, p, q, k: f"{pet(y)},{q},{p},{pet(k)}"),
        ('"","truth",".pred_cat",".pred_dog"', lambda y, p, q, k: f'"1","{pet(y)}",{q},{p}'),
        ("pred,obs,cat,dog,rowIndex", lambda y, p, q, k: f"{pet(k)},{pet(y)},{q},{p},12"),
        ("Ground Truth,P(cat),P(dog)", lambda y, p, q, k: f"{pet(y)},{q},{p}"),
        ("class,dog_prob,cat_prob", lambda y, p, q, k: f"{pet(y)},{p},{q}"),
        ("label,cat,dog", lambda y, p, q, k: f"{pet(y)},{100 * q:g},{100 * p:g}"),
        ("label,cat (%),dog (%)", lambda y, p, q, k: f"{pet(y)},{100 * q:g},{100 * p:g}"),
        ("label,pred,conf", lambda y, p, q, k: f"{y},{k},{100 * max(p, q):g}"),
        ("y,pred,conf,score_a,score_b", lambda y, p, q, k: f"{y},{k},{max(p, q)},3,0.5"),
        ("y,pred_by,pred_on,p0,p1", lambda y, p, q, k: f"{y},me,Monday,{q},{p}"),
        ("label,x,y", lambda y, p, q, k: f"{'xy'[y]},{q},{p}"),
        ("label,false,true", lambda y, p, q, k: f"{['false', 'true'][y]},{q},{p}"),
        ("label,label_name,p0,p1", lambda y, p, q, k: f"{y},{pet(y)},{q},{p}"),
        ("label,V1,V2", lambda y, p, q, k: f"{y + 1},{q},{p}"),
        ("label,V1,V2", lambda y, p, q, k: f"{y},{q},{p}"),
        ("label,cat,dog", lambda y, p, q, k: f"{y + 1},{q},{p}"),
        ("# label,p0,p1", lambda y, p, q, k: f"{y:.3e},{q:.18e},{p:.18e}"),
        ("# label p0 p1", lambda y, p, q, k: f"{y:.18e} {q:.18e} {p:.18e}"),
        ('"true\nlabel","prob\n0",prob 1', lambda y, p, q, k: f"{y},{q},{p}"),
        ("label,probs", lambda y, p, q, k: f'{y},"[{q}, {p}]"'),
        ("label,prob_-1,prob_1", lambda y, p, q, k: f"{2 * y - 1},{q},{p}"),
        ("label,prob_1,prob_-1", lambda y, p, q, k: f"{2 * y - 1},{p},{q}"),
        ("label,1,-1", lambda y, p, q, k: f"{2 * y - 1},{p},{q}"),
        ("label,prob_-1", lambda y, p, q, k: f"{2 * y - 1},{q}"),
        ("label,prob_1", lambda y, p, q, k: f"{2 * y - 1},{p}"),
        ("label,prob-0,prob-1", lambda y, p, q, k: f"{y},{q},{p}"),
    ],
)
def test_a_table_in_any_tools_layout(score, header, line):
    card = score(table(header, line))
    assert figures(card) == (0.75, 0.25)
    assert card["reading"].startswith("Read file.csv: ") and card["reading"].count("\n") == 1


@pytest.mark.parametrize(
    "arrays",
    [
        {"y_true": Y, "y_prob": P},
        {"y_true": Y[:, None], "y_pred": P[:, None]},
        {"y_test": Y, "y_proba": BOTH, "y_pred": BOTH.argmax(1), "images": np.zeros((4, 9))},
        {"Targets": Y + 1.0, "Softmax": BOTH},
        {"labels": Y, "outputs": 100 * BOTH},
        {"labels": np.array(["cat", "dog"])[Y], "probs": BOTH, "classes": ["cat", "dog"]},
        {"labels": Y, "preds": BOTH.argmax(1), "confidences": BOTH.max(1)},
    ],
)
def test_arrays_under_any_tools_names(score, arrays):
    assert figures(score(arrays)) == (0.75, 0.25)


@pytest.mark.parametrize("labels", ["y.npy", "y.npz", "y.txt", "y.csv", "titled.csv", "named.csv"])
@pytest.mark.parametrize(
    "scores",
    [
        BOTH,
        P,
        {"arr_0": BOTH},
        table("", lambda y, p, q, k: f"{q},{p}"),
        table("0,1", lambda y, p, q, k: f"{q},{p}"),
        table("", lambda y, p, q, k: f"{p}"),
    ],
    ids=["npy", "one column", "npz", "no header", "pandas", "one bare column"],
)
def test_labels_in_a_file_of_their_own(score, tmp_path, scores, labels):
    np.save("y.npy", Y), np.savez("y.npz", Y), np.savetxt("y.txt", Y)
    pd.Series(Y, name="label").to_csv("y.csv", index=False)
    (tmp_path / "titled.csv").write_text("Run 7, final\n\n" + (tmp_path / "y.csv").read_text())
    pd.DataFrame({"file": list("abcd"), "y_true": Y}).to_csv("named.csv")
    assert figures(score(scores, f"--labels={labels}")) == (0.75, 0.25)


@pytest.mark.parametrize(
    ("content", "named", "advice"),
    [
        (
            table("label,groundtruth,p0,p1", lambda y, p, q, k: f"{k},{y},{q},{p}"),
            "groundtruth and label",
            "--label-column=groundtruth",
        ),
        (
            table("label,Final diagnosis,p0,p1", lambda y, p, q, k: f"{k},{y},{q},{p}"),
            "label and Final diagnosis",
            "--label-column='Final diagnosis'",
        ),
        (
            table("target,label,confidence", lambda y, p, q, k: f"{y},{k},{max(p, q)}"),
            "target and label",
            "--label-column=target",
        ),
        ({"labels": BOTH.argmax(1), "gt": Y, "probs": BOTH}, "gt and labels", "--label-column=gt"),
        (
            table("sick,p0,p1", lambda y, p, q, k: f"{y},{q},{p}"),
            "--label-column=NAME",
            "--label-column=sick",
        ),
        (table("", lambda y, p, q, k: f"{q},{p},{y}"), "--label-column=NAME", "--label-column=3"),
        ({"answer": Y, "probs": BOTH}, "It has: answer, probs", "--label-column=answer"),
        (
            table("label,a,b", lambda y, p, q, k: f"{y},{np.log(q)},{np.log(p)}"),
            "pass --logits",
            "--logits",
        ),
        (
            table("label,p0,p1", lambda y, p, q, k: f"{y},{np.log(q)},{np.log(p)}"),
            "pass --logits",
            "--logits",
        ),
        ({"labels": Y, "probs": np.log(BOTH) + 1}, "pass --logits", "--logits"),
        (
            table("label,score", lambda y, p, q, k: f"{y},{np.log(p / q)}"),
            "pass --logits",
            "--logits",
        ),
    ],
)
def test_a_refusals_advice_gives_the_right_figure(score, content, named, advice):
    message = score(content, status=2)
    assert named in message and ("NAME" in message or advice in message)
    assert figures(score(content, *shlex.split(advice))) == (0.75, 0.25)


@pytest.mark.parametrize("total", [1, 100])
@pytest.mark.parametrize("header", ["label,cat,dog", "label,p0,p1"])
def test_shares_are_never_taken_for_logits(score, header, total):
    content = table(header, lambda y, p, q, k: f"{y},{total * q:g},{total * p:g}")
    assert "Leave out --logits" in score(content, "--logits", status=2)
    assert ("in percent" in score(content)["reading"]) == (total == 100)
    assert "Leave out --logits" in score({"y": Y, "out": total * BOTH}, "--logits", status=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table("label,prob", lambda y, p, q, k: f"{pet(y)},{p}"), "as in prob_dog"),
        (table("label,prob", lambda y, p, q, k: f"{y + 1},{p}"), "as in prob_2"),
        (table("label,confidence", lambda y, p, q, k: f"{y},{p}"), "call it y_prob"),
        (table("label,pred,confidence", lambda y, p, q, k: f"{y},{k},{p}"), "call it prob_1"),
        (table("label,prob", lambda y, p, q, k: f"{y},{100 * p}"), "divide it by 100"),
        (table("label,p0,p1", lambda y, p, q, k: f"{y + 1},{q},{p}"), "count from 1"),
        (table("label,p0,p1", lambda y, p, q, k: f"{y},{q / 2},{p / 2}"), "does not sum to 1"),
        (table("input,class,confidence", lambda y, p, q, k: f"a,{k},{max(p, q)}"), "--labels=FILE"),
        (table("y_true,y_pred", lambda y, p, q, k: f"{y},{k}"), "needs a column for each class"),
        (BOTH, "--labels=FILE"),
    ],
)
def test_what_is_ambiguous_is_never_guessed(score, content, message):
    assert message in score(content, status=2)


def test_the_tolerance_follows_from_the_digits_written(score):
    header = "label," + ",".join(f"p{k}" for k in range(10))
    assert score(f"{header}\n0,0.89{',0.01' * 9}\n1,0,1{',0' * 8}")["ece"] == pytest.approx(0.055)
    assert score("label,p0,p1\n0,1.00001,0\n1,0,1")["ece"] == 0
    assert "Line 2" in score(f"{header}\n0,0.8901{',0.01' * 9}\n1,0,1{',0' * 8}", status=2)


def test_flags_may_stand_between_files_and_zero_has_no_minus(score, cli):
    assert score("label,p0,p1\n0,1,0\n1,0,1")["nll"] == 0
    assert cli("score", "file.csv", "--json", "file.csv") == cli(
        "score", "file.csv", "file.csv", "--json"
    )
    printed = cli("score", "file.csv")
    assert "-0.0" not in printed.partition("ECE")[0] and "34.24% to 100.00%" in printed


def write_somehow(generator, probs, labels):
    """The same predictions in a layout drawn at random, and the flags that it needs."""
    pick = lambda *choices: choices[generator.integers(len(choices))]  # noqa: E731
    count = probs.shape[1]
    names = pick(
        [*map(str, range(count))], [f"{word}{'é' * i}" for i, word in enumerate("abcdef"[:count])]
    )
    unit = pick("share", "percent", "logit")
    values = {"share": probs, "percent": 100 * probs, "logit": np.log(probs) + 2}[unit]
    truth = pick("label", "y_true", "Truth", "ground truth", "ACTUAL", "target", "True-Class")
    if pick(True, False, False):
        arrays = {truth: np.array(names)[labels], "class_names": names}
        return arrays | {
            "logits" if unit == "logit" else pick("probs", "y_prob", "scores"): values
        }, []
    form = (
        pick("logit_{}", "{}")
        if unit == "logit"
        else pick("{}", "prob_{}", ".pred_{}", "P({})", "{}_score")
    )
    frame = pd.DataFrame(values, columns=[form.format(name) for name in names])
    frame[truth] = np.array(names)[labels]
    extras = {
        pick("pred", "y_pred", ".pred_class"): np.array(names)[probs.argmax(1)],
        "confidence": probs.max(1),
        pick("id", "File Name"): np.arange(len(probs)),
        "note": "seen, twice",
    }
    frame = frame.assign(**{name: x for name, x in extras.items() if pick(True, False)})
    separator, decimal = pick((",", "."), (";", ","), ("\t", "."), ("|", "."))
    file = io.StringIO()
    frame[generator.permutation(frame.columns)].to_csv(
        file, sep=separator, decimal=decimal, index=pick(True, False), quoting=pick(0, 1),
        lineterminator=pick("\n", "\r\n"),
    )  # fmt: skip
    start = pick("", "\ufeff", "Run 7\n\n")
    return start + file.getvalue(), ["--logits"] * (unit == "logit" and form == "{}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_the_same_predictions_in_many_layouts_give_the_same_figures(score, seed):
    generator = np.random.default_rng(seed)
    logits = 2 * generator.normal(size=(80, generator.integers(2, 7)))
    probs = scipy.special.softmax(logits, -1)
    labels = (logits + generator.gumbel(size=logits.shape)).argmax(-1)
    expected = {
        "accuracy": np.mean(probs.argmax(-1) == labels),
        "ece": numpy_ece(probs, labels),
        "nll": sklearn.metrics.log_loss(labels, probs),
    }
    for _ in range(25):
        content, flags = write_somehow(generator, probs, labels)
        card = score(content, *flags)
        assert {key: card[key] for key in expected} == pytest.approx(expected), str(content)[:300]


def test_labels_whose_ids_show_another_order_are_refused(score, tmp_path):
    labels, text = (
        pd.DataFrame({"id": [*"abcd"], "label": Y}),
        "id,y_prob\na,.9\nb,.8\nc,.2\nd,.7\n",
    )
    labels.to_csv(tmp_path / "labels.csv", index=False)
    assert score(text, "--labels=labels.csv")["accuracy"] == 0.75
    labels.sort_values("label").to_csv(tmp_path / "labels.csv", index=False)
    assert "different orders" in score(text, "--labels=labels.csv", status=2)


def test_labels_beside_the_unnamed_index_of_pandas(score):
    pd.Series(Y, name="label").to_csv("y.csv")
    assert figures(score(BOTH, "--labels=y.csv")) == (0.75, 0.25)


def test_empty_arrays_are_refused(score):
    assert "no rows" in score({"y_true": Y[:0], "y_prob": P[:0]}, status=2)


@pytest.mark.parametrize("strays", [["prob_0"], ["train_pred", "test_pred"]])
def test_other_arrays_do_not_displace_the_one_that_is_named_as_the_scores(score, strays):
    assert figures(score({"y_true": Y, "y_prob": P} | dict.fromkeys(strays, P))) == (0.75, 0.25)


def test_arrays_of_weights_and_groups_count_in_any_shape_or_are_refused(score):
    arrays = {"y_true": Y, "probs": BOTH}
    card = score(arrays | {"sample_weight": [[1, 5, 1, 1]], "patient_id": [[7, 7, 8, 9]]})
    assert card["accuracy"] == 3 / 8 and "patient_id as 3 groups" in card["reading"]
    assert "8 values of sample_weight" in score(arrays | {"sample_weight": BOTH}, status=2)


def test_apply_does_not_take_an_array_of_labels_for_the_predictions(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("old.npz", labels=np.tile(Y, 5), probs=np.tile(P, 5))
    np.savez("new.npz", labels=[0, 1, 0], probs=[0.7, 0.9, 0.6])
    cli("calibrate", "old.npz", "--method=none", "--out=cal.json")
    cli("apply", "cal.json", "new.npz", "--out=new.csv")
    found = pd.read_csv("new.csv")
    assert found["prob_1"].tolist() == [0.7, 0.9, 0.6] and found["labels"].tolist() == [0, 1, 0]
