"""One gateway, three gateways and smg in front of simulated replicas that are too few for their sessions.

bench/engines/setup.sh smg && python -m bench.queue.sockets agent-sessions.tar.xz
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
import uvloop

from bench.queue.drive import drive, steps_sent
from bench.queue.outcomes import RESULTS, Outcome, Outcomes
from bench.queue.sessions import part_of
from bench.servers import is_installed, run_redis, run_smg
from bench.tables import markdown, progress, verdict
from gateway.errors import BadInput, run_command
from loadgen.provider.settings import Settings
from loadgen.replay.options import Options
from loadgen.replay.processes import run_gateway, run_provider
from loadgen.traces import Trace, read_trace

REPLICAS, CACHE_TOKENS, PREFILL_RATE, DECODE_RATE = 3, 1_000_000, 6_000, 50
SCALE = 1 / 16
"""Prompts, replies, caches and rates all shrink by this, which keeps the queues and spares the CPU."""
LEAST_GAIN = 3


class Router(NamedTuple):
    label: str
    gateways: int
    queue: str = "cache-aware"


OURS = {"one": Router("one gateway", 1), "three": Router("three gateways", 3)}
RIVALS = {"arrival": Router("one gateway, `arrival`", 1, "arrival"), "smg": Router("smg, `cache_aware`", 0)}
ARMS = OURS | RIVALS


async def _measure(trace: Trace, router: Router, speed: float, folder: Path) -> Outcome:
    settings = Settings(
        dialect="engine",
        cache_tokens=int(CACHE_TOKENS * SCALE),
        block_tokens=32,
        prefill_rate=PREFILL_RATE * SCALE,
        token_interval=1 / (DECODE_RATE * SCALE),
        time_scale=speed,
        log_size=1,
    )
    options = Options(kind="vllm", model="simulated", speed=speed, scale=SCALE, paced=True)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context

        def own_folder() -> Path:
            return Path(tempfile.mkdtemp(dir=folder))

        engines = [(await enter(run_provider(settings, own_folder()))).url for _ in range(REPLICAS)]
        config = {
            "policy": "demand-only",
            "time_scale": speed,
            "log_level": "warning",
            "redis": {"url": (await enter(run_redis(folder))).url} if router.gateways > 1 else None,
            "upstreams": [{"kind": "vllm", "urls": engines, "pool": {"queue": router.queue}}],
        }
        gateways = [(await enter(run_gateway(config, own_folder()))).url for _ in range(router.gateways)]
        routers = gateways or [(await enter(run_smg(engines, folder))).url]
        outcome = await drive(trace, options, routers, engines, simulated=True)
        outcome.steps = await steps_sent(gateways)
        return outcome


def _row(name: str, outcome: Outcome, speed: float) -> list[str]:
    return [
        ARMS[name].label,
        *(f"{seconds * speed:.1f} s" for seconds in (outcome.mean, outcome.p99, outcome.longest)),
        f"{outcome.prefilled / SCALE / 1e6:.1f}M",
        str(outcome.steps),
        str(outcome.failures),
        f"{outcome.load:.1f}",
    ]


def verdicts(outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    for ours in (name for name in OURS if name in outcomes):
        for rival in (name for name in RIVALS if name in outcomes):
            gain = outcomes[rival].mean / outcomes[ours].mean
            met = verdict(gain >= LEAST_GAIN and not outcomes[ours].failures)
            yield f"{ARMS[ours].label} against {ARMS[rival].label}: {gain:.1f}x, for {LEAST_GAIN}x: {met}."


def main(
    agent_sessions: Path,
    arms: Annotated[str, typer.Option(help=f"Of {', '.join(ARMS)}.")] = ",".join(ARMS),
    sessions: Annotated[int, typer.Option(min=1)] = 60,
    turns: Annotated[int, typer.Option(min=1)] = 30,
    speed: Annotated[float, typer.Option(min=1)] = 40.0,
    seed: int = 0,
    resume: Annotated[bool, typer.Option(help="Keep the arms that already have a result.")] = False,
    results: Path = RESULTS,
) -> None:
    names = arms.split(",")
    if unknown := set(names) - set(ARMS):
        raise BadInput(f"--arms: unknown {unknown.pop()!r}: choose from {', '.join(ARMS)}")
    if "smg" in names and not is_installed("smg"):
        raise BadInput("smg is not installed: run bench/engines/setup.sh smg")
    whole = read_trace(agent_sessions)
    trace = part_of(
        whole, sessions=sessions, turns=turns, largest=CACHE_TOKENS, longest_pause=300, spacing=15, seed=seed
    )
    del whole
    saved = Outcomes(results / f"sockets-{sessions}x{turns}-speed{speed:g}-seed{seed}", resume=resume)
    for name in names:
        if name not in saved:
            with tempfile.TemporaryDirectory() as folder:
                saved[name] = uvloop.run(_measure(trace, ARMS[name], speed, Path(folder)))
        progress(" | ".join(_row(name, saved[name], speed)))
    header = ["router", "first token: mean", "p99", "longest", "prefilled", "steps", "failed", "load average"]
    print(markdown(header, [_row(name, saved[name], speed) for name in names]))
    print(
        f"Real sockets, {REPLICAS} simulated replicas, {len(trace.requests):,} requests an arm."
        " Seconds and tokens are scaled back to the trace's.",
        *verdicts({name: saved[name] for name in names}),
        sep="\n",
    )


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
