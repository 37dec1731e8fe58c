"""What is known about one prefix, and every way in which that changes."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct

from policies.events import Lane, PrefixKey, Prompt

NEVER = -math.inf
FREQUENCY_SECONDS = 300.0


class Held(Struct, gc=False):
    """A held prompt: one kept in memory to be sent again. Its first `depth` links are worth warming."""

    prompt: Prompt
    chain: Sequence[int]
    tokens: Sequence[int]
    depth: int
    scale: float
    """Real tokens for each estimated one."""
    since: float
    source: PrefixKey
    """The opening link and the speaker of the request that it was taken from."""
    opening: int
    hold: float | None
    """That request's `x-warmgate-hold` hint, in seconds."""
    size: int = 0
    trimmed: bool = False
    """The prompt has been cut to `depth`."""

    def tokens_through(self, depth: int) -> int:
        return round(self.tokens[depth - 1] * self.scale) if depth else 0

    def discard_tail(self) -> None:
        """Frees all that lies beyond `depth`."""
        self.prompt = self.prompt.cut(self.depth)
        self.chain, self.tokens = self.chain[: self.depth], self.tokens[: self.depth]


class Prefix(Struct, eq=False, gc=False):
    """A conversation, or a shared prefix: the start that several conversations have in common.

    Anyone may read its fields, but only its methods change them. Times are those at which a request
    started, since that is when a provider's TTL starts again. Its life cycle is:

    1. Tracked. The index makes a conversation at its first request, and a shared prefix where two
       conversations part (`branch_at`).
    2. Requested. `request_started` is followed by `count` if the request is answered, and otherwise by
       `request_failed`. Meanwhile a conversation's newest prompt is `flying`.
    3. Idle. On a provider its wait for the next request is counted (`begin_wait`). If it may be worth
       a warm its prompt is held (`hold_prompt`); if not, `note` says why (`release_prompt`).
    4. Warmed, any number of times. A refresh goes from `refresh_planned` and `renewal_planned` to
       `renewed` or `renewal_withdrawn`; a refill ends in `refilled`. A warm that may prove useful is
       `unpaid` until a request profits from it or it is written off (`settle_warms`).
    5. Requested again (2), handed over to another gateway, or forgotten, which is final.
    """

    key: PrefixKey
    lane: Lane
    depth: int
    """Links from the start of the prompt to the one in its key."""
    edge: tuple[int, ...] = ()
    """Its links since the branch point before it, through `depth`."""
    requests: int = 0
    cold_writes: int = 0
    frequency: float = 0.0
    """Recent requests, as of `real`."""
    tokens: int = 0
    asked: float = NEVER
    """The last real request, answered or still in flight."""
    real: float = NEVER
    """The last real request that was answered."""
    warmed: float = NEVER
    """The last warm that reached the cache."""
    fresh: float = NEVER
    """The last use of any kind that is known to have reached the cache."""
    used: float = NEVER
    """As `fresh`, but counting what is in flight."""
    called_off: float = NEVER
    """Nothing is held of a request that started by then, such as one in flight when its session ended."""
    refreshes: int = 0
    """Sent since `asked`."""
    unpaid: int = 0
    """Warms that no real request has profited from yet."""
    warmed_by: PrefixKey | None = None
    """The prefix whose refresh last renewed this one."""
    refill_read: int = 0
    """Tokens that its last refill found already cached."""
    group: int = -1
    """The kind of wait that the return model counts it under, or -1 while it is not counted."""
    streak: int = 0
    """Requests in a row that came within the TTL. If the last did not, minus the whole TTLs that it took."""
    length: int = 0
    """Links that the upstream stored of its last request."""
    fork: int = 0
    """Links that its last two requests had in common."""
    sketch: tuple[int, ...] = ()
    """A few links of its last request, which stand in for the chain while no prompt is held."""
    held: Held | None = None
    flying: Held | None = None
    """Its newest request, until that is answered."""
    timer: float | None = None
    """When it next comes up to be considered for a refresh."""
    note: str = ""
    """For an operator: why no prompt is held, or why its refresh is waiting."""
    gone: bool = False
    """The index has forgotten it, though a request in flight may still point to it."""
    origin: int = 0
    """A conversation's opening link. Its key has a later one if it had to be told from another."""
    root: int = 0
    """A conversation's first link."""
    awaits_tool: bool = False
    """Its last reply asked for a tool, so more is coming."""
    has_reported: bool = False
    """It is a subagent whose last reply was its answer."""
    detour: tuple[int, int] | None = None
    """The length and last link of a request that forked from it, and did not replace it."""
    long_links: int = 0
    """Leading links of its last request that are stored on the long tier."""
    unwritten_for: int | None = None
    """Where only a warm can write it: how many requests in a row have missed it."""

    @property
    def shared(self) -> bool:
        return self.key[1] is None

    @property
    def may_be_over(self) -> bool:
        """It is idle, nobody has yet found it over, and it is not waiting for a tool."""
        return self.called_off < self.real == self.asked and not self.awaits_tool

    def continues_detour(self, chain: Sequence[int]) -> bool:
        links, link = self.detour or (len(chain), 0)
        return links < len(chain) and chain[links - 1] == link

    def lasting_links(self, at: float) -> int:
        """Those that the long tier still holds at this time, with no warm."""
        return self.long_links if at - self.real < (self.lane.terms.long_ttl or 0) else 0

    def frequency_at(self, now: float) -> float:
        if now <= self.real:
            return self.frequency
        return self.frequency * math.exp((self.real - now) / FREQUENCY_SECONDS)

    def links_in_common(self, chain: Sequence[int]) -> int:
        """With a conversation's last request: exact while that is held, and a lower bound otherwise."""
        if self.held is not None:
            return common_links(self.held.chain, chain, self.length)
        for depth, link in zip(_sketch_depths(self.length), self.sketch, strict=False):
            if depth <= len(chain) and chain[depth - 1] == link:
                return depth
        return min(self.depth, self.length)

    # Its place in the index.

    def branch_at(self, links: int) -> "Prefix":
        """A new shared prefix of the first links of this one's edge. It was used whenever this one was."""
        depth = self.depth - len(self.edge) + links
        return Prefix(
            (self.edge[links - 1], None),
            self.lane,
            depth,
            requests=self.requests,
            cold_writes=self.cold_writes,
            frequency=self.frequency,
            asked=self.asked,
            real=self.real,
            warmed=self.warmed,
            fresh=self.fresh,
            used=self.used,
            long_links=min(self.long_links, depth),
        )

    def attach(self, edge: tuple[int, ...]) -> None:
        self.edge = edge

    def rename(self, link: int, depth: int) -> None:
        self.key, self.depth = (link, self.key[1]), depth

    def change_lane(self, lane: Lane) -> None:
        self.lane = lane

    def forgotten(self) -> None:
        self.gone, self.flying = True, None

    # Real requests. These compare rather than call max(), which costs several times as much.

    def request_started(self, at: float) -> None:
        if at >= self.asked:
            self.asked = at
        if at >= self.used:
            self.used = at

    def protected_request_started(self, at: float) -> None:
        """It renews the cache entry like any other request, but nothing is learned from it."""
        self.used = at

    def begin_turn(self) -> None:
        """A conversation's new request replaces the one that was being refreshed."""
        self.refreshes, self.flying, self.detour = 0, None, None

    def note_detour(self, chain: Sequence[int]) -> None:
        self.detour = len(chain), chain[-1]

    def replied(self, stop: str, is_subagent: bool) -> None:
        self.awaits_tool, self.has_reported = stop == "tool_use", is_subagent and stop == "end_turn"

    def hold_in_flight(self, held: Held) -> None:
        self.flying = held

    def release_in_flight(self) -> None:
        self.flying = None

    def resume_turn(self, refreshes: int) -> None:
        """Undoes `begin_turn` for a request that failed, so that break-even still counts these."""
        self.refreshes += refreshes

    def request_failed(self, at: float) -> None:
        """Undoes `request_started`, unless something has used the prefix since."""
        if self.asked == at:
            self.asked = self.real
        if self.used == at:
            self.used = max(self.fresh, self.asked)

    def count(self, at: float, missed: bool) -> None:
        """Counts an answered request that started `at`."""
        self.cold_writes += missed or not self.requests
        self.frequency = self.frequency_at(at) + 1
        if (ttl := self.lane.terms.ttl) is not None and self.requests:
            if at - self.real > ttl:
                self.streak = -int((at - self.real) / ttl)
            else:
                self.streak = self.streak + 1 if self.streak > 0 else 1
        self.requests += 1
        if at > self.real:
            self.real = at
        if at > self.asked:
            self.asked = at
        if at > self.fresh:
            self.fresh = at
        if at > self.used:
            self.used = at

    def stored(self, links: int, tokens: int, long_links: int = 0) -> None:
        """What the upstream cached of its newest answered request, which ends the wait before it."""
        self.length, self.tokens, self.group = links, tokens, -1
        self.long_links = long_links if long_links < links else links
        if self.key[1] is None:  # A conversation's count began again at `begin_turn`.
            self.refreshes = 0

    def sought(self, missed: bool) -> None:
        self.unwritten_for = (self.unwritten_for or 0) + 1 if missed else 0

    def parted_at(self, links: int) -> None:
        self.fork = links

    def begin_wait(self, group: int) -> None:
        self.group = group

    def end_wait(self) -> None:
        self.group = -1

    # Its held prompt.

    def hold_prompt(self, held: Held) -> None:
        self.held, self.sketch, self.note = held, (), ""

    def release_prompt(self, why: str, newer: Sequence[int] | None) -> None:
        """A conversation keeps a sketch of its last chain: `newer`, or else the one that was held."""
        if not self.shared:
            if newer is not None:
                self.remember(newer)
            elif self.held is not None:
                self.remember(self.held.chain)
        self.held, self.note = None, why

    def remember(self, chain: Sequence[int]) -> None:
        self.sketch = tuple([chain[depth - 1] for depth in _sketch_depths(self.length)])

    def call_off(self) -> None:
        """No request that has started so far may have its prompt held when it ends."""
        self.called_off = self.asked

    def annotate(self, note: str) -> None:
        self.note = note

    def set_timer(self, at: float | None) -> None:
        self.timer = at

    # Warms.

    def refresh_planned(self) -> None:
        self.refreshes += 1

    def refresh_withdrawn(self) -> None:
        self.refreshes = max(0, self.refreshes - 1)

    def count_borrowed_refreshes(self, period: float) -> None:
        """The refreshes of conversations that pass through a shared prefix count as its own."""
        self.refreshes = max(self.refreshes, round((self.used - self.asked) / period))

    def renewal_planned(self, at: float) -> None:
        """A refresh is about to renew it: its own, or that of a longer prefix."""
        self.used, self.note = at, ""

    def renewal_withdrawn(self) -> None:
        self.used = max(self.fresh, self.asked)

    def renewed(self, at: float, by: PrefixKey) -> None:
        self.warmed, self.warmed_by = max(self.warmed, at), by
        self.fresh, self.used = max(self.fresh, at), max(self.used, at)

    def refilled(self, at: float, *, first_step: bool) -> None:
        self.used = self.fresh = max(self.used, at)
        self.refreshes += first_step

    def refill_wrote(self, at: float, already_cached: int) -> None:
        self.refill_read, self.warmed = already_cached, at
        self.add_unpaid_warm()

    def add_unpaid_warm(self) -> None:
        self.unpaid += 1

    def settle_warms(self, count: int) -> int:
        """Closes the account of this many unpaid warms, useful or wasted, and returns the number."""
        self.unpaid -= count
        return count

    # Other gateways.

    def used_elsewhere(self, at: float) -> None:
        """Another gateway renewed a shared prefix, so our warms no longer get credit for it."""
        self.fresh, self.used, self.warmed = max(self.fresh, at), max(self.used, at), NEVER

    def handed_over(self, at: float) -> None:
        """Another gateway served a conversation's next turn, and only it knows what is cached now."""
        self.count(at, False)
        self.fresh = self.warmed = NEVER


def _sketch_depths(length: int) -> Sequence[int]:
    """Deepest first, and closest together near the end, where a conversation most often changes."""
    if length <= 6:
        return range(length, 1, -1)
    return length, length - 1, length - 2 - length // 16, length * 3 // 4 - 1, length // 2, length // 4


def common_links(one: Sequence[int], other: Sequence[int], limit: int) -> int:
    """Running hashes that match at a link match at all before it, so bisection finds the first change."""
    limit = min(limit, len(one), len(other))
    if not limit or one[limit - 1] == other[limit - 1]:
        return limit
    if limit == 1 or one[limit - 2] == other[limit - 2]:  # The same prompt with another question.
        return limit - 1
    return bisect_left(range(limit), True, key=lambda at: one[at] != other[at])
