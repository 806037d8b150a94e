"""What several test files use: tiny configs, single steps, simulated predictions and tiny files."""

import csv
import functools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from PIL import Image
from safetensors.numpy import save_file

import camix
from camix.augment import Pairs
from camix.data.dataset import load_dataset
from camix.data.sources import cifar
from camix.runs import assemble, schema
from camix.runtime.devices import unreplicate
from camix.trainer import Keys, Trainer, Views
from camix.training import feed
from camix.training.states import TrainState

ROOT = Path(__file__).parents[1]
EXAMPLES, STORED = ROOT / "examples", ROOT / "tests/stored"
TINY = {"model.width": 32, "train.epochs": 3, "train.learning_rate": 0.02}
TINY_FLAGS = [f"--config.{key}={value}" for key, value in TINY.items()]
COMMAND = [sys.executable, "-P", "-m", "camix"]
LINEAR = {"model__name": lambda x, layers: x.reshape(len(x), -1), "ensemble__method": "single"}
CIFAR_IMAGES = np.random.default_rng(0).integers(0, 256, (60, 32, 32, 3), np.uint8)
CIFAR_LABELS = np.arange(60) % 10
CONVNET = {
    "model__name": "convnet",
    "model__depth": 1,
    "model__width": 4,
    "train__optimizer": "sgd",
    "ensemble__options__start": "normal",  # With signs on grey images, the members' means cancel.
}
digits = functools.cache(load_dataset)
ODDLY_NAMED_CLASSES = {"=red": (220, 30, 30), "$blue$ <b>": (30, 30, 220), "grün": (30, 220, 30)}
WIDTH = 16
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def slow(*cases):
    """These cases of a parametrized test, marked as slow."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.slow) for row in rows]


def tiny_config(**overrides):
    """`mixing__method="mixup"` sets `mixing.method`."""
    return camix.load_config(
        "digits", TINY | {k.replace("__", "."): v for k, v in overrides.items()}
    )


def run_command(*words, **options):
    """The command in a process of its own."""
    return subprocess.run(
        [*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=200, **options
    )


def saved_logits(workdir):
    return np.load(Path(workdir) / "predictions" / "test.npz")["logits"]


def interrupted(config, workdir, monkeypatch, after=2, rerun=False):
    feed = Trainer.order

    def stop(self, epoch):
        if epoch > after:
            raise KeyboardInterrupt
        return feed(self, epoch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "order", stop)
        camix.train(config, workdir, rerun)


def inputs_of(trainer, ids=slice(64)):
    train, info = trainer.dataset.train, trainer.dataset.info
    x = (np.float64(train.inputs[ids]).reshape(-1, 64) - info.mean[0]) / info.std[0]
    return np.c_[x, np.ones(len(x))], np.eye(10)[train.labels[ids]]


def layer_of(params, network="network_0", name="Linear_0"):
    return np.vstack([params[network][name]["kernel"], params[network][name]["bias"]]).astype(float)


def finished(trainer):
    *_, last = trainer.epochs()
    return trainer.finish(last.state)


def simulated(count, classes=4, sharpness=2.0, bias=0.0, seed=0):
    """Logits that are `sharpness` times the true ones, with `bias` added to the first class."""
    generator = np.random.default_rng(seed)
    true = generator.normal(0, 2, (count, classes))
    labels = (true + generator.gumbel(size=true.shape)).argmax(1)
    return sharpness * true + bias * (np.arange(classes) == 0), labels


def write_cifar(directory, classes=10, binary=True):
    layout = cifar._forms(classes)[not binary]
    folder, names = directory / layout.folder, [f"class_{i}" for i in range(classes)]
    folder.mkdir(parents=True)
    parts = [*np.split(np.arange(50), len(layout.train)), np.arange(50, 60)]
    for name, rows in zip([*layout.train, layout.test], parts, strict=True):
        planes = np.concatenate(
            [CIFAR_IMAGES[rows, ..., c].reshape(len(rows), -1) for c in range(3)], 1
        )
        coarse = [np.full(len(rows), 19)] * (classes == 100)
        batch = {
            b"data": planes,
            b"fine_labels" if classes == 100 else b"labels": CIFAR_LABELS[rows].tolist(),
        }
        records = np.column_stack([*coarse, CIFAR_LABELS[rows], planes]).astype(np.uint8)
        (folder / name).write_bytes(records.tobytes() if binary else pickle.dumps(batch, 2))
    meta = {"fine_label_names" if classes == 100 else "label_names": names}
    (folder / layout.names).write_bytes("\n".join(names).encode() if binary else pickle.dumps(meta))
    return folder, directory / layout.archive


def read_csv(folder):
    return list(csv.DictReader((folder / "results.csv").open()))


def cells(study, name):
    header, _, *lines = (study.directory / f"{name}.md").read_text().splitlines()[2:-2]
    split = [line[2:-2].split(" | ") for line in (header, *lines)]
    return [dict(zip(split[0], line, strict=True)) for line in split[1:]]


def random_predictions(seed, count=500, classes=7):
    generator = np.random.default_rng(seed)
    probs = generator.dirichlet(np.full(classes, 0.3), count).astype(np.float32)
    return probs, np.where(
        generator.random(count) < 0.6, probs.argmax(-1), generator.integers(0, classes, count)
    )


def numpy_ece(probs, labels, num_bins=15):
    confidence, right = probs.max(-1).astype(float), probs.argmax(-1) == labels
    total = 0
    for m in range(num_bins):
        inside = (confidence > m / num_bins) & (confidence <= (m + 1) / num_bins)
        if inside.any():
            total += inside.mean() * abs(right[inside].mean() - confidence[inside].mean())
    return total


def cross_entropy(logits, targets):
    return -(targets * scipy.special.log_softmax(logits, -1)).sum(-1)


def linear_model(**settings):
    """A trainer whose logits are linear in the inputs; its state; and 64 logits and targets."""
    flat = {"model__name": lambda x, layers: x.reshape(len(x), -1), "ensemble__method": "single"}
    trainer = trainer_for(**flat, **settings)
    state, train, info = trainer.initial_state(), trainer.dataset.train, trainer.dataset.info
    x = (np.float64(train.inputs[:64]).reshape(64, -1) - info.mean[0]) / info.std[0]
    logits = x @ state.params["network_0"]["Linear_0"]["kernel"]
    return trainer, state, logits, np.eye(10)[train.labels[:64]]


def trainer_for(devices=1, choices=None, **overrides):
    config = tiny_config(**overrides)
    recipe, dataset = assemble.learner(schema.flatten(config)).recipe, digits(**config.data)
    choices = choices or recipe.choices(dataset.info)
    return Trainer(recipe, dataset, config.seed, choices._replace(most_cpu_devices=devices))


def view_of(trainer, images, ask=Views.mixed, labels=None, ids=None, lam=1.0, step=0):
    """What `ask` makes of `images [B, ...]`, on one device."""
    shape = trainer.model.members(train=True), len(images)
    pairs = Pairs.of(*(jnp.full(shape, 0 if x is None else x) for x in (ids, labels)))
    state = TrainState(jnp.int32(step), jnp.zeros(2, jnp.uint32), *[None] * 4)

    def make(x):
        return ask(Views(trainer.step(1), state, x, pairs, jnp.full(shape, lam), Keys.of(state)))

    return unreplicate(trainer.devices.map(make)(images[None, None]))


def step_and_scalars(trainer, state, ids, epoch=1):
    (batch,) = trainer.feed.stream(np.int32(ids)[None], epoch)
    options = trainer.feed.choices.compiler_options
    step = feed.compile_steps(trainer.step(epoch), trainer.devices, options)
    state, scalars = unreplicate(step(trainer.devices.replicate(state), batch))
    return state, {name: value.item() for name, value in scalars.items()}


def one_step(trainer, state, ids, epoch=1):
    return step_and_scalars(trainer, state, ids, epoch)[0]


def loss_of(trainer, state, ids):
    return step_and_scalars(trainer, state, ids)[1]["loss"]


def updates_for(trainer, state, grads, params):
    """What the optimiser and the factors on its rate make of these gradients."""
    rule = trainer.recipe.update_rule(state.collections, len(trainer.dataset.train))

    @jax.jit
    def scaled(grads, params, optimizer):
        updates, *_ = rule.update(lambda _: (grads, None), params, optimizer, None)
        return trainer.recipe.scaled_updates(updates)["network_0"]

    return jax.device_get(scaled(grads, params, state.optimizer))


def assert_close(a, b, atol=1e-5):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol, rtol=0), a, b)


def write_tree(root, counts=(30, 20, 2), suffix=".JPG"):
    generator = np.random.default_rng(counts)
    for (name, colour), count in zip(ODDLY_NAMED_CLASSES.items(), counts, strict=True):
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = colour + generator.integers(-30, 30, (*generator.integers(20, 40, 2), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}{suffix}")
    return root


def tensors(seed=0):
    layers = {f"attention.attention.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
    layers |= {"attention.output.dense": (WIDTH, WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
    layers |= {"mlp.fc1": (2 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 2 * WIDTH)}
    layers = {f"encoder.layer.0.{name}": shape for name, shape in layers.items()}
    layers |= {"embeddings.patch_embeddings.projection": (WIDTH, 3, 4, 4), "layernorm": (WIDTH,)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    shapes |= {f"encoder.layer.0.layer_scale{i}.lambda1": (WIDTH,) for i in (1, 2)}
    shapes |= {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.mask_token": (1, WIDTH)}
    shapes |= {"embeddings.position_embeddings": (1, 1 + 5 * 5, WIDTH)}
    generator = np.random.default_rng(seed)
    return {
        name: np.float32(generator.normal(len(shape) == 1 and "bias" not in name, 0.2, shape))
        for name, shape in shapes.items()
    }


def write_model(folder, weights=None, **settings):
    config = {"model_type": "dinov2", "hidden_size": WIDTH, "num_hidden_layers": 1, "mlp_ratio": 2}
    config |= {"num_attention_heads": 2, "patch_size": 4, "image_size": 20, "layer_norm_eps": 1e-6}
    preprocessor = {"do_center_crop": True, "crop_size": {"height": 12, "width": 12}, "resample": 3}
    preprocessor |= {"size": {"shortest_edge": 14}, "image_mean": [0.5] * 3, "image_std": [0.3] * 3}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    save_file(weights or tensors(), folder / "model.safetensors")
    return folder


def write_photos(root, each=20, seed=0, colours=COLOURS):
    """Blotchy pictures of 30×24 pixels, each class with its own tint."""
    generator = np.random.default_rng(seed)
    for name, colour in colours.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(each):
            pixels = np.uint8(generator.normal(colour, 110, (4, 5, 3)).clip(0, 255))
            Image.fromarray(pixels).resize((30, 24)).save(root / name / f"{seed}-{index}.png")
    return root
