"""The official files in each of their forms, downloads from loopback, and splits."""

import contextlib
import functools
import gzip
import hashlib
import http.server
import os
import pickle
import shutil
import socket
import struct
import tarfile
import threading
import time

import numpy as np
import pytest
from helpers import CIFAR_IMAGES, CIFAR_LABELS, write_cifar
from sklearn.model_selection import train_test_split

from camix import InputError
from camix.data import Split
from camix.data.dataset import load_dataset
from camix.data.sources import cifar, download, small
from camix.data.splits import carve, carve_at_random


def pack(folder, archive):
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    shutil.rmtree(folder)


def write_idx(directory, compress):
    for part, rows in [("train", slice(50)), ("t10k", slice(50, 60))]:
        for kind, array in [
            ("images-idx3", CIFAR_IMAGES[rows, :28, :28, 0]),
            ("labels-idx1", CIFAR_LABELS[rows]),
        ]:
            content = (
                struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
                + array.astype(np.uint8).tobytes()
            )
            path = directory / f"{part}-{kind}-ubyte{'.gz' * compress}"
            path.write_bytes(gzip.compress(content) if compress else content)


@contextlib.contextmanager
def serving(directory):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("classes", [10, 100])
def test_every_form_of_cifar(tmp_path, classes, binary, archived):
    folder, archive = write_cifar(tmp_path, classes, binary)
    if archived:
        pack(folder, archive)
    for location in (tmp_path, archive if archived else folder):
        source = cifar.read(str(location), classes)
        np.testing.assert_array_equal(
            np.concatenate([source.train.inputs, source.test.inputs]), CIFAR_IMAGES
        )
        np.testing.assert_array_equal(source.train.labels, CIFAR_LABELS[:50])
        assert source.class_names[-1] == f"class_{classes - 1}"


@pytest.mark.parametrize(("binary", "cut"), [(True, 100), (True, 3073), (False, 100)])
def test_a_truncated_cifar_file_is_named(tmp_path, binary, cut):
    folder, archive = write_cifar(tmp_path, binary=binary)
    path = next(folder.glob("data_batch_2*"))
    path.write_bytes(path.read_bytes()[:-cut])
    with pytest.raises(InputError, match=r"data_batch_2.* is truncated"):
        cifar.read(str(tmp_path), 10)
    pack(folder, archive)
    archive.write_bytes(archive.read_bytes()[:9000])
    with pytest.raises(InputError, match=r"tar\.gz is truncated"):
        cifar.read(str(tmp_path), 10)


