"""Which run a command is about: the folders given, a job's id, or else the newest run."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from rankscope._base.text import printable
from rankscope._cli import CommandError
from rankscope._export.journal.layout import DEFAULT_ROOT, Streams
from rankscope._report.reading.directories import JournalFinder
from rankscope._report.reading.runs import Run, RunFinder, newest

_OTHERS_NAMED = 5


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _configured_root() -> str:
    return os.path.expanduser(os.environ.get("RANKSCOPE_DIR") or DEFAULT_ROOT)


def default_root() -> str:
    root = _configured_root()
    if not os.path.isdir(root):
        raise CommandError(
            f"no run to read: {os.path.abspath(root)} is not a directory. Name the folder that "
            "the job printed at its end, or set RANKSCOPE_DIR as it was set for the job"
        )
    return root


def _is_job_id(given: Sequence[str]) -> bool:
    is_word = len(given) == 1 and os.sep not in given[0] and not os.path.exists(given[0])
    return is_word and os.path.isdir(_configured_root())


class Choice:
    """The run that a command's arguments name."""

    def __init__(
        self, given: Sequence[str], job_id: str | None = None, role: str | None = None
    ) -> None:
        unknown = f"no job {job_id!r} here"
        if _is_job_id(given):
            job_id, given = given[0], ()
            unknown = f"{job_id} is not a directory, nor a job in {_configured_root()}"
        roots = given or [default_root()]
        self._runs = RunFinder(roots)
        found = self._runs.find()
        named = [run.job_id for run in found if run.job_id and not run.is_stub]
        # A scheduler's id may stand for several runs. One that has it as its own comes first.
        asked = [run for run in found if run.job_id == job_id] or [
            run for run in found if job_id in run.ids
        ]
        if job_id and not asked:
            raise CommandError(f"{unknown}; there is {', '.join(named[-20:]) or 'none'}")
        self._role = role
        self.run = self._with_role_first(asked[-1] if job_id else newest(found))
        if not (self.run.started_at or self.run.is_alive()):
            raise CommandError(f"no readable record in {', '.join(roots)}")
        others = ", ".join([other for other in named if other != self.run.job_id][-_OTHERS_NAMED:])
        if others and not job_id:
            note(f"Job {self.run.name} is the newest in {', '.join(roots)}. Before it: {others}")

    def again(self) -> Run:
        """Return the same run as it is now, with the nodes and files that it has gained."""
        self.run = self._with_role_first(self._runs.update(self.run))
        return self.run

    def _with_role_first(self, run: Run) -> Run:
        if self._role is None:
            return run
        first, *others = sorted(run.worlds, key=lambda world: world.origin.role != self._role)
        if first.origin.role != self._role:
            roles = ", ".join(sorted({world.origin.role for world in run.worlds} - {""}))
            known = f"there is {roles}" if run.beside else "all of its ranks are in one world"
            raise CommandError(f"job {run.name} has no world of the role {self._role!r}; {known}")
        return replace(first, beside=others)


def journals(given: Sequence[str]) -> dict[str, Streams]:
    """For `replay` and `dump`: return all journals in the given folders, or else in one run's."""
    is_folders = given and not _is_job_id(given)
    return JournalFinder(given if is_folders else Choice(given).run.directories).find()
