"""Timeouts for stalled peers, from one coarse timer: a timer for each chunk costs as much as relaying it."""

import asyncio
from types import TracebackType

TICK_SECONDS = 0.25


class Patience:
    """Raises TimeoutError in its block once `seconds` runs out. Set `seconds` again on progress."""

    __slots__ = ("_timeout", "_watched", "seconds")

    def __init__(self, watched: set["Patience"], seconds: float) -> None:
        self._watched = watched
        self._timeout = asyncio.timeout(None)
        self.seconds = seconds

    async def __aenter__(self) -> "Patience":
        await self._timeout.__aenter__()
        self._watched.add(self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._watched.discard(self)
        await self._timeout.__aexit__(kind, error, trace)

    def tick(self) -> None:
        if self.seconds <= 0:
            self._watched.discard(self)
            self._timeout.reschedule(0)
        self.seconds -= TICK_SECONDS


class Watchdog:
    def __init__(self) -> None:
        self._watched: set[Patience] = set()

    def patience(self, seconds: float) -> Patience:
        return Patience(self._watched, seconds)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for patience in list(self._watched):
                patience.tick()
