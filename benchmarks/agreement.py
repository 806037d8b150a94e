"""Shows that camix and the peer compute the same function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peer
import torch
from cases import Agreement
from inspection import GRADIENT_TOLERANCE, LOGIT_TOLERANCE, WITHOUT_TIES
from peer_models import Rank1, Whitening
from torch.utils.flop_counter import FlopCounterMode

import camix
from camix.data.dataset import load_dataset
from camix.runs import assemble, schema

BATCH = 8


def compare(name: str, overrides: dict[str, Any], choices: Any = None) -> Agreement:
    """Gives the peer camix's weights, and both the same inputs. `choices` are a backend's."""
    config = camix.load_config(name, overrides | WITHOUT_TIES)
    dataset = load_dataset(**config.data)
    learner: Any = assemble.learner(schema.flatten(config))
    trainer = camix.Trainer(learner.recipe, dataset, config.seed, choices)
    model, state = trainer.model.clone(axis_name=None, dtype=jnp.float32), trainer.initial_state()
    batch = 2 * model.norm_group or BATCH
    x = (
        np.random.default_rng(0)
        .normal(size=(model.members(train=True), batch, *dataset.info.shape))
        .astype("f")
    )
    labels = np.tile(dataset.train.labels[:batch], model.members(train=True))

    def loss(params: Any) -> tuple[jax.Array, jax.Array]:
        variables = {"params": params, **state.collections}
        logits = jnp.concatenate(model.apply(variables, x, train=True, mutable=True)[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    with jax.default_matmul_precision("highest"):
        options = dict(trainer.feed.choices.compiler_options)
        gradient = jax.jit(jax.grad(loss, has_aux=True), compiler_options=options)
        grads, logits = gradient(state.params)

    torch.backends.cudnn.allow_tf32 = False
    network = peer.network(config, dataset)
    with torch.no_grad():
        for parameter, array in _matched(network, state.params):
            parameter.copy_(torch.tensor(array))
    with FlopCounterMode(display=False) as counter:
        theirs = peer.logits_of(network, torch.tensor(x, device=peer.DEVICE), model.norm_group)
        torch.nn.functional.cross_entropy(
            theirs, torch.tensor(labels, device=peer.DEVICE).long()
        ).backward()

    logit_error = _relative_error([(theirs, np.asarray(logits))])
    gradient_error = _relative_error(
        [(p.grad, array) for p, array in _matched(network, grads) if p.requires_grad]
    )
    if not (logit_error < LOGIT_TOLERANCE and gradient_error < GRADIENT_TOLERANCE):
        raise AssertionError(
            f"The two differ: logits by {logit_error}, gradients by {gradient_error}."
        )
    examples = trainer.steps_per_epoch * config.train.batch_size
    return Agreement(
        logit_error,
        gradient_error,
        counter.get_total_flops() * examples / batch,
        config.train.dtype,
    )


def _matched(network: torch.nn.Module, params: Any) -> list[tuple[Any, np.ndarray]]:
    """Each of the peer's parameters, with camix's array for it in the peer's layout."""
    pairs = []
    names = {Whitening: "whitening", Rank1: "Linear_{}", torch.nn.BatchNorm2d: "BatchNorm_{}"}
    for kind, layer in names.items():
        for index, module in enumerate(m for m in network.modules() if isinstance(m, kind)):
            for name, array in jax.device_get(params["network_0"][layer.format(index)]).items():
                if name in ("kernel", "filters"):
                    array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
                pairs.append((getattr(module, "weight" if name == "scale" else name), array))
    trained = {parameter for parameter in network.parameters() if parameter.requires_grad}
    assert trained <= {parameter for parameter, _ in pairs}
    assert len(pairs) == len(jax.tree.leaves(params))
    return pairs


def _relative_error(pairs: list[tuple[Any, np.ndarray]]) -> float:
    theirs = np.concatenate([tensor.detach().cpu().numpy().ravel() for tensor, _ in pairs])
    ours = np.concatenate([array.ravel() for _, array in pairs])
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
