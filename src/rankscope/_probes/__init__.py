"""What runs inside each worker, with no change to its script: one file for each signal."""
