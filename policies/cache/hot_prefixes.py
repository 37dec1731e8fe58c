"""Refills on an engine: which prefixes are hot, and whether putting one back was of use."""

import heapq
import math

from msgspec import Struct

from policies._prefix import FREQUENCY_SECONDS, Held, Prefix
from policies.cache._refill_accounts import Kind, RefillAccounts
from policies.cache.prefixes import PrefixIndex
from policies.cache.prompts import PromptStore, make_warm
from policies.cache.refreshes import Verdict
from policies.events import PrefixKey, Request, Usage, Warm

MAX_HOT = 512
COLD_FREQUENCY = 0.05
"""Recent requests below which a prefix is no longer hot: two requests fade to this in 18 minutes."""
_MOST_UNJUDGED = 1000
"""Of one prefix. A replica that has left the pool never judges its refill."""


def judge_refill(usage: Usage | None) -> Verdict:
    if usage is None:
        return "failed"
    if usage.read_tokens is None:
        return "unknown"
    # An engine always computes the end of a prompt again, and caches only whole blocks.
    computed = usage.input_tokens - usage.read_tokens
    return "read" if usage.read_tokens and computed <= max(32, usage.input_tokens / 20) else "wrote"


class _Unjudged(Struct):
    """A refill on one replica, until the first request there shows whether it was of use."""

    kind: Kind
    at: float
    found: int
    """Tokens that some tier held without it."""
    reach: int
    """The size of its latest step."""
    has_written: bool
    abandoned: int = 0
    """The most that a cancelled step may have left in the cache."""


