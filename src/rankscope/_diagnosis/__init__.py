"""From evidence to findings. Pure: the live verdict and the report run the same code."""
