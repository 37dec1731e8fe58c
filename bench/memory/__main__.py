"""`python -m bench.memory`. Each case has a new gateway, a tenant that floods it and one that is quiet."""

import asyncio
import functools
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated

import aiohttp
import numpy as np
import psutil
import typer
import uvloop
from typer import Option

from bench.memory.bodies import WORST, Body, chat
from bench.servers import allow_many_sockets, process_tree, run_server
from bench.tables import markdown, progress, verdict
from gateway.callers import hash_of
from gateway.config import MEBIBYTE
from gateway.errors import run_command
from loadgen.replay.processes import Server, free_port, run_gateway

_BUFFERED_MEBIBYTES, _PROMPT_MEBIBYTES = 128, 64
_ALLOWED_MEBIBYTES = 2 * (_BUFFERED_MEBIBYTES + _PROMPT_MEBIBYTES)
_LONGEST_P99_SECONDS = 0.5
_QUIET_GAP_SECONDS = 0.02
_SAMPLE_SECONDS = 0.02
_FLOODERS = 2
_MOST_SECONDS = 60
_NAMES = 30_000
_MOST_LATE_GROWTH = 0.1
"""In the last third of the names, as a share of the growth in the first."""
_HEADER = ["the flood", "its replies", "quiet: served", "p50, p99, longest", "RSS over idle", "verdict"]
_NAMES_HEADER = [
    "30,000 requests, each with a new",
    "RSS over idle, by thirds",
    "lines of metrics",
    "verdict",
]


