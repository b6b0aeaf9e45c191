"""A helper process that makes the gRPC calls for a job's process and its forks.

grpcio aborts a child that is forked during a call, and data loaders fork all the time, so only this
script imports grpcio. Each client sends its options, and then one request at a time.
"""

import os
import socket
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


def _open_channel(options: dict[str, Any]) -> Any:
    import grpc

    settings = [
        ("grpc.primary_user_agent", options["user_agent"]),
        # Without this, a new channel would inherit the back-off of the old one.
        ("grpc.use_local_subchannel_pool", 1),
        # Most clusters set `https_proxy` for the internet, and not for a local collector.
        ("grpc.enable_http_proxy", int("grpc_proxy" in os.environ)),
    ]
    kind = {"none": "NoCompression", "gzip": "Gzip", "deflate": "Deflate"}[options["compression"]]
    compression = grpc.Compression[kind]
    if options["insecure"]:
        return grpc.insecure_channel(options["address"], settings, compression)
    files = [Path(path).read_bytes() if path else None for path in options["files"]]
    credentials = grpc.ssl_channel_credentials(*files)
    return grpc.secure_channel(options["address"], credentials, settings, compression)


def _serve(client: Connection) -> None:
    """Answer each request with a status code's name, its details, the trailers and the body."""
    import grpc

    options, channel = client.recv(), None
    while True:
        request = client.recv_bytes()
        try:
            channel = channel or _open_channel(options)
            export = channel.unary_unary(options["method"])
            client.send(("OK", "", {}, export(request, options["timeout"], options["headers"])))
        except grpc.RpcError as error:
            trailers = {each.key: each.value for each in error.trailing_metadata() or ()}
            client.send((error.code().name, error.details() or "", trailers, b""))
            if channel and error.code() is grpc.StatusCode.UNAVAILABLE:
                channel.close()  # The client decides when to connect again.
                channel = None
        except (OSError, ValueError, TypeError) as error:
            client.send(("MISCONFIGURED", f"{type(error).__name__}: {error}", {}, b""))


def _serve_until_closed(descriptor: int) -> None:
    with Connection(descriptor) as client:
        try:
            _serve(client)
        except (EOFError, OSError):
            pass


def main(control: socket.socket) -> None:
    import grpc  # noqa: F401 - Imported early, so that the first export is not slow.

    while (message := socket.recv_fds(control, 1, 1))[0]:
        for descriptor in message[1]:
            threading.Thread(target=_serve_until_closed, args=(descriptor,), daemon=True).start()


if __name__ == "__main__":
    # Fork and exit, so that the job does not find this process among its children.
    if os.fork() == 0:
        main(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
