"""Turns a trace into what a gateway would tell the policies, and nothing that it could not know."""

import random
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from loadgen.traces import Trace, TraceRequest
from loadgen.traces._terms import terms_of
from policies.events import CacheTerms, Lane, PrefixKey, Request
from policies.limits._ledger import weight_of
from policies.warming.long_ttl import long_terms

BYTES_PER_TOKEN = 4
DEFAULT_TERMS = CacheTerms(long_ttl=3600.0)


class TracePrompt(Struct, gc=False):
    """Stands in for a prompt's bytes, and takes as much of the prompt cap as they would."""

    tokens: Sequence[int]
    markers: Sequence[int] | None
    size: int

    def cut(self, links: int) -> "TracePrompt":
        markers = self.markers and [*(marker for marker in self.markers if marker < links), links]
        return TracePrompt(self.tokens[:links], markers, self.tokens[links - 1] * BYTES_PER_TOKEN)


class Arrival(Struct, gc=False):
    row: TraceRequest
    request: Request

    @property
    def price(self) -> float | None:
        return price_of(self.row)


def price_of(row: TraceRequest) -> float | None:
    """Dollars for a million uncached tokens: as recorded, or else the list price of the model named."""
    seen = row.recorded
    if seen and (seen.usd_per_million_tokens is not None or seen.terms.is_engine):
        return seen.usd_per_million_tokens
    return terms_of(row.model).price(row.input_tokens) if row.model else None


class Overrides(Struct, frozen=True):
    """Terms given on the command line, which replace a recording's own."""

    ttl: float | None = None
    read_price: float | None = None
    write_price: float | None = None

    def apply(self, terms: CacheTerms) -> CacheTerms:
        given = {name: value for name in self.__struct_fields__ if (value := getattr(self, name)) is not None}
        terms = replace(terms, **given)
        longer = terms.long_ttl is not None and terms.ttl is not None and terms.long_ttl > terms.ttl
        return terms if longer else replace(terms, long_ttl=None)


def arrivals(trace: Trace, overrides: Overrides, *, long_ttl: bool = False) -> list[Arrival]:
    return list(Workload(trace, overrides, long_ttl=long_ttl))


class Workload:
    """Makes a trace's arrivals afresh on each pass, so that a long trace is not held twice."""

    def __init__(self, trace: Trace, overrides: Overrides, *, long_ttl: bool = False) -> None:
        self._trace = trace
        self._overrides = overrides
        self._long_ttl = long_ttl
        self._lanes: dict[tuple[str, str, CacheTerms], Lane] = {}

    def __iter__(self) -> Iterator[Arrival]:
        return map(self._arrival, self._trace.requests)

    def _arrival(self, row: TraceRequest) -> Arrival:
        seen = row.recorded
        key = (seen.scope, row.model, seen.terms) if seen else ("", row.model, DEFAULT_TERMS)
        if (lane := self._lanes.get(key)) is None:
            terms = self._overrides.apply(key[2])
            terms = long_terms(terms) if self._long_ttl else terms
            lane = self._lanes[key] = Lane(key[0], key[0], row.model, "", terms, weight_of(price_of(row)))
        prompt = TracePrompt(row.tokens, row.markers, row.input_tokens * BYTES_PER_TOKEN)
        request = Request(lane, row.chain, row.tokens, row.opening, prompt, row.markers)
        if seen:
            request.session, request.hold = seen.session, seen.hold
            request.run, request.subagent = seen.run, seen.subagent
        if row.api == "embeddings" or (seen and not seen.warmable):
            request.prompt = None
        return Arrival(row, request)


def add_hints(workload: list[Arrival], share: float, seed: int) -> None:
    """Makes a share of conversations say, with their last request, that they will not return."""
    last: dict[PrefixKey, Request] = {arrival.request.conversation: arrival.request for arrival in workload}
    chance = random.Random(seed)
    for request in last.values():
        if chance.random() < share:
            request.hold = 0
