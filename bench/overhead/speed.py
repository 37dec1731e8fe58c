"""CPU, rate, memory and latency of each proxy, in short turns so that the machine's noise falls on all."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from statistics import median

import numpy as np

from bench.engines.launch import scrape
from bench.overhead import load
from bench.overhead.cases import CASES, WrongReply
from bench.overhead.rig import EARLIER, TITLES, WARMGATES, Rig
from bench.overhead.stub import MODEL
from bench.overhead.targets import Target
from bench.servers import NOT_INSTALLED, is_installed
from bench.tables import markdown, progress
from loadgen.replay.processes import Server

_DIRECT = "direct"
_LATENCY_ROUNDS = 3
_SAMPLES_FOR_P99 = 100
_CPU_TARGETS = (
    ("small", "bare", 1.75, "1.75"),
    ("small", "litellm", 1 / 20, "1/20"),
    ("long", "bare", 2.1, "2.1"),
    ("long", "smg", 2 / 3, "2/3"),
    ("managed-long", "smg", 2 / 3, "2/3"),
    ("stream", "bare", 1.15, "1.15"),
    ("translated-long", "litellm", 1 / 10, "1/10"),
    ("translated-stream", "litellm", 1 / 10, "1/10"),
)

Cell = tuple[str, str]
"""A case and a proxy."""


class Comparison:
    def __init__(self, rig: Rig, proxies: Sequence[str], cases: Sequence[str]) -> None:
        self._rig, self._proxies, self._cases = rig, proxies, cases
        self._servers: dict[str, Server] = {}
        self._slices: defaultdict[Cell, list[load.Slice]] = defaultdict(list)
        self._latencies: defaultdict[Cell, list[float]] = defaultdict(list)
        self._unmeasured: dict[Cell, str] = {}
        self._idle_rss: dict[str, int] = {}

    async def run(self, rounds: int, seconds: float, with_latency: bool) -> None:
        async with AsyncExitStack() as stack:
            for proxy in self._proxies:
                if proxy in ("smg", "litellm") and not is_installed(proxy):
                    self._unmeasured |= {(case, proxy): NOT_INSTALLED for case in self._cases}
                else:
                    self._servers[proxy] = await stack.enter_async_context(self._rig.start(proxy))
            self._idle_rss = {proxy: load.rss(server) for proxy, server in self._servers.items()}
            for case in self._cases:
                progress(f"Measuring {CASES[case].title}")
                await self._saturate(case, rounds, seconds)
                if with_latency:
                    await self._time(case)
            for proxy in self._servers.keys() & WARMGATES:
                await require_every_feature(self._servers[proxy], self._rig.manages)

    @asynccontextmanager
    async def _noting_failure(self, cell: Cell) -> AsyncIterator[None]:
        """A peer that cannot serve a case loses that cell only."""
        try:
            yield
        except (WrongReply, OSError, asyncio.IncompleteReadError) as error:
            if cell[1] not in ("smg", "litellm"):
                raise
            self._unmeasured[cell] = str(error) or type(error).__name__

    def _turns(self, case: str, servers: dict[str, Server], rounds: int) -> list[tuple[Cell, Server]]:
        """Every other round runs backwards, so that no proxy always follows the same one."""
        turns = [((case, proxy), server) for proxy, server in servers.items()]
        return [turn for number in range(rounds) for turn in turns[:: -1 if number % 2 else 1]]

    async def _saturate(self, case: str, rounds: int, seconds: float) -> None:
        warmed_up: set[Cell] = set()
        for cell, server in self._turns(case, self._servers, rounds):
            if cell in self._unmeasured:
                continue
            async with self._noting_failure(cell):
                if cell not in warmed_up:
                    warmed_up.add(cell)
                    await load.closed_loop(server, CASES[case], load.usual_conversations(), seconds / 2)
                self._slices[cell].append(
                    await load.metered(
                        server, self._rig.redis, CASES[case], load.usual_conversations(), seconds
                    )
                )

    async def _time(self, case: str) -> None:
        requests = CASES[case].samples // _LATENCY_ROUNDS
        as_chat = replace(CASES[case], model=MODEL)
        for cell, server in self._turns(case, {_DIRECT: self._rig.stub, **self._servers}, _LATENCY_ROUNDS):
            if cell not in self._unmeasured:
                sent = as_chat if cell[1] == _DIRECT else CASES[case]
                async with self._noting_failure(cell):
                    self._latencies[cell] += await load.at_fixed_rate(server, sent, requests)

    def _cpu(self, cell: Cell) -> float:
        return median(each.cpu for each in self._slices[cell])

    def _cpu_ratio(self, ours: Cell, theirs: Cell) -> float:
        if theirs[1] != EARLIER:
            return self._cpu(ours) / self._cpu(theirs)
        # The two take neighbouring turns, so pairing them cancels drift that would hide a few percent.
        return median(a.cpu / b.cpu for a, b in zip(self._slices[ours], self._slices[theirs], strict=True))

    def _added_milliseconds(self, cell: Cell, percentile: int) -> str:
        through, direct = self._latencies[cell], self._latencies[cell[0], _DIRECT]
        if not through or (percentile == 99 and len(through) < _SAMPLES_FOR_P99):
            return "-"
        return f"{(np.percentile(through, percentile) - np.percentile(direct, percentile)) * 1000:,.1f}"

    def _row(self, cell: Cell) -> list[str]:
        case, proxy = cell
        names = [CASES[case].title, TITLES[proxy]]
        if cell in self._unmeasured:
            return [*names, f"not measured: {self._unmeasured[cell]}", *"-" * 5]
        cpus, redis_cpus, rates, sizes = zip(*self._slices[cell], strict=True)
        return [
            *names,
            f"{self._cpu(cell) * 1e6:,.0f} ({min(cpus) * 1e6:,.0f}-{max(cpus) * 1e6:,.0f})",
            f"{np.mean(redis_cpus) * 1e6:,.0f}" if proxy in WARMGATES else "-",
            self._added_milliseconds(cell, 50),
            self._added_milliseconds(cell, 99),
            f"{median(rates):,.0f}",
            f"{self._idle_rss[proxy] / 1e6:,.0f} / {max(sizes) / 1e6:,.0f}",
        ]

    def table(self) -> str:
        header = "request, proxy, CPU µs (range), Redis CPU µs, added p50 ms, added p99 ms, peak rate /s"
        cells = itertools.product(self._cases, self._proxies)
        return markdown([*header.split(", "), "RSS MB, start / peak"], map(self._row, cells))

    def targets(self) -> list[Target]:
        """Those whose cases and proxies were asked for."""
        pairs = [
            ((case, "warmgate"), (case, peer), most, f"at most {shown} x {TITLES[peer]}")
            for case, peer, most, shown in _CPU_TARGETS
        ]
        pairs.append((("huge", "warmgate"), ("long", "warmgate"), 12, "at most 12 x our own 400 KB"))
        pairs += [
            ((case, "warmgate"), (case, EARLIER), 1.1, f"at most 1.1 x {TITLES[EARLIER]}") for case in CASES
        ]
        asked = set(itertools.product(self._cases, self._proxies))
        targets = []
        for ours, theirs, most, text in pairs:
            measure = f"CPU, {CASES[ours[0]].title}"
            if theirs in self._unmeasured:
                targets.append(Target(measure, text, f"not measured: {self._unmeasured[theirs]}", None))
            elif {ours, theirs} <= asked:
                ratio = self._cpu_ratio(ours, theirs)
                shown = f"1/{1 / ratio:.0f}" if ratio < 0.1 else f"{ratio:.2f}"
                targets.append(Target(measure, text, shown, ratio <= most))
        return targets


async def require_every_feature(gateway: Server, manages: bool = False) -> None:
    """A gateway that had fallen back from Redis, or was not logging, would look cheaper than it is."""
    seen = await scrape(f"{gateway.url}/metrics")
    if seen["warmgate_redis_failures_total"] or not seen["warmgate_budget_spent_total"]:
        raise RuntimeError("warmgate did not keep its budgets in Redis throughout")
    if manages and (seen["warmgate_markers_stopped"] or not seen["warmgate_marker_value_total"]):
        raise RuntimeError("warmgate did not place markers throughout")
    if b'"event":"request"' not in gateway.log.read_bytes():
        raise RuntimeError("warmgate wrote no request log")
