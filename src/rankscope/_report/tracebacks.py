"""Folding a traceback or a stack, so that the user's own frames and the error stay in view."""

import re
from itertools import groupby
from typing import NamedTuple

from rankscope._base.interpreter import stacks
from rankscope._base.text import plural, without_colour

_LINES_IN_VIEW = 10
# The first matches a frame as Python and faulthandler print it, and the second as ours are shown.
_PRINTED = re.compile(r'( *)File "(.+)", line \d+')
_RENDERED = re.compile(r"(\S.*):\d+ in \S+$")
# Python's ^^^ marks under a line of a traceback point at nothing once the line has wrapped.
_UNDERLINE = re.compile(r"^ +[~^]+\n", re.MULTILINE)


class TextPart(NamedTuple):
    text: str
    folded_as: str = ""
    """The label shown in place of a folded part. It is empty for a part that is in view."""


class _Block(NamedTuple):
    """A frame with its source lines, or one line of other text."""

    owner: str
    """`user` or `library` for a frame, and otherwise empty."""
    lines: list[str]


def _blocks(lines: list[str]) -> list[_Block]:
    found: list[_Block] = []
    source_indent = None
    for line in lines:
        if printed := _PRINTED.match(line):
            source_indent = printed[1] + " "
            found.append(_Block("user" if stacks.is_users(printed[2]) else "library", [line]))
        elif source_indent and line.startswith(source_indent):
            found[-1].lines.append(line)
        elif rendered := _RENDERED.match(line):  # An installed package's path is relative here.
            is_users = rendered[1].startswith("/") and stacks.is_users(rendered[1])
            found.append(_Block("user" if is_users else "library", [line]))
        else:
            source_indent = None
            found.append(_Block("", [line]))
    return found


def _text(blocks: list[_Block]) -> str:
    return "\n".join(line for block in blocks for line in block.lines)


def fold(text: str) -> list[TextPart]:
    text = _UNDERLINE.sub("", without_colour(text)).rstrip()
    if "\nCurrent thread " not in text:
        return _fold_frames(text)
    # A crash in native code prints every thread, and then every extension module.
    paragraphs = text.split("\n\n")
    rest = [each for each in paragraphs if each.startswith(("Thread 0x", "Extension modules:"))]
    parts = _fold_frames("\n".join(each for each in paragraphs if each not in rest))
    return [*parts, TextPart("\n\n".join(rest), "other threads, and modules")] if rest else parts


def _fold_frames(text: str) -> list[TextPart]:
    """Fold runs of library frames. Of a text with no frame of the user's, show only the end."""
    lines = text.split("\n")
    blocks = _blocks(lines)
    if not any(block.owner == "user" for block in blocks):
        cut = len(lines) - _LINES_IN_VIEW if len(lines) > _LINES_IN_VIEW + 2 else 0
        earlier = [TextPart("\n".join(lines[:cut]), plural(cut, "earlier line"))] if cut else []
        return [*earlier, TextPart("\n".join(lines[cut:]))]
    owners = ["", *(block.owner for block in blocks), ""]
    # A library frame stays in view if it is next to the error, or at either end of the stack.
    is_inner = [
        owner == "library" and bool(before and after)
        for before, owner, after in zip(owners, owners[1:], owners[2:], strict=False)
    ]
    parts = []
    for is_folded, group in groupby(zip(is_inner, blocks, strict=True), lambda pair: pair[0]):
        run = [block for _, block in group]
        label = f"{len(run)} frames in libraries" if is_folded and len(run) > 1 else ""
        parts.append(TextPart(_text(run), label))
    return parts
