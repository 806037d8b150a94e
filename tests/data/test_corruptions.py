"""Corruptions, the published corrupted sets, and a run's evaluation on them."""

import colorsys
import itertools
import json

import jax
import numpy as np
import pytest
from helpers import tiny_config, write_cifar
from PIL import Image
from sklearn.datasets import load_sample_image

import camix
from camix.data import corruptions as shift
from camix.data.corruptions import SEVERITIES, TYPES, corrupt
from camix.data.dataset import load_dataset
from camix.files import as_path
from camix.runs import shift as evaluation
from camix.runs.folder import RunFolder
from camix.runs.shift import is_current

PHOTO = np.asarray(Image.fromarray(load_sample_image("china.jpg")).resize((192, 128)))
TILES = PHOTO.reshape(4, 32, 6, 32, 3).swapaxes(1, 2).reshape(-1, 32, 32, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPES)
def test_corruptions_are_seeded_and_grow_with_severity(name):
    mild, severe = (corrupt(TILES, name, severity) for severity in (1, 5))
    np.testing.assert_array_equal(severe, corrupt(TILES, name, 5))
    damage = [np.abs(x.astype(int) - TILES).mean() for x in (mild, severe)]
    assert 0 < damage[0] < 80 and damage[1] < 90
    assert damage[0] < damage[1] or name == "elastic_transform"  # Its affine part shrinks.
    for odd in (TILES[:3, :8, :8, :1], TILES[:3, :20, :9]):
        assert corrupt(odd, name, 5).shape == odd.shape


def test_noise_has_the_constants_for_small_images():
    grey = np.full((50, 32, 32, 1), 128, np.uint8)
    assert corrupt(grey, "gaussian_noise", 5).std() / 255 == pytest.approx(0.10, abs=0.002)
    assert corrupt(grey, "shot_noise", 5).std() / 255 == pytest.approx((0.5 / 50) ** 0.5, abs=0.002)
    assert np.mean(corrupt(grey, "impulse_noise", 5) != 128) == pytest.approx(0.07, abs=0.004)


@pytest.mark.parametrize("name", [name for name in TYPES if name.endswith(("blur", "transform"))])
def test_blurs_and_warps_keep_a_flat_image(name):
    assert (corrupt(np.full((2, 32, 32, 3), 90, np.uint8), name, 4) == 90).all()


def test_brightness_adds_to_hsvs_value():
    pixels = TILES[:1, ::4, ::4]
    hsv = [colorsys.rgb_to_hsv(*rgb) for rgb in pixels.reshape(-1, 3) / 255]
    expected = [colorsys.hsv_to_rgb(h, s, min(v + 0.3, 1)) for h, s, v in hsv]
    np.testing.assert_allclose(
        corrupt(pixels, "brightness", 5).reshape(-1, 3), np.multiply(expected, 255), atol=0.51
    )


@pytest.fixture
def published(tmp_path):
    """CIFAR-10-C with 10 rows: every pixel of row i is i."""
    write_cifar(tmp_path)
    (root := tmp_path / "CIFAR-10-C").mkdir()
    np.save(root / "labels.npy", np.arange(10, dtype=np.uint8)[::-1])
    for name in TYPES:
        np.save(
            root / f"{name}.npy",
            np.ones((10, 32, 32, 3), np.uint8) * np.arange(10, dtype=np.uint8)[:, None, None, None],
        )
    return root


def open_published(root):
    return shift.corrupted_sets(
        "cifar10", str(root.parent), "auto", load_dataset("cifar10", str(root.parent))
    )


def test_severity_3_of_ten_rows_is_rows_4_and_5(published):
    split = open_published(published)("fog", 3)
    assert isinstance(split.inputs, np.memmap)
    assert (split.inputs[:, 0, 0, 0].tolist(), split.labels.tolist()) == ([4, 5], [5, 4])


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: np.save(path, np.zeros((10, 28, 28), np.uint8)),
        lambda path: path.write_bytes(path.read_bytes()[:999]),
    ],
    ids=["missing", "misshapen", "truncated"],
)
def test_a_bad_corruption_file_is_named(published, damage):
    damage(published / "snow.npy")
    with pytest.raises(camix.InputError, match=r"snow\.npy.*corruptions=generated"):
        open_published(published)


