"""Follows each request on a pool's replicas, and learns their caches from how it went."""

import math
from collections.abc import Collection, Sequence

from msgspec import Struct

from policies.events import Request, Usage
from policies.routing._placement import Placement
from policies.routing._sharing import CacheUse, Sharing
from policies.routing._steps import Cut
from policies.routing.cache import CacheModel
from policies.routing.replica import Replica
from policies.routing.settings import PoolSettings
from policies.routing.stack import LinkRun, Span


class Assignment:
    """A request on a replica, from routing to its end."""

    __slots__ = (
        "alone",
        "expected",
        "held",
        "prefilled",
        "replica",
        "run",
        "spans",
        "started",
        "tokens",
        "use",
        "work",
    )

    def __init__(self, replica: Replica, spans: list[Span], held: int, run: LinkRun, work: int, now: float):
        self.replica = replica
        self.spans = spans
        self.held = held
        self.expected: int | None = None
        """For a real request, the estimated tokens that some tier should supply."""
        self.run = run
        self.tokens = run.end
        self.use: CacheUse | None = None
        """What other gateways are told of it."""
        self.work = work
        self.started = now
        self.prefilled: float | None = None
        self.alone = not replica.in_flight


class Predictions(Struct):
    """Running totals of the cached tokens of real requests."""

    predicted: int = 0
    reported: int = 0
    mispredicted: int = 0
    """Each request's error, in either direction."""

    def add(self, predicted: int, reported: int) -> None:
        self.predicted += predicted
        self.reported += reported
        self.mispredicted += abs(predicted - reported)


