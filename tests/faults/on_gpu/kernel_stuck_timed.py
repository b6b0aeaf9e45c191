"""As kernel_stuck.py, and torch records when each collective starts."""

import os
import runpy

CASE = {"ranks": 3, "backends": ["nccl"], "blame": "faulty", "says": ["GPU never reached"]}

os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"
runpy.run_module("kernel_stuck")
