"""`rankscope dump`: the journal as OTLP/JSON, one export request a line."""

import base64
import json
from argparse import Namespace

from google.protobuf.json_format import MessageToDict

from rankscope._cli import choice
from rankscope._export.journal import layout, reader
from rankscope._export.journal.layout import Category

_ID_FIELDS = ("traceId", "spanId", "parentSpanId")


def _hex_ids(node: object) -> object:
    """OTLP/JSON departs from protobuf's JSON in writing ids as hex."""
    if isinstance(node, list):
        return [_hex_ids(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        key: base64.b64decode(value).hex() if key in _ID_FIELDS else _hex_ids(value)
        for key, value in node.items()
    }


def main(arguments: Namespace) -> int:
    journals, is_empty = choice.journals(arguments.directories), True
    for found in map(layout.without_values, journals.values()):
        for writer, category in sorted(found, key=lambda it: (it[0], list(Category).index(it[1]))):
            if category is Category.INTERIM:
                frames = (frame for _, frame in reader.final_interim(found, writer))
            else:
                frames = (
                    f for segment in found[writer, category] for f in reader.read_frames(segment)
                )
            for frame in frames:
                fields = MessageToDict(reader.decode(category, frame), use_integers_for_enums=True)
                if fields:
                    print(json.dumps(_hex_ids(fields), separators=(",", ":")))
                    is_empty = False
    if is_empty:
        choice.note(f"rankscope dump: no readable record in {', '.join(journals)}")
    return 0
