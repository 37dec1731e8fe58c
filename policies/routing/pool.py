"""Sends each request where its first token should come soonest, and learns from how it went."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct, structs
from xxhash import xxh3_64_intdigest

from policies.events import Request, Usage
from policies.routing._steps import Cut
from policies.routing.cache import CacheModel
from policies.routing.replica import Replica
from policies.routing.settings import PoolSettings
from policies.routing.stack import LinkRun, Span

PREFILL_WEIGHT = 6
"""A token prefilled again costs this request its time, delays those behind it and evicts another."""
MOVING_TOKENS = 1_024
"""What a conversation's own replica may be worse by, so that short histories stay put too."""
EVICTED_CREDIT = 0.1
"""The chance that what the model takes for evicted is still there."""
IDLE_SECONDS = 30.0
"""A prefix that has been idle this long is half as likely to be wanted as one just used."""
_RECENT_CONVERSATIONS = 64
_ERROR_TO_CORRECT = 0.05
_CONVERSATIONS_TO_SPREAD = 3


class CacheUse(Struct, frozen=True):
    """A prompt that a replica has prefilled, for the other gateways in front of it."""

    url: str
    chain: Sequence[int]
    """Empty for a prompt that is protected or unread, which only takes up room."""
    tokens: Sequence[int]
    total: int
    """Estimated tokens. A step ends before its last link does."""
    scale: float
    is_correction: bool = False
    """It gives the real size, with the reply, of a prompt that was told before."""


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
        self.use = CacheUse(replica.url, run.chain, run.tokens, run.end, run.scale)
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


