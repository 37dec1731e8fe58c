"""What every wire format provides."""

import re
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import ClassVar

import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.apis import splice
from gateway.apis._parts import Parts, with_settings
from gateway.apis.chain import ChainBuilder, Fields, blocks_of, rekeyed
from gateway.errors import Refusal
from policies.cache._causes import Outline
from policies.events import Usage

MOST_OBJECTS = 1_000_000
MOST_STRINGS = 1_000_000
LONGEST_MODEL_NAME = 256
_LARGEST_COUNT = 10**9
_PIECE_BYTES = 1 << 17
_LARGEST_CHARGE_USD = 100_000
_WORD = re.compile(rb'"([\w.-]{1,32})"')

Number = int | float | str | None
"""Providers accept `100.0` and `"100"` for a count, so the gateway must too."""
ABSENT = Raw()
DONE = b"[DONE]"
PLACEHOLDER = b'{"role":"user","content":"."}'


class Reading(Struct):
    """What the gateway needs to know of a request body."""

    model: str
    size: int
    """Bytes of prompt text as UTF-8, with media counted by a bounded estimate."""
    media_size: int = 0
    chain: Sequence[int] = ()
    sizes: Sequence[int] = ()
    opening: int = 0
    markers: Sequence[int] = ()
    tier: str = ""
    """The cache lifetime that it asks for at the end of what is stored, as the API spells it."""
    explicit_caching: bool = False
    stream: bool = False
    hides_usage: bool = False
    """A stream that reports usage only if the gateway asks on the client's behalf."""
    has_stream_options: bool = False
    max_output: int | None = None
    warmable: bool = False
    """Whether any warm of it is safe, even one that generates."""
    remote_media: bool = False
    is_whole: bool = True
    """False when part of the prompt is stored at the provider."""
    marker_tiers: Sequence[str] = ()
    """The lifetime that each of `markers` asks for, spelled as `tier` is. Empty is the API's default."""
    unsafe_field: str = ""
    """The field that rules out every warm. This and `hosted_tool` never hold the client's own text."""
    hosted_tool: str = ""
    """A tool that the provider runs if the model calls it, which rules out a warm that generates."""
    preamble: int = 0
    """Links through the developer messages that open the prompt. 0 if there are none."""
    attribution: tuple[int, bytes] | None = None
    """Claude Code's attribution block, which `chain` leaves out: the next link's index, and its text."""
    parts: Parts | None = None
    outer_settings: Mapping[str, bytes] | None = None
    """What else is in its cache key, by name: headers, and what only some upstreams count."""
    stored_ids: Sequence[str] = ()
    """The stored response or conversation that it continues."""
    is_stored: bool = False
    """Whether the upstream will keep its reply under an id."""
    background: bool = False
    is_fast: bool = False
    """Anthropic's fast mode, which has rate limits of its own."""
    service_tier: str = ""
    speed: str = ""
    """With `service_tier`: what it asks for, which may cost more."""

    def outline(self, like: Outline | None = None, common: int = 0) -> Outline | None:
        outline = self.parts.outline(like, common) if self.parts else None
        return with_settings(outline, self.outer_settings) if outline and self.outer_settings else outline

    def keyed(self, name: str, first: int, setting: bytes) -> "Reading":
        """Under one more setting, which holds from the link at index `first` on."""
        settings = {**(self.outer_settings or {}), name: setting}
        chain = rekeyed(self.chain, first, setting)
        return replace(self, chain=chain, outer_settings=settings, link_before_keying=self.bare_link)

    @property
    def bare_link(self) -> int:
        """The link that ends its opening, without what `keyed` adds. 0.1.0 stored labels under it."""
        return self.link_before_keying or (self.chain[self.opening - 1] if self.chain else 0)

    has_file: bool = False
    choices: int = 1
    """How many answers it asks for."""
    message_sizes: Sequence[int] = ()
    """The bytes of each message, if the gateway built the body: they end it, with no white space."""
    link_before_keying: int = 0

    def rule_out_warms(self, **fields: object) -> None:
        """The last step of judging a request. Each of `fields` rules out a warm if it is true."""
        self.unsafe_field = next(compress(fields, fields.values()), self.unsafe_field)
        self.warmable = not (self.unsafe_field or self.hosted_tool)

    def with_attribution(self) -> "Reading":
        """As an upstream sees it that takes the attribution block for part of the prompt."""
        if self.attribution is None:
            return self
        return replace(self.keyed("x-anthropic-billing-header", *self.attribution), attribution=None)


