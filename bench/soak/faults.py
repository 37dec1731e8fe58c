"""What goes wrong, and when. Times are seconds of the ten minutes."""

import asyncio
import math
import sys
import time
from collections.abc import Callable, Coroutine

from bench.soak.rig import STRANDED, Member, Rig
from bench.soak.traffic import CYCLE_SECONDS, Traffic

_STRANDED_PROMPT = [{"role": "user", "content": " far" * 5000}]
_STRANDED_REQUESTS = 3
_POLL_SECONDS = 0.5


class Faults:
    def __init__(self, rig: Rig, traffic: Traffic) -> None:
        self._rig = rig
        self._traffic = traffic
        self.redis_outages: list[tuple[float, float]] = []
        self.resets: list[float] = []
        self.blocked_log: tuple[Member, float, float] | None = None
        self.full_disk: tuple[Member, float] | None = None
        self.stranded_tokens = 0
        self.stranded_seconds = math.inf
        """From the kill until another gateway saw all of those tokens free again."""

    async def run(self, began: float, cycle: int) -> None:
        """All but the outages at 180, 345 and 540 s begin while the token limit is used up."""
        schedule: list[tuple[float, str, Callable[[], Coroutine[None, None, None]]]] = [
            (30, "a gateway's log is not read for 100 s", lambda: self._block_log(100)),
            (55, "scripts flushed", self._flush_scripts),
            (70, "Redis frozen for 20 s", lambda: self._freeze_redis(20)),
            (115, "the upstream stalls for 8 s", lambda: self._stall_upstream(8, reset=False)),
            (180, "Redis killed, and back empty after 15 s", lambda: self._kill_redis(15)),
            (220, "a gateway's disk is full from now on", self._fill_disk),
            (255, "Redis killed, and back empty after 70 s", lambda: self._kill_redis(70)),
            (270, "the upstream stalls for 4 s, then resets", lambda: self._stall_upstream(4, reset=True)),
            (345, "Redis killed, and back empty at once", lambda: self._kill_redis(0)),
            (450, "the upstream stalls for 4 s, then resets", lambda: self._stall_upstream(4, reset=True)),
            (465, "kill -9 of a gateway, replaced after 10 s", self._kill_gateway),
            (490, "scripts flushed", self._flush_scripts),
            (540, "Redis frozen for 10 s", lambda: self._freeze_redis(10)),
        ]
        async with asyncio.TaskGroup() as tasks:
            for at, name, fault in (each for each in schedule if each[0] // CYCLE_SECONDS == cycle):
                await asyncio.sleep(began + at / self._rig.speed - time.monotonic())
                print(f"{at:4.0f} s  {name}", file=sys.stderr)
                tasks.create_task(fault())

    async def _wait(self, seconds: float) -> None:
        await asyncio.sleep(seconds / self._rig.speed)

    async def _block_log(self, seconds: float) -> None:
        member, began = self._rig.members[1], time.monotonic()
        member.log_pipe.block()
        await self._wait(seconds)
        self.blocked_log = member, began, time.monotonic()
        member.log_pipe.resume()

    async def _fill_disk(self) -> None:
        member = self._rig.members[2]
        member.fill_disk()
        self.full_disk = member, time.monotonic()

    async def _flush_scripts(self) -> None:
        with self._rig.redis.client() as client:
            client.script_flush()

    async def _freeze_redis(self, seconds: float) -> None:
        await self._outage(self._rig.redis.freeze, seconds, self._rig.redis.resume)

    async def _kill_redis(self, seconds: float) -> None:
        await self._outage(self._rig.redis.kill, seconds, self._rig.redis.start)

    async def _outage(self, begin: Callable[[], None], seconds: float, end: Callable[[], None]) -> None:
        began = time.monotonic()
        begin()
        await self._wait(seconds)
        self.redis_outages.append((began, time.monotonic()))
        await asyncio.to_thread(end)

    async def _stall_upstream(self, seconds: float, reset: bool) -> None:
        self._rig.wire.stall()
        await self._wait(seconds)
        if reset:
            self.resets.append(time.monotonic())
            self._rig.wire.reset()
        self._rig.wire.resume()

    async def _kill_gateway(self) -> None:
        victim, witness, *_ = self._rig.alive
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_STRANDED_REQUESTS):
                tasks.create_task(self._traffic.send(victim, STRANDED, _STRANDED_PROMPT, seconds=300))
            await self._watch(witness, lambda held: held > 0)
            await asyncio.sleep(2 * _POLL_SECONDS)
            victim.kill()
            tasks.create_task(self._time_the_lease(witness))
            await self._wait(10)
            await self._rig.add_gateway()

    async def _time_the_lease(self, witness: Member) -> None:
        killed_at = time.monotonic()
        await self._wait(20)
        self.stranded_tokens = await _held_by_stranded(witness)
        if await self._watch(witness, lambda held: held == 0):
            self.stranded_seconds = time.monotonic() - killed_at

    async def _watch(self, witness: Member, condition: Callable[[int], bool]) -> bool:
        deadline = time.monotonic() + self._rig.window
        while time.monotonic() < deadline:
            if condition(await _held_by_stranded(witness)):
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False


async def _held_by_stranded(witness: Member) -> int:
    (budget,) = (each for each in (await witness.status()).budgets if each.name == f"tenant:{STRANDED}")
    return budget.limit - budget.remaining
