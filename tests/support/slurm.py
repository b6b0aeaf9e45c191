"""A real Slurm cluster of one node, inside a network namespace."""

import os
import socket
import subprocess
from contextlib import contextmanager

from support import backend, environment, run, until

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES
"""


@contextmanager
def cluster(folder, inside):
    """Yields the variables for its commands."""
    folder.mkdir()
    (config := folder / "slurm.conf").write_text(
        _CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder)
    )
    (key := folder / "key").write_bytes(os.urandom(32))
    key.chmod(0o600)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "log", "seed")]
    servers = []

    def start(*command):
        variables = environment(SLURM_CONF=config)
        servers.append(subprocess.Popen([*inside, *command], env=variables, cwd=folder))

    # With 127.0.0.1 alone, its `getaddrinfo` finds that there is no network.
    run([*inside, "ip", "address", "add", "127.0.0.2/8", "dev", "lo"])
    try:
        start(backend("munged"), "-Ff", f"--key-file={key}", f"--socket={folder}/munge", *files)
        until((folder / "munge").exists)
        start(backend("slurmctld"), "-D")
        start(backend("slurmd"), "-D")
        until(lambda: "idle" in run([*inside, "sinfo"], False, SLURM_CONF=config).stdout, 40)
        yield {"SLURM_CONF": config}
    finally:
        for server in reversed(servers):
            server.terminate()
            server.wait()


def cancel_all(inside, variables):
    run([*inside, "scancel", "--partition=all"], **variables)
    until(lambda: not run([*inside, "squeue", "--noheader"], **variables).stdout)
