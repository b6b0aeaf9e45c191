"""The torchrun integration: the only package that touches torch's internals."""
