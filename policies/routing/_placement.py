"""Finds the replica where a request's first token should come soonest, counting what it would evict."""

from collections import Counter, deque
from typing import Protocol

from xxhash import xxh3_64_intdigest

from policies.events import Request
from policies.routing.cache import CacheModel
from policies.routing.replica import Replica
from policies.routing.settings import PoolSettings
from policies.routing.stack import Span

PREFILL_WEIGHT = 6
"""A token prefilled again costs this request its time, delays those behind it and evicts another."""
MOVING_TOKENS = 1_024
"""What a conversation's own replica may be worse by, so that short histories stay put too."""
EVICTED_CREDIT = 0.1
"""The chance that what the model takes for evicted is still there."""
IDLE_SECONDS = 30.0
"""A prefix that has been idle this long is half as likely to be wanted as one just used."""
_RECENT_CONVERSATIONS = 64
_CONVERSATIONS_TO_SPREAD = 3


class _Pool(Protocol):
    settings: PoolSettings
    shared_tier: CacheModel
    scale: float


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


class Placement:
    def __init__(self, pool: _Pool) -> None:
        self._pool = pool
        self._openings = _Openings()

    def soonest(self, request: Request, choices: list[Replica], home: str | None, now: float) -> Replica:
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
        if not self._pool.settings.shared_tier_tokens:
            return 0
        tier = self._pool.shared_tier
        return tier.held(tier.stack.match(request.chain, request.tokens), tier.capacity, self._pool.scale)

    def _saved(self, replica: Replica, spans: list[Span], in_shared_tier: int) -> float:
        """The prefill tokens' worth of time that this replica's caches would save."""
        cache = replica.cache
        local = cache.held(spans, cache.capacity, self._pool.scale)
        in_host_tier = cache.held(spans, cache.host_tokens, self._pool.scale) if cache.host_tokens else 0
        in_tier = max(local, in_host_tier, in_shared_tier)
        evicted = max(0, spans[-1].stop - in_tier) if spans else 0
        return local + (in_tier - local) * (1 - self._pool.settings.tier_cost) + evicted * EVICTED_CREDIT

    def _eviction_cost(self, replica: Replica, new_tokens: float, now: float) -> float:
        """The tokens that others would have to prefill again, had these pushed theirs out of the cache."""
        cache = replica.cache
        if new_tokens <= 0 or self._pool.settings.shared_tier_tokens:
            return 0.0
        # Those who wait for this replica evict the oldest entries first.
        depth = (
            max(cache.capacity, cache.host_tokens)
            - (replica.waiting_tokens + new_tokens / 2) * self._pool.scale
        )
        victim = cache.stack.run_at(max(0, depth))
        if victim is None:
            return 0.0
        return new_tokens / (1 + max(0.0, now - victim.used_at) / IDLE_SECONDS)

    def outlook(
        self, replica: Replica, request: Request | None, spans: list[Span], tokens: int, home: str | None
    ) -> tuple[int, int]:
        """The tokens that should be cached, in any tier, and the prefill work that should be left."""
        if request is None:
            return 0, tokens
        cache, shared = replica.cache, self._in_shared_tier(request)
        cached = max(shared, cache.held(spans, max(cache.capacity, cache.host_tokens), self._pool.scale))
        saved = int(self._saved(replica, spans, shared)) if shared or cache.host_tokens else cached
        known = spans[-1].links if spans else 0
        # A conversation that a full picture lacks altogether was probably evicted long ago.
        is_forgotten = known < request.opening and cache.stack.tokens >= max(cache.size, cache.host_tokens)
        unseen = _unseen_history(request, known, replica.url == home and not is_forgotten)
        return max(cached, unseen), max(0, max(tokens, request.tokens[-1]) - max(saved, unseen))


def _unseen_history(request: Request, known_links: int, is_home: bool) -> int:
    """Tokens that are probably cached, though their turns went unheard or left no hashes."""
    history = len(request.chain) - 2  # All but the last reply and the new message.
    is_unseen = known_links < history >= request.opening and (request.protected or is_home)
    return request.tokens[history - 1] if is_unseen else 0
