"""Finds the earlier request that each request continues, even where its opening has changed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from msgspec import Struct, field

from policies._prefix import common_links
from policies.cache._causes import Kinship, Miss, Outline, Sighting, classify
from policies.cache._differences import compare
from policies.events import Usage

BYTES_A_LINK = 100
MOST_LINKS = 300_000
_LINKS_A_THREAD = 40
"""What a thread's own records weigh."""
_RECENT_LINKS = 24
_RECENT_MESSAGES = 6
_OPENING_LINKS = 16
_SAMPLED_LINKS = 2
_KEYS_A_LINK = 3
_NEARLY_ALL = 0.99

Outliner = Callable[[Outline | None, int], Outline | None]
"""Makes a request's outline, given that of an earlier one and the links that the two have in common."""


class _Shelf(Struct, eq=False):
    threads: "OrderedDict[_Thread, int]" = field(default_factory=OrderedDict)
    """The weight of each, in links. The least recently continued comes first."""
    links: int = 0


class _Thread(Struct, eq=False):
    """A run of requests of which each began with the whole of the last. Only the newest is kept."""

    last: Sighting
    keys: list[Hashable]
    is_continuing: bool = False
    is_a_variant: bool = False
    """It stands for any number of requests that differ only in their last message."""
    change: str = ""
    """Where its newest request differed from the one before."""
    shelf: _Shelf | None = None


class Trail(Struct, eq=False):
    """A request in flight, and what it was found to continue."""

    request: Sighting
    kinship: Kinship | None
    thread: _Thread
    before: Sighting | None
    """What it replaced as the newest of its thread."""
    displaced: list[tuple[Hashable, _Thread]]


class Lineage:
    """Holds hashes and counts of recent requests, and forgets the least recently continued first.

    Long chains are indexed at every `stride`th link, so a branch is matched to within that many.
    """

    def __init__(self, most_links: int = MOST_LINKS, stride: int = 16) -> None:
        self._most_links = most_links
        self._stride = stride
        # Kept apart, so that a flood of one-offs cannot push out the conversations that are pausing.
        self._conversations, self._others = _Shelf(), _Shelf()
        self._index: dict[Hashable, _Thread] = {}

    def sent(self, request: Sighting, outliner: Outliner | None = None) -> Trail:
        """Call it in order of `at`. `answered` or `failed` follows."""
        thread, kinship = self._nearest(request, outliner)
        common = kinship.common if kinship else 0
        change = kinship.where if kinship else ""
        if kinship and thread and change == thread.change and change.endswith(" changed"):
            kinship.where = change.removesuffix("changed") + "changes on every request"
        before = None
        if thread and _takes_over(request, thread, common):
            before, thread.last = thread.last, request
            grew = len(request.chain) > len(before.chain)
            request.inherited = before.markers[-1] if grew and before.markers else before.inherited
            if grew:
                thread.is_continuing, thread.is_a_variant = True, False
        else:
            if thread and kinship and kinship.change and len(request.chain) > request.opening:
                self._shelve(thread, self._others)  # Its conversation has gone on without it.
            thread = _branch(request, thread, kinship)
        thread.change = change
        self._shelve(thread, self._conversations if thread.is_continuing else self._others)
        trail = Trail(request, kinship, thread, before, [])
        index = self._index
        for key in self._keys(request, common, is_new=before is None):
            if (other := index.get(key)) is not thread:
                index[key] = thread
                thread.keys.append(key)
                if other:
                    trail.displaced.append((key, other))
        if len(thread.keys) > len(request.chain) + 2 * _LINKS_A_THREAD:
            self._prune(thread)
        while self._conversations.links + self._others.links > self._most_links:
            fuller = max(self._others, self._conversations, key=lambda shelf: shelf.links)
            self._forget(next(iter(fuller.threads)))
        return trail

    def answered(self, trail: Trail, usage: Usage) -> Miss:
        trail.request.usage = usage
        return classify(trail.request, usage, trail.kinship)

    def failed(self, trail: Trail) -> None:
        """It wrote nothing, so a retry is compared with what this request was compared with."""
        thread = trail.thread
        if thread.last is not trail.request or thread.shelf is None:
            return
        if trail.before:
            thread.last = trail.before
            self._shelve(thread, thread.shelf)
            return
        self._forget(thread)
        for key, other in trail.displaced:
            if other.shelf and key not in self._index:
                self._index[key] = other
                other.keys.append(key)

    def renewed(self, chain: Sequence[int], at: float) -> None:
        """A warm read this chain. One that read only a shared opening renews no conversation."""
        thread = self._along(chain)
        if thread and common_links(thread.last.chain, chain, len(chain)) >= thread.last.opening:
            thread.last.renewed_at = max(thread.last.renewed_at, at)

    def _nearest(self, request: Sighting, outliner: Outliner | None) -> tuple[_Thread | None, Kinship | None]:
        exact = self._along(request.chain, request.opening)
        common = common_links(exact.last.chain, request.chain, len(request.chain)) if exact else 0
        if outliner:
            request.outline = outliner(exact.last.outline if exact else None, common)
        if exact and exact.is_a_variant and common == len(exact.last.chain) - 1:
            return exact, Kinship(exact.last, common, request.share_through(common))
        best = compare(exact.last, request, common, was_continuing=exact.is_continuing) if exact else None
        if best and not best.change and common >= max(request.opening, len(request.chain) - 2):
            return exact, best
        extends = exact is not None and common == len(exact.last.chain)
        nearest = exact if best else None
        tried = {exact}
        for thread in map(self._index.get, self._likenesses(request)):
            if thread is None or thread in tried:
                continue
            tried.add(thread)
            if extends and exact and not self._came_between(exact.last, thread.last, request):
                continue
            common = common_links(thread.last.chain, request.chain, len(request.chain))
            kinship = compare(thread.last, request, common, was_continuing=thread.is_continuing)
            if kinship and (best is None or _rank(request, kinship) > _rank(request, best)):
                nearest, best = thread, kinship
                if _rank(request, best)[0] >= _NEARLY_ALL:
                    break
        return nearest, best

    @staticmethod
    def _came_between(first: Sighting, turn: Sighting, request: Sighting) -> bool:
        """Whether `turn` is a turn of the conversation that went under another model, say."""
        if not (turn.outline and request.outline) or turn.at < first.at:
            return False
        length = len(turn.chain) - turn.outline.head + request.outline.head
        return length < len(request.chain) and turn.outline.digests[-1] == request.outline.digests[length - 1]

    def _along(self, chain: Sequence[int], opening: int = 0) -> _Thread | None:
        """The thread that shares the most of this chain."""
        find = self._index.get
        if thread := next(filter(None, map(find, reversed(chain[-_RECENT_LINKS:]))), None):
            return thread
        recent = max(0, len(chain) - _RECENT_LINKS)
        early = {*range(0, recent, self._stride), *range(min(recent, opening, _OPENING_LINKS))}
        return next(filter(None, map(find, map(chain.__getitem__, sorted(early, reverse=True)))), None)

    def _keys(self, request: Sighting, common: int, *, is_new: bool) -> list[Hashable]:
        chain, outline, stride = request.chain, request.outline, self._stride
        return [
            *chain[: min(request.opening, _OPENING_LINKS)],
            *chain[common - common % stride :: stride],
            *chain[-2:],
            chain[common - 1],
            *_names(request),
            *([(request.tenant, *outline.digests[-2:])] if outline and len(chain) > request.opening else ()),
            *(_sampled(request) if is_new else ()),
        ]

    @staticmethod
    def _likenesses(request: Sighting) -> Iterator[Hashable]:
        yield from _names(request)
        if request.outline:
            recent = request.outline.digests[
                max(request.outline.head, len(request.chain) - _RECENT_MESSAGES) :
            ]
            yield from ((request.tenant, *pair) for pair in pairwise(recent))
        yield from _sampled(request)

    @staticmethod
    def _shelve(thread: _Thread, shelf: _Shelf | None) -> None:
        if thread.shelf:
            thread.shelf.links -= thread.shelf.threads.pop(thread)
        thread.shelf = shelf
        if shelf:
            shelf.threads[thread] = weight = len(thread.last.chain) + _LINKS_A_THREAD
            shelf.links += weight

    def _prune(self, thread: _Thread) -> None:
        """Drops the keys of its earlier requests, but for the links that it still has."""
        kept = {*self._keys(thread.last, 0, is_new=True), *thread.last.chain}
        for key in thread.keys:
            if key not in kept and self._index.get(key) is thread:
                del self._index[key]
        thread.keys = [key for key in dict.fromkeys(thread.keys) if self._index.get(key) is thread]

    def _forget(self, thread: _Thread) -> None:
        self._shelve(thread, None)
        for key in thread.keys:
            if self._index.get(key) is thread:
                del self._index[key]


