"""OTLP requests as plain objects. Decoded apart from rankscope's own reader, to check it."""

import base64
import json
from types import SimpleNamespace

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support import cli

REQUESTS = {
    "logs": ExportLogsServiceRequest,
    "metrics": ExportMetricsServiceRequest,
    "traces": ExportTraceServiceRequest,
}


def value_of(value):
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [value_of(item) for item in value.array_value.values]
        case "kvlist_value":
            return attributes_of(value.kvlist_value.values)
        case field:
            return getattr(value, field)


def attributes_of(pairs):
    return {pair.key: value_of(pair.value) for pair in pairs}


class Telemetry:
    def __init__(self):
        self.logs, self.spans, self.points = [], [], []

    def add(self, signal, request):
        groups = getattr(request, f"resource_{signal.replace('traces', 'spans')}")
        for group in groups:
            resource = attributes_of(group.resource.attributes)
            getattr(self, f"_add_{signal}")(group, resource)

    def _item(self, message, resource, **fields):
        own = attributes_of(message.attributes)
        return SimpleNamespace(
            raw=message, resource=resource, attributes=own, all=resource | own, **fields
        )

    def _add_logs(self, group, resource):
        self.logs += [
            self._item(
                record,
                resource,
                body=value_of(record.body),
                name=record.event_name,
                severity=record.severity_text,
                trace_id=record.trace_id.hex(),
                span_id=record.span_id.hex(),
            )
            for scope in group.scope_logs
            for record in scope.log_records
        ]

    def _add_traces(self, group, resource):
        self.spans += [
            self._item(
                span,
                resource,
                name=span.name,
                trace_id=span.trace_id.hex(),
                span_id=span.span_id.hex(),
                parent_id=span.parent_span_id.hex(),
                failed=span.status.code == 2,
            )
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def _add_metrics(self, group, resource):
        for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
            kind = metric.WhichOneof("data")
            for point in getattr(metric, kind).data_points:
                field = point.WhichOneof("value") if kind in ("sum", "gauge") else "count"
                fields = {"name": metric.name, "unit": metric.unit, "kind": kind, "metric": metric}
                self.points.append(
                    self._item(point, resource, value=getattr(point, field), **fields)
                )

    def events(self, name):
        return [log for log in self.logs if log.name == name]

    def latest(self, name, where=None):
        """The newest point of each series with this name and these attributes."""
        newest = {}
        for point in sorted(self.points, key=lambda point: point.raw.time_unix_nano):
            if point.name == name and (where or {}).items() <= point.all.items():
                newest[point.resource["service.instance.id"], str(point.attributes)] = point
        return list(newest.values())

    def total(self, name, where=None):
        return sum(point.value for point in self.latest(name, where))

    def calls(self, function, outcome="success"):
        where = {"prof.function": function, "prof.outcome": outcome}
        return self.total("rankscope.prof.calls", where)


def _base64_ids(node):
    if isinstance(node, list):
        return [_base64_ids(item) for item in node]
    if not isinstance(node, dict):
        return node
    ids = ("traceId", "spanId", "parentSpanId")
    return {
        key: base64.b64encode(bytes.fromhex(value)).decode() if key in ids else _base64_ids(value)
        for key, value in node.items()
    }


def dumped(*directories):
    """What `rankscope dump` prints."""
    telemetry = Telemetry()
    signals = {"resourceLogs": "logs", "resourceMetrics": "metrics", "resourceSpans": "traces"}
    for line in cli("dump", *directories).stdout.splitlines():
        fields = json.loads(line)
        signal = signals[next(iter(fields))]
        telemetry.add(signal, ParseDict(_base64_ids(fields), REQUESTS[signal]()))
    return telemetry
