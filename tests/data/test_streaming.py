"""Data that is decoded as it is read: ImageNet, TFDS, and the pool of decoders."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import joblib
import numpy as np
import pytest
from helpers import (
    STORED,
    interrupted,
    saved_logits,
    tiny_config,
    write_tree,
)

import camix
from camix import InputError
from camix.data import batches, images
from camix.data.corruptions import SEVERITIES, TYPES
from camix.data.dataset import load_dataset
from camix.data.images import Framing
from camix.data.sources import tfds
from camix.tools.files import image_folders


@pytest.mark.slow
def test_decoders_are_a_pool_of_their_own_and_outlive_signals(monkeypatch):
    def decoders():
        return {*np.ravel([*batches.ahead(lambda _: lambda: np.array(os.getpid()), 64, 4)])}

    monkeypatch.setattr(batches, "FEWEST_FOR_WORKERS", 0)
    monkeypatch.setattr(batches.joblib, "cpu_count", lambda: 2)
    first, pool = decoders(), batches._workers(2)
    for worker in first - {os.getpid()}:
        os.kill(worker, signal.SIGTERM)
    users = joblib.Parallel(2)(joblib.delayed(os.getpid)() for _ in range(4))
    assert not decoders() & {os.getpid(), *users} and batches._workers(2) is pool
    os.kill(min(first), signal.SIGKILL)
    while batches._workers(2) is pool:
        decoders()  # No call fails, whenever the pool finds out.
    assert not decoders() & {os.getpid(), *first}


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


@pytest.mark.slow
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
    """Sets that TFDS prepared, by tests/stored/prepare_tfds.py: a shade of grey per class."""
    pytest.importorskip("tensorflow_datasets")
    with tarfile.open(STORED / "tfds.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_large_tfds_splits_labels_are_read_once(tfds_dir, monkeypatch):
    monkeypatch.setattr(tfds, "CACHE_LABELS_ABOVE_BYTES", 0)
    monkeypatch.setattr(tfds.pooch, "os_cache", lambda name: tfds_dir / "cache")
    first = tfds.read("shades", str(tfds_dir / "array_record"))
    monkeypatch.setattr(type(first.train.inputs.examples), "__getitem__", None)
    again = tfds.read("shades", str(tfds_dir / "array_record"))
    np.testing.assert_array_equal(again.train.labels, first.train.labels)
    np.testing.assert_array_equal(again.test.labels, first.test.labels)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
