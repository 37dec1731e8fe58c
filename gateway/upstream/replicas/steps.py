"""Shortens a prompt inside its last link, for one step of a long refill."""

import json

from gateway.apis import splice

_PROMPT_FIELDS = ("messages", "input", "prompt", "system", "instructions")
_TEXT_FIELDS = ("content", "text")
_DEEPEST = 5


def shorten(body: bytes, part: float) -> bytes:
    """Keeps the leading `part` of the prompt's last text. A prompt that ends in anything else stays whole."""
    return body if part >= 1 else _shorten_member(body, _PROMPT_FIELDS, part, _DEEPEST)


def _shorten_member(holder: bytes, names: tuple[str, ...], part: float, depth: int) -> bytes:
    members = splice.members(holder)
    for name in names:
        value = members.get(name, b"null")
        if value.startswith(b'"') or (value.startswith(b"[") and splice.elements(value)):
            return splice.edit(holder, {name: _shorten(value, part, depth - 1)})
    return holder


def _shorten(value: bytes, part: float, depth: int) -> bytes:
    if value.startswith(b'"'):
        try:
            text = json.loads(value)
        except ValueError:  # Bytes that are no UTF-8 are relayed, for the upstream to judge.
            return value
        return json.dumps(text[: max(1, round(len(text) * part))]).encode()
    if depth and value.startswith(b"["):
        *earlier, last = splice.elements(value) or [b""]
        return splice.array([*earlier, _shorten(last, part, depth - 1)]) if last else value
    if depth and value.startswith(b"{"):
        return _shorten_member(value, _TEXT_FIELDS, part, depth)
    return value
