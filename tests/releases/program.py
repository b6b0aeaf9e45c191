"""A job that was written against release 0.1.0. It must never need a change."""

import os
import sys
import tempfile

import rankscope
from rankscope import Event, EventSource, TailLog, prof, put_metric, record, span
from rankscope.compat import torchelastic
from rankscope.events import NodeState, construct_and_record_rdzv_event
from rankscope.metrics import getStream

rankscope.configure(service_name="program", secret_patterns=["hunter[0-9]"])


@prof(group="data", name="load", span=True)
def load(step):
    put_metric("loss", 1 / (step + 1))
    put_metric("read", 10, kind="counter", unit="By", attributes={"split": "train"})


with span("epoch", number=1):
    for step in range(3):
        load(step)
    record(Event("saved", EventSource.WORKER, metadata={"step": 3, "password": "hunter2"}))
getStream("io").add_value("wait.ms", 4)
construct_and_record_rdzv_event("run", "joined", NodeState.RUNNING, name="join", rank=0)
torchelastic.record("legacy", metadata={"epoch": 1})
with tempfile.NamedTemporaryFile("w") as log, TailLog("helper", {0: log.name}, sys.stdout):
    print("WARNING from a helper", file=log, flush=True)
assert rankscope.flush(60)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise ValueError("the first attempt")
