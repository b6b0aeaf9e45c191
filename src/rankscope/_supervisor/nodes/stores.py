"""Stores for tasks that have no rendezvous store: a shared folder, or a small TCP server."""

import hmac
import os
import socket
import socketserver
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankscope._base.system.threads import start_thread
from rankscope._export.journal import directories
from rankscope._model import codec
from rankscope._model.command import StoreRequest

_PATIENCE_S = 4.0
_MAX_REQUEST_BYTES = 2**24


class FolderStore:
    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def set(self, key: str, text: str) -> None:
        if not self._path.is_dir():
            directories.make(self._path.parent, is_all_ours=True)
            self._path.mkdir(0o700, exist_ok=True)
        unfinished = self._path / f".{os.urandom(8).hex()}"
        try:
            unfinished.touch(0o600)  # It is private, since it may hold a worker's error.
            unfinished.write_text(text)
            unfinished.replace(self._path / key)
        except OSError:
            unfinished.unlink(missing_ok=True)
            raise

    def get(self, keys: Sequence[str]) -> dict[str, str]:
        try:
            present = set(os.listdir(self._path)) if len(keys) > 1 else set(keys)
            # Opening the folder makes NFS drop its cache of the names that did not exist.
            os.close(os.open(self._path, os.O_RDONLY))
        except FileNotFoundError:
            return {}
        found = {}
        for key in present.intersection(keys):
            with suppress(FileNotFoundError):
                found[key] = (self._path / key).read_text()
        return found


class _RequestHandler(socketserver.StreamRequestHandler):
    timeout = _PATIENCE_S
    server: "_Server"

    def handle(self) -> None:
        store = self.server.store
        if hmac.compare_digest(self.rfile.readline(64).strip(), store.token.encode()):
            request = codec.from_json(StoreRequest, self.rfile.readline(_MAX_REQUEST_BYTES))
            store.texts.update(request.set)
            self.wfile.write(codec.to_json(store.get(request.get)).encode() + b"\n")


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, listener: socket.socket, store: "ServedStore") -> None:
        super().__init__(("", 0), _RequestHandler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.store = listener, store

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore it. The client is not one of ours, or died during its request."""


class ServedStore:
    """A store in memory. After `listen`, any client that knows the token can use it."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self.token, self.port = os.urandom(16).hex(), 0

    def listen(self, host: str) -> None:
        """With an empty `host`, listen on all of this machine's addresses."""
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=1024, dualstack_ipv6=both)
        self.port = listener.getsockname()[1]
        start_thread("store", _Server(listener, self).serve_forever)

    def set(self, key: str, text: str) -> None:
        self.texts[key] = text

    def get(self, keys: Sequence[str]) -> dict[str, str]:
        return {key: self.texts[key] for key in keys if key in self.texts}


class RemoteStore:
    """The client of a `ServedStore`. It connects for each call, so idle tasks hold no sockets."""

    def __init__(self, host: str, port: int, token: str) -> None:
        self._address, self._token = (host, port), token

    def _call(self, request: StoreRequest) -> dict[str, str]:
        with socket.create_connection(self._address, _PATIENCE_S) as line, line.makefile() as reply:
            line.sendall(f"{self._token}\n{codec.to_json(request)}\n".encode())
            if not (text := reply.readline()).endswith("\n"):
                raise ConnectionError("the reply was cut short")
            return codec.from_json(dict[str, str], text)

    def set(self, key: str, text: str) -> None:
        self._call(StoreRequest(set={key: text}))

    def get(self, keys: Sequence[str]) -> dict[str, str]:
        return self._call(StoreRequest(get=list(keys)))
