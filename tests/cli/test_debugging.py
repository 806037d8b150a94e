"""Finding a NaN, drawing a batch and profiling a step."""

import gzip
import json
import os

import numpy as np
import pytest
from helpers import (
    EXAMPLES,
    TINY_FLAGS,
    assert_close,
    run_command,
    saved_logits,
    tiny_config,
)
from PIL import Image

import camix

NAN = """import jax.numpy as jnp, camix
class Bad(camix.losses.CrossEntropy):
    def __call__(self, logits, views):
        extra = jnp.sqrt({}).sum(-1)
        return super().__call__(logits, views) + extra
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inside", "what"), [("-jnp.exp(logits[0])", "The loss"), ("0 * logits[0]", "of the loss")]
)
def test_a_nan_names_its_step_and_its_loss(inside, what, tmp_path, cli):
    (tmp_path / "bad.py").write_text(NAN.format(inside))
    flags = [*TINY_FLAGS, f"--config.train.loss={tmp_path}/bad.py:Bad", f"--workdir={tmp_path}/run"]
    message = cli("train", *flags, status=1)
    assert f"{what} Bad became non-finite in epoch 1, at step 1 of 15" in message
    assert "checkpoint" not in message and "JAX_DEBUG_NANS=1" in message


@pytest.mark.slow
@pytest.mark.parametrize("inside", ["-jnp.exp(logits[0])", "0 * logits[0]"])
def test_a_nan_leads_to_the_users_line(inside, tmp_path):
    (tmp_path / "bad.py").write_text(NAN.format(inside))
    flags = [*TINY_FLAGS, f"--config.train.loss={tmp_path}/bad.py:Bad", f"--workdir={tmp_path}/run"]
    flags += ["--config.mixing.method=mixup", "--config.model.name=convnet"]
    done = run_command("train", *flags, env=os.environ | {"JAX_DEBUG_NANS": "1"})
    assert done.returncode == 1 and 'bad.py", line 4' in done.stderr, done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
def test_a_batch_is_drawn_and_a_step_is_profiled(tmp_path, cli):
    def drawn(*flags):
        cli("preview", *TINY_FLAGS, *flags, f"--out={tmp_path}/batch.png")
        return np.asarray(Image.open(tmp_path / "batch.png"))

    plain, cut = drawn(), drawn(f"--config.augment.method={EXAMPLES}/cutout.py:cutout")
    first = len(plain) // 4  # A BatchEnsemble's first member sees clean images.
    assert (plain[:first] == cut[:first]).all() and (plain[first:] != cut[first:]).mean() > 0.02
    assert "no images" in cli(
        "preview", "--config.data.name=five_clusters", "--out=x.png", status=2
    )

    cli("train", *TINY_FLAGS, f"--profile={tmp_path}/trace", f"--workdir={tmp_path}/profiled")
    (trace,) = (tmp_path / "trace").rglob("perfetto_trace.json.gz")
    assert any(
        "dot" in x.get("name", "")
        for x in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    )
    camix.train(tiny_config(), tmp_path / "plain")
    assert_close(saved_logits(tmp_path / "profiled"), saved_logits(tmp_path / "plain"), 0)
