"""Splits a file into numbered records: its lines, or the items of a JSON document."""

import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

import msgspec

from gateway.errors import BadInput
from loadgen.traces import limits

Record = tuple[int, str]
"""The line on which it starts, and its text."""

_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_TOO_LONG = f"longer than {limits.MAX_RECORD_CHARACTERS // limits.MIB} MiB"


def bad_record(name: str, line: int, text: str, error: Exception) -> BadInput:
    """Names the line of a syntax error even inside a record of many lines."""
    cause = str(error)
    if isinstance(error, RecursionError):
        cause = "nested too deeply"
    elif isinstance(error, UnicodeError):
        cause = "not UTF-8 text; save the file as UTF-8"
    elif offset := re.search(r"^JSON is malformed: .*\(byte (\d+)\)$", cause):
        line += text.rstrip().encode(errors="replace").count(b"\n", 0, int(offset[1]))
    elif cause == "Input data was truncated":
        line += text.rstrip().count("\n")
        cause = "the JSON is cut short"
    return BadInput(f"{name}:{line}: {cause}")


def records(name: str, stream: IO[bytes]) -> Iterator[Record]:
    lines = _lines(name, stream)
    opening = list(islice(lines, 2))
    if not opening:
        raise BadInput(f"{name}:1: the file is empty")
    lines = chain(opening, lines)
    if "\0" in opening[0][1]:
        raise BadInput(f"{name}:1: not UTF-8 text, nor a gzip, xz, bzip2, tar or zip file; save it as UTF-8")
    first, second = opening[0][1], opening[-1][1]
    if re.match(r"\s*\[\s*($|[{\]])", first):
        return _items(name, _document(name, lines))
    if re.match(r"\s*\{", first) and not first.rstrip().endswith("}") and not second.startswith("{"):
        return iter([(opening[0][0], _document(name, lines).lstrip())])
    return lines


def _lines(name: str, stream: IO[bytes]) -> Iterator[Record]:
    # A byte that is not UTF-8 passes here, and is refused with its line by the reader that needs it.
    text = io.TextIOWrapper(stream, encoding="utf-8", errors="surrogateescape")
    number = last_filled = 0
    while line := text.readline(limits.MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > limits.MAX_RECORD_CHARACTERS:
            raise BadInput(f"{name}:{number}: the line is {_TOO_LONG}")
        line = line.removeprefix("\ufeff")  # Each of several joined files may have a byte order mark.
        if line and not line.isspace():
            last_filled = number
            yield number, line
        elif number - last_filled > limits.MAX_BLANK_LINES:
            raise BadInput(f"{name}:{number}: more than {limits.MAX_BLANK_LINES:,} blank lines in a row")


def _document(name: str, lines: Iterator[Record]) -> str:
    document = io.StringIO()
    previous = 0
    for number, line in lines:
        document.write("\n" * (number - previous - 1) + line)
        previous = number
        if document.tell() > limits.MAX_RECORD_CHARACTERS:
            raise BadInput(f"{name}:{number}: the JSON document is {_TOO_LONG}; write one object a line")
    return document.getvalue()


def _items(name: str, document: str) -> Iterator[Record]:
    try:
        items = _ITEMS.decode(document)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise bad_record(name, 1, document, error) from error
    line, start, end = 1, 0, 0
    for item in items:
        text = bytes(item).decode()
        found = document.index(text, end)
        line += document.count("\n", start, found)
        start, end = found, found + len(text)
        yield line, text
