"""What gateways on one Redis tell each other, so that each prefix is warmed once and hints work anywhere."""

import asyncio
import enum
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from gateway import config
from gateway._clock import Clock
from gateway.observe._upstream_tally import UpstreamTally
from gateway.state._store import StateStore
from gateway.state.redis_link import FAILURES, Script
from gateway.upstream.quota import account_of
from policies.events import Lane, PrefixKey, Request, Warm, session_of
from policies.warmer import Warmer

_SCRIPT = Script("gateway.upstream", "peers.lua")
_ANSWER = msgspec.msgpack.Decoder(tuple[list[tuple[int, int]], list[tuple[str, int, bool]]])
_USED, _PROTECT, _END_SESSION, _CLAIM, _CHECK = range(1, 6)
_LONGEST_FLUSH_SECONDS = 1.0
_FLUSHES_A_TTL = 20
_LARGEST_BATCH = 128
_MOST_KEYS_A_CALL = 512
_MOST_UNSENT = 50_000
_MOST_OWNED = 50_000
_SHARED_LINKS = 4
_DAY_SECONDS = 86_400
_ENGINE_HOME_SECONDS = 3600


class Owner(enum.IntEnum):
    """What Redis says of a prefix. The numbers are those of `peers.lua`."""

    OURS = 0
    THEIRS = 1
    PROTECTED = 2
    ENDED = 3
    INHERITED = 4
    UNKNOWN = 5


class Inheritance:
    """Credits a request with the tokens that another gateway's refreshes kept for it.

    Redis says how many were kept and the reply how many were read, in either order.
    """

    __slots__ = ("_book", "_kept", "_read")

    def __init__(self, book: Callable[[int], None]) -> None:
        self._book = book
        self._kept = self._read = 0

    def learn(self, *, kept: int = 0, read: int = 0) -> None:
        self._kept, self._read = self._kept or kept, self._read or read
        if self._kept and self._read and (kept or read):
            self._book(min(self._kept, self._read))


class _Item(Struct):
    verb: int
    key: PrefixKey
    scope: str
    at: float
    lifetime: float
    links: int = 0
    replica: str = ""
    tokens: int = 0
    inheritance: Inheritance | None = None
    origin: int | None = None
    """The link under which its conversation would be protected, if that is not the one in its key."""


def _lifetime(lane: Lane) -> float:
    return 2 * (lane.terms.ttl or _ENGINE_HOME_SECONDS)


