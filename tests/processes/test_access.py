"""Who may talk to a supervisor and its workers, and who may see what they leave on disk."""

import json
import os
import shutil
import socket
import stat
from contextlib import closing, contextmanager

import pytest

from rankscope._base.state import process
from rankscope._base.system import helpers
from rankscope._model.command import ProcessExited, SupervisorReply
from rankscope._probes import channel
from rankscope._supervisor.workers.status_server import StatusServer
from support import cli, python, run
from support.launched import EXEC, PYTHON, variables

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@contextmanager
def as_nobody():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@needs_root
def test_a_worker_tells_nothing_to_another_user_at_its_supervisors_address():
    with as_nobody():
        listener = helpers.listen()
    with listener:
        address = helpers.address_of(listener)
        assert not channel.send_secrets(address, ["first-1111"], [])
        assert channel.send_request(address, ProcessExited(1, 0), 0) == (SupervisorReply(), [])
        assert not helpers.is_listening(address)
        with pytest.raises(PermissionError):
            channel.Channel(address, 0)
        for _ in range(4):
            with listener.accept()[0] as line:
                assert line.recv(2**16) == b""


@needs_root
def test_a_supervisor_under_root_hears_no_other_user_but_a_worker_that_gave_up_root():
    with closing(StatusServer(lambda patterns: None)) as server:
        with as_nobody(), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
            line.connect(f"\0{server.address}")
            line.send(json.dumps({"secrets": ["forged-1111"], "patterns": []}).encode())
        server.poll()
        worker = channel.Channel(server.address, 0)
        server.poll()
        with as_nobody():
            assert channel.send_secrets(server.address, ["second-2222"], [])
        server.poll()
        worker.release()
    assert {"forged-1111", "second-2222"} & process.secrets == {"second-2222"}


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_runs_leave_a_checkout_clean_and_their_tasks_files_are_private_and_pruned(tmp_path):
    run(["git", "init", "-q", tmp_path])
    (tmp_path / "named").mkdir(), (tmp_path / "named/uv.lock").touch()
    task = ["sh", "-c", 'umask 0; exec "$@"', "sh", *EXEC, PYTHON, "-c", "pass"]
    given = variables() | {"RANK": 0, "WORLD_SIZE": 2}
    for root in ({}, {"RANKSCOPE_DIR": "named"}):
        run(task, cwd=tmp_path, **given, **root)
    python("event('e')", RANKSCOPE_DIR=tmp_path / "named/alone")
    untracked = run(["git", "status", "--porcelain", "-uall"], cwd=tmp_path).stdout
    assert untracked == "?? named/uv.lock\n"
    for root in (tmp_path / "rankscope-runs", tmp_path / "named"):
        left = [root / ".tasks", *root.glob(".tasks/*/"), *root.glob(".tasks/*/*")]
        shared = [p for p in left if stat.S_IMODE(p.stat().st_mode) & 0o077]
        assert len(left) > 2 and [p for p in shared if p.name != ".gitignore"] == []
        cli("runs", root, "--prune", "--keep=9")
        assert all(path.exists() for path in left)
    cli("runs", tmp_path, "--prune", "--keep=0")
    assert not (tmp_path / "rankscope-runs").exists()
    assert os.listdir(tmp_path / "named") == ["uv.lock"]
