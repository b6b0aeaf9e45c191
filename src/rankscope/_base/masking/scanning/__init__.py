"""Recognizing a secret that nobody has told us of: by its shape, or by the name beside it.

Every scan is linear in the length of the text. Expressions are compiled on first use.
"""

Extent = tuple[int, int]
"""Where a secret starts and ends in a text."""

SAME_DIGITS = bytes.maketrans(b"0123456789", b"3" * 10)
"""Most of a job's lines differ only in their numbers. With this table, one stands for them all."""


def without_numbers(text: str) -> list[bytes]:
    """Its lines, with every digit the same."""
    return text.encode(errors="replace").translate(SAME_DIGITS).split(b"\n")
