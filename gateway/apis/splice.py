"""Parse and edit JSON bodies without re-encoding them: every byte outside an edit stays as it was."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Raw
from msgspec.json import Decoder

from gateway.errors import Refusal

T = TypeVar("T")

_OBJECT = Decoder(dict[str, Raw])
_ARRAY = Decoder(list[Raw])
_KEY = re.compile(rb'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')
_SEPARATOR = re.compile(rb"\s*[\[,]\s*")
# An escaped backslash and a whole pair are matched only so that the scan steps over them.
_SURROGATE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|\\ud([89a-f]..)", re.IGNORECASE)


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
    return _SURROGATE.sub(lambda found: rb"\ue" + found[1] if found[1] else found[0], body)


def _decode(decoder: Decoder[T], body: bytes) -> tuple[T, bytes]:
    """Also returns the bytes that were decoded: `body`, or a copy with the same offsets."""
    try:
        try:
            return decoder.decode(body), body
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            masked = readable(body)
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


def elements(array: bytes) -> list[bytes]:
    found, position = [], 0
    for value in parse(_ARRAY, array):
        separator = _SEPARATOR.match(array, position)
        assert separator
        position = separator.end() + len(value)
        found.append(array[separator.end() : position])
    return found


def array(values: Iterable[bytes]) -> bytes:
    return b"[" + b",".join(values) + b"]"


def _member(name: str, value: bytes) -> bytes:
    return msgspec.json.encode(name) + b":" + value


def append(body: bytes, name: str, value: bytes) -> bytes:
    """Add a member that the object is known to lack, without parsing it again."""
    close = body.rindex(b"}")
    comma = b"," if b'"' in body else b""
    return b"".join((memoryview(body)[:close], comma, _member(name, value), body[close:]))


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
