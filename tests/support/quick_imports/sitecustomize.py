"""Keeps the garbage collector from scanning torch while a test's process imports it.

Those scans, and the one at exit, take a third of the time of a process that only imports torch.
The collector works as usual once the import is over.
"""

import gc
import sys

LARGE_PACKAGES = ("torch", "torch._dynamo", "accelerate", "lightning", "transformers.trainer")


def _freeze_while_importing(phase, _):
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in LARGE_PACKAGES)
    if phase == "start" and any(getattr(spec, "_initializing", False) for spec in specs):
        gc.freeze()


gc.callbacks.append(_freeze_while_importing)
