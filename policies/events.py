"""What the gateway and the simulator tell the policies, and what they get back."""

import math
from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct


class CacheTerms(Struct, frozen=True):
    """How one model caches on one TTL tier. Prices are multiples of the uncached input price."""

    ttl: float | None = 300.0
    """Seconds from the start of the last use. None on an engine, where only eviction ends an entry."""
    read_price: float = 0.1
    write_price: float = 1.25
    min_tokens: int = 1024
    warm_output_tokens: int = 0
    """What the cheapest safe warm is forced to generate."""
    output_price: float = 5.0
    reads_use_quota: bool = True
    long_ttl: float | None = None
    long_write_price: float = 2.0
    short_write_price: float | None = None
    """On the long tier, where `write_price` is that tier's: the price of what is written on the usual one."""

    @property
    def is_engine(self) -> bool:
        """An engine's entries are refilled once evicted. A provider's are refreshed before they expire."""
        return self.ttl is None

    @property
    def lifetime(self) -> float:
        """`ttl` for arithmetic: infinite on an engine."""
        return math.inf if self.ttl is None else self.ttl


class Lane(Struct, frozen=True, cache_hash=True):
    """Traffic that shares a credential, a model and cache terms."""

    tenant: str
    scope: str
    """The tenant and its credential. Prefixes, hints and ledgers never cross scopes."""
    model: str
    quota: str
    """Lanes with the same quota compete for the same headroom."""
    terms: CacheTerms
    weight: float = 1.0
    """What its uncached-token unit counts for wherever models are added together. It follows its price."""


class Prompt(Protocol):
    """What must be kept to send a request again. Policies hold it and never look inside."""

    @property
    def size(self) -> int:
        """Bytes of memory it takes."""

    def cut(self, links: int) -> "Prompt":
        """A prompt with only the first `links` links."""


class Request(Struct):
    """A real request, as a chain of links.

    A link is the hash of the prompt from its start through one more part, such as a message. So two
    requests with an equal link have the same prefix up to there.
    """

    lane: Lane
    chain: Sequence[int]
    """Never empty. Scope and model are part of every link."""
    tokens: Sequence[int]
    """Estimated tokens up to and including each link."""
    opening: int
    """Links through the first user message, from 1 to len(chain). They name the conversation."""
    prompt: Prompt | None
    """None when there is no cheap, safe warm for it."""
    markers: Sequence[int] | None = None
    """The prefix lengths, in links and ascending, that the upstream stores. None means any."""
    session: str | None = None
    hold: float | None = None
    """The client's `x-warmgate-hold` hint: seconds within which it expects to return; 0 means never."""
    protected: bool = False
    run: str = ""
    """The id that a coding agent gave its own run. Unlike a session, a run has one main line of talk."""
    subagent: str = ""
    """Which of that run's subagents is speaking. Empty on the main line."""
    origin: int | None = None
    """The link that ends its first user message, if `opening` was lengthened to tell it from another."""
    long_links: int = 0
    """Leading links that are stored for longer than its lane's TTL, on the terms of `long_lane`."""
    long_lane: Lane | None = None
    sought: int = 0
    """A prefix length at which the upstream looks for an entry, although this request stores none there."""

    @property
    def opening_link(self) -> int:
        return self.chain[self.opening - 1] if self.origin is None else self.origin

    @property
    def conversation(self) -> "PrefixKey":
        speaker = speaker_of(self.session, self.run, self.subagent) if self.run else self.session or ""
        return self.chain[self.opening - 1], speaker


PrefixKey = tuple[int, str | None]
"""A link, and None for a shared prefix or else who speaks: the session id ("" for none), run and subagent."""


def speaker_of(session: str | None, run: str, subagent: str = "") -> str:
    """A subagent's name starts with that of its run's main line."""
    return f"{session or ''}\n{run}\n{subagent}" if run else session or ""


def session_of(key: PrefixKey) -> str:
    return (key[1] or "").partition("\n")[0]


class Usage(Struct):
    """What a reply reported. A cache count that it left out is None, not zero."""

    input_tokens: int
    """The whole prompt, cached or not."""
    output_tokens: int = 0
    read_tokens: int | None = None
    write_tokens: int | None = None
    stop: str = ""
    """`tool_use`, `end_turn`, or empty for anything else."""
    long_write_tokens: int | None = None
    """The part of `write_tokens` that went to the long tier. None if the reply does not split them."""

    def cost(self, terms: CacheTerms) -> float:
        """The input bill in uncached-token units. With no write count, a cacheable miss is a write."""
        read = self.read_tokens or 0
        cold = self.input_tokens - read
        written = self.write_tokens
        if written is None:
            written = cold if self.input_tokens >= terms.min_tokens else 0
        return read * terms.read_price + self._write_cost(written, terms) + cold - written

    def _write_cost(self, written: int, terms: CacheTerms) -> float:
        if self.long_write_tokens is None or terms.is_engine:
            return written * terms.write_price
        long = min(written, self.long_write_tokens)
        return long * terms.long_write_price + (written - long) * (
            terms.short_write_price or terms.write_price
        )


class Warm(Struct):
    """A request to send only to keep a prefix cached. A refresh expects a read, a refill a write."""

    kind: Literal["refresh", "refill"]
    key: PrefixKey
    lane: Lane
    prompt: Prompt
    chain: Sequence[int]
    tokens: Sequence[int]
    """As in `Request`, for just the links to warm, corrected by real usage."""
    last_used: float
    """When the last request or warm that used this prefix started."""
    value: float = 0.0
    planned_at: float = 0.0
    part: float = 1.0
    """The leading share of the last link's text to send, in a step of a long refill."""
    continues: bool = False
    """A later step of a refill, which expects to read what the earlier ones wrote."""
    origin: int | None = None
    """The `opening_link` of the request that it was taken from."""
    speaker: str = ""
    """Who sent that request, as in a `PrefixKey`."""
    long_tokens: int = 0
    """Those of its tokens that a miss would write on the long tier, though its lane is on the short one."""
    may_evict: bool = True
    """False for a refill that is worth sending only into free room."""
    replica: str = ""
    evicts: bool = True
    """With `replica`: where a refill goes, and whether it pushes anything out there."""

    def follow(self, key: PrefixKey) -> None:
        """Its conversation has been given another name."""
        self.key = key


class Headroom(Struct, frozen=True):
    """What a quota leaves for warms once its margin is set aside. Unlimited is `math.inf`."""

    requests: float
    tokens: float
    """This and `requests` are what may start right now."""
    requests_per_minute: float
    tokens_per_minute: float
    """This and `requests_per_minute` are what can be sustained: the limit less real traffic."""


class Ledger(Struct, frozen=True):
    """One scope's last day over all gateways, in uncached-token units times each lane's weight."""

    real_spend: float = 0.0
    warm_spend: float = 0.0
    gain: float = 0.0
    """What real requests saved by reading tokens that only a warm had kept."""