class Trial:
    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self._server, self._session = server, session
        self._idle = self._mebibytes()
        self._peak = 0.0
        self._waits: list[float] = []
        self._quiet: Counter[int] = Counter()
        self._flood: Counter[int] = Counter()
        self._was_read = False
        """A flood that was only ever turned away unread, or for another reason, has tested nothing."""
        self._went_wrong = False

    async def row(self, flood: Callable[["Trial"], Awaitable[None]], seconds: float) -> list[str]:
        """The flood lasts at least until one of its requests has been read in full."""
        others = [asyncio.ensure_future(flood(self)), asyncio.create_task(self._watch_memory())]
        began, due = time.monotonic(), 0.0
        async with asyncio.TaskGroup() as quiet:
            while due < seconds or not (self._was_read or due > _MOST_SECONDS):
                await asyncio.sleep(began + due - time.monotonic())
                quiet.create_task(self._ask_quietly(began + due))
                due += _QUIET_GAP_SECONDS
        for task in others:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        p50, p99, longest = np.percentile(self._waits, (50, 99, 100))
        is_served = self._quiet.keys() == {200} and p99 < _LONGEST_P99_SECONDS
        return [
            ", ".join(
                f"{count:,} of {status or 'no reply'}" for status, count in sorted(self._flood.items())
            ),
            f"{self._quiet[200]:,} of {self._quiet.total():,}",
            f"{1000 * p50:.0f}, {1000 * p99:.0f}, {1000 * longest:.0f} ms",
            f"{self._peak:,.0f} MiB",
            verdict(
                self._was_read and not self._went_wrong and is_served and self._peak < _ALLOWED_MEBIBYTES
            ),
        ]

    async def back_to_back(self, body: Body) -> None:
        async def keep_sending() -> None:
            while True:
                self._count(await self._status(body, "flood"), body)

        await asyncio.gather(*(keep_sending() for _ in range(_FLOODERS)))

    async def left_open(self, body: Body, count: int, is_read: bool = False) -> None:
        """One after another. None is closed, and the flood goes on until all have been sent."""

        async def read(reply: aiohttp.ClientResponse) -> None:
            with suppress(aiohttp.ClientError):
                while await reply.content.readany():
                    pass

        replies, readers = [], []
        try:
            for _ in range(count):
                with suppress(aiohttp.ClientError):
                    replies.append(await self._post(body, "flood"))
                    if is_read:
                        readers.append(asyncio.create_task(read(replies[-1])))
            for reply in replies:
                self._count(reply.status, body)
            await asyncio.Event().wait()
        finally:
            for reply in replies:
                reply.close()

    async def names_row(self, request: Callable[[int], tuple[str, str]], status: int) -> list[str]:
        """`request` gives a model and a key of the client's own for each number."""

        async def send(numbers: Iterator[int]) -> None:
            for number in numbers:
                model, key = request(number)
                self._flood[await self._status(Body(chat(b"hi", model=model)), "flood", key)] += 1

        grown, lines = [], []
        for start in range(0, _NAMES, _NAMES // 3):
            numbers = iter(range(start, start + _NAMES // 3))
            await asyncio.gather(*(send(numbers) for _ in range(8)))
            grown.append(self._mebibytes() - self._idle)
            async with self._session.get("/metrics") as page:
                lines.append(len((await page.read()).splitlines()))
        is_level = grown[2] - grown[1] < _MOST_LATE_GROWTH * grown[0] and lines[2] <= lines[1]
        return [
            ", ".join(f"{each:.0f}" for each in grown) + " MiB",
            ", ".join(f"{each:,}" for each in lines),
            verdict(is_level and self._flood.keys() == {status}),
        ]

    def _count(self, status: int, body: Body) -> None:
        """A connection may be closed on a body that is refused unread."""
        self._flood[status] += 1
        self._was_read |= status == body.status
        self._went_wrong |= status not in (body.status, 503, 0)

    def _mebibytes(self) -> float:
        total = 0
        for process in process_tree(self._server.pid):
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total / MEBIBYTE

    async def _watch_memory(self) -> None:
        while True:
            self._peak = max(self._peak, self._mebibytes() - self._idle)
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def _ask_quietly(self, due: float) -> None:
        self._quiet[await self._status(Body(chat(b"hi")), "quiet")] += 1
        self._waits.append(time.monotonic() - due)

    async def _status(self, body: Body, tenant: str, key: str = "own-key") -> int:
        try:
            async with await self._post(body, tenant, key) as reply:
                await reply.read()
        except (aiohttp.ClientError, OSError):
            return 0
        return reply.status

    async def _post(self, body: Body, tenant: str, key: str = "own-key") -> aiohttp.ClientResponse:
        async def pieces() -> AsyncIterator[bytes]:
            """So that the sending holds up no quiet request in this process."""
            for start in range(0, len(body.data), MEBIBYTE):
                yield body.data[start : start + MEBIBYTE]
                await asyncio.sleep(0)

        headers = {"x-warmgate-key": tenant, "Authorization": f"Bearer {key}"}
        headers["Content-Length"] = str(len(body.data))
        if body.is_gzip:
            headers["Content-Encoding"] = "gzip"
        if body.is_labelled:
            headers["x-warmgate-class"] = "secret"
        data = pieces() if len(body.data) > MEBIBYTE else body.data
        return await self._session.post(body.path, data=data, headers=headers)


@asynccontextmanager
async def _trial(upstream: str, folder: Path, source: Path | None) -> AsyncIterator[Trial]:
    limited = [{"match": "*", "rpm": 10**8}]
    config = {
        "upstreams": [
            {"name": "openai", "urls": [upstream], "model": limited},
            {"name": "anthropic", "urls": [upstream], "kind": "anthropic"},
        ],
        "tenants": [{"name": name, "key_hashes": [hash_of(name)]} for name in ("flood", "quiet")],
        "warm_client_keys": True,
        "causes_mebibytes": None if source else 4,  # 0.1.0 would refuse the key.
        "http": {"buffered_mebibytes": _BUFFERED_MEBIBYTES},
        "warming": {"prompt_mebibytes": _PROMPT_MEBIBYTES, "tracked_prefixes": 2000},
    }
    async with (
        run_gateway(config, folder) as server,
        aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        yield Trial(server, session)


def _floods(only: str) -> Iterator[tuple[str, Callable[[Trial], Awaitable[None]]]]:
    for name, build in WORST.items():
        if only in name:
            yield name, functools.partial(Trial.back_to_back, body=build())
    if only in (name := "30 open streams with bodies of 30 MB"):
        body = Body(chat(b"x" * 30_000_000, b'"stream":true,', "endless"))
        yield name, functools.partial(Trial.left_open, body=body, count=30)
    if only in (name := "10 unread replies of 100 MB"):
        yield name, functools.partial(Trial.left_open, body=Body(chat(b"hi", model="long")), count=10)
    if only in (name := "20 streams that stop 60 MB into an event"):
        body = Body(chat(b"hi", b'"stream":true,', "unfinished"))
        yield name, functools.partial(Trial.left_open, body=body, count=20, is_read=True)
    if only in (name := "100 unread token counts of 8 MB"):
        body = Body(chat(b"hi", model="wordy"), "/v1/messages/count_tokens")
        yield name, functools.partial(Trial.left_open, body=body, count=100)


async def _measure(folder: Path, seconds: float, only: str, source: Path | None) -> bool:
    names: dict[str, tuple[Callable[[int], tuple[str, str]], int]] = {
        "mistyped model": (lambda number: (f"typo-{number}", "own-key"), 404),
        "pass-through key": (lambda number: ("m", f"own-key-{number}"), 200),
    }
    rows, names_rows, port = [], [], free_port()
    command = [sys.executable, "-m", "bench.memory.stub", port]
    async with run_server(command, port, folder / "stub.log") as stub:
        if source:
            os.environ["PYTHONPATH"] = str(source.resolve())
        for name, flood in _floods(only):
            async with _trial(stub.url, folder, source) as trial:
                rows.append([name, *await trial.row(flood, seconds)])
            progress(" | ".join(rows[-1]))
        for name, (request, status) in names.items():
            if only in name:
                async with _trial(stub.url, folder, source) as trial:
                    names_rows.append([name, *await trial.names_row(request, status)])
                progress(" | ".join(names_rows[-1]))
    print(markdown(_HEADER, rows) + "\n" + markdown(_NAMES_HEADER, names_rows))
    return {row[-1] for row in rows + names_rows} == {verdict(True)}


def main(
    seconds: Annotated[float, Option(min=1, max=600, help="How long each flood lasts.")] = 20,
    only: Annotated[str, Option(help="Run the cases whose names hold this text.")] = "",
    source: Annotated[Path | None, Option(exists=True, help="Run the gateway of another checkout.")] = None,
) -> None:
    """Flood a gateway with the worst that its limits allow, and print what that cost. Exits 1 on a miss."""
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as folder:
        is_met = uvloop.run(_measure(Path(folder), seconds, only, source))
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[1]:.1f}; the upstream is a stub.")
    raise typer.Exit(int(not is_met))


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
