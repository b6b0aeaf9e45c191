"""The ranks differ in arguments and variables that say who they are, and rank 0 logs."""

import os
import sys

import small_job as job
from small_job import RANK

CASE = {"ranks": 2, "backends": ["gloo"]}

sys.argv += [f"--local-rank={RANK}", "--seed", str(7 + 100 * RANK), "--lr", "0.01"]
sys.argv += ["--data", f"/disk{RANK * 5}/corpus", "--part", f"train-{RANK:05}.bin"]
sys.argv += ["--wandb"] * (RANK == 0)
os.environ |= {"NCCL_IB_HCA": f"mlx5_{RANK}", "NCCL_DEBUG_FILE": f"nccl.{os.getpid()}.log"}
job.start()
job.train(*job.build(), 40)
job.finish()
