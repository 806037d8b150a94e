"""Image sets as they are published and as people keep them."""

import json
import os
import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import EXAMPLES, saved_logits
from PIL import Image

import camix
from camix import InputError
from camix.data import images
from camix.data.dataset import load_dataset
from camix.runs.folder import RunFolder
from camix.tools.files import image_folders
from camix.tools.files.columns import Columns

pytestmark = pytest.mark.filterwarnings("ignore:The temperature")

SHADES = {"cat": 40, "dog": 200}
SMALL = {"model.name": "mlp", "model.width": 8, "train.epochs": 4, "train.batch_size": 8}


def write(root, pattern, count=6, shades=SHADES):
    """Writes `count` images of each class to `pattern`, and returns each one's path and class."""
    written = []
    for name, shade in shades.items():
        for _ in range(count):
            path = root / pattern.format(name=name, n=len(written))
            path.parent.mkdir(parents=True, exist_ok=True)
            image = Image.new("L", (6, 6), shade + len(written) % 7)
            image.putpixel((5, 5), shade + len(written) // 7)  # So that no two are copies.
            image.save(path)
            written.append((path, name))
    return written


def sizes(root, **options):
    """Each split's size, once every image's shade is found to fit its label."""
    source = image_folders.read(root, **options)
    assert list(source.class_names) == list(SHADES) and "\n" not in source.reading
    found = {name: getattr(source, name) for name in ("train", "validation", "test")}
    for split in filter(None, found.values()):
        pixels = images.to_array(split.inputs, images.Framing((1, 1, 1))).ravel()
        np.testing.assert_array_equal(pixels > 120, split.labels)
    return {name: len(split) for name, split in found.items() if split}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("training_set", "test_set"),
        ("archive/Data/Training Data", "archive/Data/TestData"),
        ("train2017", "testset/images"),
        ("cars-train", "cars-test"),
    ],
)
def test_splits_under_other_names_and_wrappers(tmp_path, train, test):
    write(tmp_path, train + "/{name}/{n}.png"), write(tmp_path, test + "/{name}/{n}.png", 2)
    write(tmp_path, f"{train.rpartition('Training')[0]}seg_pred/seg_pred/{{n}}.png", 1)
    assert sizes(tmp_path) == {"train": 12, "test": 4}
    assert "Skipped 2 unlabelled images" in image_folders.read(tmp_path).reading


def test_folders_that_hold_the_same_classes_are_never_classes(tmp_path):
    write(tmp_path, "part_a/{name}/{n}.png"), write(tmp_path, "part_b/part_b/{name}/{n}.png")
    with pytest.raises(InputError, match=r"part_a and part_b .*data\.layout=classes"):
        image_folders.read(tmp_path)
    assert image_folders.read(tmp_path, layout="classes").class_names == ["part_a", "part_b"]


def test_a_class_may_be_called_train(tmp_path):
    write(tmp_path, "{name}/{n}.png", shades={"bus": 0, "train": 90, "test tube": 200})
    assert image_folders.read(tmp_path).class_names == ["bus", "test tube", "train"]


def test_flat_splits_without_labels_are_never_classes(tmp_path):
    write(tmp_path, "train/{n}.png"), write(tmp_path, "test/{n}.png")
    with pytest.raises(InputError, match="train must hold a folder of images for each class"):
        image_folders.read(tmp_path)


@pytest.mark.parametrize(
    ("file", "header", "line"),
    [
        ("labels.csv", "filename,class", "{path.name},{name}"),
        ("labels.csv", "\ufeffMy photos\n\nLabel;Image", "{name};images\\{path.name}\r"),
        ("images/metadata.csv", "file_name,label", "{path.name},{name}"),
        ("train.csv", "id,breed", "{path.stem},{name}"),
        ("index.tsv", "\tpath\twidth\tlabel", "3\t/elsewhere/images/{path.name}\t6\t{name}"),
        ("labels.csv", "file,class_id,class_name", "{path.name},{number},{name}"),
        ("labels.txt", "", "{path.name} {name}"),
    ],
)
def test_a_table_gives_the_classes(tmp_path, file, header, line):
    rows = write(tmp_path, "images/{n}.png")
    lines = [line.format(path=path, name=name, number=int(name == "cat")) for path, name in rows]
    (tmp_path / file).write_text("\n".join([header, *lines[:-1], ""]))
    assert sizes(tmp_path) == {"train": 11}
    assert (
        f"labelled by {file}. Skipped 1 unlabelled image." in image_folders.read(tmp_path).reading
    )


