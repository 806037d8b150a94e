"""`camix calibrate`, `apply` and `score --calibration`, on other frameworks' files."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.special
from helpers import simulated

import camix
from camix.cli.parser import parse
from camix.tools.calibration import calibrate_and_apply

NAMES = np.array(["cat", "dog, wild", "=fox"])
LOGITS, LABELS = simulated(600, classes=3)
PROBS = scipy.special.softmax(LOGITS, 1)
COLUMNS = [f"prob_{name}" for name in NAMES]


@pytest.fixture
def here(tmp_path, monkeypatch, cli):
    """A folder with the table pets.csv and its calibration cal.json."""
    monkeypatch.chdir(tmp_path)
    table = {"id": [f"{row:05}" for row in range(600)], "truth": NAMES[LABELS], "note": 'a "b", c'}
    table |= dict(zip(COLUMNS, PROBS.T, strict=True)) | {"confidence": PROBS.max(1)}
    pd.DataFrame(table).to_csv("pets.csv", index=False)
    flags = "--method=temperature", "--coverage=0.9", "--risk=0.2"
    return cli("calibrate", "pets.csv", "--out=cal.json", *flags)


def read(name):
    return pd.read_csv(name, dtype=str, keep_default_na=False)


def calibrated():
    return camix.Calibration.load("cal.json").apply(PROBS)


def our_probs(name):
    return pd.read_csv(name)[COLUMNS].to_numpy()


def test_the_command_fits_what_python_does_and_reports_on_the_unseen_half(here, cli):
    options = {"method": "temperature", "coverage": 0.9, "risk": 0.2, "class_names": NAMES}
    in_python = camix.calibrate(PROBS, LABELS, **options)
    assert np.allclose(in_python.apply(PROBS).probs, calibrated().probs, atol=1e-6)
    assert in_python.examples == 300 and "the other half, n=300" in here
    assert "cross-validation, n=600" in cli("calibrate", "pets.csv", "--out=all.json")


def test_before_and_after_do_not_flatter_a_calibrator_that_learns_by_heart(here, cli):
    read("pets.csv")[:60].to_csv("few.csv", index=False)
    lines = cli("calibrate", "few.csv", "--out=iso.json", "--method=isotonic").splitlines()
    before, after = (float(line.split()[2]) for line in lines if line[:5] in ("Befor", "After"))
    on_its_own = json.loads(
        cli("score", "few.csv", "--calibration=iso.json", "--json", "--trust-labels")
    )
    assert on_its_own["nll"] < before < after


def test_apply_keeps_the_users_columns_and_score_reads_the_result(here, cli):
    cli("apply", "cal.json", "pets.csv", "--out=out.csv")
    given, written, wanted = read("pets.csv"), read("out.csv"), calibrated()
    assert written[["id", "truth", "note"]].equals(given[["id", "truth", "note"]])
    assert written["uncalibrated_confidence"].equals(given["confidence"])
    assert set(written["pred_label"]) == {"cat", "dog, wild", "'=fox"}
    assert np.allclose(our_probs("out.csv"), wanted.probs, atol=1e-6)
    assert [*map(json.loads, written["prediction_set"])] == [list(NAMES[x]) for x in wanted.sets]
    assert (
        (written["abstain"] == "True") == wanted.abstain
    ).all() and 0 < wanted.abstain.mean() < 1

    card = json.loads(
        cli("score", "pets.csv", "--calibration=cal.json", "--json", "--trust-labels")
    )
    again = json.loads(cli("score", "out.csv", "--json"))
    assert again["nll"] == pytest.approx(card["nll"]) and card["nll"] < card["before"]["nll"]
    accepted = ~wanted.abstain
    risk = np.mean(wanted.probs.argmax(1)[accepted] != LABELS[accepted])
    assert (card["accepted"], card["risk"]) == pytest.approx((accepted.mean(), risk))
    assert card["set_size"] == wanted.sets.sum(1).mean() and {"aurc", "augrc"} < card.keys()
    assert "Predictions accepted" in cli(
        "score", "pets.csv", "--calibration=cal.json", "--trust-labels"
    )


LAYOUTS = {
    "unlabelled": lambda x: x.drop(columns="truth").to_csv("new.csv", index=False),
    "partly labelled": lambda x: x.assign(truth=x.truth[:9]).to_csv("new.csv", index=False),
    "placeholders": lambda x: x.assign(truth=-1, target=7).to_csv("new.csv", index=False),
    "capitals": lambda x: x.rename(columns=str.upper).to_csv("new.csv", index=False),
    "scores alone": lambda x: x[COLUMNS].to_csv("new.csv", index=False),
    "another order": lambda x: x[x.columns[::-1]].to_csv("new.csv"),
    "plain names": lambda x: x[["id", *COLUMNS]].set_axis(["id", *NAMES], axis=1).to_csv("new.csv"),
    "a spreadsheet's": lambda x: x.to_csv("new.csv", sep=";", decimal=",", encoding="utf-8-sig"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_apply_reads_tables_with_or_without_labels(layout, here, cli):
    LAYOUTS[layout](pd.read_csv("pets.csv"))
    cli("apply", "cal.json", "new.csv", "--out=out.csv")
    assert np.allclose(our_probs("out.csv"), calibrated().probs, atol=1e-6)


def test_blank_lines_and_a_title_do_not_shift_the_users_cells(here, cli, tmp_path):
    header, *rows = (tmp_path / "pets.csv").read_text().splitlines()
    (tmp_path / "new.csv").write_text(
        "\n".join(["Pets", "", header, rows[0], "", ",,,", *rows[1:]])
    )
    cli("apply", "cal.json", "new.csv", "--out=out.csv")
    assert read("out.csv")["id"].equals(read("pets.csv")["id"])


def test_apply_reads_and_writes_arrays(here, cli):
    np.save("new.npy", np.stack([LOGITS] * 2))
    np.savez("new.npz", probs=PROBS[:, ::-1], class_names=NAMES[::-1], ids=np.arange(600) / 3)
    cli("apply", "cal.json", "new.npy", "--logits", "--out=out.csv")
    assert np.allclose(our_probs("out.csv"), calibrated().probs, atol=1e-6)
    cli("apply", "cal.json", "new.npz", "--out=out.npz")
    found = np.load("out.npz")
    assert np.allclose(found["probs"], calibrated().probs) and (found["class_names"] == NAMES).all()
    assert (found["prediction_set"] == calibrated().sets).all() and found["ids"][1] == 1 / 3


def test_whatever_else_a_file_holds_is_kept_or_named(here, cli):
    read("pets.csv").rename(columns={"id": "file"}).to_csv("new.csv", index=False)
    cli("apply", "cal.json", "new.csv", "--out=out.npz")
    assert np.load("out.npz")["file"][7] == "00007"
    np.savez("new.npz", probs=PROBS, epoch=5, ids=np.array([None] * 600), who=["=1"] * 600)
    with pytest.warns(UserWarning) as found:
        calibrate_and_apply.apply_command(parse(["apply", "cal.json", "new.npz", "--out=o.csv"]))
    assert len(found) == 2 and set(read("o.csv")["who"]) == {"'=1"}


def test_spaces_after_commas_change_nothing(here, cli):
    table = read("pets.csv").drop(columns="truth").assign(member=True)
    text = table.assign(made_by="camix 0.2.0 model= calibration=").to_csv(index=False)
    for name, content in {"clean": text, "spaced": text.replace(",", ", ")}.items():
        Path(f"{name}.csv").write_text(content)
        cli("apply", "cal.json", f"{name}.csv", f"--out={name}.npz")
    np.testing.assert_array_equal(np.load("spaced.npz")["probs"], np.load("clean.npz")["probs"])


def test_columns_without_names_are_in_the_calibrations_order(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    names = np.array(["0", "2", "1"])
    camix.calibrate(PROBS, names[LABELS], class_names=names, method="none").save("cal.json")
    np.save("new.npy", np.eye(3))
    cli("apply", "cal.json", "new.npy", "--out=out.csv")
    assert [*read("out.csv")["pred_label"]] == ["0", "2", "1"]


def test_a_pipelines_label_and_score_stay_its_prediction(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    names, (logits, labels) = np.array(["NEGATIVE", "POSITIVE"]), simulated(300, classes=2)
    table = {"label": names[logits.argmax(1)], "score": scipy.special.softmax(logits, 1).max(1)}
    pd.DataFrame(table | {"true_label": names[labels]}).to_csv("seen.csv", index=False)
    pd.DataFrame(table).to_csv("new.csv", index=False)
    cli("calibrate", "seen.csv", "--out=cal.json", "--label-column=true_label")
    cli("apply", "cal.json", "new.csv", "--out=out.csv", "--label-column=true_label")
    assert (read("out.csv")["pred_label"] == table["label"]).all()


def test_other_classes_and_other_mistakes_are_refused(here, cli):
    table = read("pets.csv").drop(columns="truth")
    table.rename(columns={"prob_cat": "prob_cow"}).to_csv("cows.csv", index=False)
    np.save("four.npy", simulated(5)[0])
    for words, message in {
        ("cows.csv", "--out=x.csv"): "is for 3 classes (cat, ",
        ("four.npy", "--logits", "--out=x.csv"): "are of 4 classes",
        ("pets.csv", "--out=pets.csv"): "would overwrite",
        ("pets.csv", "--out=x.xlsx"): ".csv or .npz",
    }.items():
        assert message in cli("apply", "cal.json", *words, status=2)
    assert "as a calibration" in cli("apply", "pets.csv", "cal.json", "--out=x.csv", status=2)


def test_one_column_of_two_classes(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    logits, labels = simulated(300, classes=2)
    table = pd.DataFrame({"y_true": labels, "y_prob": scipy.special.softmax(logits, 1)[:, 1]})
    table.to_csv("seen.csv", index=False)
    table[["y_prob"]].to_csv("new.csv", index=False)
    cli("calibrate", "seen.csv", "--out=cal.json", "--method=platt")
    cli("apply", "cal.json", "new.csv", "--out=out.csv")
    fitted = json.loads((tmp_path / "cal.json").read_text())["calibrator"]
    wanted = scipy.special.expit(fitted["slope"] * (logits[:, 1] - logits[:, 0]) + fitted["offset"])
    assert np.allclose(pd.read_csv("out.csv")["prob_1"], wanted, atol=1e-5)
    likely = table["y_prob"] > 0.5
    table[likely].assign(y_pred=1).to_csv("new.csv", index=False)
    cli("apply", "cal.json", "new.csv", "--out=out.csv")
    assert np.allclose(pd.read_csv("out.csv")["prob_1"], wanted[likely], atol=1e-5)


def test_top_labels_get_a_calibrated_confidence_and_no_sets(here, cli, tmp_path):
    rows = zip(LABELS, PROBS.argmax(1), PROBS.max(1), strict=True)
    with (tmp_path / "top.csv").open("w") as file:
        csv.writer(file).writerows([("true_label", "pred_label", "confidence"), *rows])
    cli("calibrate", "top.csv", "--out=top.json", "--risk=0.2")
    cli("apply", "top.json", "top.csv", "--out=out.csv")
    card = json.loads(cli("score", "top.csv", "--calibration=top.json", "--json", "--trust-labels"))
    assert (
        card["ece"] < card["before"]["ece"] / 2 and card["accuracy"] == card["before"]["accuracy"]
    )
    assert json.loads(cli("score", "out.csv", "--json"))["ece"] == pytest.approx(
        card["ece"], abs=1e-6
    )
    for flag in ("--coverage=0.9", "--method=temperature"):
        assert "top labels only" in cli("calibrate", "top.csv", "--out=x.json", flag, status=2)
    assert "top labels only" in cli("apply", "cal.json", "top.csv", "--out=x.csv", status=2)
    assert "is for 3 classes" in cli("apply", "top.json", "pets.csv", "--out=x.csv", status=2)
