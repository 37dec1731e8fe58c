"""Who last sent each span of each recent prompt, and which cache entries lie along it."""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct

from policies.cache._markers._odds import Bet

MOST_LINKS = 4_000_000
"""At 8 bytes each."""
_LINKS_A_TRACK = 200
"""What the rest of a track counts as."""
_LOW_BITS = (1 << 63) - 1

Entries = dict[int, tuple[float, bool]]
"""By length in links: when an entry expires, and whether it is on the long tier."""


class Track(Struct, eq=False, gc=False):
    """A request, which stands for its links from `start` on. A later request has taken those before."""

    chain: Sequence[int]
    at: float
    until: float
    """When it is forgotten."""
    turns: int
    ours: Entries
    theirs: Entries
    """What would be cached if every request had gone with its client's markers."""
    branches: list[int]
    bets: list[Bet] = []
    start: int = 0
    is_followed: bool = False
    is_shortened: bool = False
    """Its client asked for the long tier, and it went on the short one."""
    tokens: int = 0
    """Those that it stored, or would have on the long tier."""


Path = list[tuple[Track, int, int]]
"""The tracks that a prompt runs along, each with the links at which it joins and leaves."""


def compact(chain: Sequence[int]) -> Sequence[int]:
    is_compact = isinstance(chain, array | memoryview)
    return chain if is_compact else array("q", [link & _LOW_BITS for link in chain])


class History:
    """A prefix tree in which each request takes over its whole path, so that paths stay short."""

    def __init__(self) -> None:
        self._by_first_link: dict[int, Track] = {}
        self._by_age: OrderedDict[Track, None] = OrderedDict()
        self._links = 0

    def path(self, chain: Sequence[int]) -> Path:
        path: Path = []
        start = 0
        while start < len(chain) and (track := self._by_first_link.get(chain[start])):
            end = _common(track.chain, chain, start)
            if track.start != start or end == start:
                break
            path.append((track, start, end))
            start = end
        return path

    def add(self, track: Track, path: Path) -> None:
        for older, _, end in path:
            if end == len(older.chain):
                self._forget(older)
                continue
            del self._by_first_link[older.chain[older.start]]
            older.start = end
            self._index(older)
        self._by_age[track] = None
        self._links += len(track.chain) + _LINKS_A_TRACK
        self._index(track)
        while (oldest := next(iter(self._by_age))) is not track and (
            oldest.until < track.at or self._links > MOST_LINKS
        ):
            for bet in oldest.bets:
                bet.is_void = True  # Its reader would go unseen.
            self._forget(oldest)

    def _index(self, track: Track) -> None:
        # What hung from a forgotten track is out of reach, and gives way when its links are sent again.
        if stranded := self._by_first_link.get(track.chain[track.start]):
            self._forget(stranded)
        self._by_first_link[track.chain[track.start]] = track

    def _forget(self, track: Track) -> None:
        del self._by_first_link[track.chain[track.start]], self._by_age[track]
        self._links -= len(track.chain) + _LINKS_A_TRACK
        track.chain = ()


def _common(one: Sequence[int], other: Sequence[int], start: int) -> int:
    end = min(len(one), len(other))
    if one[end - 1] == other[end - 1]:
        return end
    return bisect_left(range(end), True, start, key=lambda index: one[index] != other[index])


def alive(path: Path, now: float, *, ours: bool, anywhere: bool) -> Entries:
    """The entries that a prompt could read. If the provider stores `anywhere`, a longer one serves too."""
    found: Entries = {}
    for track, start, end in path:
        for links, entry in (track.ours if ours else track.theirs).items():
            if entry[0] <= now or links <= start:
                continue
            if links < end:
                found[links] = entry
            elif anywhere or links == end:
                found[end] = max(entry, found.get(end, entry))
    return found
