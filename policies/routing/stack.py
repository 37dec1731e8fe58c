"""Prefixes in order of last use, and how many tokens lie above each.

An LRU cache of any size holds exactly the top of this stack, so one stack answers for a replica's own
cache, its host tier and every guess at their sizes.

A request takes over the links it shares with earlier ones and becomes one run; what it did not share of
them stays where it was. Only a run's first link is indexed, so no work is done link by link.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

MAX_USES = 32_768
MAX_LINKS = 200_000
_GROUP = 128


class LinkRun:
    """Consecutive links that were last used together."""

    __slots__ = (
        "__weakref__",
        "chain",
        "end",
        "held",
        "ready",
        "scale",
        "stamp",
        "start",
        "tokens",
        "used_at",
    )

    def __init__(self, stamp: int, chain: Sequence[int], tokens: Sequence[int], end: int, scale: float):
        self.stamp = stamp
        self.chain = chain
        self.tokens = tokens
        self.start = 0
        self.end = end
        """With `start`: its place in the prompt, in estimated tokens. It may go on past the last link."""
        self.scale = scale
        """Real tokens to an estimated one."""
        self.held = math.inf
        """How far into the prompt the engine got, where that is short of the end."""
        self.ready = False
        """Its prefill has finished."""
        self.used_at = math.inf
        """When its request ended. Infinite until then."""

    def links_shared(self, chain: Sequence[int], first: int) -> int:
        own = self.chain
        most = min(len(own), len(chain) - first)
        if own[most - 1] == chain[first + most - 1]:
            return most
        return bisect_left(range(most), True, key=lambda link: own[link] != chain[first + link])


class Span(NamedTuple):
    """The tokens `start` to `stop` of a prompt, found under `depth` real tokens."""

    start: int
    stop: int
    depth: int
    links: int
    """Links of the prompt through this span."""
    stamp: int
    sure: bool
    """The engine had it in full, so a miss says something about the cache."""


class _Sizes:
    """A size for each stamp, and the sum of those after one."""

    def __init__(self) -> None:
        self.total = 0
        self._first = 0
        self._sizes: list[int] = []
        self._groups: list[int] = []

    def __getitem__(self, stamp: int) -> int:
        return self._sizes[stamp - self._first]

    def __setitem__(self, stamp: int, size: int) -> None:
        index = stamp - self._first
        change = size - self._sizes[index]
        self._sizes[index] = size
        self._groups[index // _GROUP] += change
        self.total += change

    def next_stamp(self) -> int:
        if len(self._sizes) % _GROUP == 0:
            self._groups.append(0)
        self._sizes.append(0)
        return self._first + len(self._sizes) - 1

    def after(self, stamp: int) -> int:
        index = stamp - self._first
        group = index // _GROUP + 1
        return sum(self._sizes[index + 1 : group * _GROUP]) + sum(self._groups[group:])

    def stamp_at(self, depth: float) -> int | None:
        """The stamp that covers this depth, counted from the newest."""
        for group in reversed(range(len(self._groups))):
            if depth >= self._groups[group]:
                depth -= self._groups[group]
                continue
            for index in reversed(range(group * _GROUP, min(len(self._sizes), (group + 1) * _GROUP))):
                depth -= self._sizes[index]
                if depth < 0:
                    return self._first + index
        return None

    def forget_before(self, stamp: int) -> None:
        if groups := (stamp - self._first) // _GROUP:
            del self._groups[:groups], self._sizes[: groups * _GROUP]
            self._first += groups * _GROUP


class PrefixStack:
    def __init__(self, horizon: float, max_uses: float = MAX_USES, max_links: float = MAX_LINKS) -> None:
        self.horizon = horizon
        """Tokens below which the stack is forgotten."""
        self.slot_tokens = 0
        """Set for an engine that keeps one prompt a slot: each then takes at least this much."""
        self.links = 0
        self._max_uses = max_uses
        self._max_links = max_links
        self._heads: dict[int, LinkRun] = {}
        self._runs: OrderedDict[int, LinkRun] = OrderedDict()
        self._sizes = _Sizes()

    @property
    def tokens(self) -> int:
        return self._sizes.total

    def match(self, chain: Sequence[int], tokens: Sequence[int]) -> list[Span]:
        """The known start of a prompt. Each span lies deeper than the one before it."""
        spans = []
        links = start = 0
        while links < len(chain) and (run := self._heads.get(chain[links])):
            links += run.links_shared(chain, links)
            stop = tokens[links - 1]
            held = int(max(start, min(stop, run.held)))
            sure = run.ready and self._sizes[run.stamp] > 0
            spans.append(Span(start, held, self._sizes.after(run.stamp), links, run.stamp, sure))
            if held < stop:
                break
            start = stop
        return spans

    def run_at(self, depth: float) -> LinkRun | None:
        """What lies under this many tokens. None beyond the bottom."""
        stamp = self._sizes.stamp_at(depth)
        return None if stamp is None else self._runs[stamp]

    def use(self, chain: Sequence[int], tokens: Sequence[int], total: int, scale: float = 1.0) -> LinkRun:
        """Puts a prompt of `total` tokens on top. With no chain, it only takes up room."""
        self._take_over(chain)
        run = LinkRun(self._sizes.next_stamp(), chain, tokens, total, scale)
        self._runs[run.stamp] = run
        if chain:
            self._heads[chain[0]] = run
            self.links += len(chain)
        self.weigh(run)
        self._trim(run.stamp)
        return run

    def weigh(self, run: LinkRun) -> None:
        """Call this after changing a run's extent or scale."""
        if run.stamp in self._runs:
            extent = max(0, min(run.end, run.held) - run.start)
            self._sizes[run.stamp] = max(self.slot_tokens, round(extent * run.scale)) if extent else 0

    def use_slots(self, slot_tokens: int) -> None:
        if slot_tokens != self.slot_tokens:
            self.slot_tokens = slot_tokens
            for run in self._runs.values():
                self.weigh(run)

    def forget_from(self, chain: Sequence[int], first: int) -> None:
        """Drops the hashes of a prompt from link `first` on. The room they take stays taken."""
        links = 0
        while links < len(chain) and (run := self._heads.get(chain[links])):
            kept = max(0, first - links)
            links += run.links_shared(chain, links)
            if links > first:
                if not kept:
                    del self._heads[run.chain[0]]
                self.links -= len(run.chain) - kept
                run.chain, run.tokens = run.chain[:kept], run.tokens[:kept]

    def clear(self) -> None:
        for run in list(self._runs.values()):
            self._drop(run)

    def _take_over(self, chain: Sequence[int]) -> None:
        links = 0
        while links < len(chain) and (run := self._heads.get(chain[links])):
            shared = run.links_shared(chain, links)
            links += shared
            if shared == len(run.chain):
                self._drop(run)
            else:
                self._behead(run, shared)

    def _behead(self, run: LinkRun, links: int) -> None:
        del self._heads[run.chain[0]]
        self.links -= links
        run.start = run.tokens[links - 1]
        run.chain, run.tokens = run.chain[links:], run.tokens[links:]
        self._heads[run.chain[0]] = run
        if not self.slot_tokens:
            self.weigh(run)
        elif 2 * run.start >= run.end:
            # A prompt that shares most of a slot's contents is given that slot.
            self._sizes[run.stamp] = 0

    def _drop(self, run: LinkRun) -> None:
        del self._runs[run.stamp]
        self._sizes[run.stamp] = 0
        if run.chain:
            del self._heads[run.chain[0]]
            self.links -= len(run.chain)

    def _trim(self, newest: int) -> None:
        while (oldest := next(iter(self._runs.values()))).stamp != newest and (
            self._sizes.total - self._sizes[oldest.stamp] >= self.horizon
            or self.links > self._max_links
            or newest - oldest.stamp >= self._max_uses
        ):
            self._drop(oldest)
        self._sizes.forget_before(oldest.stamp)
