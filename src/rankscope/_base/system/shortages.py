"""Describing resources that have run out, which often explains an unclear error."""

import errno
import os
import resource

from rankscope._base.text import size


def full_disks(folders: list[str]) -> list[str]:
    """Describe the folders whose disk is full. A network file system can make this block."""
    found: dict[int, str] = {}
    for folder in folders:
        try:
            disk, device = os.statvfs(folder), os.stat(folder).st_dev
        except OSError:
            continue
        total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        if total and free < min(total // 10, 32 * 2**20):
            found.setdefault(device, f"{folder} is full, with {size(free)} free of {size(total)}")
        elif disk.f_files and not disk.f_favail:
            found.setdefault(device, f"{folder} has no inodes left")
    return list(found.values())


def own_descriptors() -> list[str]:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = len(os.listdir("/proc/self/fd"))
    except OSError as error:
        used = limit if error.errno == errno.EMFILE else 0
    return [f"it has used up its {limit:,} file descriptors"] if 0 < limit * 0.95 <= used else []


def file_size_limit() -> list[str]:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return [f"`ulimit -f` limits its files to {limit:,} bytes"] if limit >= 0 else []