class Peers:
    """One upstream's exchange with the other gateways.

    The gateway that saw a prefix last owns it, and is the one to warm it. Uses are reported in batches, and
    a gateway that loses a conversation finds a notice in its inbox. Nothing here can fail a request:
    without Redis there are only no warms.
    """

    def __init__(self, state: StateStore, clock: Clock, upstream: config.Upstream, warmer: Warmer) -> None:
        assert state.link
        self._state = state
        self._link = link = state.link
        self._account = account_of(upstream).encode()
        self._tally = UpstreamTally(upstream.name)
        self._warmer = warmer
        self._clock = clock
        self._inboxes = link.name(f"inbox:{xxh3_64_hexdigest(self._account)}:")
        self._unsent: dict[tuple[int, PrefixKey, str], _Item] = {}
        self._owned: OrderedDict[str, PrefixKey] = OrderedDict()
        self._urgent = asyncio.Event()
        self._flushing = asyncio.Lock()
        self._shortest_ttl = float(_DAY_SECONDS)

    def used(self, request: Request, now: float, replica: str, inheritance: Inheritance) -> None:
        """`replica` is given where other gateways route by it, and so must hear at once."""
        lane = request.lane
        lifetime, shortest = _lifetime(lane), lane.terms.min_tokens
        if request.tokens[-1] < shortest:
            return
        if lane.terms.ttl and lane.terms.ttl < self._shortest_ttl:
            self._shortest_ttl = lane.terms.ttl
            self._urgent.set()
        links = len(request.chain)
        item = _Item(_USED, request.conversation, lane.scope, now, lifetime, links, replica, 0, inheritance)
        item.origin = request.origin
        self._queue(item)
        if replica:
            self._urgent.set()
        # The opening itself is a shared prefix only where session ids tell its conversations apart.
        shared = request.opening - (request.session is None) if lane.terms.ttl else 0
        for link in range(max(0, shared - _SHARED_LINKS), shared):
            if request.tokens[link] >= shortest:
                self._queue(_Item(_USED, (request.chain[link], None), lane.scope, now, lifetime))

    def protect(self, conversation: PrefixKey) -> None:
        self._queue(_Item(_PROTECT, conversation, "", self._clock(), _DAY_SECONDS))
        self._urgent.set()

    async def any_protected(self, fingerprints: Sequence[int]) -> Owner:
        """`PROTECTED` if any gateway has said so of one of these."""
        try:
            for start in range(0, len(fingerprints), _MOST_KEYS_A_CALL):
                some = fingerprints[start : start + _MOST_KEYS_A_CALL]
                if await self._link.call("EXISTS", *map(self._protection_of, some)):
                    return Owner.PROTECTED
        except FAILURES:
            return Owner.UNKNOWN
        return Owner.OURS

    async def end_session(self, scope: str, session: str) -> None:
        self._queue(_Item(_END_SESSION, (0, session), scope, self._clock(), _DAY_SECONDS))
        await self.flush()

    async def home(
        self, request: Request, urls: Iterable[str], is_known: Callable[[str, int], bool] | None = None
    ) -> str | None:
        """The replica that served this conversation last, unless that turn `is_known` already."""
        if stored := await self._state.load(*self._record_of(self._warmer.named(request).conversation)):
            links, digest = msgspec.msgpack.decode(stored)[2:4]
            home = next((url for url in urls if xxh3_64_hexdigest(url.encode()) == digest), None)
            return None if home and is_known and is_known(home, links) else home
        return None

    async def claim(self, warm: Warm) -> tuple[Owner, float]:
        """Whether the warm is ours to send; if it is another's, when they last used the prefix."""
        verb = _CLAIM if warm.kind == "refresh" else _CHECK
        links = 0 if warm.key[1] is None else len(warm.chain)
        lane = warm.lane
        item = _Item(verb, warm.key, lane.scope, warm.last_used, _lifetime(lane), links, "", warm.tokens[-1])
        item.origin = warm.origin
        await self.flush()
        try:
            async with self._flushing:
                [(owner, age)] = await self._run([item])
        except FAILURES:
            return Owner.UNKNOWN, 0.0
        return Owner(owner), self._moment(age)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            interval = self._clock.real_milliseconds(self._shortest_ttl / _FLUSHES_A_TTL) / 1000
            timer = loop.call_later(min(interval, _LONGEST_FLUSH_SECONDS), self._urgent.set)
            await self._urgent.wait()
            timer.cancel()
            self._urgent.clear()
            await self.flush(even_if_empty=bool(self._owned))

    async def flush(self, even_if_empty: bool = False) -> None:
        if not self._state.is_whole:
            return
        async with self._flushing:
            for _ in range(0, max(even_if_empty, len(self._unsent)), _LARGEST_BATCH):
                batch = dict(itertools.islice(self._unsent.items(), _LARGEST_BATCH))
                try:
                    answers = await self._run(list(batch.values()))
                except FAILURES:
                    return
                for (name, item), (owner, number) in zip(batch.items(), answers, strict=True):
                    if self._unsent.get(name) is item:
                        del self._unsent[name]
                    if owner and item.inheritance:
                        self._hear_of_conversation(item, item.inheritance, owner, number)

    def _hear_of_conversation(self, item: _Item, inheritance: Inheritance, owner: int, number: int) -> None:
        if owner == Owner.PROTECTED:
            self._warmer.protect(item.key, self._clock())
        elif owner == Owner.THEIRS:
            self._moved(item.key, max(item.at + 1e-6, self._moment(number)))
        elif owner == Owner.INHERITED:
            inheritance.learn(kept=number)

    def _moved(self, conversation: PrefixKey, used_at: float) -> None:
        self._tally.useful_warms(self._warmer.moved(conversation, used_at, self._clock()))

    def _moment(self, age_ms: int) -> float:
        return self._clock() - self._clock.policy_seconds(age_ms / 1000)

    def _queue(self, item: _Item) -> None:
        if len(self._unsent) < _MOST_UNSENT * (1 if item.verb == _USED else 2):
            self._unsent[item.verb, item.key, item.scope] = item

    def _record_of(self, key: PrefixKey) -> tuple[str, bytes]:
        """The kind and the owner of the record that says whose a prefix is."""
        link, session = key
        kind = "prefix" if session is None else "conversation"
        return kind, link.to_bytes(16) + self._account + (session or "").encode()

    def _protection_of(self, link: int) -> str:
        return self._link.hidden_name("protected", link.to_bytes(16))

    def _keys(self, item: _Item) -> tuple[str, str, str]:
        link, session = item.key
        owner = self._link.hidden_name(*self._record_of(item.key))
        if session is None:
            return owner, self._inboxes, self._inboxes
        if item.verb == _USED:
            self._owned[owner] = item.key
            self._owned.move_to_end(owner)
            if len(self._owned) > min(_MOST_OWNED, self._warmer.tracked + _LARGEST_BATCH):
                self._owned.popitem(last=False)
        name = self._link.hidden_name
        ended = name("ended", f"{item.scope}\0{session_of(item.key)}".encode()) if session else self._inboxes
        return owner, self._protection_of(item.origin or link), ended

    async def _run(self, items: Sequence[_Item]) -> list[tuple[int, int]]:
        now, milliseconds = self._clock(), self._clock.real_milliseconds
        keys = [self._inboxes + self._link.gateway_id, *itertools.chain.from_iterable(map(self._keys, items))]
        encoded = [
            (
                item.verb,
                milliseconds(now - item.at),
                milliseconds(item.lifetime),
                item.links,
                item.replica and xxh3_64_hexdigest(item.replica.encode()),
                item.tokens,
            )
            for item in items
        ]
        batch = msgspec.msgpack.encode((self._link.gateway_id, self._inboxes, encoded))
        answers, notices = _ANSWER.decode(await self._link.run(_SCRIPT, keys, batch))
        for name, age, protected in notices:
            if (key := self._owned.get(name)) is None:
                continue
            if protected:
                self._warmer.protect(key, self._clock())
            else:
                self._moved(key, self._moment(age))
        return answers
