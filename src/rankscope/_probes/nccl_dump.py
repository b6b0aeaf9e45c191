"""Reading NCCL's recorded collectives without the GIL.

That dump asks CUDA about each pending collective, and CUDA can hang. torch's Python binding would
hang with the GIL held, and freeze the job. Its control-plane server answers on a C++ thread. That
server prints as it starts and stops, so it is used only once a stall is known to be abnormal.
"""

import os
import socket
import tempfile
from typing import Any

from rankscope._base.system.threads import Deadline, start_thread


def ask_server(native: Any, handler: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="rankscope-") as folder:
        server = native._WorkerServer(path := os.path.join(folder, "socket"))
        try:
            with socket.socket(socket.AF_UNIX) as line:
                line.connect(path)
                line.sendall(f"POST /handler/{handler} HTTP/1.0\r\n".encode())
                line.sendall(b"Content-Length: 0\r\nConnection: close\r\n\r\n")
                head, _, body = line.makefile("rb").read().partition(b"\r\n\r\n")
        finally:
            server.shutdown()
    if b" 200 " not in head.partition(b"\r\n")[0]:
        raise RuntimeError(f"torch answered {head[:40]!r} {body[:200]!r}")
    return body


class NcclDump:
    """One request, on a thread that is left behind if CUDA never answers."""

    def __init__(self, native: Any, with_frames: bool) -> None:
        self._handler = f"dump_nccl_trace_pickle?includestacktraces={str(with_frames).lower()}"
        self._outcome: list[bytes | Exception] = []
        start_thread("nccl-dump", lambda: self._fetch(native))

    def _fetch(self, native: Any) -> None:
        try:
            self._outcome.append(ask_server(native, self._handler))
        except Exception as error:
            self._outcome.append(error)

    @property
    def done(self) -> bool:
        return bool(self._outcome)

    def result(self, patience: float) -> bytes | None:
        if not Deadline(patience).wait(lambda: self.done):
            return None
        if isinstance(outcome := self._outcome[0], Exception):
            raise outcome
        return outcome