def test_tables_give_splits_and_a_sample_submission_gives_nothing(tmp_path):
    def listed(rows, form="{0.name},{1}"):
        return "\n".join(form.format(*row) for row in rows)

    train, test = write(tmp_path / "a", "train/{n}.png"), write(tmp_path / "a", "test/{n}.png", 2)
    (tmp_path / "a/trainLabels.csv").write_text("id,label\n" + listed(train))
    (tmp_path / "a/sample_submission.csv").write_text("id,label\n" + listed(test, "{0.name},cat"))
    (tmp_path / "a/test.csv").write_text("id\n" + listed(test, "{0.name}"))
    assert sizes(tmp_path / "a") == {"train": 12}
    (tmp_path / "a/test.csv").write_text("id,label\n" + listed(test))
    assert sizes(tmp_path / "a") == {"train": 12, "test": 4}

    rows = write(tmp_path / "b", "{n}.png")
    parts = [
        listed(rows[i::3], "{0.name},{1}," + x) for i, x in enumerate(["train", "val", "test"])
    ]
    (tmp_path / "b/all.csv").write_text("\n".join(["image,label,split", *parts]))
    assert sizes(tmp_path / "b") == {"train": 4, "validation": 4, "test": 4}


def test_an_unclear_table_names_the_key_that_settles_it(tmp_path):
    rows = write(tmp_path, "part{n}/{n}.png")
    lines = [f"{path.name},{name},{index % 3}" for index, (path, name) in enumerate(rows)]
    for index, (path, _) in enumerate(rows):
        path.rename(tmp_path / f"part{index % 2}" / path.name)
        if index > 1:
            path.parent.rmdir()
    (tmp_path / "meta.csv").write_text("\n".join(["image,dx,grade", *lines]))
    with pytest.raises(InputError, match=r"data\.layout=table"):
        image_folders.read(tmp_path)
    with pytest.raises(InputError, match=r"dx or grade.*data\.label_column"):
        image_folders.read(tmp_path, layout="table")
    assert sizes(tmp_path, columns=Columns("dx")) == {"train": 12}
    (tmp_path / "meta.csv").write_text("\n".join(["image,dx,site", "gone.png,cat,1", *lines]))
    with pytest.raises(InputError, match=r"Line 2 .* gone\.png is no image"):
        image_folders.read(tmp_path, columns=Columns("dx"))
    (tmp_path / "meta.csv").write_text("\n".join(["image,dx,site", *lines[1:], "0.png,Cat,1"]))
    with pytest.raises(InputError, match="'Cat' for 'cat'"):
        image_folders.read(tmp_path, columns=Columns("dx"))


def test_a_tables_patients_are_its_classes_only_on_request(tmp_path):
    lines = [f"{path.name},P{i % 3}" for i, (path, _) in enumerate(write(tmp_path, "all/{n}.png"))]
    (tmp_path / "labels.csv").write_text("\n".join(["image,patient_id", *lines]))
    with pytest.raises(InputError, match=r"no column of classes.*data\.label_column"):
        image_folders.read(tmp_path)
    source = image_folders.read(tmp_path, columns=Columns("patient_id"))
    assert list(source.class_names) == ["P0", "P1", "P2"]


def test_tiny_imagenet(tmp_path):
    (
        write(tmp_path, "train/{name}/images/{name}_{n}.JPEG"),
        write(tmp_path, "test/images/test_{n}.JPEG"),
    )
    (tmp_path / "train/cat/cat_boxes.txt").write_text("cat_0.JPEG\t0\t0\t5\t5\n")
    (
        (tmp_path / "wnids.txt").write_text("cat\ndog\n"),
        (tmp_path / "words.txt").write_text("cat\ta cat\n"),
    )
    rows = write(tmp_path, "val/images/val_{n}.JPEG", 2)
    lines = "".join(f"{path.name}\t{name}\t0\t1\t4\t5\n" for path, name in rows)
    (tmp_path / "val/val_annotations.txt").write_text(lines)
    assert sizes(tmp_path) == {"train": 12, "validation": 4}