def test_a_pickle_can_call_nothing(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder, _ = write_cifar(tmp_path, binary=False)
    (folder / "test_batch").write_bytes(pickle.dumps({"data": MakesAFolder()}))
    with pytest.raises(InputError, match="only arrays are admitted"):
        cifar.read(str(tmp_path), 10)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("compress", [False, True])
def test_idx_files_and_debians_folder(tmp_path, monkeypatch, compress):
    write_idx(tmp_path, compress)
    monkeypatch.setattr(small, "DEBIAN_FOLDER", tmp_path)
    source = small.fashion_mnist("")
    np.testing.assert_array_equal(source.test.inputs, CIFAR_IMAGES[50:, :28, :28, :1])
    np.testing.assert_array_equal(source.train.labels, CIFAR_LABELS[:50])
    path = next(tmp_path.glob("t10k-images*"))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{path.name} is truncated"):
        small.fashion_mnist(str(tmp_path))


def test_downloads_are_checked_and_cached(tmp_path, monkeypatch):
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    pack(*write_cifar(remote))
    write_idx(remote, compress=True)
    sums = {
        path.name.removesuffix(".gz"): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in remote.iterdir()
    }
    with serving(remote) as url:
        for module in (cifar, small):
            monkeypatch.setattr(module, "URL", url)
        with pytest.raises(InputError, match="checksum is wrong"):
            cifar.read(str(cache), 10)
        assert not list(cache.glob("[!.]*"))  # Only its lock is left.
        monkeypatch.setitem(cifar.SHA256, 10, sums["cifar-10-binary.tar"])
        monkeypatch.setattr(small, "SHA256", sums)
        cifar.read(str(cache), 10), small.fashion_mnist(str(cache))
    assert len(cifar.read(str(cache), 10).train) == len(small.fashion_mnist(str(cache)).train) == 50


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_no_network_says_which_file_to_put_where(tmp_path, monkeypatch, cli, listening):
    monkeypatch.setattr(download, "READ_SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        monkeypatch.setattr(cifar, "URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        message = cli(
            "train",
            "--config=cifar10_small",
            f"--config.data.dir={tmp_path}",
            f"--workdir={tmp_path}/run",
            status=2,
        )
    assert f"Put that file at {tmp_path}/cifar-10-binary.tar.gz" in message


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_slow_and_flaky_download_is_retried_and_resumed(honours_ranges, tmp_path, monkeypatch):
    content, asked = np.random.default_rng(0).bytes(2**18), []
    faults = ["cut", "busy", "stall", "cut", "busy", "busy", "busy", "busy"]

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(int(self.headers["Range"][6:-1]))
            fault, rest = faults.pop(0) if faults else "", content[asked[-1] * honours_ranges :]
            self.send_response(503 if fault == "busy" else 206 if honours_ranges else 200)
            self.send_header("Content-Length", len(rest))
            self.end_headers()
            self.wfile.write(b"" if fault == "busy" else rest[: 2**16 if fault else None])
            time.sleep(0.5 if fault == "stall" else 0)

    monkeypatch.setattr(download, "READ_SECONDS", 0.3)
    monkeypatch.setattr(download, "PAUSES", (0, 0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, sha256 = (
            f"http://127.0.0.1:{server.server_port}/x",
            hashlib.sha256(content).hexdigest(),
        )
        with pytest.raises(InputError, match="HTTPError"):
            download.download(url, sha256, tmp_path)
        assert not (tmp_path / "x").exists()
        assert download.download(url, sha256, tmp_path).read_bytes() == content
        server.shutdown()
    assert asked[-1] == (3 if honours_ranges else 1) * 2**16


def test_digits_span_0_to_255():
    images = small.digits().train.inputs
    assert (images.dtype, images.min(), images.max()) == (np.uint8, 0, 255)


@pytest.mark.parametrize("seed", range(5))
def test_splits_are_disjoint_stratified_and_keep_every_class_in_training(seed):
    generator = np.random.default_rng(seed)
    sizes = np.array([1, 2, *generator.integers(3, 300, 6)])
    labels = generator.permutation(np.repeat(np.arange(8), sizes))
    whole = Split(np.arange(len(labels)), labels)
    validation, holdout, train = carve(whole, 0.2, 0.1)
    assert sorted(np.concatenate([validation.inputs, holdout.inputs, train.inputs])) == list(
        whole.inputs
    )
    assert len(validation) == round(0.2 * len(labels))
    assert np.abs(np.bincount(validation.labels, minlength=8) - 0.2 * sizes).max() <= 1.5
    same_validation, _, limited = carve(whole, 0.2, 0, limit=40)
    np.testing.assert_array_equal(same_validation.inputs, validation.inputs)
    assert len(limited) == 40 and set(limited.labels) == set(train.labels) == set(range(8))


def test_the_unstratified_split_is_scikit_learns():
    validation, train = carve_at_random(Split(np.arange(101), np.zeros(101, int)), 0.5)
    expected = train_test_split(np.arange(101), random_state=1, test_size=0.5)
    np.testing.assert_array_equal(train.inputs, expected[0])
    np.testing.assert_array_equal(validation.inputs, expected[1])


def test_statistics_come_from_the_training_split():
    dataset = load_dataset("digits")
    assert (*dataset.info.mean, *dataset.info.std) == pytest.approx(
        (dataset.train.inputs.mean(), dataset.train.inputs.std())
    )
