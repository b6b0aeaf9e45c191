"""Who wrote a line, from the labels that launchers and log collectors put in front of it."""

import re
from typing import NamedTuple

from rankscope._base.text import without_colour
from rankscope._explain.inputs import FileOrigin

# A label may follow a few spaces, as in a log that was pasted into an issue.
_LABEL = re.compile(
    r"""[ \t>]{0,16}(?:
      \d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:?\d\d)[ \t](?:std(?:out|err)\ [FP]\ )?  # Kubernetes
    | \[pod/(?P<pod>[\w.-]{1,80})/[\w.-]{1,80}\]\ ?                                 # kubectl
    | \[(?:[\w.@-]{1,80},)?(?:mpirank:)?(?P<mpi>\d{1,6})(?:,[\w.-]{1,80})?\]<std(?:out|err)>:
    | \[rank(?P<rank>\d{1,6})\]:\ ?                                                 # torch
    | \[(?:[a-z_]{1,20})(?P<local>\d{1,3})\]:                                       # torchrun
    | \((?P<actor>[^()]{1,80}?,?\ pid=\d+)(?:,\ ip=(?P<ip>[\w.:]{1,40}))?\)\ ?      # Ray, vLLM
    | (?:(?P<node>[a-z][\w.-]{0,80}\d[\w.-]{0,80})\ )?(?P<task>\d{1,6}):(?:\ |$)    # srun, PBS
    | (?P<host>[a-z0-9][a-z0-9._-]{0,80})(?::|\ +\|)(?:\ |$)                        # pdsh, Compose
    )""",
    re.VERBOSE,
)
# torch's own label, in the middle of a line: after a progress bar, or a label unknown to us.
_INNER_RANK = re.compile(r"\[rank(\d{1,6})\]: ?")
_SURELY_LABELLED = re.compile(r'\[rank\d|\[\d{4}-|Traceback \(| +File "|[WEI]\d{4} ')
_RAY_REPEATS = re.compile(r" \[repeated (\d{1,6})x across cluster\].*")
_NOT_HOSTS = {"wandb", "srun", "slurmstepd", "traceback", "python3", "pdsh"}


class Node(NamedTuple):
    """What tells one launcher's output from another's."""

    file: str
    host: str = ""
    task: int | None = None
    """As srun or mpirun number it. It is a rank, unless the task is itself a launcher."""


class Speaker(NamedTuple):
    node: Node
    rank: int | None = None
    local_rank: int | None = None
    actor: str = ""


class Prefixes:
    """For one file."""

    def __init__(self, origin: FileOrigin) -> None:
        self._unlabelled = Speaker(Node(origin.node), origin.rank, origin.local_rank)
        self._hosts: set[str] = set()

    def split(self, line: str) -> tuple[Speaker, str, bool]:
        """The speaker, the text, and whether torch itself put the rank in front of it."""
        line = without_colour(line).replace("\0", "").replace("\xa0", " ").rstrip()
        (file, host, task), rank, local_rank, actor = self._unlabelled
        at, by_torch = 0, False
        for _ in range(6):
            if not (label := _LABEL.match(line, at)):
                break
            if name := label["host"]:
                if host or by_torch or not self._is_host(name, line, label.end()):
                    break
                host = name
            elif number := label["task"] or label["mpi"]:
                if task is not None or by_torch:
                    break
                host, task = label["node"] or host, int(number)
            elif label["rank"]:
                rank, by_torch = int(label["rank"]), True
            elif label["local"]:
                local_rank = int(label["local"])
            host, actor = label["pod"] or label["ip"] or host, label["actor"] or actor
            at = label.end()
        text = line[at:].rpartition("\r")[2]  # A progress bar overwrites itself.
        if not by_torch and (inner := _INNER_RANK.search(text)):
            rank, by_torch, text = int(inner[1]), True, text[inner.end() :]
        if actor:
            text = _RAY_REPEATS.sub("", text)
        return Speaker(Node(file, host, task), rank, local_rank, actor), text, by_torch

    def _is_host(self, name: str, line: str, end: int) -> bool:
        """Many lines begin with a word and a colon. A host's label also comes before known text."""
        if name not in self._hosts and name not in _NOT_HOSTS and _SURELY_LABELLED.match(line, end):
            self._hosts.add(name)
        return name in self._hosts
