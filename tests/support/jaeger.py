"""A real Jaeger. The packaged one is older than its OTLP receiver, so spans go in as Zipkin's."""

import subprocess

import requests

from support import backend, environment, free_address, listening, until

_LISTENERS = """
    collector.zipkin.host-port query.http-server.host-port query.grpc-server.host-port
    admin.http.host-port http-server.host-port collector.grpc-server.host-port
    collector.http-server.host-port processor.jaeger-binary.server-host-port
    processor.jaeger-compact.server-host-port processor.zipkin-compact.server-host-port
"""


def _zipkin(span):
    raw = span.raw
    tags = {key: str(value) for key, value in span.attributes.items()}
    return {
        "traceId": span.trace_id,
        "id": span.span_id,
        **({"parentId": span.parent_id} if span.parent_id else {}),
        "name": span.name,
        "timestamp": raw.start_time_unix_nano // 1000,
        "duration": max((raw.end_time_unix_nano - raw.start_time_unix_nano) // 1000, 1),
        "localEndpoint": {"serviceName": span.resource["service.name"], "ipv4": "127.0.0.1"},
        "tags": tags | ({"error": raw.status.message or "true"} if span.failed else {}),
        "annotations": [
            {"timestamp": e.time_unix_nano // 1000, "value": e.name} for e in raw.events
        ],
    }


class Jaeger:
    def __enter__(self):
        addresses = {name: free_address() for name in _LISTENERS.split()}
        self._intake, query, *_ = addresses.values()
        self.url = f"http://{query}"
        self._process = subprocess.Popen(
            [backend("jaeger-all-in-one"), *(f"--{name}={at}" for name, at in addresses.items())],
            env=environment(JAEGER_DISABLED="true"),
            stderr=subprocess.DEVNULL,
        )
        until(lambda: listening(self._intake) and listening(query))
        return self

    def __exit__(self, *exc_info):
        self._process.kill()

    def load(self, spans, trace_id):
        """Returns the trace, as the query API gives it once all of its spans are in."""
        spans = [_zipkin(span) for span in spans if span.trace_id == trace_id]
        requests.post(f"http://{self._intake}/api/v2/spans", json=spans).raise_for_status()

        def whole_trace():
            found = requests.get(f"{self.url}/api/traces/{trace_id}").json()["data"]
            return found and len(found[0]["spans"]) == len(spans) and found[0]

        return until(whole_trace)