class HotPrefixes:
    """The prefixes most worth putting back into an engine's cache, and the account of their refills.

    A prefix's heat is its recent requests times its tokens, and pinned prefixes come before all others.
    Which replica has lost one, and when to send it, is for `policies.routing.refills` to say.
    """

    def __init__(self, index: PrefixIndex, prompts: PromptStore) -> None:
        self.wasted = 0
        self.accounts = RefillAccounts()
        self.pinned: dict[PrefixKey, Prefix] = {}
        self._index = index
        self._prompts = prompts
        self._heat: dict[Prefix, float] = {}
        self._next_sweep = -math.inf
        self._unjudged: dict[Prefix, dict[str, _Unjudged]] = {}
        """By replica, oldest first."""

    def note_use(self, prefix: Prefix, own_tokens: int) -> None:
        # All frequencies fade at one rate, so this logarithm orders prefixes at any later time too.
        heat = math.log(prefix.frequency * max(1, own_tokens)) + prefix.real / FREQUENCY_SECONDS
        self._heat[prefix] = heat
        if len(self._heat) > MAX_HOT * 5 // 4:
            for coldest in sorted(self._heat, key=self._heat.__getitem__)[:-MAX_HOT]:
                self.drop(coldest, "other prefixes are hotter")

    def drop(self, prefix: Prefix, why: str) -> None:
        self._heat.pop(prefix, None)
        self._unjudged.pop(prefix, None)
        self._prompts.release(prefix, why)
        self.wasted += prefix.settle_warms(prefix.unpaid)

    def sweep(self, now: float) -> None:
        if now < self._next_sweep:
            return
        self._next_sweep = now + 10
        for prefix in list(self._heat):
            if prefix.frequency_at(now) < COLD_FREQUENCY:
                self.drop(prefix, "it has not been requested lately")
        # A pinned prefix holds its prompt itself, and must not outlive its pin here.
        for prefix in list(self._unjudged):
            if prefix not in self._heat and self.pinned.get(prefix.key) is not prefix:
                self.wasted += prefix.settle_warms(len(self._unjudged.pop(prefix)))

    def pin(self, request: Request, now: float) -> None:
        if request.prompt is not None:
            key, depth = (request.chain[-1], None), len(request.chain)
            held = Held(request.prompt, request.chain, request.tokens, depth, 1.0, now, key, depth, None)
            self.pinned[key] = Prefix(
                key, request.lane, depth, tokens=request.tokens[-1], used=now, held=held
            )

    def pinned_along(self, request: Request) -> list[Prefix]:
        chain = request.chain
        return [
            pin
            for pin in self.pinned.values()
            if pin.depth <= len(chain) and chain[pin.depth - 1] == pin.key[0]
        ]

    def hottest(self, now: float, limit: int, priced: bool = False) -> list[Warm]:
        """If `priced`, only of the kinds that have been paying. Pinned prefixes are the operator's choice."""
        warms = [
            make_warm("refill", pin, pin.held, math.inf, now) for pin in self.pinned.values() if pin.held
        ]
        affords = self.accounts.affords if priced else lambda _: True
        # What does not pay in free room does not pay where it evicts, either.
        holders = [
            prefix
            for prefix in self._heat
            if prefix.held and prefix.key not in self.pinned and affords((not prefix.shared, False))
        ]
        for prefix in heapq.nlargest(limit, holders, key=self._heat.__getitem__):
            if prefix.held is not None and prefix.frequency_at(now) >= COLD_FREQUENCY:
                value = math.exp(self._heat[prefix] - max(now, prefix.real) / FREQUENCY_SECONDS)
                warms.append(make_warm("refill", prefix, prefix.held, value, now))
                warms[-1].may_evict = affords((not prefix.shared, True))
        return warms[:limit]

    def verify(self, warm: Warm, usage: Usage | None, started_at: float) -> Verdict:
        """The steps of one long refill count as one."""
        verdict = judge_refill(usage)
        prefix, earlier = self._find(warm)
        if prefix is None or usage is None:
            self.wasted += verdict != "unknown" and not warm.continues
            return verdict
        prefix.refilled(started_at, first_step=not warm.continues)
        if usage.read_tokens is None:
            return verdict
        sent, read, kind = usage.input_tokens, usage.read_tokens, (not prefix.shared, warm.evicts)
        # A first step that was still cached says nothing about the steps to come.
        wrote, may_yet_write = verdict == "wrote", not warm.continues and sent + 32 < prefix.tokens
        # What it finds cached it moves to the top, which brings every other entry as near to eviction.
        free = 0 if warm.evicts and not warm.continues else read
        if warm.continues and earlier:
            kind = earlier.kind
            # To read more than the steps before had sent, it must have found it in some tier.
            is_from_tier = read > max(earlier.reach, earlier.abandoned)
            if is_from_tier:
                earlier.found = read
            if warm.evicts or not is_from_tier:
                free = min(read, earlier.reach)
            earlier.reach = sent
            earlier.has_written |= wrote
        elif wrote or (may_yet_write and not (earlier and earlier.has_written)):
            found = read if wrote else sent
            prefix.refill_wrote(started_at, found)
            self._await_request(prefix, warm.replica, _Unjudged(kind, started_at, found, sent, wrote))
        else:
            self.wasted += not warm.continues
        if warm.key not in self.pinned:
            self.accounts.spent(kind, sent - free)
        return verdict

    def abandon(self, warm: Warm) -> None:
        """A step was cancelled. An engine finishes its batch anyway, so the next step may read this one."""
        _, earlier = self._find(warm)
        if warm.continues and earlier and earlier.has_written:
            # Only a reply gives a step's real size, so allow for a low estimate.
            earlier.abandoned = max(earlier.abandoned, warm.tokens[-1] * 11 // 10)

    def _find(self, warm: Warm) -> tuple[Prefix | None, _Unjudged | None]:
        prefix = self.pinned.get(warm.key) or self._index.entries.get(warm.key)
        return prefix, self._unjudged.get(prefix, {}).get(warm.replica) if prefix else None

    def _await_request(self, prefix: Prefix, replica: str, refill: _Unjudged) -> None:
        refills = self._unjudged.setdefault(prefix, {})
        if replica in refills or len(refills) >= _MOST_UNJUDGED:
            del refills[replica if replica in refills else next(iter(refills))]
            self.wasted += prefix.settle_warms(1)
        refills[replica] = refill

    def credit(
        self, prefixes: list[Prefix], read_tokens: int | None, started_at: float, replica: str = ""
    ) -> tuple[int, int]:
        """Tokens that a request read thanks to refills, and how many refills those were.

        A refill is judged by one request on its replica, the first after it to be answered: any later one
        would have hit anyway. A request that names no replica judges the oldest refill.
        """
        tokens = warms = 0
        for prefix in prefixes:
            if not (refills := self._unjudged.get(prefix)):
                continue
            where = replica or next(iter(refills))
            refill = refills.get(where)
            if refill is None or read_tokens is None or started_at < refill.at:
                continue
            del refills[where]
            prefix.settle_warms(1)
            rescued = min(read_tokens, prefix.tokens, refill.reach) - refill.found
            if rescued > min(32, prefix.tokens / 4):
                tokens, warms = max(tokens, rescued), warms + 1
                if prefix.key not in self.pinned:
                    self.accounts.rescued(refill.kind, rescued)
            else:
                self.wasted += 1
        return tokens, warms
