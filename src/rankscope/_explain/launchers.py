"""What launchers, schedulers, shells and the kernel print when a job's processes end."""

import re
import signal
from collections.abc import Callable

from rankscope._explain.attempt_log import AttemptLog, Exited, Position
from rankscope._explain.prefixes import Node
from rankscope._model.evidence import Stop, StopReason

_Reader = Callable[["LauncherLines", re.Match[str]], None]
_READERS: list[tuple[str, re.Pattern[str], _Reader]] = []
_SIGNALS_IN_WORDS = {
    "Killed": signal.SIGKILL,
    "Out Of Memory": signal.SIGKILL,
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Terminated": signal.SIGTERM,
}
_IN_WORDS = "|".join(_SIGNALS_IN_WORDS)
_SLURM_REASONS: dict[str, StopReason] = {
    "TIME LIMIT": "time_limit",
    "PREEMPTION": "preemption",
    "JOB REQUEUE": "requeue",
}
_MAX_RANKS = 2**17


def _on(keyword: str, pattern: str = "") -> Callable[[_Reader], _Reader]:
    """Call this method for a line that has the keyword, and matches the pattern."""

    def register(read: _Reader) -> _Reader:
        _READERS.append((keyword, re.compile(pattern or re.escape(keyword)), read))
        return read

    return register


def _signal_number(name: str) -> int:
    """From `15` or `SIGTERM`."""
    return int(name) if name.isdigit() else int(getattr(signal, name, signal.SIGTERM))


