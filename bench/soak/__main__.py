"""`python -m bench.soak`, from the repository's root."""

import asyncio
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

import aiohttp
import msgspec
import typer
import uvloop
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench.soak.claims import LEASE_SLACK_SECONDS, REST_SECONDS, Claim, Outcome
from bench.soak.faults import Faults
from bench.soak.rig import STRANDED, Rig
from bench.soak.traffic import CYCLE_SECONDS, CYCLES, Traffic
from tests.gateway.redis_server import find_redis

_LONGEST_REQUEST_SECONDS = 300
_IDLE_CONNECTION_SECONDS = 35
"""By then a gateway has closed its spare connections to the upstream."""


async def _soak(folder: Path, speed: float, seed: int, shared: bool) -> list[Claim]:
    async with AsyncExitStack() as stack:
        rig = Rig(stack, folder, speed, shared)
        await rig.start()
        stack.callback(asyncio.create_task(rig.watch()).cancel)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(_LONGEST_REQUEST_SECONDS)
        ) as session:
            traffic = Traffic(rig, session, seed)
            faults = Faults(rig, traffic)
            for member in rig.alive:  # A gateway shows a tenant's budget once it has served that tenant.
                await traffic.send(member, STRANDED, [{"role": "user", "content": "hello"}], seconds=0)
            starts, rests = [], []
            for cycle in range(CYCLES):
                starts.append(time.monotonic())
                began = starts[-1] - cycle * CYCLE_SECONDS / speed
                await asyncio.gather(traffic.run(began, cycle), faults.run(began, cycle))
                rests.append(time.monotonic())
                await asyncio.sleep(REST_SECONDS)
        for member in rig.alive:
            await member.stop_warming()
        # A warm may still be in flight, and its reply is the last one.
        for _ in range(_LONGEST_REQUEST_SECONDS):
            if not any([(await member.status()).totals.open_reservations for member in rig.alive]):
                break
            await asyncio.sleep(1)
        await asyncio.sleep(max(rig.window + LEASE_SLACK_SECONDS, _IDLE_CONNECTION_SECONDS))
        at_rest = [await member.status() for member in rig.alive]
        (folder / "provider.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rig.provider.log))
        return list(Outcome(rig, faults, traffic.calls, starts, rests, at_rest).claims())


def main(
    speed: Annotated[float, typer.Option(min=1, max=4, help="Shorten the run and the limits' minute.")] = 1,
    seed: int = 0,
    shared: Annotated[bool, typer.Option(help="Without shared budgets the soak must fail.")] = True,
    logs: Annotated[Path | None, typer.Option(help="Keep the logs in a new folder here.")] = None,
) -> None:
    """Run three gateways under load while their surroundings fail. Exits 1 if a claim does not hold."""
    if find_redis() is None:
        raise typer.BadParameter("the soak needs redis-server on the PATH")
    with tempfile.TemporaryDirectory(prefix="soak-") as scratch:
        folder = Path(tempfile.mkdtemp(prefix="soak-", dir=logs or scratch))
        claims = uvloop.run(_soak(folder, speed, seed, shared))
    table = Table("claim", "holds", "evidence", caption=f"Simulated provider, speed {speed:g}, seed {seed}")
    for claim in claims:
        table.add_row(claim.text, "yes" if claim.holds else "NO", Text(claim.evidence))
    Console(width=150).print(table)
    raise typer.Exit(int(not all(claim.holds for claim in claims)))


if __name__ == "__main__":
    typer.run(main)
