"""A real Prometheus, loaded under the names that Prometheus 3 gives to OTLP metrics.

The packaged server is older than the OTLP receiver, so the translation is done here, apart from
the dashboards' own, and the samples go in by remote write.
"""

import re
import subprocess

import cramjam
import requests
import yaml
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from support import ROOT, backend, free_address, listening, until

_UNITS = {"s": "seconds", "ms": "milliseconds", "By": "bytes"}
_UNITS |= {"W": "watts", "Cel": "celsius", "Hz": "hertz"}
# The parts of the remote-write protocol that are needed: name, number and type of each field.
_MESSAGES = {
    "Label": "name 1 string, value 2 string",
    "Sample": "value 1 double, timestamp 2 int64",
    "Span": "offset 1 sint32, length 2 uint32",
    "Histogram": "count 1 uint64, sum 3 double, schema 4 sint32, zero_count 6 uint64, "
    "negative_spans 8 Span*, negative_deltas 9 sint64*, positive_spans 11 Span*, "
    "positive_deltas 12 sint64*, timestamp 15 int64",
    "Series": "labels 1 Label*, samples 2 Sample*, histograms 4 Histogram*",
    "Write": "series 1 Series*",
}


def _write_request():
    file = descriptor_pb2.FileDescriptorProto(name="write.proto")
    Field = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, number, kind in map(str.split, fields.split(", ")):
            label = Field.LABEL_REPEATED if kind.endswith("*") else Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in _MESSAGES:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Write"))()


def _escape(name):
    return re.sub(r"[^A-Za-z0-9]+", "_", name)


def _label_name(key):
    name = _escape(key)
    assert name.strip("_"), f"Prometheus 3 would refuse the whole request for the key {key!r}"
    return f"key_{name}" if name[0].isdigit() else name


def _metric_name(point):
    words = _escape(point.name).split("_")
    if (unit := _UNITS.get(point.unit)) and unit not in words:
        words.append(unit)
    if point.kind == "sum":
        words = [*(word for word in words if word != "total"), "total"]
    if point.kind == "gauge" and point.unit == "1":
        words = [*(word for word in words if word != "ratio"), "ratio"]
    return "_".join(words)


def _add_histogram(series, raw, timestamp):
    histogram = series.histograms.add(
        count=raw.count,
        sum=raw.sum,
        schema=raw.scale,
        zero_count=raw.zero_count,
        timestamp=timestamp,
    )
    for sign in ("positive", "negative"):
        side = getattr(raw, sign)
        if counts := list(side.bucket_counts):
            getattr(histogram, f"{sign}_spans").add(offset=side.offset + 1, length=len(counts))
            deltas = (now - before for before, now in zip([0, *counts], counts, strict=False))
            getattr(histogram, f"{sign}_deltas").extend(deltas)


class Prometheus:
    def __init__(self, folder):
        (folder / "empty.yml").touch()
        address = free_address()
        self.url = f"http://{address}"
        options = [f"--config.file={folder}/empty.yml", f"--storage.tsdb.path={folder}/data"]
        options += ["--web.enable-remote-write-receiver", "--enable-feature=native-histograms"]
        self.process = subprocess.Popen(
            [backend("prometheus"), f"--web.listen-address={address}", *options],
            stderr=subprocess.DEVNULL,
        )
        until(lambda: listening(address) and requests.get(f"{self.url}/-/ready").ok)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()

    def load(self, points, clock=lambda seconds: seconds):
        """`clock` gives the time under which each point is stored."""
        config = yaml.safe_load((ROOT / "collector-config/prometheus.yaml").read_text())
        promoted = config["otlp"]["promote_resource_attributes"]
        write, described = _write_request(), set()

        def add_series(name, attributes, resource):
            labels = {_label_name(key): str(value) for key, value in attributes.items()}
            labels |= {"job": resource["service.name"], "instance": resource["service.instance.id"]}
            series = write.series.add()
            for label, value in sorted((labels | {"__name__": name}).items()):
                series.labels.add(name=label, value=value)
            return series

        for point in sorted(points, key=lambda point: point.raw.time_unix_nano):
            resource, timestamp = point.resource, int(clock(point.raw.time_unix_nano / 1e9) * 1000)
            kept = {key: resource[key] for key in promoted if key in resource}
            series = add_series(_metric_name(point), kept | point.attributes, resource)
            if point.kind == "exponential_histogram":
                _add_histogram(series, point.raw, timestamp)
            else:
                series.samples.add(value=point.value, timestamp=timestamp)
            if (resource["service.instance.id"], timestamp) not in described:
                described.add((resource["service.instance.id"], timestamp))
                info = add_series("target_info", resource, resource)
                info.samples.add(value=1, timestamp=timestamp)
        body = bytes(cramjam.snappy.compress_raw(write.SerializeToString()))
        response = requests.post(f"{self.url}/api/v1/write", body)
        assert response.ok, response.text

    def _ask(self, path, parameters):
        answer = requests.get(f"{self.url}/api/v1/{path}", parameters).json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def query(self, expression, at):
        result = self._ask("query", {"query": expression, "time": at})["result"]
        return [(row["metric"], float(row["value"][1])) for row in result if "value" in row]

    def query_range(self, expression, start, end, step):
        window = {"start": start, "end": end, "step": step}
        rows = self._ask("query_range", {"query": expression, **window})["result"]
        return [row for row in rows if any(value != "NaN" for _, value in row.get("values", ()))]

    def label_values(self, selector, label):
        return self._ask(f"label/{label}/values", {"match[]": selector})
