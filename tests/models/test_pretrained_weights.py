"""Pretrained models: agreement with their own libraries, and every way their files can be wrong."""

import hashlib
import http.server
import json
import os
import pickle
import socket
import sqlite3
import subprocess
import sys
import threading
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import STORED, tensors, write_model, write_photos
from PIL import Image
from safetensors.numpy import save_file

import camix
from camix.data import images
from camix.data.encoder import Encoder
from camix.data.example_hashes import content_digests
from camix.data.image_files import ImageFiles
from camix.models.pretrained.weights import Pretrained
from camix.plugins.sources import import_file
from camix.runs import assemble

REFERENCES = np.load(STORED / "pretrained.npz")


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCES)
def test_features_of_photographs_are_those_of_the_models_own_library(name, tmp_path, own_cache):
    if name not in os.environ.get("CAMIX_TEST_PRETRAINED", "").split(","):
        pytest.skip("name it in CAMIX_TEST_PRETRAINED, and it is downloaded")
    photographs = import_file(STORED / "prepare_pretrained.py").photographs
    (tmp_path / "test/a").mkdir(parents=True)
    photographs(tmp_path / "test/a")
    write_photos(tmp_path / "train", each=2, colours={"a": (0, 0, 0), "b": (255, 0, 0)})
    dataset = assemble.dataset(Pretrained.find(name), True, name=str(tmp_path), folds=2)
    assert np.abs(dataset.held_out["test"].inputs - REFERENCES[name]).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("side", [12, 20, 28])
def test_a_small_dinov2_agrees_with_transformers_on_any_grid(tmp_path, side):
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    theirs = transformers.Dinov2Model.from_pretrained(write_model(tmp_path)).eval()
    pixels = np.random.default_rng(0).integers(0, 256, (3, side, side, 3), np.uint8)
    x = torch.tensor((pixels / 255 - 0.5) / 0.3, dtype=torch.float32).permute(0, 3, 1, 2)
    tokens = theirs(x).last_hidden_state.detach().numpy()
    model = Pretrained.find(str(tmp_path))
    ours = Encoder(model, side).network()(model.variables(side), pixels)
    assert np.allclose(ours, np.hstack([tokens[:, 0], tokens[:, 1:].mean(1)]), atol=1e-4)


def test_weights_in_bfloat16_are_read(tmp_path):
    halved = {name: x.astype(jnp.bfloat16) for name, x in tensors().items()}
    variables = Pretrained.find(str(write_model(tmp_path, halved))).variables(20)
    scale = variables["params"]["LayerNorm_2"]["scale"]
    assert scale.dtype == np.float32 and (scale == halved["layernorm.weight"]).all()


def test_a_long_strip_is_not_enlarged_whole():
    strip = Image.fromarray(np.uint8(np.arange(200_000)[None] > 50_000) * 255)
    assert images.resize_and_crop(strip, (224, 224, 3), images.Resize(256, 3)).min() == 255


def as_pickle(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(tensors()))


def without(name):
    return {key: x for key, x in tensors().items() if key != name}


