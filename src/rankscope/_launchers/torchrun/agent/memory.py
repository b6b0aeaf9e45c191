"""The kernel's own count of processes killed for memory, in this process's control group."""

import re
from pathlib import Path

_COUNT = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


def oom_kills(root: Path = Path("/")) -> int | None:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return None
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers == "":
            mount, file = root / "sys/fs/cgroup", "memory.events"
        elif "memory" in controllers.split(","):
            mount, file = root / "sys/fs/cgroup/memory", "memory.oom_control"
        else:
            continue
        # In a container, the group may be mounted as the root under the name it has outside.
        for folder in (mount / group.lstrip("/"), mount):
            try:
                if match := _COUNT.search((folder / file).read_text()):
                    return int(match[1])
            except OSError:
                pass
    return None
