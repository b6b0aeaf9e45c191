"""OTLP servers on real sockets: a scriptable one of our own, and rotel."""

import gzip
import ssl
import subprocess
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc

from support import BIN, environment, free_address, listening, until
from support.telemetry import REQUESTS, Telemetry


class Collector(Telemetry):
    """`answer(request)` may return a status, or a status, headers and a body, in place of 200."""

    def __init__(self, protocol="http/protobuf", tls=None):
        super().__init__()
        self.protocol, self.tls = protocol, tls
        self.address = free_address()
        self.requests = []
        self.decodes_at_once = True
        self.grpc_compression = None
        self.answer = lambda request: None
        self._lock = threading.Lock()
        self._stop = None

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://{self.address}"

    @property
    def env(self):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
        }

    def start(self):
        self._stop = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        return self

    def stop(self):
        if self._stop:
            self._stop()
            self._stop = None

    def _receive(self, path, headers, body):
        signal = next((s for s in REQUESTS if s.rstrip("s") in path.lower()), "logs")
        request = SimpleNamespace(path=path, signal=signal, headers=headers, body=body)
        answer = self.answer(request) or 200
        answer = answer if isinstance(answer, tuple) else (answer, {}, b"")
        request.status = answer[0]
        with self._lock:
            self.requests.append(request)
            if answer[0] == 200 and self.decodes_at_once:
                self.add(signal, REQUESTS[signal].FromString(body))
        return answer

    def decode(self):
        for request in self.requests:
            self.add(request.signal, REQUESTS[request.signal].FromString(request.body))

    def _serve_http(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(length := int(self.headers["content-length"]))
                if len(body) < length:
                    return
                unpack = {"gzip": gzip.decompress, "deflate": zlib.decompress}
                body = unpack.get(self.headers["content-encoding"], bytes)(body)
                received = {name.lower(): value for name, value in self.headers.items()}
                status, headers, reply = collector._receive(self.path, received, body)
                self.send_response(status)
                for name, value in {"content-length": len(reply), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 1024

            def handle_error(self, *args):
                pass

        host, port = self.address.split(":")
        server = Server((host, int(port)), Handler)
        if self.tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.tls.server_certificate, self.tls.server_key)
            if self.tls.mutual:
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_verify_locations(self.tls.authority)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return lambda: (server.shutdown(), server.server_close())

    def _serve_grpc(self):
        collector = self

        class Handler(grpc.GenericRpcHandler):
            def service(self, details):
                def export(body, context):
                    metadata = dict(details.invocation_metadata)
                    status, trailers, reply = collector._receive(details.method, metadata, body)
                    if status != 200:
                        context.set_trailing_metadata(tuple(trailers.items()))
                        context.abort(grpc.StatusCode[status], "scripted")
                    return reply

                return grpc.unary_unary_rpc_method_handler(export)

        server = grpc.server(ThreadPoolExecutor(4), [Handler()], compression=self.grpc_compression)
        if tls := self.tls:
            pair = (tls.server_key.read_bytes(), tls.server_certificate.read_bytes())
            roots = tls.authority.read_bytes() if tls.mutual else None
            server.add_secure_port(
                self.address, grpc.ssl_server_credentials([pair], roots, tls.mutual)
            )
        else:
            server.add_insecure_port(self.address)
        server.start()
        return lambda: server.stop(0).wait()


class Rotel:
    """A collector that we did not write. It forwards what it accepts to `sink`."""

    def __init__(self, sink_url):
        self._sink_url = sink_url
        self.addresses = {"grpc": free_address(), "http/protobuf": free_address()}
        self.process = None

    def env(self, protocol="http/protobuf"):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{self.addresses[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def start(self):
        [program] = BIN.parent.glob("lib/*/site-packages/rotel/rotel-agent")
        options = {
            "otlp-grpc-endpoint": self.addresses["grpc"],
            "otlp-http-endpoint": self.addresses["http/protobuf"],
            "otlp-exporter-endpoint": self._sink_url,
            "otlp-exporter-protocol": "http",
            "batch-max-size": 10**6,  # When it splits a batch, part of it loses its resource.
        }
        command = [program, "start", *(f"--{name}={value}" for name, value in options.items())]
        self.process = subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL)
        until(lambda: all(map(listening, self.addresses.values())))
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