class NoSafeWarm(Refusal):
    def __init__(self, field: str) -> None:
        super().__init__(400, "invalid_request", f"`{field}` rules out a warm.")
        self.field = field


class WarmStyle(Struct, frozen=True):
    """The cheapest request that an upstream accepts."""

    output_tokens: int
    output_field: str = "max_tokens"
    prewarm: bool = False
    any_output_field: bool = True
    """Whether it obeys the cap under either of Chat's names for it, and not only `output_field`."""


class ReplyReading:
    """What has been learned so far from a reply's events."""

    __slots__ = (
        "cost_usd",
        "ended",
        "error",
        "failed",
        "is_one_pass",
        "service_tier",
        "speed",
        "stop",
        "usage",
    )

    def __init__(self) -> None:
        self.usage: Usage | None = None
        self.stop = ""
        self.ended = False
        self.failed = False
        self.error = b""
        """The event in which it failed."""
        self.service_tier = ""
        """The tier that served it, as the reply spells it. Empty if it does not say, and so is `speed`."""
        self.speed = ""
        self.cost_usd: float | None = None
        """The whole charge, where the reply states one."""
        self.is_one_pass = True
        """False if the provider ran the model several times, so that `usage` is more than the prompt."""


def count(number: Number) -> int | None:
    """None for anything that is not a plausible count."""
    if number is None or (type(number) is int and 0 <= number <= _LARGEST_COUNT):
        return number
    try:
        whole = int(float(number))
    except (ValueError, OverflowError):
        return None
    return min(whole, _LARGEST_COUNT) if whole >= 0 else None


def word(field: Raw) -> str:
    """A short name, such as a tier's. Empty for anything else, so that an odd value loses no usage."""
    found = _WORD.fullmatch(field)
    return found[1].decode() if found else ""


def dollars(field: Raw, per_dollar: float = 1.0) -> float | None:
    """None for anything that is not a plausible charge."""
    try:
        amount = float(bytes(field)) / per_dollar
    except ValueError:
        return None
    return amount if 0 <= amount <= _LARGEST_CHARGE_USD else None


def is_set(field: Raw) -> bool:
    return bool(field) and bytes(field) not in (b"null", b"false", b"[]")


def has_items(fields: dict[str, bytes], name: str) -> bool:
    value = fields.get(name, b"null")
    return value.startswith(b"[") and bool(splice.elements(value))


def tool_types(tools: Sequence[Fields] | None) -> set[bytes]:
    return {bytes(tool.get("type", b'"custom"')).strip(b'"') for tool in tools or ()}


def reading_of(builder: ChainBuilder, model: str) -> Reading:
    reading = Reading(
        model,
        size=builder.sizes[-1] if builder.sizes else 0,
        media_size=builder.media_size,
        chain=builder.chain,
        sizes=builder.sizes,
        opening=builder.opening or len(builder.chain),
        markers=builder.markers,
        tier=builder.tier,
        marker_tiers=builder.marker_tiers,
        remote_media=builder.remote_media,
        has_file=builder.has_file,
        parts=builder.parts,
    )
    for setting in builder.late_settings:
        reading = reading.keyed(*setting)
    return reading


