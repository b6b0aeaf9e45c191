"""Reading a process's rank and job id from the variables that launchers and schedulers set."""

import hashlib
import os
import threading
import time
from types import FrameType
from typing import NamedTuple

from rankscope._base.errors import warn_once
from rankscope._base.interpreter import frames
from rankscope._base.state import process

# Each launcher's variables, in the order of the fields of `Place`.
_TORCH = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "", "OMPI_COMM_WORLD_SIZE")
_MPICH = ("PMI_RANK", "MPI_LOCALRANKID", "", "PMI_SIZE")
_SLURM = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS")
# Slurm numbers its batch, extern and interactive steps from the top of 32 bits.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

# Set by whatever starts several worlds where there is no Slurm: `rankscope exec`, or Ray.
OUTER_JOB_VARIABLE = "_RANKSCOPE_OUTER_JOB"
# Set in a world that is only a part of what the launcher has started, and so cannot use its id.
OWN_WORLD_VARIABLE = "_RANKSCOPE_OWN_WORLD"


class Place(NamedTuple):
    """A process's position in the job. None means unknown."""

    rank: int | None = None
    local_rank: int | None = None
    node_rank: int | None = None
    world_size: int | None = None


def number(variable: str) -> int | None:
    text = os.environ.get(variable)
    try:
        return int(text) if text else None
    except ValueError:
        warn_once(f"ignoring {variable}={text!r}: not an integer")
        return None


def _is_outside_srun() -> bool:
    """Return whether this is a Slurm batch script, which has `SLURM_NTASKS` but is no task."""
    step = number("SLURM_STEP_ID")
    if step is None:
        return os.environ.get("ENVIRONMENT") == "BATCH"
    return not 0 <= step < _FIRST_SPECIAL_STEP


def place() -> Place:
    """Read the position from the innermost launcher: torchrun, then MPI, then Slurm."""
    environ = os.environ
    if "RANK" in environ:
        return Place(*map(number, _TORCH))
    if _OPEN_MPI[0] in environ or _MPICH[1] in environ:
        found = Place(*map(number, _OPEN_MPI if _OPEN_MPI[0] in environ else _MPICH))
    else:
        found = Place(*map(number, _SLURM)) if _SLURM[0] in environ else Place()
        found = found._replace(world_size=1) if found.rank == 0 and _is_outside_srun() else found
    if (local_rank := number("LOCAL_RANK")) in (None, found.local_rank):
        return found
    # Lightning gives the ranks that it starts no RANK.
    node_rank = number("NODE_RANK")
    return Place(None if node_rank else local_rank, local_rank, node_rank, number("WORLD_SIZE"))


def is_spawn_entry(frame: FrameType | frames.FrameSnapshot) -> bool:
    """Return whether this is the frame in which `mp.spawn` calls a rank's function."""
    code = frame.f_code
    return code.co_name == "_wrap" and code.co_filename.endswith("torch/multiprocessing/spawn.py")


def spawn_index() -> int | None:
    """Return this process's index if `mp.spawn` started it."""
    main = threading.main_thread().ident or 0
    entry = next(filter(is_spawn_entry, frames.stack(main)), None)
    return next(iter(frames.locals_in(main, entry.f_code, "i", int)), None) if entry else None


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def role(from_torchrun: str | None = None) -> str:
    """Return this process's role, or "" if the job has named none."""
    named = from_torchrun or os.environ.get("ROLE_NAME", "")
    return named if named not in ("", "default") else os.environ.get("RANKSCOPE_ROLE", "").strip()


def given_job_id() -> str:
    """Return the id by which the user joins several launches into one job, if any."""
    return os.environ.get("RANKSCOPE_JOB_ID", "").strip()


def scheduler_id() -> str:
    """Return the id of what this launch is a part of. It stays the same through requeues."""
    return os.environ.get("SLURM_JOB_ID") or os.environ.get(OUTER_JOB_VARIABLE, "")


def requeues() -> int:
    return number("SLURM_RESTART_COUNT") or 0


def master() -> str:
    host = os.environ.get("MASTER_ADDR")
    return f"{host}:{os.environ.get('MASTER_PORT', '')}" if host else ""


def new_job_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def launchers_job_id() -> str | None:
    """Return the launcher's id for the job, which all ranks share and a later run does not."""
    environ = os.environ
    if OWN_WORLD_VARIABLE in environ:
        return None
    if environ.get("TORCHELASTIC_RUN_ID", "none") != "none":
        return environ["TORCHELASTIC_RUN_ID"]
    # The first of these variables is a secret key, so only a hash is used.
    if _OPEN_MPI[0] in environ:
        parts = ("OMPI_MCA_orte_precondition_transports", "PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR")
        if given := "".join(environ.get(name, "") for name in parts):
            return f"mpi-{_digest(os.fsencode(given))}"
    # MPI is tried first, because its ranks on one node run outside Slurm's step.
    if "SLURM_JOB_ID" in environ:
        return f"{environ['SLURM_JOB_ID']}.{environ.get('SLURM_STEP_ID', 'batch')}"
    return None


def best_job_id() -> str:
    """Return a job id for a process that no rankscope launcher has started."""
    if named := launchers_job_id():
        return named
    environ = os.environ
    if master() and spawn_index() is not None and "TORCHELASTIC_RUN_ID" not in environ:
        if not is_loopback(environ["MASTER_ADDR"]):
            return master()
    elif master() and ("RANK" in environ or "LOCAL_RANK" in environ):
        return master()
    return family_id()


def family_id() -> str:
    """Return an id that a process shares with its `multiprocessing` children."""
    from multiprocessing import current_process

    # Children inherit this key. It is 32 random bytes, unless the job has set its own.
    family = current_process().authkey
    return _digest(family) if len(family) == 32 else process.fallback_job_id


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8, person=b"rankscope").hexdigest()
