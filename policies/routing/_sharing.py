"""Keeps a pool's picture of its caches whole when other gateways use the same replicas."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Protocol
from weakref import WeakValueDictionary

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from policies.events import Request
from policies.routing.cache import CacheModel
from policies.routing.replica import Replica
from policies.routing.settings import PoolSettings
from policies.routing.stack import LinkRun

_ERROR_TO_CORRECT = 0.05
_MOST_KNOWN_TURNS = 65_536
_use_numbers = itertools.count()
"""One for the process, since a request can outlive its replica and its pool."""


class CacheUse(Struct, frozen=True):
    """A prompt that a replica has prefilled, for the other gateways in front of it."""

    url: str
    chain: Sequence[int]
    """Empty for a prompt that is protected or unread, which only takes up room."""
    tokens: Sequence[int]
    total: int
    """Estimated tokens. A step ends before its last link does."""
    scale: float
    number: int
    """Tells it from this gateway's other uses."""
    turn: int | None = None
    """Names a real request by its conversation and length."""
    is_correction: bool = False
    """It gives the real size, with the reply, of the use that was told with this number."""


class _Pool(Protocol):
    replicas: list[Replica]
    settings: PoolSettings
    shared_tier: CacheModel


class Sharing:
    """What one gateway tells is for each of the others to `hear`."""

    def __init__(self, pool: _Pool, tell: Callable[[CacheUse], None]) -> None:
        self.tell = tell
        self._pool = pool
        self._known_turns: OrderedDict[tuple[str, int], None] = OrderedDict()
        self._heard: WeakValueDictionary[tuple[str, int], LinkRun] = WeakValueDictionary()
        """The others' uses, for as long as a stack keeps them."""

    def begin(self, url: str, run: LinkRun, request: Request | None) -> CacheUse:
        """What to tell once this run is prefilled. The turn of a `request` is known from now."""
        turn = _turn_name(request, len(request.chain)) if request and not request.protected else None
        use = CacheUse(url, run.chain, run.tokens, run.end, run.scale, next(_use_numbers), turn)
        self._note_turn(use)
        return use

    def correct(self, told: CacheUse, run: LinkRun) -> None:
        if not math.isclose(run.end * run.scale, told.total * told.scale, rel_tol=_ERROR_TO_CORRECT):
            self.tell(CacheUse(told.url, (), (), run.end, run.scale, told.number, is_correction=True))

    def hear(self, gateway: str, use: CacheUse, now: float) -> None:
        """Without the others' prompts, a gateway cannot tell which of its own they have evicted."""
        pool = self._pool
        replica = next((each for each in pool.replicas if each.url == use.url), None)
        if replica is None:
            return
        stack, name = replica.cache.stack, (gateway, use.number)
        if use.is_correction:
            if run := self._heard.get(name):
                run.end, run.scale = use.total, use.scale
                stack.weigh(run)
            return
        run = self._heard[name] = stack.use(use.chain, use.tokens, use.total, use.scale)
        run.ready, run.used_at = True, now
        self._note_turn(use)
        if not use.chain:
            return
        if use.total < use.tokens[-1]:
            run.held = use.total
        elif pool.settings.shared_tier_tokens:
            pool.shared_tier.stack.use(use.chain, use.tokens, use.tokens[-1], use.scale)

    def knows_turn(self, request: Request, url: str, links: int) -> bool:
        """Whether a turn of this conversation, so many links long, is known to have gone to this replica.

        The request need not continue it: clients edit and fork their histories.
        """
        return (url, _turn_name(request, links)) in self._known_turns

    def forget(self, urls: Collection[str]) -> None:
        self._known_turns = OrderedDict.fromkeys(key for key in self._known_turns if key[0] not in urls)

    def _note_turn(self, use: CacheUse) -> None:
        if use.turn is not None:
            self._known_turns[use.url, use.turn] = None
            self._known_turns.move_to_end((use.url, use.turn))
            if len(self._known_turns) > _MOST_KNOWN_TURNS:
                self._known_turns.popitem(last=False)


def _turn_name(request: Request, links: int) -> int:
    opening, speaker = request.conversation
    return xxh3_64_intdigest(ascii((opening, speaker, links)).encode())
