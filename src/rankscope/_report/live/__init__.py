"""A job as it is now, for `rankscope top`."""
