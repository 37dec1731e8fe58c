"""Parse and edit JSON bodies without re-encoding them: every byte outside an edit stays as it was."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Raw
from msgspec.json import Decoder

from gateway.errors import Refusal

T = TypeVar("T")


class _AnyObject(msgspec.Struct, gc=False):
    pass


MOST_FIELDS = 10_000
_OBJECT = Decoder(dict[str, Raw])
_OBJECTS = Decoder(list[_AnyObject])
_ARRAY = Decoder(list[Raw])
_KEY = re.compile(rb'\s*+[{,]\s*+("(?:[^"\\]++|\\.)*+")\s*+:\s*+')
_SEPARATOR = re.compile(rb"\s*[\[,]\s*")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:(?=[89abAB]..(?!\\u[dD][c-fC-F]))|(?=[c-fC-F])(?<!\\u[dD][89abAB]..\\u[dD]))"
)
_UNHIDE = bytes.maketrans(b"\0", b"\\")
_LONGEST_MIXED_ARRAY_BYTES = 1 << 16
_PAIR_BYTES = 12
_PIECE_BYTES = 1 << 16


class Member(NamedTuple):
    lead: int
    """Where the brace or comma before it starts, with any white space."""
    key: int
    value: int
    end: int


def invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)


def readable(body: bytes) -> bytes:
    """A lone surrogate escape is valid JSON, but msgspec refuses it: swap in one of equal length."""
    if b"\0" in body or not _SURROGATE.search(body):
        return body
    # Escaped backslashes are hidden as NULs, which no JSON holds, so that each one left starts an escape.
    hidden = body.replace(b"\\\\", b"\0\0")
    mended = io.BytesIO()
    # In pieces, since `sub` takes memory for every match. Each overlaps its neighbours by a whole pair.
    for start in range(0, len(body), _PIECE_BYTES):
        lead = min(start, _PAIR_BYTES)
        piece = _LONE_SURROGATE.sub(rb"\\ue", hidden[start - lead : start + _PIECE_BYTES + _PAIR_BYTES])
        mended.write(piece[lead : lead + _PIECE_BYTES].translate(_UNHIDE))
    return mended.getvalue()


def _decode(decoder: Decoder[T], body: bytes) -> tuple[T, bytes]:
    """Also returns the bytes that were decoded: `body`, or a copy with the same offsets."""
    try:
        try:
            return decoder.decode(body), body
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            masked = readable(body)
            if masked is body:
                raise
            return decoder.decode(masked), masked
    except RecursionError:
        raise invalid("The request body is nested too deeply.") from None
    except msgspec.ValidationError as error:
        raise invalid(f"The request body has the wrong shape: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(f"The request body is not valid JSON: {error}") from None


def parse(decoder: Decoder[T], body: bytes) -> T:
    return _decode(decoder, body)[0]


def _locate(body: bytes) -> dict[str, Member]:
    values, decoded = _decode(_OBJECT, body)
    if len(values) > MOST_FIELDS:
        raise invalid(f"The request body has an object of more than {MOST_FIELDS:,} fields.")
    located, position = {}, 0
    for name, value in values.items():
        key = _KEY.match(decoded, position)
        if not key or msgspec.json.decode(key[1]) != name or not decoded.startswith(value, key.end()):
            break
        located[name] = Member(position, key.start(1), key.end(), key.end() + len(value))
        position = located[name].end
    # Parsers disagree on which of two equal keys wins, so an edit could be dodged.
    if values and (len(located) < len(values) or decoded[position:].strip() != b"}"):
        raise invalid("The request body repeats a field.")
    return located


def members(body: bytes) -> dict[str, bytes]:
    return {name: body[member.value : member.end] for name, member in _locate(body).items()}


def _spans(array: bytes) -> Iterator[tuple[int, int]]:
    if len(array) > _LONGEST_MIXED_ARRAY_BYTES:
        parse(_OBJECTS, array)  # A body's objects are limited in number, and its other values are not.
    position = 0
    for value in parse(_ARRAY, array):
        separator = _SEPARATOR.match(array, position)
        assert separator
        position = separator.end() + len(value)
        yield separator.end(), position


def elements(array: bytes) -> list[bytes]:
    return [array[start:end] for start, end in _spans(array)]


def edit_elements(array: bytes, change: Callable[[bytes], bytes]) -> bytes:
    pieces: list[bytes] = []
    position = 0
    for start, end in _spans(array):
        pieces += array[position:start], change(array[start:end])
        position = end
    return b"".join((*pieces, array[position:]))


def array(values: Iterable[bytes]) -> bytes:
    return b"[" + b",".join(values) + b"]"


def _member(name: str, value: bytes) -> bytes:
    return msgspec.json.encode(name) + b":" + value


def append(body: bytes, name: str, value: bytes) -> bytes:
    """Add a member that the object is known to lack, without parsing it again."""
    close = body.rindex(b"}")
    comma = b"," if b'"' in body else b""
    return b"".join((memoryview(body)[:close], comma, _member(name, value), body[close:]))


def set_option(body: bytes, options: str, name: str, value: bytes, *, has_options: bool) -> bytes:
    """Set a member of the object `options`. A body that is known to lack that is not parsed again."""
    if not has_options:
        return append(body, options, b"{%b}" % _member(name, value))
    given = members(body)[options]
    return edit(body, {options: edit(b"{}" if given == b"null" else given, {name: value})})


def edit(body: bytes, changes: Mapping[str, bytes | None]) -> bytes:
    """Replace members in place, add missing ones at the end, and remove those mapped to None."""
    located = _locate(body)
    if not any(value is not None or name in located for name, value in changes.items()):
        return body
    view = memoryview(body)
    spans = list(located.values())
    start, end = (spans[0].key, spans[-1].end) if spans else (body.rindex(b"}"),) * 2
    pieces: list[bytes | memoryview] = []
    for name, member in located.items():
        value = changes.get(name, view[member.value : member.end])
        if value is not None:
            pieces += view[member.lead if pieces else member.key : member.value], value
    for name, added in changes.items():
        if added is not None and name not in located:
            pieces += b"," if pieces else b"", _member(name, added)
    return b"".join((view[:start], *pieces, view[end:]))
