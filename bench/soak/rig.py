"""The parts under test: Redis, the simulated provider behind a wire, and the gateways."""

import asyncio
import json
import os
import resource
import signal
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
import psutil
from yarl import URL

from bench.servers import process_tree
from bench.soak.log_pipe import LogPipe
from bench.soak.wire import Wire
from gateway.callers import hash_of
from gateway.process.status import Status
from loadgen.provider.server import Provider
from loadgen.provider.settings import Settings
from loadgen.replay.processes import GATEWAY_LOG, Server, fetch, run_gateway
from tests.gateway.redis_server import RedisServer

GATEWAYS = 3
TOKENS_A_SECOND = 50_000
REQUESTS_A_SECOND = 25
CACHE_TTL = 20
REDIS_TIMEOUT_SECONDS = 1.0
_WATCH_SECONDS = 0.25
TENANTS = ("busy", "calm")
STRANDED = "stranded"
"""The tenant whose only large requests die with a gateway, so that its budget shows their lease."""


class Reading(NamedTuple):
    at: float
    memory_bytes: int
    open_files: int


@dataclass
class Member:
    server: Server
    log_pipe: LogPipe
    recording: Path
    readings: list[Reading] = field(default_factory=list)
    killed_at: float | None = None

    def measure(self) -> None:
        """Without the pages of libraries, which the kernel drops and reads again as it likes."""
        process = psutil.Process(self.server.pid)
        sizes = [each.memory_info() for each in process_tree(process.pid)]
        memory = sum(each.rss - each.shared for each in sizes)
        self.readings.append(Reading(time.monotonic(), memory, process.num_fds()))

    def fill_disk(self) -> None:
        """No file of its may grow from now on."""
        resource.prlimit(self.server.pid, resource.RLIMIT_FSIZE, (self.recording.stat().st_size + 100,) * 2)

    def kill(self) -> None:
        self.killed_at = time.monotonic()
        os.kill(self.server.pid, signal.SIGKILL)

    async def status(self) -> Status:
        return msgspec.json.decode(await fetch(f"{self.server.url}/warmgate/status") or b"", type=Status)

    async def stop_warming(self) -> None:
        url = f"{self.server.url}/warmgate/policy"
        async with aiohttp.request("PUT", url, json={"policy": "demand-only"}, raise_for_status=True):
            pass

    def log(self) -> list[dict[str, Any]]:
        """A line that the gateway did not write as JSON is a crash report."""
        lines = self.server.log.read_text().split("\n")[:-1]
        return [json.loads(line) if line[:1] == "{" else {"level": "error", "event": line} for line in lines]


class Rig:
    def __init__(self, stack: AsyncExitStack, folder: Path, speed: float, shared: bool) -> None:
        self.speed = speed
        self.window = 60 / speed
        self.token_limit = round(TOKENS_A_SECOND * self.window)
        self.request_limit = round(REQUESTS_A_SECOND * self.window)
        self.members: list[Member] = []
        """The dead included."""
        self.worst_lag = 0.0
        """Of this process. A provider that counts a request late may refuse another a window later."""
        self._stack = stack
        self._folder = folder
        self._shared = shared
        self.redis = RedisServer(folder / "redis")
        self.provider = Provider(
            Settings(
                time_scale=speed,
                ttl=CACHE_TTL,
                rpm=self.request_limit,
                tpm=self.token_limit,
                counting="input+output",
                # The budgets must hold with no corrections from the provider.
                limit_headers=False,
                latency=0.05,
                log_size=1_000_000,
                log_bodies=False,
            )
        )

    @property
    def alive(self) -> list[Member]:
        return [member for member in self.members if member.killed_at is None]

    async def start(self) -> None:
        self._stack.callback(self.redis.kill)
        self.redis.start()
        await self._stack.enter_async_context(self.provider)
        self.wire = Wire(URL(self.provider.url).port or 0)
        listener = await asyncio.start_server(self.wire.connect, "127.0.0.1", 0, backlog=4096)
        self._stack.callback(listener.close)
        self._upstream_url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        for _ in range(GATEWAYS):
            await self.add_gateway()

    async def watch(self) -> None:
        while True:
            for member in self.alive:
                member.measure()
            due = time.monotonic() + _WATCH_SECONDS
            await asyncio.sleep(_WATCH_SECONDS)
            self.worst_lag = max(self.worst_lag, time.monotonic() - due)

    async def add_gateway(self) -> None:
        folder = self._folder / f"gateway-{len(self.members)}"
        folder.mkdir()
        recording = folder / "trace.jsonl"
        config = {**self._config("soak" if self._shared else folder.name), "record": str(recording)}
        log_pipe = self._stack.enter_context(closing(LogPipe(folder / GATEWAY_LOG)))
        server = await self._stack.enter_async_context(run_gateway(config, folder))
        member = Member(server, log_pipe, recording)
        member.measure()
        self.members.append(member)

    def _config(self, namespace: str) -> Mapping[str, object]:
        tenants: list[dict[str, object]] = [
            {"name": name, "key_hashes": [hash_of(name)]} for name in (*TENANTS, STRANDED)
        ]
        tenants[-1] |= {"tpm": self.token_limit, "priority": "high"}
        upstream = {
            "urls": [self._upstream_url],
            "rpm": self.request_limit,
            "tpm": self.token_limit,
            "cache_ttl": CACHE_TTL,
            "model": [{"match": "*", "output_price": 0}],
        }
        return {
            "time_scale": self.speed,
            "upstreams": [upstream],
            "tenants": tenants,
            "redis": {
                "url": self.redis.url,
                "namespace": namespace,
                "timeout_seconds": REDIS_TIMEOUT_SECONDS,
            },
            # Caps that the first minutes reach, so that later growth is a leak.
            "warming": {"prompt_mebibytes": 4, "tracked_prefixes": 300},
            "causes_mebibytes": 1,
        }
