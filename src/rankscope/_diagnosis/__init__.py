"""From evidence to findings. It does no I/O, so the live verdict and the report share it."""
