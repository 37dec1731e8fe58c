"""The state store: all that a gateway keeps beyond one request, or shares with others. Never a prompt."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from hashlib import sha1
from pathlib import Path
from typing import Any

from redis.exceptions import ResponseError

from gateway.config import Config
from gateway.errors import BadInput
from gateway.observe import log, metrics
from gateway.state._folder import Database, open_to_serve
from gateway.state._history._redis import RedisShelf
from gateway.state._history._sqlite import FolderShelf
from gateway.state._history._writer import History
from gateway.state._saved_meters import SavedMeters
from gateway.state.meter_store import MemoryStore, Store
from gateway.state.redis_link import FAILURES, RedisLink, Script
from gateway.state.shared import SharedStore

_SWAP = Script("gateway.state", "swap.lua")

_DISK_SECONDS = 2


class StateStore:
    """Budgets' meters, the usage history, and records such as the learned model.

    `load` and `save` are for records that the gateway can go on without. `read` and `write` raise `OSError`.
    """

    def __init__(
        self,
        meters: Store,
        link: RedisLink | None = None,
        loops: Sequence[Callable[[], Awaitable[None]]] = (),
        history: History | None = None,
    ) -> None:
        self.meters = meters
        self.link = link
        """None where there is no Redis, and so no other gateway."""
        self.loops = loops
        """To be kept running for as long as the store is open."""
        self.history = history
        """None where nothing outlives the process."""
        self._is_failing = False

    @property
    def is_whole(self) -> bool:
        """Whether it sees what every gateway has done. Warms need that."""
        return self.meters.is_whole

    async def load(self, kind: str, owner: bytes) -> bytes | None:
        stored: bytes | None = None
        if self.link and self.is_whole:
            with contextlib.suppress(*FAILURES):
                stored = await self.link.call("GET", self.link.hidden_name(kind, owner))
        return stored

    async def save(self, kind: str, owner: bytes, record: bytes) -> None:
        if self.link and self.is_whole:
            with contextlib.suppress(*FAILURES):
                await self.link.call("SET", self.link.hidden_name(kind, owner), record)

    async def swap(self, kind: str, owner: bytes, old: bytes | None, new: bytes) -> bool:
        """As `save`, unless another gateway has saved since `old` was loaded. False if it surely did not."""
        if self.link is None:
            return True
        digest = sha1(old or b"", usedforsecurity=False).hexdigest().encode()
        try:
            return bool(await self.link.run(_SWAP, [self.link.hidden_name(kind, owner)], digest + new))
        except FAILURES as error:
            return not isinstance(error, ResponseError)

    async def read(self, kind: str, owners: Sequence[bytes]) -> Sequence[bytes | None]:
        records: Sequence[bytes | None] = [None] * len(owners)
        if self.link and owners:
            records = await self._call("MGET", *(self.link.hidden_name(kind, each) for each in owners))
        return records

    async def write(self, kind: str, owner: bytes, record: bytes, seconds: int, if_new: bool = False) -> bool:
        """False if it was to be new and is not."""
        if self.link is None:
            return True
        name = self.link.hidden_name(kind, owner)
        return bool(await self._call("SET", name, record, "EX", seconds, *["NX"] * if_new))

    async def _call(self, *command: str | bytes | int) -> Any:
        if self.link and self.is_whole:
            with contextlib.suppress(*FAILURES):
                return await self.link.call(*command)
        raise OSError("Redis does not answer")

    async def flush(self) -> None:
        """Stores the usage since the last call. What cannot be stored is kept for the next."""
        try:
            await self._flush()
        except OSError as error:
            metrics.STATE_FAILURES.inc()
            if not self._is_failing:
                log.error("usage_not_stored", cause=str(error))
            self._is_failing = True
        else:
            self._is_failing = False

    async def _flush(self) -> None:
        if self.history and self.is_whole:
            await self.history.store()
            await self.history.merge_a_book()


class _FolderStore(StateStore):
    meters: SavedMeters

    def __init__(self, database: Database) -> None:
        super().__init__(SavedMeters(database), history=History(FolderShelf(database)))
        self._database = database

    async def load(self, kind: str, owner: bytes) -> bytes | None:
        with contextlib.suppress(OSError):
            return await self._database.load(kind, owner, time.time())
        return None

    async def save(self, kind: str, owner: bytes, record: bytes) -> None:
        with contextlib.suppress(OSError):
            await self._database.save(kind, owner, record, None)

    async def swap(self, kind: str, owner: bytes, old: bytes | None, new: bytes) -> bool:
        with contextlib.suppress(OSError):
            return await self._database.save(kind, owner, new, None)
        return False

    async def read(self, kind: str, owners: Sequence[bytes]) -> Sequence[bytes | None]:
        async with asyncio.timeout(_DISK_SECONDS):
            return [await self._database.load(kind, each, time.time()) for each in owners]

    async def write(self, kind: str, owner: bytes, record: bytes, seconds: int, if_new: bool = False) -> bool:
        async with asyncio.timeout(_DISK_SECONDS):
            return await self._database.save(kind, owner, record, time.time() + seconds, if_new)

    async def _flush(self) -> None:
        await self.meters.save()
        await super()._flush()
        await self._database.forget_expired(time.time())


@contextlib.asynccontextmanager
async def open_state(settings: Config) -> AsyncIterator[StateStore]:
    if settings.redis:
        async with contextlib.AsyncExitStack() as stack:
            link = RedisLink(settings.redis)
            stack.push_async_callback(link.close)
            meters = SharedStore(link, settings.workers)
            await meters.start()
            stack.push_async_callback(meters.stop)
            yield StateStore(meters, link, [meters.run], History(RedisShelf(link)))
    elif settings.state:
        with open_to_serve(Path(settings.state)) as database:
            store = _FolderStore(database)
            try:
                await store.meters.restore()
            except (OSError, ValueError) as error:
                raise BadInput(f"{settings.state}: its saved spend is damaged: {error}") from None
            yield store
    else:
        yield StateStore(MemoryStore())
