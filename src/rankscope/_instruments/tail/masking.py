"""Masking a stream, in which a secret may run over several lines, or be cut in two."""

from rankscope._base.masking.masker import Masker
from rankscope._base.masking.scanning.blocks import Blocks
from rankscope._base.text import without_colour
from rankscope._instruments.tail.lines import CUT_MARK, Unfinished

_CONTEXT = 4096


class StreamMasker:
    def __init__(self) -> None:
        self._blocks = Blocks()
        self._line_so_far = ""

    def mask(self, lines: list[str], masker: Masker) -> list[str]:
        """The next lines, without their colours and their secrets."""
        is_unfinished = isinstance(lines[0], Unfinished)  # It is then the only line.
        text = "\n".join(lines)
        if "\x1b" in text:
            lines = without_colour(text).split("\n")
        if self._line_so_far or is_unfinished:
            before = self._line_so_far
            self._line_so_far = (before + lines[0])[-_CONTEXT:] if is_unfinished else ""
            lines = [masker.mask_fragment(before, lines[0], is_unfinished), *lines[1:]]
        if CUT_MARK in text:
            lines = [_mask_cut(line, masker) if line.endswith(CUT_MARK) else line for line in lines]
        return masker.mask_lines(lines, self._blocks)


def _mask_cut(line: str, masker: Masker) -> str:
    return masker.mask_fragment("", line.removesuffix(CUT_MARK), is_cut=True) + CUT_MARK
