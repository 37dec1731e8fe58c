"""Sends the load and meters it. A library client would cost as much CPU as the proxy under test."""

import asyncio
import itertools
import re
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import NamedTuple, Self

from yarl import URL

from bench.overhead.cases import Case, WrongReply
from bench.servers import process_tree
from loadgen.replay.processes import Server

CLIENTS = 16
CLIENT_KEY = "sk-bench-0123456789abcdefghijklmnopqrstuvwxyz"
REPLY_SECONDS = 120

_DEFERRED_WORK_SECONDS = 0.06
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept: application/json\r\n"
    b"Content-Type: application/json\r\nAuthorization: Bearer %s\r\nContent-Length: %%d\r\n\r\n"
) % CLIENT_KEY.encode()


class Connection:
    def __init__(self, server: Server, case: Case) -> None:
        self._port, self._case = URL(server.url).port, case

    async def __aenter__(self) -> Self:
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()

    async def ask(self, conversation: int) -> None:
        await self.begin(conversation)
        await self.finish()

    async def begin(self, conversation: int) -> None:
        """Returns once the reply's headers are in."""
        pieces, self._tag = self._case.request(conversation)
        self._writer.writelines([_HEAD % sum(map(len, pieces)), *pieces])
        self._head = await self._reader.readuntil(b"\r\n\r\n")

    async def finish(self) -> None:
        length = _LENGTH.search(self._head)
        reply = await (self._reader.readexactly(int(length[1])) if length else self._chunks())
        if not self._head.startswith(b"HTTP/1.1 200"):
            raise WrongReply(f"status {self._head[9:12].decode()}: {reply[:120]!r}")
        self._case.check(reply, self._tag)

    async def _chunks(self) -> bytes:
        chunks = []
        while size := int(await self._reader.readline(), 16):
            chunks.append((await self._reader.readexactly(size + 2))[:-2])
        await self._reader.readline()
        return b"".join(chunks)


def cpu_seconds(server: Server) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in process_tree(server.pid))


def rss(server: Server) -> int:
    return sum(process.memory_info().rss for process in process_tree(server.pid))


async def closed_loop(server: Server, case: Case, conversations: Iterator[int], seconds: float = 900) -> int:
    """Keeps every client busy until the time or the conversations run out. Returns the requests made."""
    until = time.monotonic() + seconds

    async def client() -> int:
        done = 0
        async with Connection(server, case) as connection:
            while time.monotonic() < until and (conversation := next(conversations, None)) is not None:
                await connection.ask(conversation)
                done += 1
        return done

    async with asyncio.timeout(seconds + REPLY_SECONDS):
        return sum(await asyncio.gather(*(client() for _ in range(CLIENTS))))


class Slice(NamedTuple):
    """CPU is in seconds a request."""

    cpu: float
    redis_cpu: float
    rate: float
    rss: int


async def metered(
    server: Server, redis: Server, case: Case, conversations: Iterator[int], seconds: float
) -> Slice:
    cpu, redis_cpu, began = cpu_seconds(server), cpu_seconds(redis), time.perf_counter()
    requests = await closed_loop(server, case, conversations, seconds)
    rate, resident = requests / (time.perf_counter() - began), rss(server)
    await asyncio.sleep(_DEFERRED_WORK_SECONDS)  # Settling and logging follow the reply.
    return Slice(
        (cpu_seconds(server) - cpu) / requests, (cpu_seconds(redis) - redis_cpu) / requests, rate, resident
    )


def usual_conversations() -> Iterator[int]:
    return itertools.cycle(range(CLIENTS))


async def at_fixed_rate(server: Server, case: Case, requests: int) -> list[float]:
    """Seconds to each complete reply. A slow reply does not delay the next request."""
    async with AsyncExitStack() as stack, asyncio.timeout(requests / case.rate + REPLY_SECONDS):
        idle = [await stack.enter_async_context(Connection(server, case))]

        async def timed(number: int) -> float:
            await asyncio.sleep(number / case.rate)
            connection = idle.pop() if idle else await stack.enter_async_context(Connection(server, case))
            began = time.perf_counter()
            await connection.ask(number % CLIENTS)
            idle.append(connection)
            return time.perf_counter() - began

        return await asyncio.gather(*map(timed, range(requests)))
