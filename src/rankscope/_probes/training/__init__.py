"""Where a worker stands in the whole training: its role, trial, step number and checkpoints."""
