"""The costliest bodies that the limits let in, or that must be read before they can be refused."""

import gzip
from collections.abc import Callable
from typing import NamedTuple

from gateway.config import MEBIBYTE

LARGEST = 63 * MEBIBYTE
CHAT = "/v1/chat/completions"


class Body(NamedTuple):
    data: bytes
    path: str = CHAT
    is_gzip: bool = False
    is_labelled: bool = False
    status: int = 200
    """What it gets once it has been read."""


def chat(content: bytes, fields: bytes = b"", model: str = "m") -> bytes:
    message = b'{"role":"user","content":"%b"}' % content
    return b'{"model":"%b",%b"messages":[%b]}' % (model.encode(), fields, message)


def _listed(item: bytes, count: int) -> bytes:
    return b"[%b]" % b",".join([item] * count)


def _messages(count: int, size: int) -> Body:
    message = b'{"role":"user","content":"%b"}' % (b"x" * max(0, size // count - 30))
    return Body(b'{"model":"m","messages":%b}' % _listed(message, count))


def _blocks(count: int, size: int) -> Body:
    text = b"x" * max(0, size // count - 64)
    block = b'{"type":"text","text":"%b","cache_control":{"type":"ephemeral"}}' % text
    messages = b'[{"role":"user","content":%b}]' % _listed(block, count)
    return Body(b'{"model":"m","max_tokens":1,"messages":%b}' % messages, "/v1/messages")


def _keys(count: int) -> Body:
    return Body(
        chat(b"hi", b'"stream":true,"stream_options":{},' + b"".join(map(b'"%x":0,'.__mod__, range(count)))),
        status=400,
    )


def _numbers(size: int) -> Body:
    return Body(b'{"model":"m","prompt":[%b0]}' % (b"0," * (size // 2)), "/v1/completions")


def _prompts(count: int, size: int) -> Body:
    prompts = _listed(b'"%b"' % (b"x" * (size // count - 3)), count)
    return Body(b'{"model":"m","prompt":%b}' % prompts, "/v1/completions", is_labelled=True)


WORST: dict[str, Callable[[], Body]] = {
    "plain text": lambda: Body(chat(b"x" * LARGEST)),
    "a stream, which needs an edit": lambda: Body(
        chat(b"x" * LARGEST, b'"stream":true,"stream_options":{},')
    ),
    "backslashes, cut short": lambda: Body(chat(b"\\" * LARGEST)[:-4], status=400),
    "escapes and a lone surrogate": lambda: Body(chat(rb"\u0436" * (LARGEST // 6) + rb"\ud800")),
    "990,000 empty messages": lambda: Body(
        b'{"model":"m","messages":%b}' % _listed(b"{}", 990_000), status=400
    ),
    "99,000 messages": lambda: _messages(99_000, LARGEST),
    "99,000 messages, labelled": lambda: _messages(99_000, LARGEST)._replace(is_labelled=True),
    "990,000 prompts, labelled": lambda: _prompts(990_000, LARGEST),
    "99,000 marked blocks": lambda: _blocks(99_000, LARGEST),
    "990,000 unknown fields": lambda: _keys(990_000),
    "33 million token ids": lambda: _numbers(LARGEST),
    "plain text, as 64 KB of gzip": lambda: Body(gzip.compress(chat(b"x" * LARGEST)), is_gzip=True),
    "30,000 messages in under 1 MiB": lambda: _messages(30_000, 0),
}
