"""Stand-ins for what this machine lacks: NCCL's flight recorder, and a job of any size."""

import sys
import time

from rankscope._model import codec
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Exit, Rank
from rankscope._model.parts import Parts
from rankscope._model.parts.progress import StepCount
from rankscope._model.parts.stack import Stack
from rankscope._probes.flight_recorder import read_entries
from support import ROOT, run


def simulate(folder, *options):
    """Write the journals of a job of any size."""
    program = ROOT / "benchmarks/simulation.py"
    run([sys.executable, program, folder, *options], PYTHONPATH=ROOT / "tests")


class Recorder:
    """One rank's flight recorder, with the habits that dumps of real NCCL jobs show.

    Sends and receives have their own numbers, which they write into the group's counters. They can
    complete in any order. A dump that a timeout brings about may hold only what is pending.
    """

    def __init__(self, groups, backend="nccl", timing=False, rank=0):
        self.groups, self.backend, self.timing, self.rank = groups, backend, timing, rank
        self.entries, self.status, self.has_captured = [], {}, False
        self._collectives, self._transfers = dict.fromkeys(groups, 0), dict.fromkeys(groups, 0)

    def _add(self, group, op, sizes, line, is_p2p):
        entry = {
            "pg_id": list(self.groups).index(group),
            "process_group": (group, "default_pg" if group == "0" else group),
            "collective_seq_id": self._collectives[group],
            "p2p_seq_id": self._transfers[group],
            "is_p2p": is_p2p,
            "profiling_name": f"{self.backend}:{op}",
            "time_created_ns": time.time_ns(),
            "input_sizes": sizes,
            "input_dtypes": ["Float"] * len(sizes),
            "frames": [{"filename": "/job/train.py", "line": line, "name": "step"}],
            "state": "scheduled",
            "retired": False,
        }
        self.entries.append(entry)
        return entry

    def _enqueue(self, entry, number, stage):
        names = [f"last_{each}_collective" for each in ("enqueued", "started", "completed")]
        status = self.status.setdefault(str(entry["pg_id"]), dict.fromkeys(names, -1))
        status[names[0]] = number
        if self.timing and stage != "queued":
            status[names[1]], entry["state"] = number, "started"
        if stage == "done":
            status[names[2]], entry["state"], entry["retired"] = number, "completed", True
            entry |= {"duration_ms": 1.0} if self.timing else {}
        return self

    def call(self, group="0", op="all_reduce", size=8, line=10, stage="done"):
        """`stage` is `done`, `started` on the device, or only `queued` by the host."""
        self._collectives[group] += 1
        entry = self._add(group, op, [[size]], line, False)
        return self._enqueue(entry, self._collectives[group], stage)

    def train(self, steps=5, groups=("0",)):
        for _ in range(steps):
            for line, group in enumerate(groups, 10):
                self.call(group, line=line)
        return self

    def _add_transfer(self, group, kind, peer):
        """Its name has the two ranks' numbers within the group."""
        own, other = (list(self.groups[group]).index(each) for each in (self.rank, peer))
        arrow = "->" if kind == "send" else "<-"
        return self._add(group, f"{kind} {own}{arrow}{other}", [[8]], 20, True)

    def transfer(self, kind, peer, group="0", stage="done"):
        self._transfers[group] += 1
        return self._enqueue(self._add_transfer(group, kind, peer), self._transfers[group], stage)

    def batch(self, peer=1, group="0", stage="done"):
        """Its send and its receive never retire. One more entry has the state of both."""
        self._transfers[group] += 1
        for kind in ("send", "recv"):
            self._add_transfer(group, kind, peer)
        entry = self._add(group, "coalesced", [], 20, False)
        return self._enqueue(entry, self._transfers[group], stage)

    def capture_send(self, peer=1, group="0"):
        """Inside a CUDA graph: an entry that the watchdog never sees."""
        self._transfers[group] += 1
        self._add_transfer(group, "send", peer)
        self.has_captured = True
        return self

    def keep_only_pending(self):
        self.entries = [entry for entry in self.entries if entry["state"] != "completed"]
        return self

    @property
    def dump(self):
        return {"entries": self.entries, "pg_status": self.status}

    def part(self):
        return read_entries(self.backend, self.dump, self.groups, self.has_captured)


def rank(number, recorder=None, idle_s=500.0, at="train.py:50", waits_in="", parts=(), **more):
    stack = Stack([f"{at} in step"], at, waits_in, cpu_share=0.0)
    parts = Parts([StepCount(50), stack, recorder and recorder.part(), *parts])
    return Rank(number, f"node{number // 8}", "running", idle_s, True, parts, **more)


def having(rank, *parts):
    return replace(rank, parts=rank.parts.updated(*parts))


def sent(value):
    """As it arrives in another process."""
    return codec.from_json(type(value), codec.to_json(value))


def ended(number, ending, code=1, time=0.0, error="", message="", host="a", location="a.py:1"):
    exit = Exit(number, host, ending, code, time, error, message, location if error else "")
    return Rank(number, host, "exited", has_begun=True, exit=exit)


def evidence(ranks, **known):
    return Evidence(ranks, **{"world_size": len(ranks), "hang_timeout": 480.0} | known)


def three_dimensional(world_size, stuck, tensor=8, stages=10):
    """Tensor, pipeline and data parallel. One rank stops, and the wait spreads from it."""
    ranks, block = [], tensor * stages
    for number in range(world_size):
        row, column = number // tensor, number % block
        groups = {"tp": range(row * tensor, (row + 1) * tensor)}
        groups |= {"dp": range(column, world_size, block)}
        first = number // block * block + number % tensor
        groups |= {"pp": range(first, first + block, tensor)}
        recorder = Recorder({name: list(each) for name, each in groups.items()}, rank=number)
        recorder.train(12, ("tp", "dp"))
        if number // tensor == stuck // tensor:
            recorder.call("tp", stage="queued") if number != stuck else None
        elif number // block == stuck // block:
            peer = number + (tensor if number < stuck else -tensor)
            recorder.call("tp").transfer("recv", peer, "pp", "queued")
        else:
            recorder.call("tp").call("dp", line=11, stage="queued")
        ranks.append(rank(number, recorder))
    return ranks
