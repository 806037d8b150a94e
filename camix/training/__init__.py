"""Everything that needs a device: the step, the loop, checkpoints and prediction."""