class LauncherLines:
    """Reads them into one attempt's log."""

    def __init__(self, log: AttemptLog) -> None:
        self._log = log
        self._entries: dict[Node, Exited] = {}
        """The failure that each launcher is describing, over several lines."""
        self._hosts: dict[Node, str] = {}

    def read(self, node: Node, text: str, place: Position) -> bool:
        """Whether it is such a line."""
        self._node, self._place, is_known = node, place, False
        for keyword, pattern, read in _READERS:
            if keyword in text and (match := pattern.search(text)):
                read(self, match)
                is_known = True
        return is_known

    def rank_in_summary(self, node: Node) -> int | None:
        """The rank whose entry torchrun is printing."""
        return entry.rank if self._log.has_summary and (entry := self._entries.get(node)) else None

    def _exit(self, code: int) -> Exited:
        exited = Exited(self._node, code, self._place, host=self._node.host)
        self._log.exits.append(exited)
        return exited

    def _stop(self, number: int | None = None, reason: StopReason | None = None) -> None:
        self._log.stops.append((Stop(number, reason), self._place))

    def _begin_teardown(self) -> None:
        self._log.teardown = self._log.teardown or self._place

    # torchrun, which accelerate also uses

    @_on("closing signal", r"Sending process (\d{1,9}) closing signal")
    def _closing(self, match: re.Match[str]) -> None:
        self._log.launchers.add("torchrun")
        self._log.closed_pids.add((self._node, int(match[1])))
        self._begin_teardown()

    @_on("(exitcode", r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})")
    def _first_failure(self, match: re.Match[str]) -> None:
        self._log.launchers.add("torchrun")
        exited = self._exit(int(match[1]))
        exited.local_rank, exited.pid = int(match[2]), int(match[3])
        self._begin_teardown()

    @_on("host      :", r"host +: (\S{1,200})$")
    def _entry_host(self, match: re.Match[str]) -> None:
        self._hosts[self._node] = match[1]

    @_on("(local_rank:", r"rank +: (\d{1,6}) \(local_rank: (\d{1,4})\)")
    def _entry_rank(self, match: re.Match[str]) -> None:
        entry = Exited(self._node, 1, self._place, int(match[1]), int(match[2]))
        entry.host = self._hosts.get(self._node, "")
        self._entries[self._node], self._log.has_summary = entry, True
        self._log.launchers.add("torchrun")

    @_on("exitcode  :", r"exitcode +: (-?\d{1,3}) \(pid: (\d{1,9})\)")
    def _entry_code(self, match: re.Match[str]) -> None:
        if not (entry := self._entries.get(self._node)):
            return
        entry.code, entry.pid, entry.place = int(match[1]), int(match[2]), self._place
        entry.was_stopped = (self._node, entry.pid) in self._log.closed_pids
        same = (each for each in self._log.exits[-64:] if each.pid == entry.pid)
        if first := next(same, None):
            first.rank, first.host = entry.rank, entry.host
        else:
            self._log.exits.append(entry)

    @_on("death signal", r"Received (?:Signals\.)?(\d{1,2}|SIG\w{1,6}) death signal")
    def _told_to_stop(self, match: re.Match[str]) -> None:
        self._log.launchers.add("torchrun")
        self._stop(_signal_number(match[1]))

    @_on("Setting OMP_NUM_THREADS")
    def _torchrun(self, match: re.Match[str]) -> None:
        self._log.launchers.add("torchrun")

    # DeepSpeed, Lightning, and torch.multiprocessing

    @_on("global_rank_mapping")
    def _rank_mapping(self, match: re.Match[str]) -> None:
        self._log.launchers.add("deepspeed")
        for host, ranks in re.findall(r"'([\w.-]{1,200})': \[([\d, ]*)\]", match.string):
            self._log.hosts |= {int(rank): host for rank in re.findall(r"\d{1,6}", ranks)}

    @_on("Killing subprocess")
    def _killing(self, match: re.Match[str]) -> None:
        self._log.launchers.add("deepspeed")
        self._begin_teardown()

    # DeepSpeed prints its last worker's command here, whichever worker it was that failed.
    @_on("exits with return code", r"exits with return code = (-?\d{1,3})")
    @_on("non-zero exit status", r"CalledProcessError.*non-zero exit status (\d{1,3})")
    def _some_worker_failed(self, match: re.Match[str]) -> None:
        self._exit(int(match[1]))

    @_on("died with <Signals", r"died with <Signals\.SIG\w{1,6}: (\d{1,2})>")
    def _child_killed(self, match: re.Match[str]) -> None:
        self._exit(-int(match[1]))

    @_on("Child process with", r"\[rank: (\d{1,6})\] Child process with .{1,40} code (-?\d{1,3})")
    def _lightning_child(self, match: re.Match[str]) -> None:
        self._log.launchers.add("lightning")
        self._exit(int(match[2])).rank = int(match[1])
        self._begin_teardown()

    @_on(
        "ProcessExitedException",
        r"process (\d{1,4}) terminated with (?:signal (SIG\w{1,6})|exit code (\d{1,3}))",
    )
    def _spawned_child(self, match: re.Match[str]) -> None:
        self._log.launchers.add("spawn")
        code = -_signal_number(match[2]) if match[2] else int(match[3])
        self._exit(code).local_rank = int(match[1])

    # MPI

    @_on("noticed that process", r"rank (\d{1,6}) with PID \d+ on node (\S{1,200}) exited on")
    def _mpi_signal(self, match: re.Match[str]) -> None:
        number = re.search(r"signal (\d{1,2})", match.string)
        exited = self._exit(-int(number[1]) if number else -signal.SIGKILL)
        exited.task, exited.host = int(match[1]), match[2]

    @_on("Process name:", r"Process name: \[.{1,200},(\d{1,6})\]")
    def _mpi_exit(self, match: re.Match[str]) -> None:
        self._entries[self._node] = exited = self._exit(1)
        exited.task = int(match[1])

    @_on("Exit code:  ", r"Exit code: +(\d{1,3})")
    def _mpi_code(self, match: re.Match[str]) -> None:
        if entry := self._entries.get(self._node):
            entry.code = int(match[1])

    @_on(": rank ", r"(\S{1,200}): rank (\d{1,6}) (died from signal|exited with code) (\d{1,3})")
    def _cray_exit(self, match: re.Match[str]) -> None:
        exited = self._exit(int(match[4]) * (-1 if match[3].startswith("died") else 1))
        exited.host, exited.task = match[1], int(match[2])

    # Slurm, PBS and LSF

    @_on(
        "srun: error: ",
        rf"error: (\S{{1,200}}): tasks? ([\d,-]{{1,2000}}): "
        rf"(?:Exited with exit code (\d{{1,3}})|({_IN_WORDS}))",
    )
    def _tasks_ended(self, match: re.Match[str]) -> None:
        code = int(match[3]) if match[3] else -_SIGNALS_IN_WORDS[match[4]]
        was_stopped = code in (-signal.SIGKILL, -signal.SIGTERM) and self._log.teardown is not None
        if match[4] == "Out Of Memory":
            self._log.out_of_memory, was_stopped = self._place, False
        for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", match[2])[:64]:
            for task in range(int(first), int(last or first) + 1)[:256]:
                exited = self._exit(code)
                exited.task, exited.host, exited.was_stopped = task, match[1], was_stopped

    @_on("srun: Terminating")
    @_on("Job step aborted")
    def _step_ends(self, match: re.Match[str]) -> None:
        self._begin_teardown()

    @_on(
        "CANCELLED AT",
        r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+(?: DUE [Tt][Oo] ([A-Z ]*[A-Z]))?",
    )
    def _cancelled(self, match: re.Match[str]) -> None:
        if (
            match[1] == "NODE FAILURE"
        ):  # The host in this line is the job's first, not the lost one.
            self._log.lost_hosts.setdefault("", self._place)
        elif match[1] != "TASK FAILURE":
            self._stop(reason=_SLURM_REASONS.get(match[1], "cancelled"))
        self._begin_teardown()

    @_on("Node failure on", r"Node failure on ([\w.\[\],-]{1,200})")
    def _node_failed(self, match: re.Match[str]) -> None:
        self._log.lost_hosts.setdefault(match[1], self._place)
        self._begin_teardown()

    @_on("job killed: walltime")
    @_on("TERM_RUNLIMIT")
    def _time_limit(self, match: re.Match[str]) -> None:
        self._stop(reason="time_limit")

    @_on("oom_kill event")
    @_on("oom-kill event")
    @_on("Out of memory: Kill")
    @_on("out of memory: Kill")
    @_on("OOMKilled")
    @_on("job killed: ", r"job killed: v?mem")
    @_on("TERM_MEMLIMIT")
    def _killed_for_memory(self, match: re.Match[str]) -> None:
        self._log.out_of_memory = self._log.out_of_memory or self._place

    @_on("exits successfully")
    @_on("worker group successfully finished")
    @_on("Successfully completed.", r"^\s*Successfully completed\.$")
    @_on("State: COMPLETED")
    @_on("Exit Status:", r"Exit Status: +0$")
    def _succeeded(self, match: re.Match[str]) -> None:
        self._log.success = self._place

    # Shells

    @_on(": line ", rf": line \d+: +\d+ ({_IN_WORDS})\b")
    def _shell(self, match: re.Match[str]) -> None:
        self._exit(-_SIGNALS_IN_WORDS[match[1]])

    @_on("(core dumped)", rf"^\s*({_IN_WORDS}) \(core dumped\)")
    @_on("Killed", r"^\s*(Killed)$")
    def _bare_word(self, match: re.Match[str]) -> None:
        self._exit(-_SIGNALS_IN_WORDS[match[1]]).must_be_last = True

    # The job's size

    @_on("world_size", r"(?<![\w-])(?:dist_)?world_size['\"]?[ .:=]{1,80}(\d{1,6})\b")
    @_on("WORLD_SIZE", r"(?<!\w)WORLD_SIZE['\"]?[ :=]{1,4}(\d{1,6})\b")
    @_on("using world size", r"using world size: (\d{1,6})")
    @_on("MEMBER: ", r"GLOBAL_RANK: \d+, MEMBER: \d+/(\d{1,6})")
    @_on(" nranks ", r" nranks (\d{1,6}) ")
    @_on("peer ranks", r"Expected number of connected peer ranks is : (\d{1,5})$")
    def _size(self, match: re.Match[str]) -> None:
        size = int(match[1]) + ("peer ranks" in match[0])
        self._log.world_size = min(max(self._log.world_size or 0, size), _MAX_RANKS)


KEYWORDS = [keyword for keyword, _, _ in _READERS]
