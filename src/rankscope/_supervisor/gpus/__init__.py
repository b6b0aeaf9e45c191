"""The state of the workers' GPUs, read from NVIDIA's driver."""
