"""Gateways on one Redis tell each other what their replicas have prefilled, so each sees whole caches."""

import asyncio
from typing import Literal

import msgspec
from msgspec import Struct
from redis.exceptions import ResponseError

from gateway.observe import log
from gateway.state.redis_link import FAILURES, Script
from gateway.upstream.backend import Backend
from gateway.upstream.quota import account_of
from policies.routing._sharing import CacheUse, Sharing

_SCRIPT = Script("gateway.upstream", "news.lua")
_PAUSE_SECONDS = 0.25
_SHORTEST_PAUSE_SECONDS = 0.01
_LINK_BYTES = 16
_MOST_LINKS_A_PROMPT = 8_192
_MOST_UNSENT_LINKS = 65_536
_MOST_UNSENT = 4_096
"""With the links, about 2 MB. Past any of these limits, the others' picture is only less exact."""


class _Item(Struct, array_like=True):
    url: str
    chain: bytes
    tokens: list[int]
    total: int
    scale: float
    number: int
    turn: int | None
    is_correction: bool

    def use(self) -> CacheUse:
        starts = range(0, len(self.chain), _LINK_BYTES)
        chain = [int.from_bytes(self.chain[start : start + _LINK_BYTES]) for start in starts]
        return CacheUse(
            self.url, chain, self.tokens, self.total, self.scale, self.number, self.turn, self.is_correction
        )


class _News(Struct, array_like=True):
    version: Literal[1]
    gateway: str
    items: list[_Item]


class Outbox:
    """The next message, within its limits."""

    def __init__(self) -> None:
        self._items: list[_Item] = []
        self._links = 0

    def add(self, use: CacheUse) -> None:
        if len(self._items) < _MOST_UNSENT:
            wanted = min(len(use.chain), _MOST_LINKS_A_PROMPT)
            links = min(wanted, _MOST_UNSENT_LINKS - self._links)
            # A turn that lost its links to a full message must still count as unheard.
            turn = use.turn if links == wanted else None
            chain = b"".join([link.to_bytes(_LINK_BYTES) for link in use.chain[:links]])
            tokens = list(use.tokens[:links])
            self._items.append(
                _Item(use.url, chain, tokens, use.total, use.scale, use.number, turn, use.is_correction)
            )
            self._links += links

    def take(self) -> list[_Item]:
        items, self._items, self._links = self._items, [], 0
        return items


class CacheNews:
    """No request waits for it. News that misses Redis is dropped, since late news would mislead."""

    def __init__(self, backend: Backend) -> None:
        services = backend.services
        assert services.state.link
        self._state = services.state
        self._link = services.state.link
        self._clock = services.clock
        self._backend = backend
        self._outbox = Outbox()
        pool = backend.fleet.pool
        self._sharing = pool.sharing = Sharing(pool, self._outbox.add)
        self._last_read = b""
        self._repeats = log.Repeats()

    async def run(self) -> None:
        while True:
            items = self._outbox.take()
            try:
                self._last_read = await self._exchange(items) if self._state.is_whole else b""
            except FAILURES as error:
                self._last_read = b""
                # An outage has a log line of its own.
                if isinstance(error, ResponseError) and self._repeats.is_due("refused"):
                    log.warning("caches_not_shared", upstream=self._backend.config.name, cause=str(error))
            await asyncio.sleep(max(self._clock.real_seconds(_PAUSE_SECONDS), _SHORTEST_PAUSE_SECONDS))

    async def _exchange(self, items: list[_Item]) -> bytes:
        """Returns the id of the last entry that was read."""
        link = self._link
        # The others need the links as they are, and a guessed prompt could be tested against those.
        ours = link.seal(msgspec.msgpack.encode(_News(1, link.gateway_id, items))) if items else b""
        argument = msgspec.msgpack.encode((link.gateway_id, self._last_read.decode(), ours.decode()))
        # A reload can change the replicas, and with them the name that a new gateway would use.
        stream = link.hidden_name("news", account_of(self._backend.config).encode())
        answer: list[bytes] = await link.run(_SCRIPT, [stream], argument)
        for sealed in answer[1:]:
            self._hear(sealed)
            await asyncio.sleep(0)
        return answer[0]

    def _hear(self, sealed: bytes) -> None:
        try:
            news = msgspec.msgpack.decode(self._link.unseal(sealed), type=_News)
        except (ValueError, msgspec.DecodeError):
            return  # It is damaged, or of a later version.
        now = self._clock()
        for item in news.items:
            self._sharing.hear(news.gateway, item.use(), now)
