"""Methods from outside the package: the examples, each seam, and objects from Python."""

import dataclasses
import functools
import json
import runpy
import subprocess
import sys
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.metrics
from helpers import (
    EXAMPLES,
    TINY,
    TINY_FLAGS,
    assert_close,
    interrupted,
    one_step,
    read_csv,
    saved_logits,
    tiny_config,
    trainer_for,
    updates_for,
)
from sklearn.linear_model import LogisticRegression

import camix
from camix import Experiment, InputError
from camix.data.sources import small
from camix.metrics import Predictions
from camix.models import Backbone, Kind
from camix.plugins import objects
from camix.posthoc import Calibrator
from camix.runs import assemble, schema
from camix.runs.folder import RunFolder
from camix.runs.identity import Config
from camix.runs.model import weights_of

PACKAGE = EXAMPLES.parent / "camix"  # A built-in method can be named by its file, as a user's is.
MIMO, REGMIXUP = f"{PACKAGE}/models/kinds/mimo.py:MIMO", f"{PACKAGE}/losses/regmixup.py:RegMixup"
AUROC, FIGURE = f"{EXAMPLES}/my_metric.py:AUROC", f"{EXAMPLES}/my_figure.py:confidence_when_wrong"


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
def test_the_examples_learn_the_digits_and_appear_in_a_table(tmp_path, cli):
    rows = [{"ensemble.method": MIMO}, {"ensemble.method": "single", "train.loss": REGMIXUP}]
    settings = {
        "train.epochs": 12,
        "model.width": 96,
        "ensemble.size": 3,
        "train.learning_rate": 0.01,
    }
    experiment = Experiment("Mine", rows, [FIGURE], settings=settings, seeds=1, metrics=[AUROC])
    study = experiment.run(tmp_path)
    assert [row.label() for row in study.rows] == ["MIMO", "Single, RegMixup"]
    for line, row in zip(read_csv(tmp_path / "mine"), study.rows, strict=True):
        predictions = row.runs[0].predictions()
        assert min(member.right.mean() for member in [predictions, *predictions.members]) > 0.9
        expected = sklearn.metrics.roc_auc_score(predictions.right, predictions.confidence)
        assert float(line["auroc"]) == pytest.approx(expected)
    assert "AUROC %" in (tmp_path / "mine/table.md").read_text()
    assert "How confident the wrong predictions are" in (tmp_path / "mine/report.html").read_text()

    folder = study.rows[1].runs[0].folder.path
    printed = cli("report", folder, f"--metric={AUROC}", f"--figure={FIGURE}")
    assert "Single, no mixing, RegMixup" in printed and f"{100 * expected:.2f}" in printed
    assert (folder / "report/confidence_when_wrong.pdf").exists()
    card = json.loads(cli("score", folder, "--json", f"--metric={AUROC}"))
    assert card["auroc"] == pytest.approx(expected)


def test_mimo_repeats_each_example_and_shares_some_rows():
    options = {"batch_repetitions": 3, "input_repetition": 0.25}
    trainer = trainer_for(
        ensemble__method=MIMO, **{f"ensemble__options__{k}": x for k, x in options.items()}
    )
    ids = trainer.order(1)[0]
    assert ids.shape == (4, 192) and (np.unique(ids[1], return_counts=True)[1] == 3).all()
    assert (np.sort(ids) == np.sort(ids[0])).all() and (ids[:, :48] == ids[0, :48]).all()
    assert (ids[0, 48:] == ids[1, 48:]).mean() < 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            f"ensemble.method={MIMO} ensemble.options.repeats=2",
            "unexpected keyword argument 'repeats'",
        ),
        (f"ensemble.method={MIMO} ensemble.options.batch_repetitions=0", "at least 1"),
        (f"ensemble.method={MIMO} ensemble.options.batch_repetitions=two", "a whole number"),
        (f"ensemble.method={REGMIXUP}", "must return a camix.models.Kind"),
        (f"train.loss={AUROC}", "do not fit"),
        ("train.loss=focl", "Unknown train.loss"),
        ("train.init_from=/nowhere", "holds no run"),
    ],
)
def test_a_method_that_does_not_fit_is_refused(flags, message, cli, tmp_path):
    words = [f"--config.{flag}" for flag in flags.split()]
    assert message in cli("train", *words, f"--workdir={tmp_path}/run", status=2)
    assert not (tmp_path / "run").exists()


def test_a_users_kind_joins_a_shipped_experiment():
    experiment = runpy.run_path(str(EXAMPLES.parent / "experiments/reliability.py"))["EXPERIMENT"]
    flags = {"ensemble.method": MIMO, "ensemble.options.batch_repetitions": 2}
    with warnings.catch_warnings(action="error"):
        trials = experiment.trials(None, flags, seeds=1)
    kinds = [trial.config.ensemble.method for trial in trials]
    assert kinds == ["single", "single", "batch", MIMO, "batch", MIMO]