def first_messages(messages: bytes, links: int) -> bytes:
    """The messages that make up `links` links, counted as `ChainBuilder.add_messages` counts them."""
    kept: list[bytes] = []
    opened = False
    for message in splice.elements(messages):
        if links <= 0:
            break
        fields = splice.members(message)
        blocks = []
        if not opened and fields.get("role") == b'"user"':
            opened = True
            content = fields.get("content", b"null")
            if blocks_of(Raw(splice.readable(content))):
                blocks = splice.elements(content)
        whole = len(blocks) <= links
        kept.append(message if whole else splice.edit(message, {"content": splice.array(blocks[:links])}))
        links -= max(1, len(blocks))
    return splice.array(kept)


def with_a_question(messages: bytes) -> bytes:
    """Most chat templates refuse a conversation in which the user has not spoken."""
    items = splice.elements(messages)
    if any(splice.members(item).get("role") == b'"user"' for item in items):
        return messages
    return splice.array([*items, PLACEHOLDER])


def _check_parts(body: bytes) -> None:
    """Parsed, an object or a key costs far more memory and time than its few bytes of JSON."""
    braces = quotes = 0
    for start in range(0, len(body), _PIECE_BYTES):  # `bytes.count` would take several times as long.
        piece = np.frombuffer(memoryview(body)[start : start + _PIECE_BYTES], np.uint8)
        braces += int(np.count_nonzero(piece == ord("{")))
        quotes += int(np.count_nonzero(piece == ord('"')))
    if braces > MOST_OBJECTS:
        raise splice.invalid(f"The request body has more than {MOST_OBJECTS:,} opening braces.")
    if quotes > 2 * MOST_STRINGS:
        escaped = body.replace(b"\\\\", b"__").count(b'\\"')
        if quotes - escaped > 2 * MOST_STRINGS:
            raise splice.invalid(f"The request body has more than {MOST_STRINGS:,} strings and keys.")


class Api:
    name: ClassVar[str]
    path: ClassVar[str]
    dialect: ClassVar[str] = "openai"
    notable_events: ClassVar[re.Pattern[bytes]] = re.compile(rb'"usage"')
    """Matches every stream event that `read_event` needs, but for `DONE`. The rest pass unparsed.

    It runs on every chunk, and is much quicker if all its alternatives start with the same literal.
    """

    generated_text: ClassVar[re.Pattern[bytes]] = re.compile(
        rb'"(?:content|text|arguments|reasoning_content|reasoning|refusal)": ?"((?:[^"\\]++|\\.)++)"'
    )
    """Finds each piece of output in a stream's events, for when the stream ends before its usage."""

    def read(self, body: bytes, scope: bytes = b"") -> Reading:
        if len(body) > 2 * MOST_OBJECTS:
            _check_parts(body)
        reading = self._read(body, scope)
        if len(reading.model) > LONGEST_MODEL_NAME:
            raise splice.invalid(f"The model name is longer than {LONGEST_MODEL_NAME} characters.")
        return reading

    def _read(self, body: bytes, scope: bytes) -> Reading:
        raise NotImplementedError

    def keyed_by_headers(self, reading: Reading, headers: Mapping[str, str]) -> Reading:
        """Adds to the chain those of the headers, named in lower case, that are part of the cache key."""
        return reading

    def read_reply(self, body: bytes, reply: ReplyReading) -> None:
        """Read a reply that was not streamed."""
        self.read_event(body, reply)

    def read_event(self, data: bytes, reply: ReplyReading) -> bool:
        """Read one event's data. True if it carries usage and nothing else."""
        raise NotImplementedError

    def cut(self, body: bytes, links: int) -> bytes:
        """The same request, holding only the first `links` links of its prompt."""
        raise NotImplementedError

    def warm(self, body: bytes, style: WarmStyle) -> bytes:
        """The same prompt and cache settings, with the least output and no side effect."""
        raise NotImplementedError

    def with_long_ttl(self, body: bytes) -> bytes | None:
        """None where the API has only one tier."""
        return None
