"""Does warmgate's memory stay bounded under many streams, endless new prompts and slow readers?"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from bench.engines.launch import scrape
from bench.overhead import load, stub
from bench.overhead.cases import CASES, Case
from bench.overhead.rig import Rig
from bench.overhead.targets import Target
from bench.tables import progress
from loadgen.replay.processes import Server, fetch

STREAMS = 2_000
SLOW_READERS, STALL_SECONDS = 8, 3
PROMPT_MEBIBYTES, TRACKED_PREFIXES = 32, 2_000
NEW_PREFIXES = 12_000
_MB = 1e6
_GAUGE_SECONDS = 1.5


@asynccontextmanager
async def _open_streams(gateway: Server, mode: str, count: int) -> AsyncIterator[None]:
    """Their headers are read on entry. The rest is read, and checked, on exit."""
    case = replace(CASES["stream"], mode=mode)
    async with AsyncExitStack() as stack, asyncio.timeout(load.REPLY_SECONDS):
        streams = [await stack.enter_async_context(load.Connection(gateway, case)) for _ in range(count)]
        await asyncio.gather(*(stream.begin(number) for number, stream in enumerate(streams)))
        yield
        await asyncio.gather(*(stream.finish() for stream in streams))


async def _many_streams(rig: Rig, gateway: Server) -> Target:
    before = load.rss(gateway)
    async with _open_streams(gateway, "held", STREAMS):
        added = (load.rss(gateway) - before) / _MB
        await fetch(f"{rig.stub.url}/release")
    return Target(f"memory, {STREAMS:,} open streams", "adds under 200 MB", f"{added:.0f} MB", added < 200)


async def _slow_readers(gateway: Server) -> Target:
    before = load.rss(gateway)
    async with _open_streams(gateway, "flood", SLOW_READERS):
        await asyncio.sleep(STALL_SECONDS)
        each = (load.rss(gateway) - before) / _MB / SLOW_READERS
    offered = stub.FLOOD_CHUNKS * stub.FLOOD_WORDS * len(stub.WORD) / _MB
    measure = f"memory, a reader that stalls on a {offered:.0f} MB stream"
    return Target(measure, "bounded: adds under 4 MB", f"{each:.1f} MB", each < 4)


async def _endless_prefixes(gateway: Server) -> Target:
    case, first = Case("20 KB", 20_000, 10), NEW_PREFIXES  # Enough to fill the cap on causes too.
    await load.closed_loop(gateway, case, iter(range(first)))
    await asyncio.sleep(_GAUGE_SECONDS)
    held = (await scrape(f"{gateway.url}/metrics"))["warmgate_prompt_bytes"]
    if held < 0.95 * PROMPT_MEBIBYTES * 2**20:
        raise RuntimeError(f"warmgate holds {held:,.0f} bytes of prompts, so its cap was not reached")
    before = load.rss(gateway)
    await load.closed_loop(gateway, case, iter(range(first, first + NEW_PREFIXES)))
    after = load.rss(gateway)
    return Target(
        f"memory, {NEW_PREFIXES:,} new {case.title} prompts past the caps",
        "flat: grows under 2%",
        f"{after / before - 1:+.1%} ({before / _MB:.0f} to {after / _MB:.0f} MB)",
        after < 1.02 * before,
    )


async def measure(rig: Rig) -> list[Target]:
    """What one check frees could hide the growth of the next, so the large ones get a gateway each."""
    progress("Measuring memory")
    async with rig.warmgate() as gateway:
        await load.closed_loop(gateway, CASES["stream"], iter(range(load.CLIENTS)))
        slow = await _slow_readers(gateway)
    async with rig.warmgate() as gateway:
        await load.closed_loop(gateway, CASES["stream"], iter(range(load.CLIENTS)))
        streams = await _many_streams(rig, gateway)
    # `learned` soon stops holding prompts that never return, so it would not reach the cap.
    capped = rig.warmgate("fixed", prompt_mebibytes=PROMPT_MEBIBYTES, tracked_prefixes=TRACKED_PREFIXES)
    async with capped as gateway:
        return [streams, await _endless_prefixes(gateway), slow]