class _Openings:
    """Which shared prefixes recent conversations began with."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque()
        self._counts: Counter[int] = Counter()

    def add(self, link: int) -> float:
        """Returns the prefix's share of them, or 0 while there are too few to tell."""
        self._recent.append(link)
        self._counts[link] += 1
        if len(self._recent) > _RECENT_CONVERSATIONS:
            oldest = self._recent.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
        count = self._counts[link]
        return count / len(self._recent) if count >= _CONVERSATIONS_TO_SPREAD else 0.0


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
        self.on_use: Callable[[CacheUse], None] = lambda _: None
        """Other gateways on these replicas need to `hear` each."""
        self._turn = 0
        self._openings = _Openings()
        self.configure(urls, settings)

    def configure(self, urls: Sequence[str], settings: PoolSettings) -> None:
        """Keeps what is known of the replicas that stay."""
        self.settings = settings
        self._cap = settings.max_in_flight if self.capped else math.inf
        self.shared_tier.describe(settings.shared_tier_tokens or None)
        known = {replica.url: replica for replica in self.replicas}
        self.replicas = [known.get(url) or Replica(url, settings) for url in dict.fromkeys(urls)]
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
            return self._soonest(request, choices, home, now)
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

    def known_links(self, request: Request, url: str) -> int:
        """How much of a request is known to have gone to this replica, even if it was evicted since."""
        stacks = (replica.cache.stack for replica in self.replicas if replica.url == url)
        return max(
            (span.links for stack in stacks for span in stack.match(request.chain, request.tokens)), default=0
        )

    def uncached(self, replica: Replica, request: Request | None, tokens: int, home: str | None) -> int:
        """The prefill work that a request would be for this replica now."""
        spans = replica.cache.stack.match(request.chain, request.tokens) if request else []
        return self._outlook(replica, request, spans, tokens, home)[1]

    def assign(
        self, replica: Replica, request: Request | None, tokens: int, now: float, home: str | None = None
    ) -> Assignment:
        cache = replica.cache
        spans = cache.stack.match(request.chain, request.tokens) if request else []
        held = cache.held(spans, cache.capacity, self.scale)
        expected, work = self._outlook(replica, request, spans, tokens, home)
        if request is None:
            run = cache.stack.use((), (), tokens, self.scale)
        else:
            run = self._remember(cache, request, max(tokens, request.tokens[-1]))
        assignment = Assignment(replica, spans, held, run, work, now)
        assignment.expected = expected
        return self._begin(assignment, now)

    def assign_part(self, replica: Replica, request: Request, cut: Cut, work: int, now: float) -> Assignment:
        """A step of a request. It ends in `finish` too."""
        spans = replica.cache.stack.match(request.chain, request.tokens)
        held = replica.cache.held(spans, replica.cache.capacity, self.scale)
        run, spans = replica.cache.use_part(request.chain, request.tokens, spans, cut.tokens, self.scale)
        return self._begin(Assignment(replica, spans, held, run, work, now), now)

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
            self.on_use(ticket.use)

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

    def hear(self, use: CacheUse, now: float) -> None:
        """Without the others' prompts, a gateway cannot tell which of its own they have evicted."""
        replica = next((each for each in self.replicas if each.url == use.url), None)
        if replica is None:
            return
        stack = replica.cache.stack
        if use.is_correction:
            if run := stack.run_ending(use.chain, use.tokens):
                run.end, run.scale = use.total, use.scale
                stack.weigh(run)
            return
        run = stack.use(use.chain, use.tokens, use.total, use.scale)
        run.ready, run.used_at = True, now
        if not use.chain:
            return
        if use.total < use.tokens[-1]:
            run.held = use.total
        elif self.settings.shared_tier_tokens:
            self.shared_tier.stack.use(use.chain, use.tokens, use.tokens[-1], use.scale)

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
        told = ticket.use
        if told.chain and not math.isclose(
            run.end * scale, told.total * told.scale, rel_tol=_ERROR_TO_CORRECT
        ):
            self.on_use(structs.replace(told, total=run.end, scale=scale, is_correction=True))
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

    def _soonest(self, request: Request, choices: list[Replica], home: str | None, now: float) -> Replica:
        matches = [replica.cache.stack.match(request.chain, request.tokens) for replica in choices]
        known = [spans[-1].links if spans else 0 for spans in matches]
        shared = self._in_shared_tier(request)
        saved = [self._saved(replica, spans, shared) for replica, spans in zip(choices, matches, strict=True)]
        own = self._own_replica(request, choices, known, home)
        if own is None:
            self._spread(request, known, saved)
        else:
            saved[own] = max(saved[own], _unseen_history(request, known[own], choices[own].url == home))
            saved[own] += MOVING_TOKENS / PREFILL_WEIGHT

        def cost(index: int) -> tuple[float, int]:
            replica = choices[index]
            cold = max(0.0, request.tokens[-1] - saved[index])
            # What is cached overtakes those who wait in the gateway.
            overtaken = replica.waiting_tokens * (1 - cold / max(1, request.tokens[-1]))
            evicted = self._eviction_cost(replica, cold, now)
            wait = replica.backlog(now) - overtaken
            return wait + PREFILL_WEIGHT * (evicted - saved[index]), replica.conversations

        best = min(range(len(choices)), key=cost)
        choices[best].conversations += best != own
        return choices[best]

    def _own_replica(
        self, request: Request, choices: list[Replica], known: list[int], home: str | None
    ) -> int | None:
        """Where this conversation's history is, if it has one."""
        indexes = range(len(choices))
        if request.protected:
            # Nothing of it is remembered, so its name alone picks the replica.
            name = request.chain[request.opening - 1] % 2**64
            return max(indexes, key=lambda index: xxh3_64_intdigest(choices[index].url.encode(), name))
        for index in indexes:
            if choices[index].url == home:
                return index
        longest = max(indexes, key=known.__getitem__)
        return longest if known[longest] >= request.opening else None

    def _spread(self, request: Request, known: list[int], saved: list[float]) -> None:
        """Lets a new conversation take its prefix to one more replica, if its holders have too many."""
        shared = request.opening - 1
        if not shared:
            return
        share = self._openings.add(request.chain[shared - 1])
        holders = sum(links >= shared for links in known)
        if share * len(known) > holders + 0.5:
            saved[:] = [0.0] * len(saved)

    def _in_shared_tier(self, request: Request) -> int:
        if not self.settings.shared_tier_tokens:
            return 0
        tier = self.shared_tier
        return tier.held(tier.stack.match(request.chain, request.tokens), tier.capacity, self.scale)

    def _saved(self, replica: Replica, spans: list[Span], in_shared_tier: int) -> float:
        """The prefill tokens' worth of time that this replica's caches would save."""
        cache = replica.cache
        local = cache.held(spans, cache.capacity, self.scale)
        in_host_tier = cache.held(spans, cache.host_tokens, self.scale) if cache.host_tokens else 0
        in_tier = max(local, in_host_tier, in_shared_tier)
        evicted = max(0, spans[-1].stop - in_tier) if spans else 0
        return local + (in_tier - local) * (1 - self.settings.tier_cost) + evicted * EVICTED_CREDIT

    def _eviction_cost(self, replica: Replica, new_tokens: float, now: float) -> float:
        """The tokens that others would have to prefill again, had these pushed theirs out of the cache."""
        cache = replica.cache
        if new_tokens <= 0 or self.settings.shared_tier_tokens:
            return 0.0
        # Those who wait for this replica evict the oldest entries first.
        depth = (
            max(cache.capacity, cache.host_tokens) - (replica.waiting_tokens + new_tokens / 2) * self.scale
        )
        victim = cache.stack.run_at(max(0, depth))
        if victim is None:
            return 0.0
        return new_tokens / (1 + max(0.0, now - victim.used_at) / IDLE_SECONDS)

    def _outlook(
        self, replica: Replica, request: Request | None, spans: list[Span], tokens: int, home: str | None
    ) -> tuple[int, int]:
        """The tokens that should be cached, in any tier, and the prefill work that should be left."""
        if request is None:
            return 0, tokens
        cache, shared = replica.cache, self._in_shared_tier(request)
        cached = max(shared, cache.held(spans, max(cache.capacity, cache.host_tokens), self.scale))
        saved = int(self._saved(replica, spans, shared)) if shared or cache.host_tokens else cached
        known = spans[-1].links if spans else 0
        # A conversation that a full picture lacks altogether was probably evicted long ago.
        is_forgotten = known < request.opening and cache.stack.tokens >= max(cache.size, cache.host_tokens)
        unseen = _unseen_history(request, known, replica.url == home and not is_forgotten)
        return max(cached, unseen), max(0, max(tokens, request.tokens[-1]) - max(saved, unseen))

    def _remember(self, cache: CacheModel, request: Request, tokens: int) -> LinkRun:
        if request.protected:
            for model in (self.shared_tier, *(replica.cache for replica in self.replicas)):
                model.stack.forget_from(request.chain, request.opening - 1)
            return cache.stack.use((), (), tokens, self.scale)
        if self.settings.shared_tier_tokens:
            self.shared_tier.stack.use(request.chain, request.tokens, tokens, self.scale)
        return cache.stack.use(request.chain, request.tokens, tokens, self.scale)


def _unseen_history(request: Request, known_links: int, is_home: bool) -> int:
    """Tokens that are probably cached, though their turns went unheard or left no hashes."""
    history = len(request.chain) - 2  # All but the last reply and the new message.
    is_unseen = known_links < history >= request.opening and (request.protected or is_home)
    return request.tokens[history - 1] if is_unseen else 0