class ReplicaPool:
    """One upstream's replicas. A request is given one by `choose`, and is sent to it with `assign`."""

    def __init__(self, urls: Sequence[str], settings: PoolSettings) -> None:
        self.replicas: list[Replica] = []
        self.shared_tier = CacheModel()
        self.scale = 1.0
        """Real tokens to an estimated one, lately."""
        self.capped = True
        """Whether `max_in_flight` applies."""
        self.last_finish = -math.inf
        self.predictions = Predictions()
        self.sharing: Sharing | None = None
        """Set where other gateways use these replicas."""
        self._turn = 0
        self._placement = Placement(self)
        self.configure(urls, settings)

    def configure(self, urls: Sequence[str], settings: PoolSettings) -> None:
        """Keeps what is known of the replicas that stay."""
        self.settings = settings
        self._cap = settings.max_in_flight if self.capped else math.inf
        self.shared_tier.describe(settings.shared_tier_tokens or None)
        known = {replica.url: replica for replica in self.replicas}
        self.replicas = [known.get(url) or Replica(url, settings) for url in dict.fromkeys(urls)]
        if self.sharing and (gone := known.keys() - set(urls)):
            self.sharing.forget(gone)
        fewest = min((replica.conversations for replica in known.values()), default=0)
        for replica in self.replicas:
            replica.configure(settings)
            replica.conversations = max(replica.conversations, fewest)

    def has_room(self, now: float) -> bool:
        return any(replica.load < self._cap for replica in self._in_service(self.replicas, now))

    def route(
        self,
        request: Request | None,
        tokens: int,
        now: float,
        home: str | None = None,
        avoid: Collection[str] = (),
    ) -> Assignment:
        """For a request that is sent at once."""
        return self.assign(self.choose(request, now, home, avoid), request, tokens, now, home)

    def choose(
        self, request: Request | None, now: float, home: str | None = None, avoid: Collection[str] = ()
    ) -> Replica:
        """Always gives a replica: one that is full, ejected or to be avoided if there is no other."""
        choices = self._choices(now, avoid)
        routing = self.settings.routing
        if request is not None and routing == "cache-aware" and len(choices) > 1:
            return self._placement.soonest(request, choices, home, now)
        self._turn += 1
        first = self._turn % len(choices)
        in_turn = choices[first:] + choices[:first]
        if routing == "least-loaded":
            return min(
                in_turn, key=lambda r: (r.queued_tokens + r.waiting_tokens, r.load + r.foreign_requests)
            )
        if routing == "cache-aware":
            return min(in_turn, key=lambda r: r.backlog(now))
        return in_turn[0]

    def is_serving(self, replica: Replica, now: float) -> bool:
        """False once it is removed, or ejected while another is not."""
        return replica in self._in_service(self.replicas, now)

    def uncached(self, replica: Replica, request: Request | None, tokens: int, home: str | None) -> int:
        """The prefill work that a request would be for this replica now."""
        spans = replica.cache.stack.match(request.chain, request.tokens) if request else []
        return self._placement.outlook(replica, request, spans, tokens, home)[1]

    def assign(
        self, replica: Replica, request: Request | None, tokens: int, now: float, home: str | None = None
    ) -> Assignment:
        cache = replica.cache
        spans = cache.stack.match(request.chain, request.tokens) if request else []
        held = cache.held(spans, cache.capacity, self.scale)
        expected, work = self._placement.outlook(replica, request, spans, tokens, home)
        if request is None:
            run = cache.stack.use((), (), tokens, self.scale)
        else:
            run = self._remember(cache, request, max(tokens, request.tokens[-1]))
            if replica.unfinished_refill is not None and replica.unfinished_refill in request.chain:
                replica.unfinished_refill = None  # The request does the rest of it.
        assignment = Assignment(replica, spans, held, run, work, now)
        assignment.expected = expected
        return self._begin(self.share(assignment, request), now)

    def assign_part(self, replica: Replica, request: Request, cut: Cut, work: int, now: float) -> Assignment:
        """A step of a request. It ends in `finish` too."""
        spans = replica.cache.stack.match(request.chain, request.tokens)
        held = replica.cache.held(spans, replica.cache.capacity, self.scale)
        run, spans = replica.cache.use_part(request.chain, request.tokens, spans, cut.tokens, self.scale)
        return self._begin(self.share(Assignment(replica, spans, held, run, work, now)), now)

    def share(self, ticket: Assignment, request: Request | None = None) -> Assignment:
        """Marks it to be told to the other gateways, if any, once it is prefilled."""
        if self.sharing:
            ticket.use = self.sharing.begin(ticket.replica.url, ticket.run, request)
        return ticket

    def _begin(self, assignment: Assignment, now: float) -> Assignment:
        replica = assignment.replica
        replica.in_flight += 1
        replica.queue(assignment.work, now)
        replica.note_work()
        replica.reconsider_refills()
        return assignment

    def first_byte(self, ticket: Assignment, now: float) -> None:
        if ticket.prefilled is None:
            self._end_prefill(ticket, now)
            if self.sharing and ticket.use:
                self.sharing.tell(ticket.use)

    def _end_prefill(self, ticket: Assignment, now: float) -> None:
        ticket.prefilled = now
        ticket.run.ready = True
        ticket.replica.queue(-ticket.work, now)

    def finish(self, ticket: Assignment, usage: Usage | None, failed: bool, now: float) -> None:
        replica = ticket.replica
        served = usage is not None or ticket.prefilled is not None
        if served:
            self.first_byte(ticket, now)
        else:
            self._end_prefill(ticket, now)
        replica.in_flight -= 1
        replica.idle_since = self.last_finish = ticket.run.used_at = now
        if failed:
            replica.failed(now)
        elif served:
            replica.answered()
        if usage is not None and usage.input_tokens > 0:
            scale = self.settle(ticket, usage)
            self.scale += 0.1 * (scale - self.scale)
            if usage.read_tokens is not None and ticket.expected is not None:
                self.predictions.add(
                    min(round(ticket.expected * scale), usage.input_tokens), usage.read_tokens
                )
        elif not served:
            self.retract(ticket)

    def settle(self, ticket: Assignment, usage: Usage) -> float:
        """Corrects the replica's model from real usage. Returns real tokens to an estimated one."""
        replica, run = ticket.replica, ticket.run
        cache = replica.cache
        scale = min(max(usage.input_tokens / max(ticket.tokens, 1), 0.1), 10.0)
        tiered = bool(cache.host_tokens or self.settings.shared_tier_tokens)
        cache.learn(ticket.spans, usage.read_tokens, usage.input_tokens, scale, tiered)
        run.scale = scale
        run.end = ticket.tokens + round(usage.output_tokens / scale)
        cache.stack.weigh(run)
        if self.sharing and ticket.use:
            self.sharing.correct(ticket.use, run)
        if ticket.alone and ticket.prefilled is not None and not (usage.read_tokens is None and ticket.spans):
            cold = usage.input_tokens - (usage.read_tokens or 0)
            replica.timed_prefill(cold, ticket.prefilled - ticket.started)
        return scale

    def retract(self, ticket: Assignment) -> None:
        """The replica never got through this prompt, so it holds no more of it than before."""
        ticket.run.held = ticket.held
        ticket.run.ready = False
        ticket.replica.cache.stack.weigh(ticket.run)

    def _in_service(self, replicas: list[Replica], now: float) -> list[Replica]:
        return [replica for replica in replicas if replica.healthy(now)] or replicas

    def _choices(self, now: float, avoid: Collection[str]) -> list[Replica]:
        replicas = self.replicas
        if len(replicas) == 1:
            return replicas
        if avoid:
            replicas = [replica for replica in replicas if replica.url not in avoid] or replicas
        replicas = self._in_service(replicas, now)
        return [replica for replica in replicas if replica.load < self._cap] or replicas

    def _remember(self, cache: CacheModel, request: Request, tokens: int) -> LinkRun:
        if request.protected:
            for model in (self.shared_tier, *(replica.cache for replica in self.replicas)):
                model.stack.forget_from(request.chain, request.opening - 1)
            return cache.stack.use((), (), tokens, self.scale)
        if self.settings.shared_tier_tokens:
            self.shared_tier.stack.use(request.chain, request.tokens, tokens, self.scale)
        return cache.stack.use(request.chain, request.tokens, tokens, self.scale)
