"""One arm: a trace's requests and a policy's refreshes, in order of virtual time."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import count

from loadgen.provider.limiter import make_limiter
from loadgen.reports import Arm, ArmTally
from loadgen.simulate._marking import Marking, Placed
from loadgen.simulate._observed import as_observed
from loadgen.simulate.budgets import DayLedger, Limits, SimulatedBudgets
from loadgen.simulate.caches import ProviderCache
from loadgen.simulate.workload import Arrival, TracePrompt
from policies.cache._markers import Mode
from policies.events import Lane, Usage, Warm
from policies.limits._headroom import NO_HEADROOM
from policies.timing import timing
from policies.warmer import Visit, Warmer

QUEUE_SECONDS = 120.0


class Simulation:
    """Drives the gateway's own `Warmer` against a model of a provider, and tallies the bill.

    Four kinds of event take turns, in this order when they coincide: a reply ends, the queue tries
    again, a request arrives, and the warmer is asked for refreshes.
    """

    def __init__(
        self, policy: str, warmer: Warmer, limits: Limits, *, minimums: bool, markers: Mode = "keep"
    ) -> None:
        self._marking = None if markers == "keep" else Marking(markers, warmer, minimums=minimums)
        self._warmer = warmer
        self._is_warming = warmer.policy.warms and warmer.policy.holds_prompts
        """If not, nothing that the warmer would learn can change the bill, so it is told nothing."""
        self._is_limited = bool(limits.rpm or limits.tpm)
        self._tally = ArmTally(policy)
        self._budgets = SimulatedBudgets(limits)
        self._limiters = [make_limiter("window", limit or math.inf) for limit in (limits.rpm, limits.tpm)]
        self._cache = ProviderCache(minimums=minimums)
        self._unwarmed_cache = ProviderCache(minimums=minimums)
        """Sees real requests alone, and so tells exactly what warms rescued."""
        self._ledgers: dict[str, DayLedger] = defaultdict(DayLedger)
        self._prices: dict[Lane, float | None] = {}
        self._queue: deque[tuple[Arrival, Placed | None]] = deque()
        self._retry_at = math.inf
        self._replies: list[tuple[float, int, Lane, Visit | None, Usage, Placed | None]] = []
        self._order = count()
        self._warms = self._useful_warms = 0

    def play(self, workload: Iterable[Arrival], *, complete: bool) -> Arm:
        """Refreshes run on past the end of a complete trace, and stop at the last row of any other.

        `workload` is gone through twice.
        """
        last_by_ttl = {arrival.request.lane.terms.ttl: arrival.row.at for arrival in workload}
        tick = min(timing(ttl).tick for ttl in last_by_ttl if ttl)
        last_tick = math.inf if complete else max(last_by_ttl.values())
        pending = iter(workload)
        coming = next(pending, None)
        now = 0.0
        while True:
            reply_at = self._replies[0][0] if self._replies else math.inf
            arrival_at = coming.row.at if coming else math.inf
            due = self._warmer.next_tick()
            tick_at = max(now, math.ceil(due / tick) * tick) if due < last_tick else math.inf
            now = min(reply_at, self._retry_at, arrival_at, tick_at)
            if now == math.inf:
                return self._tally.arm(wasted_writes=self._warms - self._useful_warms)
            if now == reply_at:
                self._finish(now)
            elif now == self._retry_at:
                self._admit(now)
            elif coming and now == arrival_at:
                self._arrive(coming, now)
                coming = next(pending, None)
            else:
                self._tick(now := max(now, due))

    def _arrive(self, arrival: Arrival, now: float) -> None:
        placed = self._marking.place(arrival, now) if self._marking else None
        if placed and placed.placement.is_applied:
            arrival = Arrival(arrival.row, placed.request)
        if not self._is_limited:
            self._send(arrival, placed, now)
            return
        self._queue.append((arrival, placed))
        if len(self._queue) == 1:
            self._admit(now)

    def _admit(self, now: float) -> None:
        """First come, first served, and a request that cannot go by its deadline fails."""
        self._retry_at = math.inf
        while self._queue:
            arrival, placed = self._queue[0]
            tokens = arrival.row.input_tokens
            if not arrival.request.lane.terms.reads_use_quota:
                by_block = placed and placed.placement.is_applied and placed.rules.anywhere
                tokens -= self._cache.peek(arrival.request, now, by_block=bool(by_block))
            wait = self._budgets.wait(tokens, now)
            if wait and now + wait <= arrival.row.at + QUEUE_SECONDS:
                self._retry_at = now + wait
                return
            self._queue.popleft()
            if wait or not self._provider_admits(tokens, now):
                self._tally.failures += 1
                if placed and self._marking:
                    self._marking.placer.failed(placed.placement)
            else:
                self._send(arrival, placed, now)

    def _provider_admits(self, tokens: int, now: float) -> bool:
        charges = [each for each in zip(self._limiters, (1, tokens), strict=True) if each[0].limit < math.inf]
        if any(limiter.wait(amount, now) for limiter, amount in charges):
            self._tally.quota_violations += 1
            return False
        for limiter, amount in charges:
            limiter.charge(amount, now)
        return True

    def _send(self, arrival: Arrival, placed: Placed | None, now: float) -> None:
        row, request = arrival.row, arrival.request

        def use(cache: ProviderCache) -> Usage:
            if placed and placed.placement.is_applied:
                return placed.use(cache, now)
            terms = request.lane.terms
            return as_observed(
                row, cache.use(terms, row.chain, row.tokens, row.markers, row.input_tokens, now), terms
            )

        usage = use(self._cache)
        usage.output_tokens, usage.stop = row.output_tokens, row.stop
        rescued, visit = 0, None
        if self._is_warming:
            visit = self._warmer.started(request, now)
            unwarmed = use(self._unwarmed_cache)
            rescued = (usage.read_tokens or 0) - (unwarmed.read_tokens or 0)
        price = self._prices[request.lane] = arrival.price
        self._tally.request(
            now, usage, request.lane.terms, rescued_tokens=rescued, usd_per_million_tokens=price
        )
        if visit or placed:
            reply = now + row.duration, next(self._order), request.lane, visit, usage, placed
            heapq.heappush(self._replies, reply)

    def _finish(self, now: float) -> None:
        _, _, lane, visit, usage, placed = heapq.heappop(self._replies)
        cost, gain = usage.cost(lane.terms), 0.0
        if visit:
            credit = self._warmer.finished(visit, usage, now, ok=True)
            self._useful_warms += credit.warms
            gain = credit.value
            self._ledgers[lane.scope].add(now, real_spend=cost * lane.weight, gain=gain * lane.weight)
        if placed and self._marking:
            self._marking.placer.settled(placed.placement, usage, cost, gain)

    def _tick(self, now: float) -> None:
        for warm in self._warmer.refreshes(
            now,
            lambda lane: NO_HEADROOM if self._queue else self._budgets.headroom(now),
            lambda lane: self._ledgers[lane.scope].read(now),
        ):
            self._refresh(warm, now)

    def _refresh(self, warm: Warm, now: float) -> None:
        prompt, terms = warm.prompt, warm.lane.terms
        assert isinstance(prompt, TracePrompt)
        tokens = prompt.tokens[-1]
        metered = tokens if terms.reads_use_quota else 0
        # As in the gateway, an exempt read needs room for all that it would use if it missed.
        has_room = terms.reads_use_quota or tokens <= self._budgets.headroom(now).tokens
        if not (
            has_room and self._budgets.reserve_warm(metered, now) and self._provider_admits(metered, now)
        ):
            self._warmer.unsent(warm, now)
            return
        usage = self._cache.use(terms, warm.chain, prompt.tokens, prompt.markers, tokens, now)
        usage.output_tokens = terms.warm_output_tokens
        self._warms += 1
        self._tally.warm(now, usage, terms, usd_per_million_tokens=self._prices[warm.lane])
        spend = usage.cost(terms) + usage.output_tokens * terms.output_price
        self._ledgers[warm.lane.scope].add(now, warm_spend=spend * warm.lane.weight)
        self._warmer.warmed(warm, usage, now, now)
        if self._marking:
            self._marking.placer.warmed(warm.lane, warm.chain, spend, now)
