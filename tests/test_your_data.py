"""Image folders, `.npz` files, streaming, TFDS and prediction."""

import csv
import importlib.util
import json
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY_FLAGS, interrupted, saved_logits, tiny_config
from PIL import Image

import camix
from camix import InputError
from camix.data import arrays as limits
from camix.data import batches, images
from camix.data.corruptions import SEVERITIES, TYPES
from camix.data.dataset import load_dataset
from camix.data.images import Framing
from camix.data.sources import tfds
from camix.tools.files import image_folders

pytestmark = pytest.mark.slow

COLOURS = {"=red": (220, 30, 30), "$blue$ <b>": (30, 30, 220), "grün": (30, 220, 30)}


def write_tree(root, counts=(30, 20, 2), suffix=".JPG"):
    generator = np.random.default_rng(counts)
    for (name, colour), count in zip(COLOURS.items(), counts, strict=True):
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = colour + generator.integers(-30, 30, (*generator.integers(20, 40, 2), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}{suffix}")
    return root


def test_every_mode_loads_as_rgb_and_strays_are_ignored(tmp_path):
    folder = write_tree(tmp_path, (1, 1, 1)) / "=red"
    grey = Image.new("RGB", (9, 7), (102, 102, 102))
    for mode, suffix in [("L", ".png"), ("CMYK", ".tif"), ("RGBA", ".png"), ("P", ".gif")]:
        grey.convert(mode).save(folder / f"grey-{mode}{suffix}")
    Image.fromarray(np.full((7, 9), 102 * 257, np.uint16)).save(folder / "grey-16.png")
    Image.fromarray(np.full((7, 9), 102 * 257, np.uint16)).save(folder / "grey-16.pgm")
    for stray in (".DS_Store", "._0.JPG", "notes.txt"):
        (folder / stray).write_text("not an image")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    source = image_folders.read(tmp_path)
    assert source.class_names == sorted(COLOURS) and len(source.train) == 9
    greys = [i for i in range(9) if "grey" in source.train.inputs.name(i)]
    assert (
        len(greys) == 6
        and (images.to_array(source.train.inputs.take(greys), Framing((4, 4, 3))) == 102).all()
    )


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_without_a_fixed_range_are_refused(tmp_path, dtype):
    Image.fromarray(np.ones((4, 4), dtype)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif: its 32-bit pixels"):
        images.decode(str(tmp_path / "a.tif"), "a.tif")


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (9, 5)).save(tmp_path / "a.jpg", exif=exif)
    assert images.decode(str(tmp_path / "a.jpg"), "a.jpg").size == (5, 9)


def test_given_splits_are_kept_and_missing_ones_are_made(tmp_path):
    write_tree(tmp_path / "Train")

    def sizes():
        return {name: len(split) for name, split in load_dataset(str(tmp_path)).held_out.items()}

    assert sizes() == {"validation": 2, "test": 10}
    write_tree(tmp_path / "val", (2, 2, 1)), write_tree(tmp_path / "test", (3, 3, 0))
    assert sizes() == {"validation": 5, "test": 6}
    (tmp_path / "test" / "purple").mkdir()
    with pytest.raises(InputError, match="purple is no class"):
        sizes()


@pytest.mark.parametrize("stream", [False, True])
def test_an_unreadable_image_is_named(tmp_path, cli, stream):
    for path in (write_tree(tmp_path / "data") / "=red").iterdir():
        path.write_bytes(path.read_bytes()[:-200])
    flags = [
        f"--config.data.name={tmp_path}/data",
        f"--config.data.stream={stream}",
        "--config.data.image_size=8",
    ]
    assert f"Cannot read the image {tmp_path}/data/=red/" in cli(
        "train", *flags, f"--workdir={tmp_path}/run", status=2
    )


def test_size_limits_are_checked_before_allocating(tmp_path, monkeypatch):
    with (
        zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive,
        archive.open("x_train.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**6)}
        )
    with pytest.raises(InputError, match="the limit is 16 GiB"):
        load_dataset(str(tmp_path / "huge.npz"))
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="over 100 pixels"):
        load_dataset(str(write_tree(tmp_path / "data")))


def test_train_on_a_folder_then_predict(tmp_path, cli):
    data, run = write_tree(tmp_path / "data"), tmp_path / "run"
    flags = [
        "--config.data.image_size=8",
        "--config.model.width=8",
        "--config.model.depth=1",
        "--config.train.batch_size=8",
        "--config.train.epochs=10",
    ]
    cli("train", "--config=images", f"--config.data.name={data}", *flags, f"--workdir={run}")
    cli("predict", run, data / "=red", f"--out={tmp_path}/out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").open()))
    found = camix.load(run).predict(data / "=red")
    assert found.class_name == ["=red"] * 30 and {row["class"] for row in rows} == {"'=red"}
    assert [row["input"] for row in rows] == found.inputs
    np.testing.assert_allclose(
        [float(row["confidence"]) for row in rows], found.confidence, rtol=1e-6
    )
    assert "$blue$ <b>" in cli("predict", run, data / "$blue$ <b>" / "0.JPG")
    assert camix.load(run).predict(np.full((20, 20, 3), COLOURS["=red"])).class_name == ["=red"]
    with pytest.raises(InputError, match="0 to 255"):
        camix.load(run).predict(np.zeros((2, 8, 8, 3)))
    with pytest.raises(InputError, match="flattened"):
        camix.load(run).predict(np.zeros((5, 8 * 8 * 3), np.uint8))
    (data / "=red" / "0.JPG").unlink()
    with pytest.raises(camix.InputError, match=r"data has changed.*--reuse"):
        camix.train(run / "config.json", run)


