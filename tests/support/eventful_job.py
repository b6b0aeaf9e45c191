"""Everything that a dashboard can show: three crashes, then a straggler, a NaN and a drop."""

import os
import threading
import time

import rankscope

if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < 3:
    if os.environ["RANK"] == "1":
        time.sleep(0.6)  # Long enough for the agent to export this attempt's number.
        raise RuntimeError("not yet")
    threading.Event().wait()

from faulty_job import main

rankscope.put_metric("loss", 0.25 + int(os.environ["RANK"]))
rankscope.put_metric("loss", float("nan"))
rankscope.put_metric("loss", "not a number")
try:
    rankscope.prof(int, name="load")("x")
except ValueError:
    pass


def report_latency():
    for _ in range(100):
        rankscope.put_metric("latency.ms", 40)
        time.sleep(0.05)


threading.Thread(target=report_latency, daemon=True).start()
main(
    "--ddp",
    "--prof",
    "--steps=1000000",
    "--fault=slow-load",
    "--slowdown=1",
    "--load-s=0.02",
    "--compute-s=0.02",
)
