"""The size of JSON text as UTF-8, so that a prompt counts the same whether or not its client escapes it."""

import re
from collections.abc import Callable

import numpy as np
from msgspec import Raw

Text = Raw | bytes | memoryview

_PIECE_BYTES = 1 << 16
_STRIDE = 31
_ESCAPE = re.compile(rb"\\u")
_ESCAPE_PAIR = int.from_bytes(rb"\u", "little")
_ESCAPE_RUN = re.compile(rb"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*+")
_UNFINISHED = re.compile(rb"(?:\\u[dD][89abAB]..)?(?:\\(?:u.{0,3})?)?\Z")
"""The start of an escape, or of a surrogate pair, that the next piece finishes."""


def utf8_size(text: Text) -> int:
    size = len(text)
    if not _ESCAPE.search(text):
        return size
    view, start = memoryview(text), 0
    while start < len(view):
        piece = bytes(view[start : start + _PIECE_BYTES]).replace(b"\\\\", b"__")
        if len(piece) == _PIECE_BYTES and (split := _UNFINISHED.search(piece, _PIECE_BYTES - 11)):
            piece = piece[: split.start()]
        start += len(piece)
        escapes = b"".join(_ESCAPE_RUN.findall(piece))
        units = bytes.fromhex(escapes.translate(None, b"\\u").decode())
        size += len(units.decode("utf-16-be", "replace").encode()) - len(escapes)
    return size


def measure_for(body: bytes) -> Callable[[Text], int]:
    """`len` will do for most bodies.

    Searching all of a long one would add a third to the cost of reading it, so it is sampled. That can
    overlook only scattered escapes, which are a fraction of a percent of its size.
    """
    if len(body) > _PIECE_BYTES:
        pairs = np.ndarray(len(range(0, len(body) - 1, _STRIDE)), "<u2", body, strides=(_STRIDE,))
        return utf8_size if np.count_nonzero(pairs == _ESCAPE_PAIR) else len
    return utf8_size if _ESCAPE.search(body) else len
