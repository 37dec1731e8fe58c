"""Learns how often each kind of span is sent again within its lifetime, whether or not it was written."""

from msgspec import Struct

Kind = tuple[int, ...]
"""From coarse to fine: each start of it is a wider kind, which stands in while there is little evidence.

The widest, of two parts, is its family.
"""

FIRST_CHANCE = 0.6
"""Well above any break-even, so that a span is written until its kind is seen to be wasted."""
WEIGHT = 4.0
"""How many spans it takes to move a kind's chance halfway from that of the wider kind."""
MEMORY = 100
"""About how many of its family's latest spans a kind's chance rests on.

A rare kind's evidence goes stale as fast as a common one's, but it always keeps `WEIGHT` spans' worth.
"""


class Bet(Struct, gc=False):
    """A span that could have been written, until its lifetime has passed."""

    kind: Kind
    end: int
    """In links."""
    first_token: int
    last_token: int
    reused: float = 0.0
    is_void: bool = False

    def met(self, links: int, tokens: int, anywhere: bool) -> None:
        """A later request shares this much of its prompt."""
        if links >= self.end:
            self.reused = 1.0
        elif anywhere and tokens > self.first_token:
            share = (tokens - self.first_token) / (self.last_token - self.first_token)
            self.reused = max(self.reused, min(1.0, share))


class _Tally(Struct, gc=False):
    spans: float = 0.0
    tokens: float = 0.0
    """In the average span."""
    reused: float = 0.0
    """The share of its tokens, since those are what is billed."""
    clock: int = 0
    """How many spans its family had counted when it last faded."""

    def fade(self, clock: int) -> None:
        if self.spans > WEIGHT:
            self.spans = max(WEIGHT, self.spans * (1 - 1 / MEMORY) ** (clock - self.clock))
        self.clock = clock


class Odds:
    def __init__(self) -> None:
        self._tallies: dict[Kind, tuple[_Tally, ...]] = {}
        """Each kind's own comes last, after those of the wider kinds."""

    def chance(self, kind: Kind) -> float:
        tallies = self._tallies.get(kind) or self._add(kind)
        chance, clock = FIRST_CHANCE, tallies[0].clock
        for tally in tallies:
            if tally.clock < clock:
                tally.fade(clock)
            chance += (tally.reused - chance) * tally.spans / (tally.spans + WEIGHT)
        return chance

    def count(self, bet: Bet) -> None:
        """Only once its lifetime has passed: counting reads as they come would favour them."""
        tallies = self._tallies.get(bet.kind) or self._add(bet.kind)
        tokens, clock = bet.last_token - bet.first_token, tallies[0].clock + 1
        for tally in tallies:
            tally.fade(clock)
            total = tally.spans * tally.tokens + tokens
            tally.spans += 1
            tally.tokens = total / tally.spans
            tally.reused += (bet.reused - tally.reused) * tokens / total

    def _add(self, kind: Kind) -> tuple[_Tally, ...]:
        wider = (self._tallies.get(kind[:-1]) or self._add(kind[:-1])) if len(kind) > 2 else ()
        tallies = self._tallies[kind] = (*wider, _Tally())
        return tallies