@pytest.mark.slow
def test_a_built_in_policy_warns_of_options_unless_it_only_inherits_them(tmp_path):
    with pytest.warns(UserWarning, match="mixing.options.alpha is ignored: mixing.method=mixup"):
        camix.train(tiny_config(mixing__method="mixup", mixing__options__alpha=9), tmp_path)
    assert RunFolder(tmp_path).history()[0]["policy"]["alpha"][0][0] == 1
    grid = Experiment("", Experiment.grid({"mixing.method": ["none", "camixup"]}))
    with warnings.catch_warnings(action="error"):
        assert len(grid.trials(EXAMPLES / "my_policy.py", {}, seeds=1)) == 3
    with pytest.raises(InputError, match=r"mixing\.options\.count is ignored.*spelling"):
        grid.trials("digits", {"mixing.options.count": 2}, seeds=1)


def counting(x, layers):
    """A backbone with a collection of its own, one that it only sows into, and a named norm."""

    class Counter(nn.Module):
        @nn.compact
        def __call__(self, x):
            steps = self.variable("seen", "steps", jnp.zeros, (), jnp.int32)
            mean = self.variable("seen", "mean", jnp.zeros, ())
            if layers.train:
                steps.value, mean.value = steps.value + 1, x.mean()
            self.sow("notes", "x", x)
            return x + steps.value / 100

    return nn.relu(layers.norm(layers.dense(Counter()(x.reshape(len(x), -1)), 16), name="mine"))


@pytest.mark.slow
def test_every_mutable_collection_is_carried_saved_and_used(
    tmp_path, monkeypatch, save_every_epoch
):
    config = tiny_config(model__name=counting)
    camix.train(config, tmp_path / "whole")
    interrupted(config, tmp_path / "broken", monkeypatch)
    camix.train(config, tmp_path / "broken")
    variables = weights_of(RunFolder(tmp_path / "broken"))
    assert set(variables) == {"params", "batch_stats", "seen"}
    assert variables["seen"]["network_0"]["Counter_0"]["steps"] == 3 * 15
    logits = camix.load(tmp_path / "broken").logits(small.digits().test.inputs)
    np.testing.assert_array_equal(logits, saved_logits(tmp_path / "whole"))


@pytest.mark.slow
def test_a_collection_is_the_same_on_1_and_2_devices():
    trainers = [trainer_for(devices, model__name=counting) for devices in (1, 2)]
    states = (
        one_step(trainer, trainers[0].initial_state(), np.arange(64)[None]) for trainer in trainers
    )
    assert_close(*(state.collections for state in states))


@pytest.mark.slow
@pytest.mark.parametrize("decays", [False, True])
def test_a_norm_layer_of_any_name_follows_decay_batch_norm(decays):
    trainer = trainer_for(
        model__name=counting, train__optimizer="sgd", train__decay_batch_norm=decays
    )
    state = trainer.initial_state()
    layers = updates_for(trainer, state, jax.tree.map(np.zeros_like, state.params), state.params)
    assert layers["mine"]["scale"].any() == decays and layers["Linear_0"]["kernel"].any()


@pytest.mark.slow
def test_the_backends_choices_follow_the_model_and_not_its_name():
    def choices(backbone):
        trainer = trainer_for(model__name=backbone)
        recipe = assemble.model_recipe(schema.flatten(tiny_config(model__name=backbone)))
        return recipe.choices(trainer.dataset.info)

    def flax_convolution(x, layers):
        return nn.Conv(4, (3, 3))(x).mean((1, 2))

    assert choices(counting) == choices("mlp") != choices("convnet") == choices(flax_convolution)


@dataclasses.dataclass(frozen=True)
class Shrinking(Kind):
    """Uses the hooks that no built-in kind does."""

    strength: float = 0.0

    def members(self, train):
        return 1

    def penalty(self, params, progress, examples):
        return (
            self.strength
            * (1 - progress)
            * params["network_0"]["Linear_0"]["bias"].sum()
            / examples
        )

    def end_epoch(self, variables, is_last):
        return jax.tree.map(lambda x: x * (not is_last), variables)


