"""The queue and refills on simulated fleets.

python -m bench.queue.simulated agent-sessions.tar.xz conversation_trace.jsonl
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from bench.queue.sessions import shuffled
from bench.tables import markdown, progress
from gateway.errors import run_command
from loadgen.reports import Arm
from loadgen.simulate.fleet.simulate import FleetSetup, simulate_fleet
from loadgen.traces import Trace, read_trace

QUEUES: dict[str, dict[str, Any]] = {
    "`arrival`": {"queue": "arrival"},
    "`cache-aware`, no steps": {"step_seconds": 0},
    "`cache-aware`": {},
}
RESTARTS = 8


def _cell(arm: Arm) -> str:
    first = arm.time_to_first_token
    assert first and arm.cost
    failed = f", {arm.failures} failed" if arm.failures else ""
    return f"**{first.mean:.2f}**, {first.p99:.0f}, {first.longest:.0f}; {arm.cost / 1e6:,.0f}M{failed}"


def _queues(sessions: Trace, mooncake: Trace) -> Iterator[list[str]]:
    cases = [(f"sessions on {size}", sessions, FleetSetup(size)) for size in (8, 6, 5)]
    cases += [(f"on 6, shuffle {seed}", shuffled(sessions, seed), FleetSetup(6)) for seed in (1, 2, 3)]
    cases += [
        ("on 6, prefill 1% faster", sessions, FleetSetup(6, prefill_rate=6_060)),
        ("on 6, not streamed", sessions, FleetSetup(6, streams=False)),
        ("on 6, not streamed, shuffle 1", shuffled(sessions, 1), FleetSetup(6, streams=False)),
        ("on 5, a tenant for each session", sessions, FleetSetup(5, tenants=len(sessions.requests))),
        ("on 6, host tiers of 3M", sessions, FleetSetup(6, host_tokens=3_000_000)),
        ("Mooncake on 8", mooncake, FleetSetup(8)),
    ]
    for name, trace, setup in cases:
        arms = (simulate_fleet(trace, [], replace(setup, **queue)).arms[0] for queue in QUEUES.values())
        row = [name, *map(_cell, arms)]
        progress(" | ".join(row))
        yield row


def _refill_row(case: str, trace: Trace, restarts: tuple[float, ...] = ()) -> list[str]:
    plain, warmed = simulate_fleet(trace, ["learned"], FleetSetup(8, restarts=restarts)).arms
    assert plain.time_to_first_token and warmed.time_to_first_token
    assert plain.cost and warmed.cost and warmed.cold_tokens
    row = [
        case,
        f"{warmed.warms}, {warmed.useful_warm_hits}",
        f"{(warmed.cost - warmed.cold_tokens) / plain.cost:.2%}",
        f"{warmed.cost / plain.cost - 1:+.1%}",
        f"{plain.time_to_first_token.mean:.2f} s → {warmed.time_to_first_token.mean:.2f} s",
    ]
    progress(" | ".join(row))
    return row


def _refills(sessions: Trace, mooncake: Trace) -> Iterator[list[str]]:
    for name, trace in (("sessions", sessions), ("Mooncake", mooncake)):
        middle = trace.requests[len(trace.requests) // 2].at
        yield _refill_row(name, trace)
        rolling = tuple(middle + 120 * number for number in range(RESTARTS))
        yield _refill_row(f"{name}, rolling restart", trace, rolling)


def _summary(changes: Sequence[float]) -> list[str]:
    error = statistics.stdev(changes) / math.sqrt(len(changes))
    return [
        f"{statistics.fmean(changes):+.2%} ± {error:.2%}",
        f"{min(changes):+.1%} to {max(changes):+.1%}",
        f"{sum(change > 0 for change in changes)} of {len(changes)}",
    ]


def _refills_against_chance(sessions: Trace, shuffles: int) -> list[list[str]]:
    """Any change reorders all later events, so one that cannot matter shows what chance alone does."""
    setup = FleetSetup(8)
    nudged = replace(setup, prefill_rate=setup.prefill_rate * 1.0005)
    refilled, control = [], []
    for seed in range(1, shuffles + 1):
        trace = shuffled(sessions, seed)
        plain, warmed = simulate_fleet(trace, ["learned"], setup).arms
        (faster,) = simulate_fleet(trace, [], nudged).arms
        assert plain.cost and warmed.cost and faster.cost
        refilled.append(warmed.cost / plain.cost - 1)
        control.append(faster.cost / plain.cost - 1)
        progress(f"shuffle {seed}: {warmed.warms} refills, {refilled[-1]:+.2%}; control {control[-1]:+.2%}")
    return [["`learned`", *_summary(refilled)], ["no refills, prefill 0.05% faster", *_summary(control)]]


def main(
    agent_sessions: Path,
    mooncake: Path,
    queues: bool = True,
    refills: bool = True,
    shuffles: Annotated[int, typer.Option(min=2, help="Orders of the sessions to try refills on.")] = 12,
) -> None:
    traces = read_trace(agent_sessions), read_trace(mooncake)
    if queues:
        print(markdown(["trace and replicas", *QUEUES], _queues(*traces)), flush=True)
    if refills:
        header = [
            "on 8 replicas",
            "refills, and hits on them",
            "their prefill",
            "all prefill",
            "mean first token",
        ]
        print(markdown(header, _refills(*traces)), flush=True)
        header = ["all prefill against `demand-only`", "mean and standard error", "range", "rose in"]
        print(markdown(header, _refills_against_chance(traces[0], shuffles)))


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