@pytest.mark.slow
def test_an_unlabelled_test_folder_is_skipped_in_words(tmp_path, cli, capsys):
    write(tmp_path, "data/train/{name}/{n}.png", 20), write(tmp_path, "data/test/{n}.png")
    (tmp_path / "data/train/cat/notes.doc").touch()
    config = camix.load_config("images", SMALL | {"data.name": tmp_path / "data"})
    assert camix.train(config, tmp_path / "run")["test"]["n"] == 8
    line = capsys.readouterr().err.splitlines()[0]
    assert "Skipped 12 unlabelled images and 1 other file." in line and "test are set aside" in line

    printed = cli("evaluate", tmp_path / "run")
    assert "67.6 to 100.0 (n=8)" in printed and "fitted on only 5 examples" in printed
    with pytest.warns(UserWarning, match="fitted on only 5 examples"):
        camix.load(tmp_path / "run").predict(tmp_path / "data/test", scaled=True)


def test_any_suffix_that_pillow_opens(tmp_path):
    for suffix in ("jfif", "jpe", "TGA", "pcx", "jp2", "dib", "pnm"):
        write(tmp_path, "{name}/{n}." + suffix, 1)
    (tmp_path / "cat/weights.h5").touch()
    assert sizes(tmp_path) == {"train": 14}


def write_deep_colour(path, pixels):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    parts = chunk(b"IHDR", header), chunk(b"IDAT", rows), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def write_scans(root, scale, offset=0, suffix=".png", top=256):
    """Two classes that differ in brightness alone, so that one range must serve the whole set."""
    generator = np.random.default_rng(0)
    for label, name in enumerate(SHADES):
        (root / name).mkdir(parents=True)
        for index in range(20):
            pixels = generator.integers(label * top // 2, (label + 1) * top // 2, (6, 6))
            path = root / name / f"{index}{suffix.removeprefix('colour')}"
            if suffix == "colour.png":
                write_deep_colour(path, np.stack([pixels * scale + offset] * 3, -1))
            else:
                Image.fromarray(
                    np.uint16(pixels * scale + offset) if scale else np.uint8(pixels)
                ).save(path)
    return str(root)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".png", ".tif", "colour.png"])
@pytest.mark.parametrize(
    ("scale", "offset", "top"), [(1, 0, 128), (16, 0, 256), (2, 30000, 256), (257, 0, 256)]
)
def test_a_16_bit_set_reads_as_its_8_bit_copy(tmp_path, suffix, scale, offset, top):
    deep = load_dataset(write_scans(tmp_path / "deep", scale, offset, suffix, top))
    copy = load_dataset(write_scans(tmp_path / "copy", 0, top=top))
    np.testing.assert_allclose(np.int32(deep.train.inputs), copy.train.inputs, atol=1)


@pytest.mark.slow
def test_a_run_keeps_its_range_and_a_released_run_its_old_scaling(tmp_path, monkeypatch):
    keys = {"data.name": write_scans(tmp_path / "data", 16), "data.copies": "apart"}
    keys["ensemble.options.start"] = "normal"  # As a released run has it.
    config = camix.load_config("images", SMALL | keys)
    camix.train(config, tmp_path / "run")
    found = camix.load(tmp_path / "run").predict(
        [tmp_path / "data/cat/0.png", f"{tmp_path}/data/dog/0.png"]
    )
    assert found.class_name == ["cat", "dog"]

    with monkeypatch.context() as patch:
        patch.setattr(images, "find_pixel_range", lambda files: (0, 65535))
        camix.train(config, tmp_path / "old")
    folder = RunFolder(tmp_path / "old")
    record, before = folder.read("run.json"), saved_logits(folder.path)
    del record["data"]["pixel_range"], record["data"]["contents"]
    folder.write("run.json", record), folder.remove("result.json")
    camix.train(config, folder.path)
    np.testing.assert_array_equal(saved_logits(folder.path), before)
    high_bytes = np.uint8(np.asarray(Image.open(tmp_path / "data/dog/0.png")) >> 8)
    as_file, as_array = map(
        camix.load(folder.path).logits, [tmp_path / "data/dog/0.png", high_bytes]
    )
    np.testing.assert_array_equal(as_file, as_array)


@pytest.mark.parametrize("stream", [False, True])
def test_all_unreadable_images_are_named_at_once(tmp_path, stream):
    rows = write(tmp_path, "train/{name}/{n}.png", 60) + write(tmp_path, "test/{name}/{n}.png")
    broken = [rows[index][0] for index in (7, 93, 125)]
    for path, content in zip(broken, [b"", b"text", broken[2].read_bytes()[:45]], strict=True):
        path.write_bytes(content)
    with pytest.raises(InputError, match="remove these 3") as error:
        load_dataset(str(tmp_path), stream=stream)
    assert all(str(path) in str(error.value) for path in broken)