def _takes_over(request: Sighting, thread: _Thread, common: int) -> bool:
    length = len(thread.last.chain)
    return common == length or (thread.is_a_variant and common + 1 == length == len(request.chain))


def _branch(request: Sighting, parent: _Thread | None, kinship: Kinship | None) -> _Thread:
    if parent is None or kinship is None:
        return _Thread(request, [])
    length, earlier_length = len(request.chain), len(parent.last.chain)
    parts_at_the_end = request.opening <= kinship.common >= earlier_length - 1
    goes_on = parts_at_the_end and request.opening < kinship.common and length > earlier_length
    changed = kinship.change is not None and length > request.opening
    request.inherited = parent.last.inherited if parent.last.inherited <= kinship.common else 0
    return _Thread(request, [], goes_on or changed, parts_at_the_end and length == earlier_length)


def _names(request: Sighting) -> Iterator[Hashable]:
    """What names a conversation, whatever else changes."""
    if request.session:
        yield request.tenant, request.session
    if (outline := request.outline) and outline.head < request.opening:
        yield request.tenant, outline.digests[request.opening - 1]


def _sampled(request: Sighting) -> list[Hashable]:
    """Keys that a request with mostly the same opening is likely to have too."""
    if not (outline := request.outline):
        return []
    pieces = {**outline.samples, 0: outline.tools} if outline.tools else outline.samples
    longest = sorted(pieces, key=partial(_size_of, request), reverse=True)[:_SAMPLED_LINKS]
    return [(request.tenant, piece) for index in longest for piece in sorted(pieces[index])[:_KEYS_A_LINK]]


def _size_of(request: Sighting, index: int) -> int:
    return request.tokens[index] - (request.tokens[index - 1] if index else 0)


def _rank(request: Sighting, kinship: Kinship) -> tuple[float, bool, float]:
    share = request.share_through(kinship.common) if kinship.share is None else kinship.share
    return share, kinship.change is None, kinship.earlier.at
