"""Users' image folders and `.npz` files."""

import csv
import zipfile

import numpy as np
import pytest
from helpers import (
    ODDLY_NAMED_CLASSES,
    TINY_FLAGS,
    write_tree,
)
from PIL import Image

import camix
from camix import InputError
from camix.data import images
from camix.data import source as limits
from camix.data.dataset import load_dataset
from camix.data.images import Framing
from camix.tools.files import image_folders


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
    assert source.class_names == sorted(ODDLY_NAMED_CLASSES) and len(source.train) == 9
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


@pytest.mark.slow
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
    assert camix.load(run).predict(
        np.full((20, 20, 3), ODDLY_NAMED_CLASSES["=red"])
    ).class_name == ["=red"]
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


@pytest.mark.slow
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
