"""Labels that do not belong to the predictions are refused, and honest ones are not."""

import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from PIL import Image

import camix
from camix.data.dataset import read_source
from camix.metrics import Predictions
from camix.tools.calibration.label_check import check_labels

SIMULATION = runpy.run_path(str(ROOT / "benchmarks/label_check.py"))
honest, misread, is_refused = map(SIMULATION.get, ("honest", "misread", "is_refused"))


def simulated(rows=600, classes=4):
    found = honest(np.random.default_rng(0), rows, classes)
    return found.probs.astype(float), found.labels, found.right.mean()


@pytest.fixture
def score(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: json.loads(cli("score", *words, "--json"))


@pytest.mark.slow
def test_under_one_in_a_hundred_honest_files_is_refused():
    rng, sizes = np.random.default_rng(1), [(30, 2), (30, 1000), (100, 3), (300, 10), (1000, 2)]
    cases = [*itertools.product(sizes, SIMULATION["MODELS"], SIMULATION["SAMPLES"])] * 2
    cases += [((10**6, 2), "weak, over-confident", "rare classes")]
    assert np.mean([is_refused(honest(rng, *size, *rest)) for size, *rest in cases]) < 0.01


@pytest.mark.parametrize("fault", SIMULATION["FAULTS"])
def test_misread_files_are_refused_with_groups_and_as_top_labels(fault):
    for classes in (2, 3, 10):
        found = misread(np.random.default_rng(0), 3000, classes, fault)
        grouped = Predictions(**vars(found) | {"groups": np.arange(3000) % 50})
        assert is_refused(found) and is_refused(grouped)
        assert fault == "scores sorted" or is_refused(found.top_labels())


def test_classes_that_are_ever_rarer_may_descend_in_every_row():
    rng = np.random.default_rng(0)
    logits = 0.3 * rng.normal(size=(500, 4)) - 2 * np.arange(4)
    assert (np.diff(logits) < 0).all()
    camix.score(logits, (logits + rng.gumbel(size=(500, 4))).argmax(1), logits=True)


@pytest.mark.parametrize("kept", [4, 2])
def test_scores_are_read_with_the_classes_beside_them(kept, score, cli):
    probs, labels, accuracy = simulated()
    order = np.argsort(-probs)[:, :kept]
    table = pd.DataFrame(np.take_along_axis(probs, order, 1)).add_prefix("prob_").assign(y=labels)
    table.join(pd.DataFrame(order).add_prefix("Index ")).iloc[:, ::-1].to_csv(
        "timm.csv", index=False
    )
    card = score("timm.csv")
    assert card["accuracy"] == accuracy and ("nll" in card) == (kept == 4)
    cli("calibrate", "timm.csv", "--out=cal.json", "--method=" + ("none" if kept == 4 else "platt"))
    cli("apply", "cal.json", "timm.csv", "--out=out.csv")
    assert (pd.read_csv("out.csv")["pred_label"] == labels).mean() == score("out.csv")["accuracy"]
    assert abs(score("out.csv")["accuracy"] - accuracy) < 0.02
    if kept == 4:
        table.to_csv("bare.csv", index=False)
        assert "sorted" in cli("score", "bare.csv", status=2)
        assert "sorted" in cli("apply", "cal.json", "bare.csv", "--out=out.csv", status=2)
        cli("apply", "cal.json", "bare.csv", "--out=out.csv", "--trust-labels")
        with pytest.raises(camix.InputError, match="sorted"):
            camix.Calibration.load("cal.json").apply(-np.sort(-probs))


def test_one_hot_labels_are_no_ranking(score):
    probs, labels, accuracy = simulated(classes=2)
    table = {"y_true": labels, "label_0": 1 - labels, "label_1": labels}
    pd.DataFrame(table | {"prob_0": probs[:, 0], "prob_1": probs[:, 1]}).to_csv("hot.csv")
    assert score("hot.csv")["accuracy"] == accuracy


def test_the_command_and_the_function_agree_on_numbers_as_names(score, cli):
    probs, labels, accuracy = simulated(classes=12)
    names = sorted(map(str, range(12)))
    np.savez("places.npz", probs=probs, labels=labels, class_names=names)
    assert "--trust-labels" in cli("score", "places.npz", status=2)
    assert "index into" in cli("calibrate", "places.npz", "--out=cal.json", status=2)
    for function in (camix.score, camix.calibrate):
        with pytest.raises(camix.InputError, match="index into"):
            function(probs, labels, class_names=names)
    trusted = camix.score(probs, labels, class_names=names, trust_labels=True)["accuracy"]
    assert score("places.npz", "--trust-labels")["accuracy"] == trusted < 0.2
    for own, classes in [(np.array(names, int)[labels], names), (labels, [f"{x}0" for x in names])]:
        np.savez("clear.npz", probs=probs, labels=own, class_names=classes)
        found = camix.score(probs, own, class_names=classes)
        assert score("clear.npz")["accuracy"] == found["accuracy"] == accuracy
        calibration = camix.calibrate(probs, own, class_names=classes, method="none")
        assert np.mean(calibration.apply(probs).label == own) == accuracy
        assert (
            camix.score(probs, own, calibration=calibration, trust_labels=True)["accuracy"]
            == accuracy
        )


@pytest.mark.parametrize("predictions", ["p.csv", "p.npz"])
@pytest.mark.parametrize("given", ["prefix.csv", "renamed.csv", "numbers.csv", "y.npz", "y.npy"])
def test_labels_in_numeric_order_do_not_go_with_rows_in_the_order_of_text(
    predictions, given, score, cli
):
    probs, labels, accuracy = simulated(1000, 2)
    by_class = labels.argsort()  # So that most rows meet their own class even in the other order.
    probs, labels, ids = probs[by_class], labels[by_class], np.arange(1, 1001)
    names = np.char.add("img_", ids.astype(str))
    pd.DataFrame({"id": np.char.add("val/", names), "label": labels}).to_csv("prefix.csv")
    pd.DataFrame({"photo": names, "label": labels}).to_csv("renamed.csv", index=False)
    pd.DataFrame({"nr": ids, "label": labels}).to_csv("numbers.csv", index=False)
    np.savez("y.npz", ids=names, labels=labels), np.save("y.npy", labels)
    for order in (ids - 1, names.argsort()):
        pd.DataFrame({"id": names[order], "y_prob": probs[order, 1]}).to_csv("p.csv", index=False)
        np.savez("p.npz", names=names[order], probs=probs[order])
        if order[1] == 1:
            assert score(predictions, f"--labels={given}")["accuracy"] == accuracy
        else:
            assert "order" in cli("score", predictions, f"--labels={given}", status=2)


def test_labels_that_count_from_one_are_refused_even_if_the_last_class_is_absent(score, cli):
    probs, labels, _ = simulated(60)
    np.savez("one.npz", probs=probs[labels < 3], labels=labels[labels < 3] + 1)
    assert "Subtract 1" in cli("score", "one.npz", status=2)


def test_probabilities_that_are_called_logits_are_refused(score, cli):
    probs, labels, _ = simulated()
    np.savez("named.npz", logits=probs, labels=labels)
    pd.DataFrame(probs).add_prefix("logit_").assign(label=labels).to_csv("named.csv")
    for name in ("named.npz", "named.csv"):
        assert "probabilities and not logits" in cli("score", name, status=2)
    with pytest.raises(camix.InputError, match="probabilities and not logits"):
        camix.score(probs, labels, logits=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("known", "spelt"),
    [(["0", "1"], ["LABEL_0", "LABEL_1"]), (["negative", "positive"], ["NEGATIVE", "POSITIVE"])],
)
def test_a_pipelines_output_gives_each_label_its_own_probability(known, spelt, score, cli):
    probs, labels, accuracy = simulated(classes=2)
    calibration = camix.calibrate(probs, np.array(known)[labels], class_names=known)
    calibration.save("cal.json")
    lists = [
        [{"label": spelt[k], "score": p[k]} for k in np.argsort(p)[::-1]] for p in probs.tolist()
    ]
    pd.DataFrame([row[0] for row in lists]).to_csv("top.csv", index=False)
    pd.DataFrame(lists).to_csv("cells.csv", index=False)
    whole = pd.DataFrame({"label": np.array(known)[labels], "output": lists})
    whole.to_csv("lists.csv"), whole.to_parquet("lists.parquet")
    Path("all.json").write_text(json.dumps(lists))
    Path("all.jsonl").write_text("\n".join(map(json.dumps, lists)))
    for name in ("top.csv", "cells.csv", "lists.csv", "lists.parquet", "all.json", "all.jsonl"):
        cli("apply", "cal.json", name, "--out=out.csv")
        found = pd.read_csv("out.csv")[[f"prob_{x}" for x in known]]
        np.testing.assert_allclose(found, calibration.apply(probs).probs, atol=1e-6, err_msg=name)
        assert ("label" in pd.read_csv("out.csv")) == name.startswith("lists")
    assert score("lists.csv")["accuracy"] == accuracy
    cli("score", "top.csv", status=2)

    # Beside the truth, a score is the second class's.
    pd.DataFrame({"label": labels, "score": probs[:, 1]}).to_csv("share.csv", index=False)
    cli("apply", "cal.json", "share.csv", "--out=out.csv")
    found = pd.read_csv("out.csv")[f"prob_{known[1]}"]
    np.testing.assert_allclose(found, calibration.apply(probs).probs[:, 1], atol=1e-6)


def test_a_models_own_classes_are_no_labels(score, cli):
    probs = honest(np.random.default_rng(0), 300, 3, "weak").probs
    with pytest.raises(camix.InputError, match="own predictions"):
        camix.score(probs, probs.argmax(1))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("input,class,confidence,disagreement,made_by", "0.9,0.1,camix 0.2.0 model=a calibration="),
        ("input,class,confidence", "0.9"),
        ("file,label,score", "0.9"),
        ("file,prediction,note", "seen"),
    ],
)
def test_a_models_output_beside_images_is_not_their_truth(header, cells, tmp_path):
    for i in range(6):
        Image.new("L", (8, 8), i).save(tmp_path / f"{i}.png")
    rows = [f"{i}.png,{'ab'[i % 2]},{cells}" for i in range(6)]
    (tmp_path / "predictions.csv").write_text("\n".join([header, *rows]))
    with pytest.raises(camix.InputError, match="model"):
        read_source(str(tmp_path))
    if "made_by" in header or "prediction" in header:
        rows = [f"{i}.png,{'ab'[i // 3]}" for i in range(6)]
        (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
        assert read_source(str(tmp_path)).train.inputs.names.tolist() == [
            b"%d.png" % i for i in range(6)
        ]
    else:
        assert len(read_source(str(tmp_path), label_column=header.split(",")[1]).train) == 6


def test_minus_one_is_not_both_a_class_and_an_unknown_label():
    probs, labels, _ = simulated(2000, 2)
    check_labels(Predictions.from_probs(probs, labels, ["-1", "1"]), may_be_unknown=True)
    some = Predictions.from_probs(probs, labels * (np.arange(2000) < 400), ["-1", "1"])
    with pytest.raises(camix.InputError, match="not known"):
        check_labels(some, may_be_unknown=True)
