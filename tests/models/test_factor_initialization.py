"""How the rank-1 factors of a BatchEnsemble's members are initialised."""

import csv
import dataclasses

import jax
import numpy as np
import pytest
from helpers import (
    TINY_FLAGS,
    assert_close,
    tiny_config,
    trainer_for,
    write_model,
)

import camix
from camix.models import BatchEnsemble, Ensemble, MCDropout, convnet
from camix.models.pretrained.weights import Pretrained
from camix.runs import assemble, migrations, schema
from camix.runs.identity import Config


@dataclasses.dataclass(frozen=True)
class Mine(BatchEnsemble):
    pass


def kind_of(config):
    return assemble.model_recipe(schema.flatten(config)).kind


def factors(start, **overrides):
    trainer = trainer_for(ensemble__options__start=start, model__width=256, **overrides)
    layers = trainer.initial_state().params["network_0"].values()
    return [layer[name] for layer in layers for name in "rs" if name in layer]


def test_the_published_start_is_normal_around_one():
    found = np.concatenate(factors("normal"), axis=None)
    assert (found.mean(), found.std()) == pytest.approx((1, 0.5), abs=0.03)


@pytest.mark.slow
def test_signs_are_in_every_factor():
    for factor in factors("signs"):
        assert set(factor.flat) == {-1, 1} and abs(factor.mean()) < 0.4


@pytest.mark.slow
def test_few_signs_are_a_tenth():
    found = np.concatenate(factors("few_signs"), axis=None)
    assert set(found) == {-1, 1} and np.mean(found < 0) == pytest.approx(0.1, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_ends_have_different_signs_on_the_input_and_a_head_each(seed):
    model = Ensemble(convnet, 10, BatchEnsemble(start="ends"))
    x = np.zeros((4, 1, 32, 32, 3), np.float32)
    layers = jax.jit(model.init)(jax.random.key(seed), x)["params"]["network_0"]
    signs = layers["Linear_0"].pop("r")
    assert set(np.ravel(signs)) == {-1, 1} and len(np.unique(signs, axis=0)) == 4
    assert all((own[name] == 1).all() for own in layers.values() for name in {*"rs"} & {*own})
    heads = np.array([layers[f"Linear_{4 + member}"]["kernel"].ravel() for member in range(4)])
    assert np.abs(np.corrcoef(heads) - np.eye(4)).max() < 0.15
    single = jax.eval_shape(
        Ensemble(convnet, 10, camix.models.Single()).init, jax.random.key(0), x[:1]
    )
    sizes = [sum(x.size for x in jax.tree.leaves(tree)) for tree in (layers, single["params"])]
    assert sizes[0] < 1.1 * sizes[1]


def test_a_recipe_and_a_config_give_one_start():
    configured = trainer_for(ensemble__method=BatchEnsemble(4))
    recipe = camix.Recipe(configured.recipe.backbone, BatchEnsemble(4))
    plain = camix.Trainer(recipe, configured.dataset)
    assert_close(plain.initial_state().params, configured.initial_state().params, 0)


@pytest.mark.parametrize(("number", "start"), [(1, "normal"), (2, "normal"), (3, None)])
def test_a_stored_kind_whose_config_named_no_start_keeps_its_own(number, start):
    assert migrations.kind_as_trained(Mine(), "batch", {}, number).start == start


def test_fine_tuning_keeps_its_start_and_its_runs_their_names(tmp_path):
    keys = {"model.pretrained": write_model(tmp_path), "model.finetune": "adapters"}
    config = camix.load_config("photos", keys)
    kind = assemble.model_recipe(schema.flatten(config), Pretrained.find(str(tmp_path))).kind
    assert kind.start == "normal"
    assert "ensemble.options.start" not in Config(config).effective


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "imagenet"])
def test_a_published_recipe_names_the_authors_start(name):
    assert camix.load_config(name).ensemble.options.start == "normal"
    assert not camix.load_config(name, {"ensemble.method": "rank1"}).ensemble.options


@pytest.mark.parametrize("name", ["cifar10_12k", "cifar10_fast", "cifar100_fast"])
def test_the_fast_network_starts_from_few_signs(name):
    assert kind_of(camix.load_config(name)).start == "few_signs"


def test_an_unknown_start_is_refused(cli, tmp_path):
    flag = "--config.ensemble.options.start=sign"
    assert "Did you mean 'signs'" in cli("train", flag, f"--workdir={tmp_path}", status=2)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(BatchEnsemble(4), "batch"), (Mine, "batch"), (Mine(), "batch"), (MCDropout(30), "dropout")],
)
@pytest.mark.parametrize("recipe", ["cifar10", "imagenet", "cifar10_6k"])
def test_an_object_or_a_subclass_gets_its_kinds_recipe(kind, name, recipe):
    config, named = (camix.load_config(recipe, {"ensemble.method": x}) for x in (kind, name))
    assert config.train == named.train
    if name == "batch":
        assert dataclasses.astuple(kind_of(config)) == dataclasses.astuple(kind_of(named))


def test_an_objects_own_start_stands_and_another_kind_ignores_the_configs(recwarn):
    config = tiny_config(ensemble__options__start="signs")
    own = BatchEnsemble(start="normal")
    assert kind_of(camix.load_config(config, {"ensemble.method": own})).start == "normal"
    for other in (MCDropout(2), "deep"):
        config.ensemble.method = other
        assert "start" not in vars(kind_of(camix.load_config(config)))
    assert Config(config).key == Config(tiny_config(ensemble__method="deep")).key


@pytest.mark.slow
def test_a_table_shows_a_members_accuracy_and_their_disagreement(tmp_path, cli):
    printed = cli("reproduce", "quickstart", "--seeds=1", *TINY_FLAGS, f"--workdir={tmp_path}")
    row = list(csv.DictReader((tmp_path / "quickstart/results.csv").open()))[1]
    saved = np.load(tmp_path / "runs" / row["run"] / "predictions/test.npz")
    guesses = saved["logits"].argmax(-1)
    accuracy = (guesses == saved["labels"]).mean()
    differ = np.mean([guesses[i] != guesses[j] for i in range(4) for j in range(i)])
    assert float(row["member_accuracy"]) == pytest.approx(accuracy)
    header, _, line = printed.splitlines()[1:4]
    assert "Member's accuracy %  Disagreement %" in header
    assert line.split()[-6:-4] == [f"{100 * accuracy:.2f}", f"{100 * differ:.2f}"]