@pytest.mark.slow
def test_an_interrupted_evaluation_goes_on_where_it_stopped(tmp_path, cli, monkeypatch):
    camix.train(tiny_config(), tmp_path)
    monkeypatch.setattr(evaluation, "TYPES", evaluation.TYPES[:4])
    cli("evaluate", tmp_path, "--shift")
    whole = (tmp_path / "shift.json").read_bytes()
    (tmp_path / "shift.json").unlink()
    score, calls = evaluation._score, itertools.count(1)

    def stop_once(*arguments):
        if next(calls) == 13:
            raise KeyboardInterrupt
        return score(*arguments)

    monkeypatch.setattr(evaluation, "_score", stop_once)
    cli("evaluate", tmp_path, "--shift", status=130)
    cli("evaluate", tmp_path, "--shift")
    assert next(calls) - 1 == 20 + 3  # Only the third type's first three sets are done twice.
    assert (tmp_path / "shift.json").read_bytes() == whole
    assert not (tmp_path / "shift-progress.json").exists()


@pytest.mark.slow
def test_only_so_many_models_are_held_at_a_time(tmp_path, monkeypatch):
    runs = [RunFolder(tmp_path / str(seed)) for seed in range(3)]
    for seed, run in enumerate(runs):
        camix.train(config := tiny_config(seed=seed), run.path)
    monkeypatch.setattr(evaluation, "TYPES", evaluation.TYPES[:1])
    held, score_all, found = [], evaluation._score_all, []
    monkeypatch.setattr(
        evaluation, "_score_all", lambda x, *y: (held.append(len(x)), score_all(x, *y))
    )
    one = 4 * runs[0].read("result.json")["parameters"]
    for limit in (evaluation.MODEL_BYTES, 1.5 * one):
        monkeypatch.setattr(evaluation, "MODEL_BYTES", limit)
        evaluation.evaluate_shift(runs, config, load_dataset(**config.data))
        found.append([run.read("shift.json") for run in runs])
    assert held == [3, 2, 1] and found[0] == found[1] and found[0][0] != found[0][1]


@pytest.mark.slow
def test_a_result_is_current_for_its_own_limit_and_one_without_is_of_the_whole_set(tmp_path):
    folder = RunFolder(as_path(tmp_path))
    for saved, limit in [({}, 0), ({"limit": 0}, 0), ({"limit": 50}, 50)]:
        folder.write("shift.json", {"source": "generated", **saved})
        asked = [
            x for x in (0, 50, 60) if is_current(folder, tiny_config(data__corruption_limit=x))
        ]
        assert asked == [limit]


@pytest.mark.slow
def test_results_name_their_source_and_compile_once(published, tmp_path, cli, caplog):
    run = tmp_path / "run"
    camix.train(
        tiny_config(data__name="cifar10", data__dir=tmp_path, train__batch_size=8, train__epochs=1),
        run,
    )
    assert "published corruptions" in cli("evaluate", run, "--shift")
    (published / "fog.npy").unlink()
    assert "fog.npy" in cli("evaluate", run, "--shift", status=2)
    with jax.log_compiles():
        assert "generated corruptions" in cli(
            "evaluate", run, "--shift", "--config.data.corruptions=generated"
        )
    assert not [
        line for line in caplog.messages if line.startswith("Compiling") and "uint8" in line
    ]

    saved = json.loads((run / "shift.json").read_text())
    assert saved["source"] == "generated" and len(saved["sets"]) == 15 * len(SEVERITIES)
    assert saved["mean"]["nll"] == pytest.approx(np.mean([each["nll"] for each in saved["sets"]]))
    test = load_dataset("cifar10", str(tmp_path)).held_out["test"]
    probs = camix.load(run).predict(corrupt(test.inputs, "fog", 2), scaled=False).probs
    (fog,) = [
        each for each in saved["sets"] if (each["corruption"], each["severity"]) == ("fog", 2)
    ]
    assert fog["ece"] == pytest.approx(float(camix.ece(probs, test.labels)), abs=1e-5)