@pytest.mark.slow
def test_a_kind_adds_to_the_objective_and_acts_at_an_epochs_end(tmp_path):
    trainers = [
        trainer_for(ensemble__method=Shrinking(x), train__optimizer="sgd") for x in (0.0, 1006.0)
    ]
    plain, penalised = (
        one_step(trainer, trainer.initial_state(), np.arange(64)[None]).params["network_0"][
            "Linear_0"
        ]
        for trainer in trainers
    )
    np.testing.assert_allclose(plain["bias"] - penalised["bias"], 0.02 * 1.9, rtol=1e-4)
    with warnings.catch_warnings(action="ignore"):  # A constant model has no best temperature.
        camix.train(tiny_config(train__optimizer="sgd"), tmp_path, kind=Shrinking())
    assert RunFolder(tmp_path).history()[-1]["validation"]["accuracy"] > 0.5
    assert not saved_logits(tmp_path).any()


@dataclasses.dataclass(frozen=True)
class Prototypes(Backbone):
    def __call__(self, x, layers):
        return layers.dense(x.reshape(len(x), -1), 5)

    def preprocess(self, x, mean, std):
        return x / 255

    def initialize(self, variables, examples):
        variables["params"]["Linear_0"]["kernel"] = examples(5).reshape(5, -1).T
        return variables


def test_a_backbone_preprocesses_and_starts_from_data():
    trainer = trainer_for(model__name=Prototypes(), ensemble__method="deep", ensemble__size=2)
    rows = {row.tobytes() for row in trainer.dataset.train.inputs}
    for network in trainer.initial_state().params.values():
        examples = np.uint8(np.rint(255 * network["Linear_0"]["kernel"].T))
        assert len(examples) == 5 and {row.tobytes() for row in examples} <= rows


@dataclasses.dataclass(frozen=True)
class Logistic(camix.Learner):
    alpha: float = 100.0

    def fit(self, dataset, seed, journal):
        def rows(inputs):
            return inputs.reshape(len(inputs), -1) / 255

        model = LogisticRegression(C=1 / self.alpha).fit(
            rows(dataset.train.inputs), dataset.train.labels
        )
        return lambda inputs: model.predict_log_proba(rows(inputs))


@dataclasses.dataclass(frozen=True)
class Prior(Calibrator):
    frequencies: np.ndarray | None = None

    def fit(self, predictions):
        return Prior(np.bincount(predictions.labels) / len(predictions))

    def apply(self, predictions):
        return Predictions.from_probs([self.frequencies] * len(predictions), predictions.labels)


@pytest.mark.slow
def test_a_learner_and_a_calibrator_of_ones_own(tmp_path, cli):
    rows = [{"model.name": Logistic}, {"model.name": Logistic, "model.options.alpha": 1}]
    study = Experiment("L", rows, seeds=1, calibrators=[Prior]).run(tmp_path)
    strong, weak = (row.values("test.nll")[0] for row in study.rows)
    assert strong > 2 * weak
    assert study.rows[0].values("test.Prior.nll")[0] == pytest.approx(np.log(10), abs=0.01)
    assert "Prior NLL" in (tmp_path / "l/table.md").read_text()
    assert "Ensemble" not in cli("report", tmp_path / "runs")
    with pytest.raises(InputError, match="keeps only its predictions"):
        camix.load(study.runs[0].folder.path)
    fitted = Prior().fit(study.runs[0].predictions("validation"))
    np.testing.assert_array_equal(Prior.from_json(fitted.to_json()).frequencies, fitted.frequencies)


NOTEBOOK = """
import flax.linen as nn

def activation(x):
    return nn.{}(x)

def backbone(x, layers, width=16):
    return activation(layers.dense(x, width))
"""


def cell(activation):
    namespace = {"__name__": "notebook"}
    exec(NOTEBOOK.format(activation), namespace)
    return namespace["backbone"]


@pytest.mark.slow
def test_objects_and_arrays_resume_load_and_say_what_they_need(
    tmp_path, monkeypatch, save_every_epoch
):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(600, 3))
    data = x, np.where(x[:, 0] > 0, "right", "left")
    methods = {
        "model.name": cell("relu"),
        "ensemble.method": camix.models.BatchEnsemble(2),
        "mixing.method": camix.augment.camixup(0.5),
        "train.loss": runpy.run_path(REGMIXUP.rpartition(":")[0])["RegMixup"](5.0),
        "data.name": data,
    }
    config = camix.load_config(tiny_config(), methods)
    interrupted(config, tmp_path, monkeypatch)
    _, kind, policy, loss, _ = methods.values()
    again = functools.partial(
        camix.train, tiny_config(), tmp_path, kind=kind, policy=policy, loss=loss
    )
    assert again(data=(x.copy(), data[1]), backbone=cell("relu"))["test"]["accuracy"] > 0.9
    assert camix.load(tmp_path).predict([[2.0, 0, 0]]).class_name == ["right"]
    with pytest.raises(camix.InputError, match=r"code has changed.*--reuse"):
        again(data=data, backbone=cell("tanh"))
    with pytest.raises(InputError, match=r"another config's run: its data\.name"):
        again(data=(-x, data[1]), backbone=cell("relu"))

    monkeypatch.setattr(objects, "_named", {})  # As in another process.
    with pytest.raises(InputError, match=r"model\.name is backbone, a Python object of another"):
        camix.load(tmp_path)
    assert camix.load(tmp_path, backbone=cell("relu"), kind=kind).predict(x[:9]).probs.shape == (
        9,
        2,
    )
    with pytest.raises(InputError, match="do not fit this model"):
        camix.load(tmp_path, backbone=cell("relu"), kind="single")