X, Y = np.arange(40 * 16).reshape(40, 4, 4) % 251, np.arange(40) % 2


@pytest.mark.parametrize(
    ("arrays", "names", "shape"),
    [
        (
            {"x_train": X, "y_train": Y[:, None], "x_test": X[:4], "y_test": Y[:4]},
            ("0", "1"),
            (4, 4, 1),
        ),
        (
            {
                "train_images": X,
                "train_labels": 5 * Y + 2.0,
                "val_images": X + 1,
                "val_labels": 5 * Y + 2,
            },
            ("2", "7"),
            (4, 4, 1),
        ),
        ({"X_train": X[:, 0] / 9, "y_train": np.array(["cat", "dog"])[Y]}, ("cat", "dog"), (4,)),
        ({"x": X / 255, "y": Y, "class_names": ["z", "a"]}, ("z", "a"), (4, 4, 1)),
    ],
)
def test_forms_of_npz(tmp_path, arrays, names, shape):
    np.savez(tmp_path / "data.npz", **arrays)
    dataset = load_dataset(str(tmp_path / "data.npz"))
    assert (dataset.info.class_names, dataset.info.shape) == (names, shape)
    assert abs(dataset.train.labels.mean() - 0.5) < 0.05


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": X}, "lacks y_train"),
        ({"pictures": X}, "It has: pictures"),
        ({"x_train": X, "y_train": Y[:-1]}, "40 inputs but 39 labels"),
        ({"x_train": X, "y_train": np.eye(2)[Y]}, "argmax"),
        ({"x_train": X, "y_train": Y.astype(object)}, "Python objects"),
        ({"x_train": X, "y_train": 0 * Y}, "it has 1"),
        ({"x_train": np.where(X == 17, np.nan, X), "y_train": Y}, "Row 1 of x_train"),
        ({"x_train": np.zeros((40, 3, 8, 8)), "y_train": Y}, "channels first"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, :2], "y_test": Y}, "one type and shape"),
    ],
)
def test_faults_in_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_dataset(str(tmp_path / "data.npz"))


def test_rows_of_features_on_any_scale(tmp_path, cli):
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 2, 400)
    rows = np.column_stack(
        [
            1e-4 * (labels + 0.1 * generator.normal(size=400)),
            1e5 * generator.normal(size=400),
            np.ones(400),
        ]
    )
    np.savez(tmp_path / "rows.npz", x=rows, y=labels)
    cli(
        "train",
        *TINY_FLAGS,
        f"--config.data.name={tmp_path}/rows.npz",
        "--config.train.batch_size=16",
        f"--workdir={tmp_path}/run",
    )
    predicted = [
        row["class"]
        for row in csv.DictReader(
            cli("predict", tmp_path / "run", tmp_path / "rows.npz").splitlines()
        )
    ]
    assert np.mean(np.array(predicted) == labels.astype(str)) > 0.97


def test_a_hosts_share_of_a_stream_is_its_part_of_the_whole(tmp_path):
    encoded, order = (
        image_folders.read(write_tree(tmp_path)).train.inputs,
        batches.epoch_order(0, 1, 52, 2, 8),
    )
    whole, share, later = (
        np.stack(list(batches.training_batches(encoded, ids, Framing((6, 6, 3)), 0, epoch)))
        for ids, epoch in [(order, 1), (order[..., 4:], 1), (order, 2)]
    )
    assert whole.shape == (6, 2, 8, 6, 6, 3) and (whole != later).any()
    np.testing.assert_array_equal(whole[:, :, 4:], share)


def test_imagenet_streams_resumes_and_reads_imagenet_c(
    tmp_path, cli, monkeypatch, save_every_epoch
):
    write_tree(tmp_path / "train", suffix=".JPEG"), write_tree(tmp_path / "val", (3, 3, 1), ".JPEG")
    small = {
        "model.name": "convnet",
        "model.depth": 1,
        "model.width": 4,
        "data.image_size": 8,
        "train.epochs": 3,
        "train.batch_size": 8,
        "train.learning_rate": 0.05,
    }
    config = camix.load_config(
        "imagenet",
        small
        | {
            "data.dir": tmp_path,
            "ensemble.method": "deep",
            "ensemble.size": 2,
            "mixing.method": "camixup",
        },
    )
    result = camix.train(config, tmp_path / "whole")
    assert result["test"]["n"] == 7 and result["test"]["accuracy"] > 0.8
    interrupted(config, tmp_path / "broken", monkeypatch)
    camix.train(config, tmp_path / "broken")
    np.testing.assert_array_equal(
        saved_logits(tmp_path / "broken"), saved_logits(tmp_path / "whole")
    )

    assert "gaussian_noise/1 is missing" in cli("evaluate", tmp_path / "whole", "--shift", status=2)
    for name in TYPES:
        (folder := tmp_path / "ImageNet-C" / ("blur" if "blur" in name else "") / name).mkdir(
            parents=True
        )
        for severity in SEVERITIES:
            (folder / str(severity)).symlink_to(tmp_path / "val")
    cli("evaluate", tmp_path / "whole", "--shift")
    assert json.loads((tmp_path / "whole/shift.json").read_text())["mean"]["nll"] == pytest.approx(
        result["test"]["nll"]
    )


