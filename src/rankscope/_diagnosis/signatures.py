"""Error texts that NCCL, CUDA, gloo, the store and the host give, and what they mean."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from rankscope._diagnosis import xids
from rankscope._model.evidence import Ending
from rankscope._model.finding import FaultCategory

Role = Literal["cause", "either", "clue", "lost_peer", "timed_out"]
"""Whose fault the text shows: the rank's own, its own or a peer's, or for the last two a peer's.

Jobs survive a `clue`. It counts only where a detector looks for it by name.
"""
_VICTIM_ENDINGS: dict[Role, Ending] = {"lost_peer": "lost_peer", "timed_out": "timed_out"}


class Signature(NamedTuple):
    name: str
    role: Role
    category: FaultCategory
    phrases: tuple[str, ...]
    advice: str
    beside: re.Pattern[str] | None = None
    """What the text must also hold, where the phrases alone are too common."""
    meaning: str = ""
    """What happened, where the text itself does not say."""
    is_setup: bool = False
    """It shows that the job could not form."""


_LIBRARY = re.compile(r"gloo|nccl|c10d|TCPStore|Dist(Network|Store|Backend)Error", re.IGNORECASE)
_LOG_PREFIX = re.compile(r"^(?:\[\w+\]: ?)*(?:\[[DVIWEF]\d+ [^\]]*\] )?\s*(?:what\(\):\s*)?")
_HARDWARE_XID = re.compile(rf"Xid \(.*?\): ({'|'.join(map(str, xids.HARDWARE))}),")
_DRAIN = "Take this host out of the pool, and look for Xid errors in its `dmesg`."
_PEER = "Look at the other ranks and hosts first, and then at the network between them."

# The first row that matches wins. NCCL's watchdog wraps a CUDA error in its own words, so causes
# come first; and NCCL calls a lost peer a system error, so victims come before the vague rows.
_BUILT_IN = (
    Signature("cuda_ecc", "cause", "hardware", ("uncorrectable ECC error",), _DRAIN),
    Signature("gpu_lost", "cause", "hardware", ("fallen off the bus", "GPU is lost"), _DRAIN),
    Signature("hardware_xid", "cause", "hardware", ("NVRM: Xid",), _DRAIN, beside=_HARDWARE_XID),
    Signature(
        "cuda_out_of_memory",
        "cause",
        "resource",
        ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED",
         "Cuda failure 2 'out of memory'", "Cuda failure 'out of memory'", "HIP out of memory",
         "driver error: out of memory", "[CUDA]: out of memory", "CUDA_ERROR_OUT_OF_MEMORY",
         "cudaErrorMemoryAllocation", "HIP error: out of memory", "hipErrorOutOfMemory",
         "Code: 2, Messsage: out of memory", "Code: 2, Message: out of memory",
         "HIP failure 'out of memory'", "HIPBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED",
         "XPU out of memory"),
        "Use less GPU memory on this rank: a smaller batch, shorter samples, or checkpointing.",
    ),
    Signature(
        "cuda_assert",
        "cause",
        "code",
        ("device-side assert triggered", "] Assertion `", "HSA_STATUS_ERROR_EXCEPTION"),
        "An index or a label is probably out of range. Rerun with CUDA_LAUNCH_BLOCKING=1 for "
        "the line.",
    ),
    Signature(
        "cuda_bad_access",
        "cause",
        "code",
        ("an illegal memory access", "misaligned address", "an illegal instruction",
         "Memory access fault by GPU"),
        "Rerun with CUDA_LAUNCH_BLOCKING=1 to find the kernel. If only this GPU does it, suspect "
        "the GPU.",
    ),
    Signature(
        "cuda_launch_failure",
        "cause",
        "unknown",
        ("unspecified launch failure",),
        "This can be a kernel or the GPU. Look for Xid errors in this host's `dmesg`.",
    ),
    Signature(
        "no_gpu",
        "cause",
        "hardware",
        ("No CUDA GPUs are available", "Found no NVIDIA driver", "driver on your system is too old",
         "CUDA driver version is insufficient", "CUDA-capable device(s) is/are busy"),
        "Check `nvidia-smi`, the driver and CUDA_VISIBLE_DEVICES on this host.",
        is_setup=True,
    ),
    Signature(
        "fabric_manager",
        "cause",
        "hardware",
        ("system not yet initialized", "cudaErrorSystemNotReady", "CUDA_ERROR_SYSTEM_NOT_READY"),
        "NVSwitch is not ready. Check that nvidia-fabricmanager runs on this host, and that its "
        "version is the driver's.",
    ),
    Signature(
        "wrong_gpu",
        "cause",
        "code",
        ("Duplicate GPU detected", "Multiple Ranks are using the same GPU",
         "invalid device ordinal"),
        "Give each rank a GPU of its own, with torch.cuda.set_device(LOCAL_RANK), and start no "
        "more ranks on a host than it has GPUs.",
        is_setup=True,
    ),
    Signature(
        "infiniband_fatal",
        "cause",
        "network",
        ("async fatal event",),
        "This host's network adapter or its link has failed. Check `ibstat`.",
    ),
    Signature(
        "shared_memory",
        "cause",
        "resource",
        ("insufficient shared memory", "out of shared memory", "unable to write to file </torch_",
         "unable to allocate shared memory", "Error while creating shared memory segment"),
        "Enlarge /dev/shm (Docker's --shm-size), or use fewer loader workers.",
    ),
    Signature(
        "disk_full",
        "cause",
        "resource",
        ("No space left on device", "Disk quota exceeded", "File too large"),
        "Free some space, or write somewhere else.",
    ),
    Signature(
        "write_failed",
        "cause",
        "resource",
        ("unexpected pos ", "iostream error", "PytorchStreamWriter failed writing file"),
        "Check the free space, the quota and `ulimit -f` where the file was being written.",
        meaning="a write failed: the disk is full, or a quota or file size limit was reached",
    ),
    Signature(
        "descriptors",
        "cause",
        "resource",
        ("Too many open files", "received 0 items of ancdata"),
        "Raise `ulimit -n`, and look for files or loader tensors that are kept open.",
    ),
    Signature(
        "host_memory",
        "cause",
        "resource",
        ("Cannot allocate memory", "can't allocate memory", "std::bad_alloc", "MemoryError",
         "running low on memory", "is killed by signal: Killed"),
        "The host probably ran out of memory. Use less, or ask for more.",
    ),
    Signature(
        "loader_worker_died",
        "cause",
        "unknown",
        (") exited unexpectedly",),
        "A loader worker was killed, most often for memory. Rerun with num_workers=0 to see more.",
    ),
    Signature(
        "storage",
        "cause",
        "resource",
        ("Stale file handle", "stale file handle", "Input/output error"),
        "Check this host's disks and network mounts.",
    ),
    Signature(
        "port_taken",
        "cause",
        "resource",
        ("EADDRINUSE", "Address already in use"),
        "Another process has the port. Choose a different one.",
        is_setup=True,
    ),
    Signature(
        "rendezvous_timeout",
        "cause",
        "unknown",
        ("RendezvousTimeoutError", "clients joined", "client socket has timed out",
         "in store based barrier"),
        "Check that every node was started, with the same address, port, id and number of nodes, "
        "and that they can reach that port.",
        meaning="not every node joined in time",
        is_setup=True,
    ),
    Signature(
        "unused_parameters",
        "cause",
        "code",
        ("Expected to have finished reduction",),
        "Some parameters got no gradient. Use them in the loss, freeze them, or give DDP "
        "find_unused_parameters=True. TORCH_DISTRIBUTED_DEBUG=DETAIL prints their names.",
    ),
    Signature(
        "ready_twice",
        "cause",
        "code",
        ("mark a variable ready only once",),
        "A parameter got two gradients in one backward pass. Checkpoint with use_reentrant=False, "
        "and use no parameter outside the model's forward.",
    ),
    Signature(
        "gloo_sizes",
        "either",
        "code",
        ("op.preamble.length <= op.nbytes",),
        "Ranks gave one collective tensors of different sizes. Pad them, or exchange sizes first.",
    ),
    Signature(
        "nccl_timeout",
        "timed_out",
        "unknown",
        ("collective operation timeout", "milliseconds before timing out"),
        _PEER,
    ),
    Signature(
        "timeout",
        "timed_out",
        "unknown",
        ("Timed out waiting", "Timed out after", "wait timeout after", "Socket Timeout",
         "Wait timeout"),
        _PEER,
        beside=_LIBRARY,
    ),
    Signature(
        "gloo_timeout",
        "timed_out",
        "unknown",
        ("pass monitoredBarrier", "Application timeout caused pair closure"),
        _PEER,
    ),
    Signature(
        "nccl_dump_signal",
        "lost_peer",
        "unknown",
        # Not "from this local rank", which also follows an error of the rank's own.
        ("Observed flight recorder dump signal", "collective timeout from  rank",
         "collective timeout from rank", "timeout from another rank"),
        _PEER,
    ),
    Signature(
        "infiniband_retries",
        "lost_peer",
        "network",
        ("Got completion from peer", "Got completion with error"),
        "The peer that NCCL names is dead or unreachable. Check it, and the links to it.",
    ),
    Signature(
        "no_route",
        "lost_peer",
        "network",
        ("No route to host", "Network is unreachable", "Connection timed out"),
        "Check the network between the hosts, and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.",
        beside=_LIBRARY,
    ),
    Signature(
        "lost_peer",
        "lost_peer",
        "unknown",
        ("onnection closed", "onnection reset", "onnection refused", "was likely closed",
         "Broken pipe", "pair closure", "connectFullMesh", "ocket closed", "unexpectedly closed",
         "remote process exited", "RemoteError", "ommunicator was aborted", "ailed to recv",
         "Read error"),
        _PEER,
        beside=_LIBRARY,
    ),
    Signature("rendezvous_lost", "lost_peer", "unknown", ("RendezvousConnectionError",),
              "The node that holds the rendezvous has ended or cannot be reached. Read its log."),
    Signature("nvlink", "either", "hardware",
              ("uncorrectable NVLink error", "peer GPU memory over nvlink"),
              "The fault is in this GPU, its peer or the link. Check `nvidia-smi nvlink -e`."),
    Signature(
        "watchdog_stuck",
        "either",
        "unknown",
        ("watchdog got stuck", "due to ProcessGroupNCCL watchdog hang"),
        "A CUDA call, or a thread that holds the GIL, has hung on this rank.",
    ),
    Signature(
        "nccl_cuda",
        "cause",
        "unknown",
        ("ncclUnhandledCudaError", "unhandled cuda error"),
        "Read the text after `Last error:`, or rerun with NCCL_DEBUG=WARN.",
    ),
    Signature(
        "nccl_system",
        "either",
        "network",
        ("ncclSystemError", "unhandled system error"),
        "Rerun with NCCL_DEBUG=WARN, and check the network interfaces and /dev/shm.",
    ),
    Signature("nccl_internal", "either", "unknown", ("ncclInternalError",),
              "Rerun with NCCL_DEBUG=INFO to see what NCCL was doing."),
    Signature("c++_exception", "cause", "unknown", ("  what():  ",),
              "C++ code threw this, and nothing caught it."),
    Signature("infiniband_port", "clue", "network",
              ("async event : port error", "async event: port error"),
              "This host's InfiniBand port went down. Check `ibstat`, its cable and its switch."),
)  # fmt: skip

# Nearly every phrase holds one of these, so most output is passed over after a few quick searches.
_FRAGMENTS = (
    "rror",
    "emory",
    "imeout",
    "onnect",
    "CUDA",
    "GPU",
    "dump",
    "losed",
    "evice",
    "what()",
)


class _Table:
    def __init__(self, own: Sequence[Signature] = ()) -> None:
        self.rows = (*own, *_BUILT_IN)
        self.phrases = [phrase for row in self.rows for phrase in row.phrases]
        self.by_fragment: dict[str, list[str]] = {}
        for phrase in self.phrases:
            fragment = next((each for each in _FRAGMENTS if each in phrase), phrase)
            self.by_fragment.setdefault(fragment, []).append(phrase)


_table = _Table()


def use(own: Sequence[Signature]) -> None:
    """Put the user's signatures in front of ours."""
    global _table
    _table = _Table(own)


