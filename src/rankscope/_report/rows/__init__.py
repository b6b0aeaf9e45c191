"""A run as flat rows, for `rankscope metrics` and `read_run`."""
