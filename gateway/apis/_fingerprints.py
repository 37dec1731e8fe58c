"""Hashes of what users and tools said in a request, which no other part of it changes.

A link of a chain depends on all before it. These recognise the same words under another model, API,
system prompt or set of tools, and after older turns were dropped.
"""

import re
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder
from xxhash import xxh3_128_intdigest

from gateway.apis import splice
from gateway.apis.chain import Fields, blocks_of
from gateway.errors import Refusal

MOST_KEPT = 64
SHORTEST_BYTES = 20
"""Shorter remarks, such as "go on", are common to unrelated conversations."""
_OPENING_BYTES, _STEP_BYTES = 2048, 16
_CALL_IDS = ("tool_use_id", "tool_call_id", "call_id")
_NOT_CONTENT = ("type", "cache_control", "prompt_cache_breakpoint")
_NOT_SAID = (b'"system"', b'"developer"', b'"assistant"')
_AGENTS_OWN = re.compile(
    rb'"(?:\\n|\s)*(?:<(?:system-reminder|environment_context|user_instructions|(?:local-)?command-\w+)>'
    rb"|# AGENTS\.md)"
)
"""What coding agents put in the user's turn of every conversation."""


class Fingerprints(Struct):
    present: list[int] = []
    """Those to look for among the protected."""
    opening: list[int] = []
    recent: list[int] = []
    """This and `opening` are what a label on the request protects."""
    has_history: bool = False


class _Body(Struct):
    messages: Raw = Raw()
    input: Raw = Raw()
    prompt: Raw = Raw()


_BODY = Decoder(_Body)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_TEXTS = re.compile(rb'(?:\[\s*)?"')
"""A Completions prompt that is a string or a list of them, and not token ids."""


def of_sessions(scope: str, *sessions: str | None) -> list[int]:
    return [xxh3_128_intdigest(f"{scope}\0session\0{each}".encode()) for each in set(sessions) if each]


def fingerprints(body: bytes, scope: str) -> Fingerprints:
    try:
        fields = splice.parse(_BODY, body)
    except Refusal:
        return Fingerprints()
    seed = scope.encode() + b"\0"
    found = _of_turns(seed, fields.messages or fields.input)
    if _TEXTS.match(prompts := memoryview(fields.prompt)):
        for string in islice(_STRING.finditer(prompts), MOST_KEPT):
            _add_plain_prompt(found, seed, _text(Raw(string[0])))
    return found


def _of_turns(seed: bytes, said: Raw) -> Fingerprints:
    items = blocks_of(said) or ([{"content": said}] if said else [])
    turns = [parts for item in items if (parts := list(_said_in(item)))]
    own_words = [[part for part in parts if not _AGENTS_OWN.match(part)] for parts in turns]
    if not (turns := [parts for parts in own_words if parts] or turns):
        return Fingerprints()
    first, *later = turns
    opening = [xxh3_128_intdigest(seed + part) for part in first]
    long = [
        xxh3_128_intdigest(seed + part) for parts in later for part in parts if len(part) > SHORTEST_BYTES
    ]
    recent = long[-MOST_KEPT:] + [xxh3_128_intdigest(seed + part) for part in turns[-1][-MOST_KEPT:]]
    return Fingerprints(opening + long, opening[:MOST_KEPT], recent, bool(later))


def _add_plain_prompt(found: Fingerprints, seed: bytes, text: bytes) -> None:
    """It is one block, and its next turn is the same text with more after it."""
    ends = range(_STEP_BYTES, min(len(text) - 1, _OPENING_BYTES) + 1, _STEP_BYTES)
    hashes = [xxh3_128_intdigest(seed + text[:end]) for end in (*ends, len(text))]
    found.present += hashes
    found.opening += hashes[-2:]


def _said_in(item: Fields) -> Iterator[bytes]:
    if bytes(item.get("role", b"")) in _NOT_SAID:
        return
    if "output" in item or "tool_call_id" in item:
        yield _part(item)
    elif (blocks := blocks_of(item.get("content"))) is not None:
        yield from map(_part, blocks)
    elif "content" in item:
        yield _text(item["content"])


def _part(block: Fields) -> bytes:
    """A tool's result counts with its call's id, as many results are the same few words."""
    call = next((block[name] for name in _CALL_IDS if name in block), None)
    if call is None:
        return _plain(block)
    result = block.get("content") or block.get("output") or Raw(b'""')
    blocks = blocks_of(result)
    return bytes(call) + (_text(result) if blocks is None else b"".join(map(_plain, blocks)))


def _plain(block: Fields) -> bytes:
    if "text" in block:
        return _text(block["text"])
    return b"".join(block[name] for name in sorted(block) if name not in _NOT_CONTENT)


def _text(value: Raw) -> bytes:
    """A JSON string, escaped the same way whichever library wrote it."""
    text = bytes(value)
    if not text.startswith(b'"') or (b"\\u" not in text and b"\\/" not in text):
        return text
    try:
        return msgspec.json.encode(msgspec.json.decode(text))
    except ValueError:  # It is not UTF-8.
        return text
