"""Training on a pretrained model: frozen, with adapters, and whole."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import (
    ROOT,
    interrupted,
    saved_logits,
    tensors,
    write_model,
    write_photos,
)
from PIL import Image
from sklearn.linear_model import LogisticRegression

import camix
from camix.data import encoder, splits
from camix.data.encoder import Encoder
from camix.models import Ensemble, mlp
from camix.models.kinds.lora import LoRAEnsemble
from camix.models.pretrained.weights import Pretrained
from camix.runs.folder import RunFolder
from camix.runs.identity import Config
from camix.runs.model import weights_of
from camix.runs.run import RunJob
from camix.runs.summary import summarize

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Makes the config `photos`, on a tiny model and 60 pictures."""
    for name in ("_NEAR", "_BURST"):  # To so small a model, many pictures look alike.
        monkeypatch.setattr(encoder, name, 0.002)
    base = {"model.pretrained": write_model(tmp_path / "tiny"), "train.epochs": 4}
    base |= {"data.name": write_photos(tmp_path / "photos"), "data.folds": 3}
    base |= {"train.learning_rate": 0.02, "train.batch_size": 8}

    def config(**more):
        return camix.load_config(
            "photos", base | {k.replace("__", "."): x for k, x in more.items()}
        )

    return config


def dataset_of(config, tmp_path):
    return RunJob(Config(config), RunFolder(tmp_path / "nothing")).dataset


def files_of(split):
    return [split.file(row)[0] for row in range(len(split))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "policy"),
    [
        ("batch", "feedback"),
        ("deep", "camixup"),
        ("dropout", "forgetting"),
        ("lora", "mixup"),
    ],
)
def test_heads_learn_and_differ_and_predict_as_they_were_tested(kind, policy, photos, tmp_path):
    config = photos(ensemble__method=kind, mixing__method=policy)
    result = camix.train(config, tmp_path / "run")
    assert result["test"]["accuracy"] > 0.8 and saved_logits(tmp_path / "run").std(0).mean() > 0.05
    assert result["validation"]["accuracy"] > 0.8
    assert (result["validation"]["accuracy"] == 1) == (result["temperature"] == 1)
    assert (result["validation"]["n"], result["test"]["n"]) == (48, 12)
    logits = camix.load(tmp_path / "run").logits(files_of(dataset_of(config, tmp_path).originals))
    assert np.allclose(logits, saved_logits(tmp_path / "run"), atol=1e-5)


def test_folds_without_a_mistake_leave_the_temperature_alone():
    split = {"logits": np.float32([[[2, 0], [0, 1]] * 20]), "labels": np.array([0, 1] * 20)}
    assert summarize({"validation": split}, has_folds=True)["temperature"] == 1
    assert summarize({"validation": split}, has_folds=False)["temperature"] < 0.5
    split["labels"][0] = 1
    assert summarize({"validation": split}, has_folds=True)["temperature"] < 0.9


@pytest.mark.slow
def test_validation_is_by_models_that_never_saw_the_example(photos, tmp_path):
    """Labels that are noise can be learnt by heart, and not predicted."""
    noise = write_photos(tmp_path / "noise", 30, colours=dict.fromkeys("ab", (128, 128, 128)))
    config = photos(data__name=noise, train__epochs=40, train__weight_decay=0)
    result = camix.train(config, tmp_path / "run")
    on_all = camix.load(tmp_path / "run").predict(noise)
    assert np.mean([Path(x).parts[0] for x in on_all.inputs] == np.array(on_all.class_name)) > 0.8
    assert result["validation"]["accuracy"] < 0.7 and result["temperature"] > 3


