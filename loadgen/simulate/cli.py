"""`loadgen simulate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from gateway.errors import BadInput
from loadgen.reports import Report, describe, emit
from loadgen.simulate.arms import Conditions, calibrate, reasons_not_to_warm, simulate_arm
from loadgen.simulate.budgets import Limits
from loadgen.simulate.workload import DEFAULT_TERMS, Overrides
from loadgen.traces import Trace, read_trace, with_one_offs
from policies.warming import DEFAULT_POLICY, LIVE_POLICIES

POLICIES = (*LIVE_POLICIES, "oracle")
RECORDED = "; a recording has its own"


def _engines(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=text, rich_help_panel="Self-hosted engines")
    return option


def simulate(
    trace: Annotated[Path, typer.Argument(help="A recording, or any trace that replay reads.")],
    policy: Annotated[
        list[str] | None,
        typer.Option(help=f"Any of {', '.join(POLICIES)}, with commas. Default: {DEFAULT_POLICY}."),
    ] = None,
    cache_ttl: Annotated[float | None, typer.Option(help=f"Seconds. Default: 300{RECORDED}.")] = None,
    read_price: Annotated[
        float | None, typer.Option(help=f"Default: 0.1 of the input price{RECORDED}.")
    ] = None,
    write_price: Annotated[float | None, typer.Option(help=f"Default: 1.25{RECORDED}.")] = None,
    rpm: Annotated[int | None, typer.Option(help="The provider's limit on requests a minute.")] = None,
    tpm: Annotated[int | None, typer.Option(help="Its limit on input tokens a minute.")] = None,
    warm_tpm: Annotated[int | None, typer.Option(help="The most that warms may use a minute.")] = None,
    session_spacing: Annotated[
        float, typer.Option(help="Seconds between the starts of agent sessions.")
    ] = 60,
    one_offs: Annotated[int, typer.Option(help="Mix in this many requests that never return.")] = 0,
    hints: Annotated[float, typer.Option(help="The share of conversations that report their end.")] = 0,
    block_size: Annotated[int | None, typer.Option(help="Tokens that each hash stands for.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the one-offs and who gives hints.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write the report as one page.")] = None,
    replicas: Annotated[int | None, _engines("Simulate this many engines instead of a provider.")] = None,
    cache_tokens: Annotated[int, _engines("Each engine's GPU cache.")] = 1_000_000,
    prefill_rate: Annotated[float, _engines("Tokens a second.")] = 6000,
    host_tokens: Annotated[int, _engines("Each engine's cache in host memory.")] = 0,
    shared_tokens: Annotated[int, _engines("A storage tier that all engines share.")] = 0,
    routing: Annotated[str, _engines("Routers to compare, with commas.")] = "cache-aware",
    restart: Annotated[list[float] | None, _engines("Restart a replica at this second.")] = None,
) -> None:
    """Work out what each policy would cost on a trace, with no upstream and no waiting."""
    policies = _policies(policy or [DEFAULT_POLICY])
    for flag, value, least, most in (
        ("--cache-ttl", cache_ttl, 0.1, 1e7),
        ("--read-price", read_price, 0, 1000),
        ("--write-price", write_price, 0, 1000),
        ("--rpm", rpm, 1, 1e12),
        ("--tpm", tpm, 1, 1e12),
        ("--warm-tpm", warm_tpm, 0, 1e12),
        ("--hints", hints, 0, 1),
    ):
        if value is not None and not least <= value <= most:
            raise BadInput(f"{flag}: {value:g} is outside {least:g} to {most:g}")
    conditions = Conditions(
        Overrides(cache_ttl, read_price, write_price), Limits(rpm, tpm, warm_tpm), hints, seed
    )
    if replicas is not None and conditions != Conditions(seed=seed):
        raise BadInput(
            "--replicas: an engine has no TTL, prices, rate limits or hints, so leave those flags out"
        )
    loaded = read_trace(trace, block_size=block_size, session_spacing=session_spacing)
    if replicas is None:
        report = _on_provider(_without_engines(loaded), policies, conditions, one_offs)
    else:
        from loadgen.fleet.simulate import FleetSetup, simulate_fleet

        setup = FleetSetup(
            replicas=replicas,
            cache_tokens=cache_tokens,
            prefill_rate=prefill_rate,
            host_tokens=host_tokens,
            shared_tokens=shared_tokens,
            routing=routing,
            restarts=tuple(restart or ()),
        )
        report = simulate_fleet(with_one_offs(loaded, one_offs, seed), policies, setup)
    emit(report, as_json=as_json, html=html)


def _policies(given: list[str]) -> list[str]:
    names = [name.strip() for each in given for name in each.split(",") if name.strip()]
    for name in names or [""]:
        if name not in POLICIES:
            raise BadInput(f"--policy: unknown policy {name!r}; choose from {', '.join(POLICIES)}")
    return list(dict.fromkeys(["demand-only", *names]))


def _without_engines(trace: Trace) -> Trace:
    kept = [request for request in trace.requests if not request.recorded or request.recorded.terms.ttl]
    if not kept:
        raise BadInput(f"{trace.name}: recorded on an engine, which has no TTL or bill; give --replicas N")
    if left_out := len(trace.requests) - len(kept):
        note = f"{left_out:,} requests went to engines, which have no bill, and are left out; see --replicas."
        return replace(trace, requests=kept, notes=[*trace.notes, note])
    return trace


def _on_provider(trace: Trace, policies: list[str], conditions: Conditions, one_offs: int) -> Report:
    calibration = calibrate(trace)
    trace = with_one_offs(trace, one_offs, conditions.seed)
    notes = [*trace.notes, *reasons_not_to_warm(trace, policies, conditions.overrides)]
    if conditions.hints:
        notes.append(
            f"{conditions.hints:.0%} of conversations report their end with their last request."
            " That is an upper bound, since people leave sessions open."
        )
    arms = []
    for name in policies:
        if sys.stderr.isatty():
            print(f"Simulating {name} on {len(trace.requests):,} requests", file=sys.stderr)
        arms.append(simulate_arm(trace, name, conditions))
    first = trace.requests[0].recorded
    ttl = conditions.overrides.apply(first.terms if first else DEFAULT_TERMS).ttl
    limits = conditions.limits
    setting = describe(trace, cache_ttl=ttl, rpm=limits.rpm, tpm=limits.tpm)
    return Report(evidence="simulated", arms=arms, setting=setting, calibration=calibration, notes=notes)
