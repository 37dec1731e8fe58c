"""Splices cache markers into a body, and takes its client's out. No other byte changes."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import msgspec
import numpy as np
from msgspec import Raw, Struct
from msgspec.json import Decoder

from gateway.apis import splice
from gateway.apis._long_ttl import PLACES
from gateway.apis.base import ABSENT, is_set
from gateway.errors import Refusal

MarkerField = Literal["cache_control", "prompt_cache_breakpoint"]
Span = tuple[int, int]

_MARKERS = {
    ("cache_control", False): b'{"type":"ephemeral"}',
    ("cache_control", True): b'{"type":"ephemeral","ttl":"1h"}',
    ("prompt_cache_breakpoint", False): b'{"mode":"explicit"}',
}
_CARRIERS = {
    "messages": {b'"image"', b'"document"', b'"tool_use"', b'"tool_result"', b'"search_result"'},
    "chat": {b'"image_url"', b'"input_audio"', b'"file"'},
    "responses": {b'"input_image"', b'"input_file"'},
}
"""The blocks that take a marker, beside text."""
_LAST = -1


class Marking(Struct):
    """What to make of a body. Lengths are in links, as `ChainBuilder` counts them."""

    api: str
    field: MarkerField
    length: int
    opening: int
    has_attribution: bool
    own: Sequence[int]
    """Where the client's markers are."""
    markers: Sequence[int]
    long_links: int = 0
    turns_implicit_off: bool = False
    message_sizes: Sequence[int] = ()
    """As in `Reading`."""


class _Body(Struct):
    tools: list[Raw] | None = None
    system: Raw = ABSENT
    messages: list[Raw] = []
    cache_control: Raw = ABSENT
    prompt_cache_options: Raw = ABSENT


class _ResponsesBody(Struct):
    input: list[Raw] | str | None = None
    prompt_cache_options: Raw = ABSENT


_BODY, _RESPONSES_BODY = Decoder(_Body), Decoder(_ResponsesBody)


class _Unknown(Exception):
    """A marker of the client's asks for more than a lifetime, so it is not ours to move."""


def _address(data: bytes | Raw) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data  # type: ignore[no-any-return,call-overload,unused-ignore]


class _Layout:
    """Where the parts of a prompt are. A raw value is a view of what was parsed, which gives its offset."""

    def __init__(self, body: bytes, marking: Marking) -> None:
        self._starts: list[int] = []
        if sizes := marking.message_sizes:
            first = len(body) - sum(sizes) - len(sizes) - 1
            self._starts = list(accumulate(sizes, initial=first))  # Each but for the commas before it.
            body = body[:first] + b"]}"
        try:
            self._parse(body, marking.api)
        except msgspec.DecodeError:
            self._parse(splice.readable(body), marking.api)
        self.messages = len(sizes or self.fields.messages)

    def _parse(self, body: bytes, api: str) -> None:
        self._start = _address(body)
        if api == "responses":
            found = _RESPONSES_BODY.decode(body)
            items = found.input if isinstance(found.input, list) else []
            self.fields = _Body(messages=items, prompt_cache_options=found.prompt_cache_options)
        else:
            self.fields = _BODY.decode(body)

    def span(self, value: Raw) -> Span:
        start = _address(value) - self._start
        return start, start + len(value)

    def message(self, index: int) -> Span:
        if self._starts:
            return self._starts[index] + index, self._starts[index + 1] + index
        return self.span(self.fields.messages[index])


def with_markers(body: bytes, marking: Marking) -> tuple[bytes, list[int]] | None:
    """Also returns the links that took one. None for a body that is better left as it is."""
    try:
        return _Splicer(body, marking).run()
    except (Refusal, _Unknown, msgspec.DecodeError, RecursionError):
        return None