def rows() -> Sequence[Signature]:
    return _table.rows


def named(name: str) -> Signature:
    return next(row for row in reversed(_table.rows) if row.name == name)


def phrases() -> list[str]:
    return _table.phrases


def keywords() -> list[str]:
    """A text that matches a signature holds one of these."""
    return list(_table.by_fragment)


def _phrases_in(text: str) -> list[str]:
    groups = (group for fragment, group in _table.by_fragment.items() if fragment in text)
    return [phrase for group in groups for phrase in group if phrase in text]


def match(text: str, with_clues: bool = False) -> Signature | None:
    present = set(_phrases_in(text))
    for row in _table.rows if present else ():
        is_found = (with_clues or row.role != "clue") and not present.isdisjoint(row.phrases)
        if is_found and (row.beside is None or row.beside.search(text)):
            return row
    return None


def match_lines(lines: Sequence[str]) -> Iterator[tuple[Signature, str]]:
    text = "\n".join(lines)
    if present := _phrases_in(text):
        for line in text.split("\n"):
            if any(phrase in line for phrase in present) and (row := match(line, with_clues=True)):
                yield row, line


def error_in(line: str) -> str:
    """The line, without what C++ and NCCL's watchdog put in front of an error."""
    return _LOG_PREFIX.sub("", line.rpartition("terminated with exception: ")[2]).strip()


def victim_ending(signature: Signature | None) -> Ending | None:
    """If the text says what another rank did to this one, the ending that goes with it."""
    return _VICTIM_ENDINGS.get(signature.role) if signature else None


def is_victim(signature: Signature | None) -> bool:
    return victim_ending(signature) is not None


def strongest(names: Sequence[str]) -> Signature | None:
    return next(
        (
            signature
            for signature in _table.rows
            if signature.name in names and signature.role != "clue"
        ),
        None,
    )