@pytest.mark.slow
def test_any_learner_is_cross_validated_as_scikit_learn_would(photos, tmp_path):
    config = photos(model__name=f"{ROOT}/examples/probe.py:Probe")
    camix.train(config, tmp_path / "run")
    dataset, saved = (
        dataset_of(config, tmp_path),
        RunFolder(tmp_path / "run").predictions("validation"),
    )
    x, y, folds = dataset.train.inputs, dataset.train.labels, dataset.folds
    assert np.bincount(folds).tolist() == [16] * 3
    for fold in range(3):
        model = LogisticRegression(max_iter=1000).fit(x[folds != fold], y[folds != fold])
        wanted = model.predict_proba(x[folds == fold])
        assert np.allclose(np.exp(saved["logits"][0, folds == fold]), wanted, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("finetune", ["frozen", "adapters"])
def test_a_resumed_run_is_the_unbroken_one(
    finetune, photos, tmp_path, monkeypatch, save_every_epoch
):
    config = photos(mixing__method="feedback", model__finetune=finetune)
    whole = camix.train(config, tmp_path / "whole")
    interrupted(config, tmp_path / "broken", monkeypatch)
    assert camix.train(config, tmp_path / "broken")["temperature"] == whole["temperature"]
    assert np.array_equal(saved_logits(tmp_path / "broken"), saved_logits(tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("finetune", "kind", "trained"),
    [("adapters", "batch", "r"), ("adapters", "lora", "lora_b"), ("all", "single", "kernel")],
)
def test_fine_tuning_starts_from_the_model_and_saves_only_what_trains(
    finetune, kind, trained, photos, tmp_path
):
    config = photos(model__finetune=finetune, ensemble__method=kind)
    run = RunJob(Config(config), RunFolder(tmp_path / "run"))
    trainer, test = camix.Trainer(run.learner.recipe, run.dataset), run.dataset.originals
    start = trainer.initial_state().variables
    x = trainer.model.preprocess(run.dataset.held_out["test"].inputs)
    x = np.stack([x] * trainer.model.members(False))
    sowing = trainer.model.clone(sows_features=True)
    sown = sowing.apply(start, x, mutable="intermediates")[1]["intermediates"]
    features = sown["network_0"]["features"][0][: len(test)]
    tolerance = 0.2 if kind == "batch" else 1e-4  # Rank-1 factors start near 1, and not at it.
    assert np.allclose(features, Encoder(run.pretrained).features(test), atol=tolerance)

    assert camix.train(config, tmp_path / "run")["test"]["accuracy"] > 0.8
    saved = flatten_dict(weights_of(run.folder))
    place = ("params", "network_0", "LowRank_0" if kind == "lora" else "Linear_1", trained)
    assert not np.allclose(saved[place], flatten_dict(start)[place], atol=1e-5)
    large = {path[2] for path in saved if path[-1] in ("kernel", "embedding")}
    assert ("Linear_1" in large) == ("Embedding_1" in large) == (finetune == "all")
    if finetune == "all":
        shutil.rmtree(tmp_path / "tiny")
    logits = camix.load(tmp_path / "run").logits(files_of(test))
    assert np.allclose(logits, saved_logits(tmp_path / "run"), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("finetune", ["frozen", "adapters"])
def test_changed_weights_are_refused(finetune, photos, tmp_path):
    config = photos(mixing__method="feedback", model__finetune=finetune)
    camix.train(config, tmp_path / "run")
    recorded = json.loads((tmp_path / "run/run.json").read_text())["pretrained"]
    model = Pretrained.find(str(tmp_path / "tiny"))
    assert (recorded["name"], recorded["sha256"]) == (model.name, model.sha256)
    moved = shutil.copytree(tmp_path / "tiny", tmp_path / "elsewhere/tiny")
    config = camix.load_config(config, {"model.pretrained": moved})
    camix.train(config, tmp_path / "run")
    write_model(moved, tensors(seed=1))
    for use in (
        lambda: camix.load(tmp_path / "run"),
        lambda: camix.train(config, tmp_path / "run"),
    ):
        with pytest.raises(camix.InputError, match="have changed since the run began"):
            use()


@pytest.mark.slow
def test_a_lora_member_is_the_network_with_its_own_weights():
    x = np.random.default_rng(0).normal(size=(2, 5, 6)).astype(np.float32)
    model = Ensemble(lambda x, layers: mlp(x, layers, 1, 7), 3, LoRAEnsemble(size=2, rank=2))
    params = jax.tree.map(lambda w: np.array(w) + 0.1, model.init(jax.random.key(0), x))
    own = params["params"]["network_0"]
    for member, logits in enumerate(model.apply(params, x)):
        a, b = (own["LowRank_0"][name][member] for name in ("lora_a", "lora_b"))
        hidden = x[member] @ (own["Linear_0"]["kernel"] + a @ b) + own["Linear_0"]["bias"]
        head = own[f"Linear_{member + 1}"]
        assert np.allclose(logits, hidden.clip(0) @ head["kernel"] + head["bias"], atol=1e-4)


@pytest.mark.slow
def test_copies_stay_within_one_split_and_fold(photos, tmp_path):
    for path in sorted((tmp_path / "photos").rglob("*.png")):
        shutil.copy(path, path.with_suffix(".copy.png"))
        Image.open(path).resize((60, 48)).save(path.with_suffix(".larger.png"))
    config = photos(data__holdout=0.1)
    dataset = dataset_of(config, tmp_path)
    assert "180 examples have a copy" in dataset.reading and len(dataset.originals) == 36
    names = [x.partition(".")[0] for x in map(dataset.originals.name, range(36))]
    assert set(np.unique(names, return_counts=True)[1]) == {3}
    groups = encoder.group_copies(dataset.train.inputs, 43)
    assert len(set(zip(groups, dataset.folds, strict=True))) == len(set(groups)) == 43


def test_copies_across_the_users_own_splits_leave_training(photos, tmp_path):
    root = tmp_path / "split"
    for seed, name in enumerate(["train", "val", "test"]):
        write_photos(root / name, 8, seed)
    Image.open(root / "train/red/0-3.png").save(root / "test/red/again.bmp")
    dataset = dataset_of(photos(data__name=root), tmp_path)
    assert "Train loses 1 of its examples" in dataset.reading
    sizes = {name: len(split) for name, split in dataset.held_out.items()}
    assert sizes == {"validation": 23, "holdout": 24, "test": 25}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_regrouped_splits_keep_every_example_group_and_class(seed):
    generator = np.random.default_rng(seed)
    groups = generator.integers(0, 40, 150)
    labels = groups % generator.integers(2, 8)
    parts = splits.keep_together(splits.choose(labels, {}, 0.1, 0.1), groups, labels)
    assert sorted(np.concatenate([*parts.values()])) == [*range(150)]
    assert sum(len(set(groups[ids])) for ids in parts.values()) == len(set(groups))
    assert set(labels[parts["train"]]) == set(labels) and abs(len(parts["test"]) - 30) <= 6


def test_a_crowd_of_look_alikes_is_not_one_group():
    generator = np.random.default_rng(0)
    features = np.repeat(generator.normal(size=(3, 64)), 50, 0) + generator.normal(
        0, 0.2, (150, 64)
    )
    features[1] = features[0] + generator.normal(0, 0.05, 64)
    groups = encoder.group_copies(features, 50)
    assert groups[0] == groups[1] and len(set(groups)) == 149


def test_a_burst_of_shots_is_one_group_and_so_is_one_image_throughout():
    generator = np.random.default_rng(0)
    features = generator.normal(size=(200, 64))
    features[:30] = features[0] + generator.normal(0, 0.15, (30, 64))
    groups = encoder.group_copies(features, 100)
    assert len(set(groups[:30])) == 1 and len(set(groups)) == 171
    assert len(set(encoder.group_copies(np.float32([[0.1, 0.7]] * 40), 20))) == 1


@pytest.mark.slow
def test_every_use_of_a_model_is_judged_on_the_same_images(photos, tmp_path):
    for path in sorted((tmp_path / "photos").rglob("*1.png")):
        shutil.copy(path, path.with_suffix(".copy.png"))
    frozen, tuned, other = (
        dataset_of(photos(data__holdout=0.2, **more), tmp_path)
        for more in ({}, {"model__finetune": "all"}, {"data__test": 0.3})
    )
    features = Encoder(Pretrained.find(str(tmp_path / "tiny")))
    held = features.network()(features.model.variables(12), tuned.held_out["holdout"].inputs)
    assert np.allclose(held, frozen.held_out["holdout"].inputs, atol=1e-4)
    assert files_of(frozen.originals) == files_of(tuned.originals)
    assert frozen.info.fingerprint == tuned.info.fingerprint != other.info.fingerprint


@pytest.mark.slow
def test_a_class_of_one_image_and_a_cache_that_cannot_be_written_warn(photos, tmp_path, own_cache):
    write_photos(tmp_path / "photos", 1, seed=5, colours={"yellow": (250, 250, 0)})
    (own_cache / "camix").write_text("in the way")
    with pytest.warns(UserWarning) as found:
        dataset_of(photos(), tmp_path)
    messages = " ".join(str(each.message) for each in found)
    assert "Features are not cached" in messages and "copies aside: yellow." in messages


@pytest.mark.slow
def test_only_the_images_in_use_are_encoded(photos, tmp_path, monkeypatch):
    seen, features = [], Encoder.features
    monkeypatch.setattr(
        Encoder, "features", lambda e, x, d: seen.append(len(x)) or features(e, x, d)
    )
    dataset = dataset_of(photos(data__name="digits", data__train_limit=50), tmp_path)
    assert seen == [50, len(dataset.held_out["test"])]


def test_a_runs_identity_has_only_the_keys_in_effect(photos):
    def key(**more):
        return Config(photos(**more)).key

    assert key() == key(data__validation=0.3, train__pretrained_rate_factor=1) != key(data__folds=4)
    tuned = {"model__finetune": "all"}
    assert key(**tuned) == key(**tuned, data__folds=4, model__name="forest") != key()
    assert key(**tuned) != key(**tuned, train__pretrained_rate_factor=1)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("images", {"model.pretrained": "us/tiny"}, "augment.crop=0 --config.model.name=mlp"),
        ("photos", {"mixing.blend": "cutmix"}, "see its features, not images"),
        ("photos", {"model.finetune": "all", "model.whiten": True}, "has its own start"),
        ("digits", {"model.finetune": "all"}, "needs model.pretrained"),
        ("photos", {"train.init_from": "earlier"}, "may have seen its images"),
        ("photos", {"data.folds": 1}, "0, or from 2"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(config, overrides, message):
    with pytest.raises(camix.InputError, match=message):
        camix.load_config(config, overrides)


def test_rows_of_numbers_are_refused(photos, tmp_path):
    with pytest.raises(camix.InputError, match="takes image files"):
        camix.train(photos(data__name="five_clusters"), tmp_path / "run")
