"""Shows that camix and the peer compute the same function, and measures the machine."""

import os
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peer
import torch
from peer_models import Rank1
from torch.utils.flop_counter import FlopCounterMode

import camix
from camix.data.dataset import load_dataset
from camix.runs import assemble, schema

LOGIT_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-2  # Rounding flips the odd ReLU, which moves a gradient but not a logit.
BATCH = 8


def compare(name: str, overrides: dict[str, Any]) -> tuple[float, float, float, str]:
    """The relative errors of logits and gradients in float32; an epoch's FLOPs; its dtype."""
    config = camix.load_config(name, overrides)
    dataset = load_dataset(**config.data)
    learner: Any = assemble.learner(schema.flatten(config))
    plan = learner.plan(dataset, config.seed)
    model, state = plan.spec.model.clone(axis_name=None, dtype=jnp.float32), plan.initial_state()
    x = (
        np.random.default_rng(0)
        .normal(size=(model.members(train=True), BATCH, *dataset.info.shape))
        .astype("f")
    )
    labels = np.tile(dataset.train.labels[:BATCH], model.members(train=True))

    def loss(params: Any) -> tuple[jax.Array, jax.Array]:
        variables = {"params": params, **state.collections}
        logits = jnp.concatenate(model.apply(variables, x, train=True, mutable=True)[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    with jax.default_matmul_precision("highest"):
        grads, logits = jax.jit(jax.grad(loss, has_aux=True))(state.params)

    torch.backends.cudnn.allow_tf32 = False
    network = peer.network(config, dataset)
    with torch.no_grad():
        for parameter, array in _matched(network, state.params):
            parameter.copy_(torch.tensor(array))
    with FlopCounterMode(display=False) as counter:
        theirs = network(torch.tensor(x, device=peer.DEVICE).flatten(0, 1).permute(0, 3, 1, 2))
        torch.nn.functional.cross_entropy(
            theirs, torch.tensor(labels, device=peer.DEVICE).long()
        ).backward()

    logit_error = _relative_error([(theirs, np.asarray(logits))])
    gradient_error = _relative_error([(p.grad, array) for p, array in _matched(network, grads)])
    if not (logit_error < LOGIT_TOLERANCE and gradient_error < GRADIENT_TOLERANCE):
        raise AssertionError(
            f"The two differ: logits by {logit_error}, gradients by {gradient_error}."
        )
    examples = plan.steps_per_epoch * config.train.batch_size
    return (
        logit_error,
        gradient_error,
        counter.get_total_flops() * examples / BATCH,
        config.train.dtype,
    )


def _matched(network: torch.nn.Module, params: Any) -> list[tuple[Any, np.ndarray]]:
    """Each of the peer's parameters, with camix's array for it in the peer's layout."""
    pairs = []
    for prefix, kind in [("Linear", Rank1), ("BatchNorm", torch.nn.BatchNorm2d)]:
        for index, module in enumerate(m for m in network.modules() if isinstance(m, kind)):
            for name, array in jax.device_get(params["network_0"][f"{prefix}_{index}"]).items():
                if name == "kernel":
                    array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
                pairs.append((getattr(module, "weight" if name == "scale" else name), array))
    assert len(pairs) == len(list(network.parameters())) == len(jax.tree.leaves(params))
    return pairs


def _relative_error(pairs: list[tuple[Any, np.ndarray]]) -> float:
    theirs = np.concatenate([tensor.detach().cpu().numpy().ravel() for tensor, _ in pairs])
    ours = np.concatenate([array.ravel() for _, array in pairs])
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def describe_machine() -> tuple[str, str, dict[str, float]]:
    """The backend, a description, and the best FLOP/s of a large product in JAX."""
    device = jax.devices()[0]
    if (device.platform == "cpu") != (peer.DEVICE.type == "cpu"):
        raise RuntimeError(f"JAX would run on {device.platform} and PyTorch on {peer.DEVICE}.")
    size, dtypes = (
        (2048, ["float32"]) if device.platform == "cpu" else (8192, ["float32", "bfloat16"])
    )

    def rate(dtype: str) -> float:
        x = jax.random.normal(jax.random.key(0), (size, size), dtype)
        return (
            2
            * size**3
            / min(timeit.repeat(lambda: (x @ x).block_until_ready(), number=1, repeat=15))
        )

    versions = f"JAX {jax.__version__}; PyTorch {torch.__version__}"
    machine = f"{device.device_kind}, {os.cpu_count()} cores; {versions}"
    return device.platform, machine, {dtype: rate(dtype) for dtype in dtypes}
