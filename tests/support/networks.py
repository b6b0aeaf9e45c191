"""Network namespaces, in which nothing of this machine's can be reached."""

import os
import shlex
import subprocess

import pytest

from support import run

_AS_OWNER = ("-U", "--preserve-credentials")


class Networks:
    """Each method returns prefixes for the commands that are to run inside."""

    def __init__(self):
        if run(shlex.split("unshare -rn ip link add n0 type veth"), check=False).returncode:
            pytest.skip("this user cannot make network namespaces")
        self._holders = []

    def _hold(self, *command):
        waits = [*command, "sh", "-c", "ip link set lo up; echo; exec cat"]
        holder = subprocess.Popen(waits, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders.append(holder)
        holder.stdout.readline()
        return ("nsenter", "-t", str(holder.pid), "-n")

    def one(self):
        return (*self._hold("unshare", "-rn"), *_AS_OWNER)

    def one_for_root(self):
        """For daemons that will not run in a user namespace."""
        if os.geteuid():
            pytest.skip("only root can run these daemons")
        return self._hold("unshare", "-n")

    def two(self):
        """A cable joins them: device n1 at 10.0.0.1, and n2 at 10.0.0.2."""
        first = self.one()
        second = (*self._hold(*first, "unshare", "-n"), *_AS_OWNER)
        cable = f"ip link add n1 type veth peer name n2 netns {self._holders[-1].pid}"
        run([*first, *shlex.split(cable)])
        for number, inside in enumerate((first, second), 1):
            address = f"ip address add 10.0.0.{number}/24 dev n{number}"
            run([*inside, "sh", "-c", f"{address} && ip link set n{number} up"])
        return first, second

    def close(self):
        for holder in self._holders:
            holder.communicate()
