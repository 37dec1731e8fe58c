"""Chooses what an idle replica should prefill next."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from policies.events import Usage, Warm
from policies.routing._steps import cut_at
from policies.routing.pool import Assignment, ReplicaPool
from policies.routing.replica import Replica
from policies.routing.stack import PrefixStack, Span

CANDIDATES = 32
"""How many of the hottest prefixes are worth asking for."""
_TRIES_A_QUIET_SPELL = 2
"""The second is for a cache that proved smaller than it seemed. No more, so that refills cannot loop."""
_MOST_DOUBLINGS = 4
_UNTIMED_RATE = 256.0
"""Tokens a second until a prefill has been timed. It is low, and the first step corrects it."""
_MIN_STEP_TOKENS = 128
_LONGEST_PAUSE_SECONDS = 300.0
_REST_SECONDS, _QUIET_REST_SECONDS = 2.0, 10.0
"""After finding nothing to do: while other replicas serve requests, and while none does."""


class Refill(NamedTuple):
    warm: Warm
    """What to send: the prefix, or its next step."""
    ticket: Assignment
    prefix: int
    last_step: bool


class RefillPlanner:
    def __init__(self, pool: ReplicaPool) -> None:
        self._pool = pool
        self._failed: dict[tuple[str, int], tuple[int, float]] = {}
        """By replica and last link: failures in a row, and when to try again."""

    def wants(self, replica: Replica, now: float) -> bool:
        looked = replica.nothing_to_refill_at
        rest = _REST_SECONDS if self._failed or self._pool.last_finish > looked else _QUIET_REST_SECONDS
        return (
            now - looked >= rest
            and replica.idle(now)
            and not (replica.refilling or replica.cache.caches_nothing)
            and self._pool.settings.refill_share > 0
        )

    def start(self, replica: Replica, hottest: Sequence[Warm], now: float) -> Refill | None:
        """The next step for this replica, if any. It must be ended with `finish` or `cancel`."""
        if not self.wants(replica, now):
            return None
        cache = replica.cache
        for warm, wanted in self._within_share(replica, hottest, now):
            prefix = warm.chain[-1]
            _, retry_at = self._failed.get((replica.url, prefix), (0, now))
            if now < retry_at or replica.refills_tried.get(prefix, 0) >= _TRIES_A_QUIET_SPELL:
                continue
            spans = cache.stack.match(warm.chain, warm.tokens)
            held = cache.held(spans, cache.trusted)
            evicts = cache.stack.tokens + wanted - held > cache.capacity
            if held < wanted and (warm.may_evict or not evicts):
                warm_here = structs.replace(warm, replica=replica.url, evicts=evicts)
                return self._next_step(replica, warm_here, spans, held, wanted, now)
        replica.nothing_to_refill_at = now
        return None

    def finish(self, refill: Refill, usage: Usage | None, now: float) -> None:
        """No usage means that it was refused or failed."""
        replica = refill.ticket.replica
        key = replica.url, refill.prefix
        failures, _ = self._failed.pop(key, (0, now))
        if usage is None:
            self._abandon(refill)
            self._failed[key] = failures + 1, now + min(2.0 ** min(failures, 10), _LONGEST_PAUSE_SECONDS)
            if len(self._failed) > CANDIDATES * len(self._pool.replicas):
                del self._failed[next(iter(self._failed))]
            return
        replica.refilling = False
        replica.refills_cancelled = max(0, replica.refills_cancelled - 1)
        replica.unfinished_refill = None if refill.last_step else refill.prefix
        self._pool.first_byte(refill.ticket, now)
        if usage.input_tokens > 0:
            self._pool.settle(refill.ticket, usage)
        cache, step = replica.cache, refill.warm
        replica.refilled_tokens = cache.held(cache.stack.match(step.chain, step.tokens), cache.trusted)
        if refill.last_step or replica.refilled_tokens <= refill.ticket.held:
            replica.refills_tried[refill.prefix] = replica.refills_tried.get(refill.prefix, 0) + 1

    def cancel(self, refill: Refill) -> None:
        refill.ticket.replica.refills_cancelled = min(
            refill.ticket.replica.refills_cancelled + 1, _MOST_DOUBLINGS
        )
        self._abandon(refill)

    def _abandon(self, refill: Refill) -> None:
        refill.ticket.replica.refilling = False
        self._pool.retract(refill.ticket)

    def _next_step(
        self, replica: Replica, warm: Warm, spans: list[Span], held: int, wanted: int, now: float
    ) -> Refill:
        size = self._step_tokens(replica)
        stop = wanted if wanted - held < size * 1.25 else held + size
        # Real requests may come between two steps. Only if they evicted the earlier ones is it a new refill.
        continues = replica.unfinished_refill == warm.chain[-1] and held >= replica.refilled_tokens
        step = structs.replace(_leading(warm, stop), continues=continues)
        run, sent = replica.cache.use_part(warm.chain, warm.tokens, spans, stop)
        run.used_at = now
        replica.refilling = True
        replica.note_work()
        ticket = self._pool.share(Assignment(replica, sent, held, run, 0, now))
        return Refill(step, ticket, warm.chain[-1], stop == wanted)

    def _within_share(
        self, replica: Replica, hottest: Sequence[Warm], now: float
    ) -> Iterator[tuple[Warm, int]]:
        """The hottest prefixes that fit the share together, with the tokens to hold of each."""
        cache = replica.cache
        slot = cache.stack.slot_tokens
        share = int(max(self._pool.settings.refill_share * cache.size, slot))
        chosen = PrefixStack(math.inf)
        chosen.use_slots(slot)
        for warm in hottest:
            if warm.key[1] is not None and self._belongs_elsewhere(warm, replica, now):
                continue
            wanted = warm.tokens[-1]
            spans = chosen.match(warm.chain, warm.tokens)
            common = spans[-1].stop if spans else 0
            if slot and 2 * common >= wanted:
                continue  # It would be given the slot of a hotter prefix.
            if chosen.tokens + (max(slot, wanted) if slot else wanted - common) > share:
                if chosen.tokens:
                    continue
                wanted = share
            chosen.use(warm.chain, warm.tokens, wanted)
            yield warm, wanted

    def _belongs_elsewhere(self, warm: Warm, replica: Replica, now: float) -> bool:
        """A conversation is refilled only where routing will send its next turn."""

        def known(candidate: Replica) -> int:
            spans = candidate.cache.stack.match(warm.chain, warm.tokens)
            return spans[-1].stop if spans else 0

        others = [other for other in self._pool.replicas if other is not replica and other.healthy(now)]
        here = known(replica)
        return here < warm.tokens[-1] and any(known(other) > here for other in others)

    def _step_tokens(self, replica: Replica) -> int:
        tokens = int((replica.prefill_rate or _UNTIMED_RATE) * self._pool.settings.refill_step_seconds)
        return max(tokens, _MIN_STEP_TOKENS, replica.cache.block_tokens)


def _leading(warm: Warm, tokens: int) -> Warm:
    """The warm of a prefix's first `tokens` tokens."""
    if tokens >= warm.tokens[-1]:
        return warm
    _, links, part = cut_at(warm.tokens, tokens)
    return structs.replace(
        warm,
        prompt=warm.prompt.cut(links),
        chain=warm.chain[:links],
        tokens=[*warm.tokens[: links - 1], tokens],
        part=part,
    )