class _Splicer:
    def __init__(self, body: bytes, marking: Marking) -> None:
        self._body, self._marking, self._layout = body, marking, _Layout(body, marking)
        self._text_type = b'"input_text"' if marking.api == "responses" else b'"text"'
        self._made: list[int] = []
        # Each message after the first user message is one link, so its place follows from the end.
        self._first_user = self._layout.messages - (marking.length - marking.opening) - 1

    def run(self) -> tuple[bytes, list[int]]:
        marking, body = self._marking, self._body
        places: defaultdict[tuple[Span, str], dict[int, int]] = defaultdict(dict)
        for links in {*marking.own, *marking.markers}:
            for span, place, block in self._places_of(links):
                wanted = places[span, place]
                if links in marking.markers and block is not None:
                    wanted[block] = links
        view, position = memoryview(body), 0
        pieces: list[memoryview] = []
        for ((start, end), place), wanted in sorted(places.items()):
            part = self._without_markers(body[start:end], place) if marking.own else body[start:end]
            pieces += view[position:start], memoryview(self._marked(part, place, wanted) if wanted else part)
            position = end
        body = b"".join((*pieces, view[position:]))
        if is_set(self._layout.fields.cache_control):
            body = splice.edit(body, {"cache_control": None})
        if marking.turns_implicit_off:
            is_given = bool(self._layout.fields.prompt_cache_options)
            body = splice.set_option(
                body, "prompt_cache_options", "mode", b'"explicit"', has_options=is_given
            )
        return body, sorted(self._made)

    @functools.cached_property
    def _opening_blocks(self) -> int:
        """The links of the first user message, which has one for each block."""
        if self._first_user < 0:
            return 1
        start, end = self._layout.message(self._first_user)
        message = splice.members(self._body[start:end])
        content = message.get("content", b"")
        is_cut = message.get("role") == b'"user"' and content.startswith(b"[")
        return max(1, len(splice.elements(content))) if is_cut else 1

    def _places_of(self, links: int) -> list[tuple[Span, str, int | None]]:
        """The values that make up a link, each with the block in it that would take the link's marker."""
        layout, marking = self._layout, self._marking
        if links >= marking.opening:
            index = self._first_user + links - marking.opening
            return [(layout.message(index), "message", _LAST)] if index >= 0 else []
        before = marking.opening - self._opening_blocks
        if links > before:
            return [(layout.message(self._first_user), "message", links - before - 1)]
        if (index := self._first_user - 1 - (before - links)) >= 0:
            return [(layout.message(index), "message", _LAST)]
        if marking.api != "messages":
            return []
        tools = layout.fields.tools or []
        if tools and links == 1:
            return [(layout.span(tool), "tool", _LAST if tool is tools[-1] else None) for tool in tools]
        return [
            (layout.span(layout.fields.system), "system", links - bool(tools) - 1 + marking.has_attribution)
        ]

    def _without_markers(self, value: bytes, place: str, in_array: bool = False) -> bytes:
        field = self._marking.field
        if field.encode() not in value:
            return value
        if value.startswith(b"[") and not in_array:
            return splice.edit_elements(value, lambda each: self._without_markers(each, place, True))
        if not value.startswith(b"{"):
            return value
        members = splice.members(value)
        inside = {"content": "block", "output": "block"} if place == "message" else PLACES.get(place, {})
        changes: dict[str, bytes | None] = {
            name: self._without_markers(members[name], each)
            for name, each in inside.items()
            if name in members
        }
        if members.get(field, b"").startswith(b"{"):
            if splice.members(members[field]).keys() - {"type", "ttl", "mode"}:
                raise _Unknown
            changes[field] = None
        return splice.edit(value, changes)

    def _marked(self, part: bytes, place: str, wanted: dict[int, int]) -> bytes:
        if place == "system":
            return self._marked_content(part, wanted)
        members = splice.members(part)
        if place == "tool":
            return part if members.get("defer_loading") == b"true" else self._carry(part, wanted[_LAST])
        name = "output" if members.get("type") == b'"function_call_output"' else "content"
        is_output = self._marking.api == "responses" and members.get("role") == b'"assistant"'
        if name not in members or is_output:
            return part
        return splice.edit(part, {name: self._marked_content(members[name], wanted)})

    def _marked_content(self, content: bytes, wanted: dict[int, int]) -> bytes:
        if content.startswith(b'"') and content != b'""':
            block = b'{"type":%b,"text":%b}' % (self._text_type, content)
            return b"[%b]" % self._carry(block, max(wanted.values()))
        if not content.startswith(b"["):
            return content
        blocks = splice.elements(content)
        carriers = {index: links for index, links in wanted.items() if 0 <= index < len(blocks)}
        if _LAST in wanted:
            last = next(
                (index for index in reversed(range(len(blocks))) if self._can_carry(blocks[index])), None
            )
            carriers |= {} if last is None else {last: wanted[_LAST]}
        for index, links in carriers.items():
            if self._can_carry(blocks[index]):
                blocks[index] = self._carry(blocks[index], links)
        in_order = iter(blocks)
        return splice.edit_elements(content, lambda _: next(in_order))

    def _can_carry(self, block: bytes) -> bool:
        members = splice.members(block)
        if members.get("type") == self._text_type:
            return members.get("text", b'""') != b'""'
        return members.get("type") in _CARRIERS[self._marking.api]

    def _carry(self, block: bytes, links: int) -> bytes:
        field = self._marking.field
        self._made.append(links)
        return splice.edit(block, {field: _MARKERS[field, links <= self._marking.long_links]})
