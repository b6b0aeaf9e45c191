"""Rank 2 spends 4 s in an import while the others wait in init_process_group."""

import importlib
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import small_job as job
from small_job import RANK

CASE = {"ranks": 3}

with TemporaryDirectory() as packages:
    seconds = 4 if RANK == 2 else 0
    Path(packages, "heavy_library.py").write_text(f"import time\ntime.sleep({seconds})\n")
    sys.path.insert(0, packages)
    importlib.import_module("heavy_library")
job.start()
job.train(*job.build(), 80)
job.finish()
