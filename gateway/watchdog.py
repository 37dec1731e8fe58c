"""Timeouts for stalled peers, from one coarse timer: a timer for each chunk costs as much as relaying it."""

import asyncio

TICK_SECONDS = 0.25


class Patience:
    """Raises TimeoutError in its block once `seconds` runs out. Set `seconds` again on progress."""

    __slots__ = ("_ran_out", "_task", "_watched", "seconds")

    def __init__(self, watched: set["Patience"], seconds: float) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._watched = watched
        self._ran_out = False
        self.seconds = seconds

    def __enter__(self) -> "Patience":
        self._watched.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watched.discard(self)
        # If someone else has cancelled the task too, theirs stands.
        if self._ran_out and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise TimeoutError

    def tick(self) -> None:
        if self.seconds <= 0:
            self._watched.discard(self)
            self._ran_out = True
            self._task.cancel()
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
