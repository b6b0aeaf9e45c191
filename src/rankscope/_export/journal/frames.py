"""The binary format of a segment file, as docs/journal.md describes it.

A segment is a file header followed by frames. Each frame holds one OTLP request.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

VERSION = 1
_FILE_MAGIC = b"rankscope journal\n"
_FILE_HEADER = struct.Struct(f"<{len(_FILE_MAGIC)}sH")
FILE_HEADER = _FILE_HEADER.pack(_FILE_MAGIC, VERSION)

_MARKER = b"\xf5RSF"  # 0xF5 never occurs in UTF-8, so no logged text can pose as a frame.
_FIELDS = struct.Struct("<4sIIQI")  # Marker, payload length, item count, time, payload's CRC.
_HEADER = struct.Struct(f"<{_FIELDS.size}sI")  # The fields, and their own CRC.
_MAX_PAYLOAD = 64 * 2**20
_READ_BYTES = 2**20


class UnreadableSegment(Exception):
    pass


class NewerFormat(UnreadableSegment):
    pass


class Frame(NamedTuple):
    start: int
    end: int
    items: int
    time_ns: int
    payload: bytes


class Damage(NamedTuple):
    """A range of bytes in a segment that is not a valid frame."""

    start: int
    end: int
    items: int
    """The number of items lost, or 1 if that cannot be known."""
    torn: bool
    """The file ends inside this frame, as it does while the frame is being written."""


def pack(payload: bytes, items: int, time_ns: int) -> bytes:
    fields = _FIELDS.pack(_MARKER, len(payload), items, time_ns, zlib.crc32(payload))
    return _HEADER.pack(fields, zlib.crc32(fields)) + payload


def check_header(descriptor: int, path: str) -> None:
    head = os.pread(descriptor, _FILE_HEADER.size, 0)
    # The header is complete, or its writer was killed while writing it.
    if FILE_HEADER.startswith(head):
        return
    if len(head) == _FILE_HEADER.size:
        magic, version = _FILE_HEADER.unpack(head)
        if magic == _FILE_MAGIC and version > VERSION:
            raise NewerFormat(
                f"{path} has journal format {version}, and this rankscope reads up to "
                f"format {VERSION}; upgrade rankscope"
            )
    # If a frame follows, only the header is damaged, and the frames can still be read.
    if os.pread(descriptor, len(_MARKER), _FILE_HEADER.size) != _MARKER:
        raise UnreadableSegment(f"{path} is not a journal segment")


def scan(descriptor: int, offset: int = 0) -> Iterator[Frame | Damage]:
    """Yield the frames and damage from `offset` on.

    After damage, resume at the next valid frame.
    """
    offset = max(offset, len(FILE_HEADER))
    read = _buffered(descriptor)
    while head := read(offset, _HEADER.size):
        if len(head) < _HEADER.size:
            yield Damage(offset, offset + len(head), 1, torn=True)
            return
        if not (header := _unpack(head)):
            resume = _next_frame(read, offset + 1)
            yield Damage(offset, resume, 1, torn=False)
            offset = resume
            continue
        length, items, time_ns, checksum = header
        payload = read(offset + _HEADER.size, length)
        end = offset + _HEADER.size + len(payload)
        if len(payload) == length and zlib.crc32(payload) == checksum:
            yield Frame(offset, end, items, time_ns, payload)
        else:
            # Bytes may be missing as well as wrong, so the next frame may start inside this one.
            resume = min(_next_frame(read, offset + 1), end)
            yield Damage(offset, resume, items, torn=len(payload) < length and resume == end)
            if len(payload) < length and resume == end:
                return
            end = resume
        offset = end


def _unpack(head: bytes) -> tuple[int, int, int, int] | None:
    fields, checksum = _HEADER.unpack(head)
    marker, length, items, time_ns, payload_checksum = _FIELDS.unpack(fields)
    sound = marker == _MARKER and zlib.crc32(fields) == checksum and length <= _MAX_PAYLOAD
    return (length, items, time_ns, payload_checksum) if sound else None


def _buffered(descriptor: int) -> Callable[[int, int], bytes]:
    start, buffer = 0, b""

    def read(offset: int, size: int) -> bytes:
        nonlocal start, buffer
        if offset < start or offset + size > start + len(buffer):
            start, buffer = offset, os.pread(descriptor, max(size, 2**16), offset)
        return buffer[offset - start : offset - start + size]

    return read


def _next_frame(read: Callable[[int, int], bytes], offset: int) -> int:
    """Return the offset of the next valid frame header, or else of the end of the file."""
    while True:
        block = read(offset, _READ_BYTES)
        found = block.find(_MARKER)
        while 0 <= found <= len(block) - _HEADER.size:
            if _unpack(block[found : found + _HEADER.size]):
                return offset + found
            found = block.find(_MARKER, found + 1)
        if len(block) < _READ_BYTES:
            return offset + len(block)
        offset += len(block) - _HEADER.size
