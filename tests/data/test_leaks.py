"""No figure has seen its answers. Labels are arbitrary, so accuracy above chance is a leak."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import tiny_config, write_model
from PIL import Image

import camix
from camix.data import splits
from camix.data.dataset import load_dataset
from camix.runs.exposure import dataset_of
from camix.runs.folder import RunFolder
from camix.runs.identity import Config
from camix.runs.run import RunJob

LEARNS_BY_HEART = {"model__width": 128, "train__epochs": 15, "train__batch_size": 16}
LEARNS_BY_HEART |= {"ensemble__method": "single", "train__learning_rate": 0.003}


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(count, seed=0):
    generator = np.random.default_rng(seed)
    return generator.integers(0, 256, (count, 8, 8, 3), np.uint8), generator.integers(0, 4, count)


def rows_of(split):
    inputs = split.inputs
    if isinstance(inputs, np.ndarray):
        return {row.tobytes() for row in inputs}
    return {Image.open(inputs.file(row)[0]).tobytes() for row in range(len(inputs))}


def check_apart(dataset, key=rows_of):
    parts = [key(split) for split in (dataset.train, *dataset.held_out.values())]
    assert all(parts) and sum(map(len, parts)) == len(set().union(*parts))


def write_subjects(root, column="patient_id", subjects=range(40), seed=0):
    """Five views of each subject, whose first pixel is its number."""
    (root / "images").mkdir(parents=True, exist_ok=True)
    generator, rows = np.random.default_rng(seed), []
    for subject in subjects:
        base = np.random.default_rng(subject).integers(20, 236, (8, 8, 3))
        for view in range(5):
            pixels = np.uint8(base + generator.integers(-15, 16, base.shape))
            pixels[0, 0] = subject
            Image.fromarray(pixels).save(root / "images" / (name := f"{subject}-{view}.png"))
            rows.append((name, "ab"[subject % 2], f"P{subject}"))
    pd.DataFrame(rows, columns=["file", "label", column]).to_csv(root / "labels.csv", index=False)
    return str(root)


def subjects_of(split):
    return set(split.inputs[:, 0, 0, 0])


@pytest.mark.parametrize(("suffix", "stream"), [("png", False), ("bmp", False), ("png", True)])
def test_a_file_and_its_copy_stay_in_one_split(suffix, stream, tmp_path):
    for index, (pixels, label) in enumerate(zip(*noise(60), strict=True)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        for name in (f"{index}.png", f"{index} copy.{suffix}"):
            Image.fromarray(pixels).save(tmp_path / str(label) / name)
    dataset = load_dataset(str(tmp_path), stream=stream, validation=0.2, holdout=0.1)
    check_apart(dataset)
    assert len(dataset.held_out["test"]) == 24 and "120 examples have a copy" in dataset.reading


@pytest.mark.slow
def test_equal_arrays_do_not_flatter_the_test_and_count_as_one_in_its_interval():
    x, y = noise(200)
    data = np.tile(x, (3, 1, 1, 1)), np.tile(y, 3)
    test = camix.train(tiny_config(**LEARNS_BY_HEART), "run", data=data)["test"]
    assert test["accuracy"] < 0.45 and (test["n"], round(test["effective_n"], -1)) == (120, 40)
    leaky = camix.train(tiny_config(**LEARNS_BY_HEART, data__copies="apart"), "leaky", data=data)
    assert leaky["test"]["accuracy"] > 0.7


def test_the_datas_own_test_split_is_kept_and_training_loses_its_copies():
    x, y = noise(100)
    np.savez("data.npz", x_train=x[:80], y_train=y[:80], x_test=x[70:], y_test=y[70:])
    dataset = load_dataset("data.npz")
    check_apart(dataset)
    assert len(dataset.held_out["test"]) == 30 and "Train loses" in dataset.reading
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    with pytest.raises(camix.InputError, match=r"data\.copies=apart"):
        load_dataset("data.npz")


@pytest.mark.parametrize("column", ["patient_id", "Subject", "PatientID", "mouse_id"])
def test_a_column_of_groups_is_found(column, tmp_path):
    check_apart(load_dataset(write_subjects(tmp_path, column), holdout=0.1), subjects_of)


def test_a_column_that_cuts_across_patients_does_not_win():
    (x, y), rows = noise(480), np.arange(480)
    x[:, 0, 0, 0] = rows // 12
    np.savez("data.npz", x=x, y=y, patient_id=rows // 12, view_id=rows % 12)
    check_apart(load_dataset("data.npz"), subjects_of)
    np.savez("data.npz", x=x, y=y, mouse_id=rows // 12, view_id=rows % 12)
    with pytest.raises(camix.InputError, match="group_column=mouse_id"):
        load_dataset("data.npz")


@pytest.mark.slow
def test_new_arrays_are_grouped_by_the_runs_own_column(cli):
    for seed, name in enumerate(["data.npz", "later.npz"]):
        x, y = noise(200, seed)
        np.savez(name, x=x, y=y, farm=np.arange(200) // 5)
    result = camix.train(tiny_config(data__name="data.npz", data__group_column="farm"), "run")
    unseen = result["test"]["n"]
    assert json.loads(cli("evaluate", "run", "--data=later.npz", "--json"))["n"] == unseen
    cli("predict", "run", "later.npz", "--probs", "--scaled", "--out=later.csv")
    assert pd.read_csv("later.csv")["seen_in_training"].sum() == 200 - unseen


def test_a_column_that_may_be_groups_is_for_the_user_to_settle(tmp_path):
    name = write_subjects(tmp_path, "origin")
    with pytest.raises(camix.InputError, match=r"group_column=origin.*group_column=none"):
        load_dataset(name)
    check_apart(load_dataset(name, group_column="origin"), subjects_of)
    loose = load_dataset(name, group_column="none")
    assert subjects_of(loose.train) & subjects_of(loose.held_out["test"])
    with pytest.raises(camix.InputError, match="has no 'orign'"):
        load_dataset(name, group_column="orign")


def test_arrays_have_groups_too_and_training_refuses_weights():
    (x, y), groups = noise(200), np.arange(200) // 5
    x[:, 0, 0, 0] = groups
    np.savez("data.npz", x=x, y=y, groups=groups)
    check_apart(load_dataset("data.npz"), subjects_of)
    np.savez("data.npz", x=x, y=y, sample_weight=groups)
    with pytest.raises(camix.InputError, match="weight_column=none"):
        load_dataset("data.npz")
    assert load_dataset("data.npz", weight_column="none").train.groups is None


@pytest.mark.slow
def test_a_group_stays_in_one_fold(tmp_path, own_cache):
    keys = {"model.pretrained": write_model(tmp_path / "tiny"), "data.copies": "apart"}
    config = camix.load_config("photos", keys | {"data.name": write_subjects(tmp_path / "data")})
    dataset = RunJob(Config(config), RunFolder("nothing")).dataset
    assert np.bincount(np.unique(dataset.train.groups, return_inverse=True)[1]).tolist() == [5] * 32
    assert len({*zip(dataset.train.groups, dataset.folds, strict=True)}) == 32


@pytest.mark.slow
def test_new_views_of_a_trained_subject_are_left_out(tmp_path, cli):
    name = write_subjects(tmp_path / "data")
    result = camix.train(tiny_config(**LEARNS_BY_HEART, data__name=name), "run")
    assert result["test"]["accuracy"] < 0.9
    trained = len(subjects_of(dataset_of(RunFolder("run")).train))
    write_subjects(tmp_path / "later", subjects=range(60), seed=1)
    found = json.loads(cli("evaluate", "run", "--data=later", "--json"))
    assert (found["n"] + found["n_fitted"], found["n_seen_in_training"]) == (
        300 - 5 * trained,
        5 * trained,
    )
    cli("predict", "run", "later", "--probs", "--no-scaled", "--out=later.csv")
    assert pd.read_csv("later.csv")["seen_in_training"].sum() == 5 * trained
    flag = "--config.data.group_column=none"
    assert json.loads(cli("evaluate", "run", "--data=later", "--json", flag))["n"] == 300


@pytest.mark.slow
def test_nothing_that_an_earlier_run_trained_on_is_held_out(cli):
    x, y = noise(420)
    trained, source = set(), ""
    for count in (400, 410, 420):  # The third run knows of the first through the second.
        np.savez("data.npz", x=x[:count][::-1], y=y[:count][::-1])
        config = tiny_config(**LEARNS_BY_HEART, data__name="data.npz", train__init_from=source)
        result = camix.train(config, source := f"run{count}")
        dataset = dataset_of(RunFolder(source))
        assert not any(trained & rows_of(split) for split in dataset.held_out.values())
        assert result["test"]["accuracy"] < 0.42 and result["test"]["n"] >= 80
        trained |= rows_of(dataset.train)


@pytest.mark.slow
def test_evaluate_and_calibrate_leave_out_training_examples(cli):
    x, y = noise(400)
    np.savez("data.npz", x=x, y=y)
    np.save("labels.npy", y)
    result = camix.train(tiny_config(**LEARNS_BY_HEART, data__name="data.npz"), "run")
    unseen = result["test"]["n"] + result["validation"]["n"]
    found = json.loads(cli("evaluate", "run", "--data=data.npz", "--json"))
    assert (found["n"], found["n_seen_in_training"]) == (result["test"]["n"], 400 - unseen)
    assert found["n_fitted"] == result["validation"]["n"]
    assert found["accuracy"] < 0.4

    cli("predict", "run", "data.npz", "--probs", "--no-scaled", "--out=all.csv")
    assert json.loads(cli("score", "all.csv", "--labels=labels.npy", "--json"))["n"] == unseen
    cli("calibrate", "all.csv", "--labels=labels.npy", "--out=cal.json")
    assert camix.Calibration.load("cal.json").examples == unseen
    table = pd.read_csv("all.csv").assign(true_label=y)
    table[table["seen_in_training"]].to_csv("seen.csv", index=False)
    assert "trained on all" in cli("calibrate", "seen.csv", "--out=x.json", "--risk=0.1", status=2)


@pytest.mark.slow
def test_a_calibration_is_not_judged_on_its_own_examples(cli):
    x, y = noise(600)
    np.savez("data.npz", x=x[:400], y=y[:400])
    result = camix.train(tiny_config(data__name="data.npz", data__holdout=0.2), "run")
    cli("calibrate", "run", "--coverage=0.8", "--out=of_run.json")
    words = "evaluate", "run", "--json", "--trust-labels"
    found = json.loads(cli(*words, "--data=data.npz", "--calibration=of_run.json"))
    assert found["n"] == result["test"]["n"]
    assert found["n_fitted"] == result["validation"]["n"] + result["holdout"]["n"]

    np.savez("some.npz", x=x[400:520], y=y[400:520]), np.savez("more.npz", x=x[400:], y=y[400:])
    cli("predict", "run", "some.npz", "--probs", "--out=some.csv")
    pd.read_csv("some.csv").assign(true_label=y[400:520]).to_csv("some.csv")
    cli("calibrate", "some.csv", "--out=of_file.json", "--method=temperature")
    found = json.loads(cli(*words, "--data=more.npz", "--calibration=of_file.json"))
    assert (found["n"], found["n_fitted"]) == (80, 120)


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "digits"), [(2, 1), (2, 3), (2, 17), (5, 2), (5, 17)])
def test_fitted_rows_are_known_again_and_rows_that_only_equal_them_are_not(classes, digits):
    generator = np.random.default_rng(0)
    probs = generator.dirichlet(np.full(classes, 0.3), 2000)
    labels = generator.multinomial(1, probs).argmax(1)
    probs = probs.round(digits)
    probs /= probs.sum(1, keepdims=True)
    calibration = camix.calibrate(probs[:500], labels[:500], method="isotonic")

    def counts(rows):
        card = camix.score(probs[rows], labels[rows], calibration=calibration)
        return card["n"], card["n_fitted"]

    assert counts(np.arange(500, 2000)) == (1500, 0)
    assert counts(np.arange(200, 2000)) == (1500, 300)
    with pytest.raises(camix.InputError, match="fitted to all 499"):
        counts(np.delete(np.arange(500), 250))
    if digits == 17:
        assert counts(generator.permutation(np.arange(490, 2000))) == (1500, 10)


@pytest.mark.slow
def test_where_copies_are_apart_equal_does_not_mean_seen(cli):
    generator = np.random.default_rng(0)
    for name in ("data", "fresh"):
        x = generator.integers(0, 2, (600, 5)).astype(np.float32)
        y = (x.sum(1) + generator.normal(size=600) > 2.5).astype(int)
        np.savez(f"{name}.npz", x=x, y=y)
    np.save("labels.npy", y)
    keys = {"data__copies": "apart", "augment__crop": 0, "augment__flip": False}
    result = camix.train(tiny_config(data__name="data.npz", **keys), "run")
    assert json.loads(cli("evaluate", "run", "--data=fresh.npz", "--json"))["n"] == 600
    own = json.loads(cli("evaluate", "run", "--data=data.npz", "--json"))
    assert own["n"] == result["test"]["n"]
    cli("predict", "run", "fresh.npz", "--probs", "--out=fresh.csv")
    cli("calibrate", "fresh.csv", "--labels=labels.npy", "--out=cal.json")
    assert camix.Calibration.load("cal.json").examples == 600
    cli("adapt", "run", "fresh.npz", "--labels=labels.npy", "--out=adapted.json")
    further = tiny_config(data__name="fresh.npz", train__init_from="run", **keys)
    assert camix.train(further, "further")["test"]["n"] == result["test"]["n"]


@pytest.mark.parametrize("seed", range(20))
def test_redrawn_splits_keep_groups_whole_and_what_must_train_in_train(seed):
    generator = np.random.default_rng(seed)
    groups = generator.integers(0, 60, 300)
    labels, must_train = groups % 3, np.isin(groups, generator.choice(60, seed * 3))
    first = splits.choose(labels, (), validation=0.1, holdout=0.1)
    parts = splits.keep_together(first, groups, labels, must_train)
    assert sorted(np.concatenate([*parts.values()])) == [*range(300)]
    assert sum(len({*groups[ids]}) for ids in parts.values()) == len({*groups})
    assert must_train[parts["train"]].sum() == must_train.sum()
    assert {*labels[parts["train"]]} == {0, 1, 2} and all(map(len, parts.values()))
