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


_LIBRARY = re.compile(r"gloo|nccl|c10d|TCPStore|Dist(Network|Store|Backend)Error", re.IGNORECASE)
_HARDWARE_XID = re.compile(rf"Xid \(.*?\): ({'|'.join(map(str, xids.HARDWARE))}),")
_DRAIN = "Take this host out of the pool, and look for Xid errors in its `dmesg`."
_PEER = "Look at the other ranks and hosts first, and then at the network between them."

# The first row that matches wins. NCCL's watchdog wraps a CUDA error in its own words, so causes
# come first; and NCCL calls a lost peer a system error, so victims come before the vague rows.
SIGNATURES = (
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
        ("device-side assert triggered",),
        "An index or a label is probably out of range. Rerun with CUDA_LAUNCH_BLOCKING=1 for "
        "the line.",
    ),
    Signature(
        "cuda_bad_access",
        "cause",
        "code",
        ("an illegal memory access", "misaligned address", "an illegal instruction"),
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
        "Give each rank a GPU of its own, with torch.cuda.set_device(LOCAL_RANK).",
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
         "is killed by signal: Killed"),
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

BY_NAME = {signature.name: signature for signature in SIGNATURES}
_PHRASES = [phrase for signature in SIGNATURES for phrase in signature.phrases]
# Every phrase holds one of these, so most output is passed over after a few quick searches.
_CLUES = (
    "rror",
    "emory",
    "ime",
    "onnect",
    "CUDA",
    "GPU",
    "dump",
    "losed",
    "evice",
    "ile",
    "what()",
)
_UNCLUED = [phrase for phrase in _PHRASES if not any(clue in phrase for clue in _CLUES)]
_BY_CLUE = {clue: [phrase for phrase in _PHRASES if clue in phrase] for clue in _CLUES}


def match(text: str, with_clues: bool = False) -> Signature | None:
    for signature in SIGNATURES:
        found = (with_clues or signature.role != "clue") and any(
            phrase in text for phrase in signature.phrases
        )
        if found and (signature.beside is None or signature.beside.search(text)):
            return signature
    return None


def match_lines(lines: Sequence[str]) -> Iterator[tuple[Signature, str]]:
    text = "\n".join(lines)
    likely = [phrase for clue, phrases in _BY_CLUE.items() if clue in text for phrase in phrases]
    if present := [phrase for phrase in (*likely, *_UNCLUED) if phrase in text]:
        for line in text.split("\n"):
            if any(phrase in line for phrase in present) and (
                signature := match(line, with_clues=True)
            ):
                yield signature, line


def victim_ending(signature: Signature | None) -> Ending | None:
    """If the text says what another rank did to this one, the ending that goes with it."""
    return _VICTIM_ENDINGS.get(signature.role) if signature else None


def is_victim(signature: Signature | None) -> bool:
    return victim_ending(signature) is not None


def strongest(names: Sequence[str]) -> Signature | None:
    return next(
        (
            signature
            for signature in SIGNATURES
            if signature.name in names and signature.role != "clue"
        ),
        None,
    )
