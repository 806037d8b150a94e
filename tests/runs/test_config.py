"""Configs: defaults, overrides, and the errors that name a bad key."""

import inspect
import json

import pytest
from helpers import ROOT

import camix
from camix.data.dataset import READERS
from camix.models.backbones import BACKBONES
from camix.plugins.sources import shipped
from camix.runs import registry, schema
from camix.runs.identity import Config


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("dropout", (512, 0.2, 200, 6e-4)),
        ("batch", (128, 0.1, 250, 6e-4)),
        ("deep", (512, 0.4, 200, 4e-4)),
    ],
)
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_the_kind_picks_its_recipe(name, kind, expected):
    train = camix.load_config(name, {"ensemble.method": kind}).train
    assert (train.batch_size, train.learning_rate, train.epochs, train.weight_decay) == expected


def test_overrides_come_after_the_recipe_and_are_parsed():
    flags = {
        "train.epochs": "10",
        "ensemble.method": "dropout",
        "augment.flip": "false",
        "train.decay_at": "0.5,0.8",
    }
    config = camix.load_config("cifar10", flags)
    assert (config.train.epochs, config.train.learning_rate) == (10, 0.2)
    assert (config.augment.flip, config.train.decay_at) == (False, (0.5, 0.8))


def test_another_backbone_gets_its_own_sizes():
    def sizes(config):
        return registry.model_sizes(schema.flatten(config))

    assert sizes(camix.load_config("cifar10", {"model.name": "mlp"})) == {
        "model.depth": 2,
        "model.width": 256,
    }
    config = camix.load_config("digits")
    config.model.name = "convnet"
    assert sizes(camix.load_config(config)) == {"model.depth": 3, "model.width": 32}


@pytest.mark.parametrize("name", BACKBONES)
def test_a_runs_key_has_the_sizes_that_its_backbone_defaults_to(name):
    parameters = inspect.signature(BACKBONES[name]).parameters
    sizes = {f"model__{k}": parameters[k].default for k in ("depth", "width") if k in parameters}
    assert key(model__name=name) == key(model__name=name, **sizes)


def test_no_built_in_data_set_is_taken_for_a_path():
    assert [camix.load_config("digits", {"data.name": n}).data.name for n in READERS] == [*READERS]


def test_a_config_file_need_not_give_a_default_kind(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import camix\ndef get_config(kind):\n    return camix.default_config(kind)"
    )
    assert camix.load_config(tmp_path / "mine.py").ensemble.method == "batch"


@pytest.mark.parametrize("name", shipped("camix.configs"))
def test_a_saved_config_is_the_same_run(name, tmp_path):
    config = camix.load_config(name)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    assert camix.load_config(tmp_path / "config.json").to_dict() == config.to_dict()


def key(**overrides):
    return Config(
        camix.load_config("digits", {k.replace("__", "."): v for k, v in overrides.items()})
    ).key


def test_an_option_may_be_a_list_of_mappings():
    option = "train.optimizer_options.groups"
    config = Config(camix.load_config("digits", {option: [{"rate": 0.1}], "train.epochs": 3}))
    assert (config[option], config.train.epochs) == ([{"rate": 0.1}], 3)


def test_a_runs_key_ignores_what_cannot_affect_it():
    assert key() == key(
        mixing__alpha=0.3, data__dir="/elsewhere", ensemble__dropout_rate=0.5, forest__trees=3
    )
    assert key(ensemble__method="single") == key(ensemble__method="single", ensemble__size=9)
    distinct = [
        key(),
        key(seed=1),
        key(mixing__method="mixup"),
        key(mixing__method="mixup", mixing__alpha=0.3),
    ]
    assert len(set(distinct)) == 4


def test_released_keys_survive_new_settings(monkeypatch):
    monkeypatch.setitem(schema.SETTINGS, "train.new_option", schema.Setting(0))
    assert key(mixing__method="camixup", ensemble__options__start="normal") == "94f70931fb"
    assert key(mixing__method="camixup") != "94f70931fb"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.train.epoch=3", "Did you mean 'train.epochs'"),
        ("--config=digts", "Did you mean 'digits'"),
        ("--config.mixing.method=camixp", "Did you mean 'camixup'"),
        ("--config.ensemble.method=bach", "Did you mean 'batch'"),
        ("--config.model.name=convent", "Did you mean 'convnet'"),
        ("--config.data.name=cifar-10", "Did you mean 'cifar10'"),
        ("--config.train.epochs=many", "train.epochs must be a whole number"),
        ("--config.train.epochs=1.5", "train.epochs must be a whole number"),
        ("--config.train.epochs", "needs a value"),
        ("--config.mixing.alpha=0", "mixing.alpha must be above 0"),
        ("--config.mixing.alpha=nan", "mixing.alpha must be a number"),
        ("--config.train.batch_size=5000", "larger than the 1006 training examples"),
        ("--config=cifar10 --config.model.depth=12", "6n + 4"),
        ("--config.augment.jensen_shannon=12", "needs augment.augmix=true"),
        (
            "--config.data.name=five_clusters --config.augment.flip=true",
            "--config.augment.flip=false",
        ),
        ("--config.mixing.method=missing.py:policy", "There is no file"),
        ("--config=cifar10 --config.data.dir=gs://bucket", "Only TFDS data"),
        ("--config=missing.json", "Cannot read the config"),
        ("--rerum", "Did you mean '--rerun'"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing(cli, tmp_path, flags, message):
    assert message in cli("train", *flags.split(), f"--workdir={tmp_path / 'run'}", status=2)
    assert not (tmp_path / "run").exists()


def test_a_mistyped_key_in_a_config_file(cli, tmp_path):
    source = (
        "import camix\ndef get_config():\n    c = camix.default_config()\n"
        + "    c.train.epoch = 3\n    return c"
    )
    (tmp_path / "mine.py").write_text(source)
    assert '"epochs"' in cli(
        "train", f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}/run", status=2
    )


def test_the_manual_documents_every_key():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in schema.SETTINGS if f"`{key}`" not in manual] == []