@pytest.mark.parametrize(
    ("shape", "labels", "message"),
    [
        ((8, 28, 28, 28), np.arange(8) % 2, "3D volumes"),
        ((8, 1, 9, 9, 9), np.arange(8) % 2, "3D volumes"),
        ((8, 4, 4), np.tri(8, 3, dtype=int), "multi-label"),
    ],
)
def test_other_tasks_are_named(tmp_path, shape, labels, message):
    np.savez(tmp_path / "set.npz", train_images=np.zeros(shape, np.uint8), train_labels=labels)
    with pytest.raises(InputError, match=message):
        load_dataset(str(tmp_path / "set.npz"))


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
def test_classes_named_in_latin_1_or_chinese_reach_tables_figures_and_score(tmp_path, cli):
    data = tmp_path / os.fsdecode(b"donn\xe9es")
    write(data, "{name}/{n}.png", 20, {os.fsdecode(b"caf\xe9"): 20, "猫": 120, "=1": 220})
    rows = [
        {"data.name": data, "mixing.method": f"{EXAMPLES}/my_policy.py:hardest_classes"},
        {"data.name": data},
    ]
    settings = SMALL | {"train.learning_rate": 1e-4}
    study = camix.Experiment(
        "é", rows, ["mixed_classes", "reliability"], "images", settings, 1
    ).run(tmp_path)
    assert r"data donn\xe9es" in (tmp_path / "é/report.html").read_text()
    assert (tmp_path / "é/mixed_classes.pdf").exists() and study.runs[0].class_names[
        1
    ] == r"caf\xe9"

    run = study.runs[0].folder.path
    cli("predict", run, data, "--probs", "--no-scaled", f"--out={tmp_path}/out.csv")
    found = camix.load(run).predict(data, scaled=False)
    right = [
        name.startswith(guess) for name, guess in zip(found.inputs, found.class_name, strict=True)
    ]
    card = json.loads(cli("score", tmp_path / "out.csv", "--json"))
    is_new = ~pd.read_csv(tmp_path / "out.csv")["seen_in_training"].to_numpy()
    accuracy, confidence = np.mean(right, where=is_new), found.confidence[is_new].mean()
    assert (card["n"], card["accuracy"]) == (12, pytest.approx(accuracy))
    assert card["confidence_gap"] == pytest.approx(confidence - accuracy, abs=1e-6)


@pytest.mark.slow
def test_a_streamed_run_frames_files_and_arrays_alike_and_notices_changes(tmp_path):
    rows = write(tmp_path / "data", "{name}/{n}.bmp", 70)
    settings = SMALL | {"data.name": tmp_path / "data", "data.stream": True, "train.epochs": 1}
    config = camix.load_config("images", settings)
    camix.train(config, tmp_path / "run")
    picture = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8)
    Image.fromarray(picture).save(tmp_path / "picture.png")
    as_file, as_array = map(
        camix.load(tmp_path / "run").predict, [tmp_path / "picture.png", picture]
    )
    np.testing.assert_array_equal(as_file.probs, as_array.probs)

    def held_out():
        files = load_dataset(**config.data).held_out["test"].inputs
        return files.file(0)[0]

    original = (path := Path(held_out())).read_bytes()
    path.write_bytes(rows[-1][0].read_bytes())  # Of the same size.
    with pytest.raises(camix.InputError, match=r"data has changed.*--reuse"):
        camix.train(config, tmp_path / "run")
    path.write_bytes(original)
    with warnings.catch_warnings(action="error"):
        camix.train(config, tmp_path / "run")
    (tmp_path / "data/dog").rename(tmp_path / "data/wolf")
    with pytest.raises(camix.InputError, match=r"data has changed.*--reuse"):
        camix.train(config, tmp_path / "run")


def test_free_text_about_the_images_need_not_be_a_sound_table(tmp_path):
    captions = [f"{path.name} a {name}" for path, name in write(tmp_path, "{name}/{n}.png")]
    (tmp_path / "captions.txt").write_text("\n".join(captions) + ' "at rest\n')
    assert len(image_folders.read(tmp_path).train) == 12