@pytest.fixture
def tfds_dir(tmp_path):
    """Sets that TFDS itself prepared, by tests/data/prepare_tfds.py: a shade of grey per class."""
    pytest.importorskip("tensorflow_datasets")
    with tarfile.open(Path(__file__).parent / "data" / "tfds.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("stream", [False, True])
def test_tfds_array_record_trains_without_tensorflow(tfds_dir, stream):
    config = tiny_config(
        data__name="tfds:shades",
        data__dir=tfds_dir / "array_record",
        data__stream=stream,
        train__batch_size=4,
        train__epochs=5,
    )
    assert camix.train(config, tfds_dir / "run")["test"]["accuracy"] == 1
    assert camix.load(tfds_dir / "run").class_names == ("dark", "light")


def test_a_large_tfds_splits_labels_are_read_once(tfds_dir, monkeypatch):
    monkeypatch.setattr(tfds, "CACHE_LABELS_ABOVE_BYTES", 0)
    monkeypatch.setattr(tfds.pooch, "os_cache", lambda name: tfds_dir / "cache")
    first = tfds.read("shades", str(tfds_dir / "array_record"))
    monkeypatch.setattr(type(first.train.inputs.examples), "__getitem__", None)
    again = tfds.read("shades", str(tfds_dir / "array_record"))
    np.testing.assert_array_equal(again.train.labels, first.train.labels)
    np.testing.assert_array_equal(again.test.labels, first.test.labels)


def test_tfrecord_is_read_with_tensorflow_and_explained_without(tfds_dir):
    if importlib.util.find_spec("tensorflow"):
        infos = [
            load_dataset("tfds:shades", str(tfds_dir / form)).info
            for form in ("tfrecord", "array_record")
        ]
        assert infos[0] == infos[1]
        return
    for name in ("tfds:shades", "tfds:mnist"):
        with pytest.raises(InputError, match=r"needs the \[tf\] extra"):
            load_dataset(name, str(tfds_dir / "tfrecord"))


@pytest.mark.parametrize(("hard", "kept_open"), [(1024, 256), (4096, 1024)])
def test_1024_shards_stay_open_as_far_as_the_hard_limit_allows(tmp_path, hard, kept_open):
    writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter
    for index in range(1024):
        shard = writer(str(tmp_path / str(index)), "group_size:1")
        shard.write(b"a%d" % index), shard.write(b"b%d" % index), shard.close()
    program = f"""
import resource, numpy as np, psutil
from tensorflow_datasets.core.utils.shard_utils import FileInstruction
from camix.data.sources import tfds
resource.setrlimit(resource.RLIMIT_NOFILE, (512, {hard}))
shards = tfds.Shards([FileInstruction(str(i), 0, 2, 2) for i in range(1024)])
before, order = psutil.Process().num_fds(), np.random.default_rng(0).permutation(2048)
assert [shards[i] for i in order] == [b"%c%d" % (b"ab"[i % 2], i // 2) for i in order]
print(psutil.Process().num_fds() - before)"""
    assert int(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)) == kept_open


def test_workers_decode_what_threads_do_and_name_a_bad_file(tmp_path, monkeypatch):
    encoded, framing = image_folders.read(write_tree(tmp_path)).train.inputs, Framing((6, 6, 3))
    order = batches.epoch_order(0, 1, 52, 2, 5)

    def both():
        training = batches.training_batches(encoded, order, framing, 0, 1)
        return [
            np.stack([*x])
            for x in (training, batches.evaluation_batches(encoded, order[:, 0], framing))
        ]

    in_threads = both()
    monkeypatch.setattr(batches, "FEWEST_FOR_WORKERS", 0)
    monkeypatch.setattr(batches.joblib, "cpu_count", lambda: 2)
    np.testing.assert_equal(both(), in_threads)
    np.testing.assert_array_equal(
        in_threads[1][3, 2], images.framed(encoded, order[3, 0, 2], framing)
    )
    (ids,) = batches.ahead(lambda _: lambda: np.array(os.getpid()), 8, 8)
    assert os.getpid() not in ids
    Path(bad := encoded.file(order[2, 0, 0])[0]).write_bytes(b"no image")
    with pytest.raises(InputError, match=re.escape(bad)):
        both()