@pytest.mark.slow
def test_an_objects_name_is_the_same_in_another_process():
    program = (
        "import camix; policy = {'mixing.method': camix.augment.mixup(0.3)}\n"
        "print(camix.load_config('digits', policy).mixing.method)"
    )
    other = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).strip()
    assert other == tiny_config(mixing__method=camix.augment.mixup(0.3)).mixing.method


def test_objects_that_differ_are_different_runs():
    backbones = [lambda x, layers: x, lambda x, layers: -x, Prototypes(), counting, cell("relu")]
    backbones += [functools.partial(cell("relu"), width=width) for width in (4, 8)]
    configs = [tiny_config(model__name=backbone) for backbone in backbones]
    configs += [tiny_config(mixing__method=camix.augment.mixup(alpha)) for alpha in (0.2, 0.3)]
    configs += [tiny_config(ensemble__method=Shrinking(strength)) for strength in (1.0, 2.0)]
    assert len({Config(x).key for x in configs}) == len(configs)
    assert tiny_config(mixing__method=camix.augment.camixup).mixing.method == "camixup"
    namesakes = Experiment("", [{"model.name": cell(name)} for name in ("relu", "tanh")])
    with pytest.raises(InputError, match="cannot tell apart"):
        namesakes.trials(seeds=1)


@pytest.mark.slow
def test_rows_have_their_own_labels_and_never_share_one(tmp_path, cli):
    rows = [
        {"label": "Ours", "mixing.method": "mixup"},
        {"mixing.method": camix.augment.mixup(0.2)},
        {"mixing.method": camix.augment.mixup(0.4)},
        {"label": "Same", "mixing.method": "camixup"},
        {"label": "Same", "mixing.method": "feedback"},
    ]
    study = Experiment("Labels", rows, settings=TINY, seeds=1).run(tmp_path)
    found = [row.label() for row in study.rows]
    assert (
        found[0] == "Ours" and found[3] == "Same (mixing.method=camixup)" and len(set(found)) == 5
    )
    assert all(label in cli("report", tmp_path) for label in found[:2])


@pytest.mark.slow
def test_a_sweep_ranks_in_the_metrics_own_direction(tmp_path, cli):
    def best(metric):
        flags = [*TINY_FLAGS, "--config.mixing.method=mixup", f"--workdir={tmp_path}"]
        printed = cli("sweep", "--grid", "mixing.alpha=8,0.05", f"--metric={metric}", *flags)
        return next(line for line in printed.splitlines() if line.startswith("Best")).split("=")[1]

    (tmp_path / "mine.py").write_text(
        "from camix.metrics import Metric\n"
        "BOLD = Metric('bold', lambda p: p.confidence, higher_is_better=True)\n"
        "MEEK = Metric('meek', lambda p: p.confidence, higher_is_better=False)"
    )
    ranked = [f"{tmp_path}/mine.py:BOLD", f"{tmp_path}/mine.py:MEEK", "confidence_gap"]
    assert [*map(best, ranked)] == ["0.05", "8.0", "0.05"]


@pytest.mark.slow
def test_init_from_extends_a_finished_run(tmp_path, cli):
    first = camix.train(tiny_config(), tmp_path / "first")
    more = ["train", *TINY_FLAGS, "--config.train.epochs=1"]
    assert "train.init_from" in cli(*more, f"--workdir={tmp_path}/first", status=2)
    more += [f"--config.train.init_from={tmp_path}/first"]
    cli(*more, "--config.train.learning_rate=1e-9", f"--workdir={tmp_path}/still")
    np.testing.assert_allclose(*(saved_logits(tmp_path / x) for x in ("still", "first")), atol=1e-4)
    longer = camix.train(tiny_config(train__init_from=tmp_path / "first"), tmp_path / "longer")
    assert longer["test"]["nll"] < first["test"]["nll"]
    message = cli(*more, "--config.model.width=8", f"--workdir={tmp_path}/narrow", status=2)
    assert "network_0/Linear_0/bias is (4, 32) there and (4, 8) here" in message
