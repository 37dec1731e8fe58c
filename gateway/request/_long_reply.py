"""A reply that is not a stream is held whole if memory allows, and else passed on in pieces."""

import contextlib
import io
import json
import re
from typing import Protocol

import aiohttp

from gateway.apis.base import Api, ReplyReading
from gateway.errors import Refusal
from gateway.request.exchange import Bodies, Outcome

FITS_A_SOCKET_BYTES = 64 << 10
LONGEST_HELD_BYTES = 8 << 20
_LONGEST_USAGE_BYTES = 16 << 10
# Quotes inside a JSON string are escaped, so this cannot match what the model wrote.
_USAGE = re.compile(rb'"usage"\s{0,64}:\s{0,64}\{')
_LONGEST_KEY_BYTES = 144


def no_room() -> Refusal:
    message = "This tenant's requests already hold too much memory for a reply of this size."
    return Refusal(503, "overloaded", message, retry_after=1)


class Holder(Protocol):
    bodies: Bodies
    outcome: Outcome

    @property
    def is_translated(self) -> bool: ...


async def held_part(upstream: aiohttp.ClientResponse, exchange: Holder) -> bytes:
    """All of the reply if `upstream.content` is then at its end."""
    content = upstream.content
    first = await content.readany()
    if content.at_eof() and len(first) <= FITS_A_SOCKET_BYTES:
        return first
    body, chunk = io.BytesIO(), first
    could_be_whole = (upstream.content_length or 0) <= LONGEST_HELD_BYTES
    while chunk:
        body.write(chunk)
        exchange.bodies.add(exchange.outcome, len(chunk))
        # A reply can be translated only whole.
        may_hold = could_be_whole and (
            exchange.is_translated or exchange.bodies.has_room_to_spare(exchange.outcome)
        )
        if body.tell() > (LONGEST_HELD_BYTES if may_hold else FITS_A_SOCKET_BYTES):
            break
        chunk = await content.readany()
    return body.getvalue()


class UsageFinder:
    """Keeps the last `usage` object of a JSON reply that passes in pieces. Every API puts its own last."""

    def __init__(self) -> None:
        self._overlap = self._usage = b""

    def feed(self, chunk: bytes) -> None:
        if self._usage:
            self._usage += chunk[: _LONGEST_USAGE_BYTES - len(self._usage)]
        text = self._overlap + chunk
        if start := max((found.end() for found in _USAGE.finditer(text)), default=0):
            self._usage = text[start - 1 : start - 1 + _LONGEST_USAGE_BYTES]
        self._overlap = text[-_LONGEST_KEY_BYTES:]

    def read_into(self, reply: ReplyReading, api: Api) -> None:
        with contextlib.suppress(ValueError, RecursionError, Refusal):
            usage, _ = json.JSONDecoder().raw_decode(self._usage.decode(errors="replace"))
            api.read_reply(json.dumps({"usage": usage}).encode(), reply)
