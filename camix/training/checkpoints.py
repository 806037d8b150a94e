"""Orbax checkpoints, one folder an epoch, that do not depend on the number of devices or hosts."""

import time
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from camix.errors import InputError, TrainingError
from camix.training.step import TrainState

KEPT = 2
LARGEST_SHARE_OF_TIME = 0.05
_ASSUMED_SECONDS = 0.1  # What a save is taken to cost until one has been timed.


class Checkpoints:
    """The checkpoints of one run. Any host reads them; one writes."""

    def __init__(self, directory: epath.Path) -> None:
        self.directory = directory
        self.cost, self.last_saved = _ASSUMED_SECONDS, time.monotonic()

    def epochs(self) -> list[int]:
        """The epochs with a whole checkpoint. Orbax names a folder only once it is written."""
        paths = self.directory.iterdir() if self.directory.exists() else []
        whole = (p for p in paths if p.name.isdigit() and ocp.utils.is_checkpoint_finalized(p))
        return sorted(int(path.name) for path in whole)

    def is_due(self) -> bool:
        """Whether a save now keeps saving within its share of the time."""
        return self.cost <= LARGEST_SHARE_OF_TIME * (time.monotonic() - self.last_saved)

    def save(self, epoch: int, state: TrainState) -> None:
        """Writes a state that is on the host, and only then removes older ones."""
        started = time.monotonic()
        # Plain lists of arrays, so that the files outlive optax's and the policies' classes.
        lists = {name: jax.tree.leaves(getattr(state, name)) for name in ("optimizer", "policy")}
        tree = jax.tree.map(np.asarray, state._asdict() | lists)
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            _checkpointer().save(self.directory / str(epoch), tree, force=True)
        except (OSError, ValueError) as error:
            raise TrainingError(
                f"Cannot write a checkpoint in {self.directory}: {error}. Earlier checkpoints are "
                "intact. Free space or mend the permissions, then repeat the command, less any "
                "--rerun."
            ) from error
        kept = {str(epoch) for epoch in self.epochs()[-KEPT:]}
        for path in self.directory.iterdir():
            if path.name not in kept and path.name[0].isdigit() and path.is_dir():
                path.rmtree()
        self.last_saved = time.monotonic()
        self.cost = self.last_saved - started

    def read(self, epoch: int) -> dict[str, Any]:
        path = self.directory / str(epoch)
        try:
            return _checkpointer().restore(path)
        except Exception as error:  # Orbax and TensorStore raise many types for damaged files.
            raise InputError(
                f"The checkpoint {path} is damaged ({str(error)[:200]}). "
                "Remove that folder to go on from the one before it."
            ) from error

    def restore(self, epoch: int, like: TrainState) -> TrainState:
        """The saved state, in the structure of `like`."""
        saved = self.read(epoch)
        leaves = [leaf for name in like._fields for leaf in jax.tree.leaves(saved[name])]
        if list(map(np.shape, leaves)) != list(map(np.shape, jax.tree.leaves(like))):
            raise InputError(
                f"The checkpoint in {self.directory} does not fit the model or policy as it is now "
                "written. Train again with --rerun."
            )
        return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _checkpointer() -> ocp.Checkpointer:
    """One that works alone, without waiting for the other hosts."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