FAULTS = {
    "architecture of .*'swin'.*dinov2": lambda x: write_model(x, model_type="swin"),
    "use_swiglu_ffn is True": lambda x: write_model(x, use_swiglu_ffn=True),
    "settings lack 'hidden_size'": lambda x: (x / "config.json").write_text(
        '{"model_type": "vit"}'
    ),
    "Cannot read .*config.json": lambda x: (x / "config.json").write_text("{"),
    "no preprocessor_config.json": lambda x: (x / "preprocessor_config.json").unlink(),
    "layernorm.bias .* is missing": lambda x: write_model(x, without("layernorm.bias")),
    r"mlp.fc1.bias .* is \[32\].*\[48\]": lambda x: write_model(x, mlp_ratio=3),
    "does not open pickles": as_pickle,
    "renamed pickle": lambda x: (x / "model.safetensors").write_bytes(pickle.dumps(tensors())),
    "unfinished download": lambda x: os.truncate(x / "model.safetensors", 5000),
    "There is no folder": lambda x: x.rename(x.with_name("moved")),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_model_is_refused_before_anything_is_written(message, tmp_path):
    FAULTS[message](model := write_model(tmp_path / "model"))
    config = camix.load_config("photos", {"model.pretrained": model})
    with pytest.raises(camix.InputError, match=message):
        camix.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_features_are_cached_by_the_contents_of_image_and_weights(tmp_path, own_cache, monkeypatch):
    root, computed, compute = write_photos(tmp_path / "photos", each=3), [], Encoder._compute

    def counting(self, inputs, rows):
        computed.append(len(rows))
        return compute(self, inputs, rows)

    def features(*names, seed=0):
        files = ImageFiles(root, names)
        model = Pretrained.find(str(write_model(tmp_path / "model", tensors(seed))))
        return Encoder(model).features(files, content_digests(files))

    monkeypatch.setattr(Encoder, "_compute", counting)
    first = features("red/0-0.png", "red/0-1.png")
    (root / "red/0-0.png").rename(root / "moved.png")
    (root / "blue/0-0.png").replace(root / "red/0-1.png")
    second = features("red/0-1.png", "moved.png")
    assert (second[1] == first[0]).all() and (second[0] != first[1]).any()
    assert (features("moved.png", seed=1) != first[0]).any() and computed == [2, 1, 1]
    for cache in own_cache.glob("camix/features/*"):
        cache.write_bytes(b"garbage" * 100)
    assert (features("moved.png") == first[0]).all() and computed == [2, 1, 1, 1]
    assert (features("moved.png") == first[0]).all() and computed == [2, 1, 1, 1]


@pytest.mark.slow
def test_a_damaged_or_full_cache_changes_no_feature(tmp_path, own_cache, monkeypatch):
    encoder = Encoder(Pretrained.find(str(write_model(tmp_path / "model"))))
    images = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), np.uint8)
    wanted = encoder.features(images, content_digests(images))
    (cache,) = own_cache.glob("camix/features/*")
    whole = cache.read_bytes()
    for start in range(0, len(whole), 512):
        cache.write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
        with warnings.catch_warnings(action="ignore"):
            found = encoder.features(images, content_digests(images))
        np.testing.assert_allclose(found, wanted, atol=1e-6)

    connect = sqlite3.connect

    def with_no_room(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 3")
        return connection

    cache.unlink()
    monkeypatch.setattr(sqlite3, "connect", with_no_room)
    with pytest.warns(UserWarning, match="disk is full"):
        np.testing.assert_allclose(encoder.features(images, content_digests(images)), wanted)


def test_sharded_weights_give_the_same_features(tmp_path):
    whole, sharded = (write_model(tmp_path / name) for name in ("whole", "sharded"))
    (sharded / "model.safetensors").unlink()
    places = {name: f"model-{i % 2 + 1}-of-2.safetensors" for i, name in enumerate(tensors())}
    for file in set(places.values()):
        save_file({k: x for k, x in tensors().items() if places[k] == file}, sharded / file)
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    found = [Encoder(Pretrained.find(str(folder))).features(images) for folder in (whole, sharded)]
    np.testing.assert_array_equal(*found)


def find_in_a_new_process(name, port, home):
    program = (
        "import sys, camix; from camix.models.pretrained.weights import Pretrained\n"
        "for name in sys.argv[1:]:\n"
        "    try: model = Pretrained.find(name); print(model.revision, model.sha256)\n"
        "    except camix.InputError as error: print(error)"
    )
    own = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}
    others = {key: x for key, x in os.environ.items() if not key.startswith("HF_")}
    command = [sys.executable, "-P", "-c", program, *name]
    done = subprocess.run(command, env=others | own, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
def test_a_model_is_downloaded_once_and_then_found_offline(tmp_path):
    folder, commit = write_model(tmp_path / "model"), "c0ffee00" * 5

    refusals = [503, 429]

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if refusals:
                self.send_error(refusals.pop())
                return b""
            file = folder / self.path.rpartition("/")[2]
            is_there = self.path.startswith("/us/tiny/resolve/") and file.is_file()
            content = file.read_bytes() if is_there else json.dumps({}).encode()
            self.send_response(200 if is_there else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("X-Error-Code", "" if is_there else "RepoNotFound")
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        found, misspelt = find_in_a_new_process(["us/tiny", "us/tny"], server.server_port, tmp_path)
        server.shutdown()
    digest = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    assert found == f"{commit} {digest}" and "Check its spelling" in misspelt
    with socket.socket() as deaf:  # Bound, so that nothing else answers there.
        deaf.bind(("127.0.0.1", 0))
        again, other = find_in_a_new_process(["us/tiny", "us/new"], deaf.getsockname()[1], tmp_path)
    assert again == found and "not in the cache" in other and "model.pretrained=FOLDER" in other
