"""Recognizing secrets whose values are not known, by their shape or by the name beside them.

Every scan is linear in the length of the text. Expressions are compiled on first use.
"""

Extent = tuple[int, int]
"""Where a secret starts and ends in a text."""

SAME_DIGITS = bytes.maketrans(b"0123456789", b"3" * 10)
"""Makes all digits equal. Most lines differ only in numbers, so one scan then covers many."""


def without_numbers(text: str) -> list[bytes]:
    """Return the text's lines, with every digit replaced by the same one."""
    return text.encode(errors="replace").translate(SAME_DIGITS).split(b"\n")
