"""A Warmer in front of the simulated provider's cache, on a clock that the test moves."""

import math
from dataclasses import dataclass
from itertools import accumulate

from loadgen.provider.cache import BlockCache
from policies.events import CacheTerms, Headroom, Lane, Ledger, Request, Usage
from policies.timing import timing
from policies.warmer import Settings, Warmer

UNLIMITED = Headroom(math.inf, math.inf, math.inf, math.inf)
SYSTEM = ("system", 3000)


@dataclass(frozen=True)
class Text:
    """A prompt of (text, tokens) parts."""

    parts: tuple

    @property
    def size(self):
        return 4 * sum(tokens for _, tokens in self.parts)

    def cut(self, links):
        return Text(self.parts[:links])

    @property
    def words(self):
        return [text for text, _ in self.parts]


def make_request(lane, parts, opening=2, **fields):
    links = accumulate(parts, lambda link, part: hash((link, part)), initial=hash((lane.scope, lane.model)))
    tokens = list(accumulate(tokens for _, tokens in parts))
    fields.setdefault("prompt", Text(tuple(parts)))
    return Request(lane, list(links)[1:], tokens, min(opening, len(parts)), **fields)


def turns(name, count, tokens=2000):
    """The parts of a conversation's request number `count`."""
    return [SYSTEM, *((f"{name} {turn}", tokens) for turn in range(count))]


class World:
    def __init__(self, policy, *, real_ttl=None, settings=None, **terms):
        self.lane = Lane("tenant", "scope", "model", "quota", CacheTerms(**terms))
        self.warmer = Warmer(Settings(policy, **(settings or {})))
        self.cache = BlockCache(real_ttl or self.lane.terms.ttl or math.inf)
        self.now = 0.0
        self.headroom = UNLIMITED
        self.ledger = Ledger(real_spend=1e9)
        self.sent = []
        """(time, warm, verdict)"""

    def request(self, parts, **fields):
        return make_request(fields.pop("lane", self.lane), parts, **fields)

    def use(self, chain, tokens):
        found = self.cache.use(chain, self.now)
        read = tokens[found - 1] if found else 0
        return Usage(tokens[-1], 0, read, tokens[-1] - read)

    def ask(self, parts, *, seconds=0.0, ok=True, stop="", **fields):
        request = self.request(parts, **fields)
        visit = self.warmer.started(request, self.now)
        usage = self.use(request.chain, request.tokens) if ok else None
        if usage:
            usage.stop = stop
        self.wait(seconds)
        return self.warmer.finished(visit, usage, self.now, ok=ok)

    def due(self):
        return self.warmer.refreshes(self.now, lambda _: self.headroom, lambda _: self.ledger)

    def send(self, warm):
        verdict = self.warmer.warmed(warm, self.use(warm.chain, warm.tokens), self.now, self.now)
        self.sent.append((self.now, warm, verdict))
        return verdict

    def wait(self, seconds, *, send=True):
        """Ticks for this long. With `send` off, stops at the first refreshes and returns them."""
        end, tick = self.now + seconds, timing(self.lane.terms.ttl or 300).tick
        while (at := max(self.now + tick, self.warmer.next_tick())) <= end:
            self.now = at
            warms = self.due()
            if warms and not send:
                return warms
            for warm in warms:
                assert self.warmer.is_current(warm)
                self.send(warm)
        self.now = end
        return []

    @property
    def warmed(self):
        """The last words of each warm sent."""
        return [warm.prompt.words[-1] for _, warm, _ in self.sent]
