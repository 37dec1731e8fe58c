"""One run: a new gateway under one policy, the limiter, and the contract's traffic, on a running engine."""

import json
import os
import secrets
import subprocess
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
from msgspec import Struct

from bench.engines.contract import PLANNED, Contract
from bench.engines.figures import Figures, figures_of
from bench.engines.launch import ROOT, Recipe, scrape
from bench.engines.limiter import Limiter, Passage
from bench.engines.traffic import Traffic, timetable
from loadgen.replay import bill
from loadgen.replay.arm import ENGINE_TERMS
from loadgen.replay.clients import AiohttpSender
from loadgen.replay.options import Options
from loadgen.replay.processes import fetch, run_gateway
from loadgen.replay.resources import Meter
from loadgen.replay.sending import Result, send_trace
from loadgen.replay.status import Totals, read_status
from loadgen.reports import Arm, ArmTally
from policies.events import Usage

Evidence = Literal["real", "simulated"]
_REQUEST_SECONDS = 120.0
_HIT_COUNTERS = {
    "vllm:prompt_tokens_by_source_total/local_cache_hit": "local",
    "vllm:prompt_tokens_by_source_total/external_kv_transfer": "external",
    "sglang:cached_tokens_total/device": "local",
    "sglang:cached_tokens_total/host": "host",
    "sglang:cached_tokens_total/storage": "storage",
}


class Target(NamedTuple):
    """An engine that is up."""

    recipe: Recipe
    url: str
    pids: Sequence[int]
    versions: dict[str, str]
    evidence: Evidence = "real"


class Machine(Struct):
    cores: int
    load: float
    other_cores: float
    """What processes outside the benchmark used, on average."""
    commit: str | None


class Run(Struct):
    contract: Contract
    evidence: Evidence
    repeat: int
    versions: dict[str, str]
    arm: Arm
    figures: Figures
    tier_counters: dict[str, float]
    """How far each rose."""
    gateway_totals: Totals | None
    machine: Machine
    passages: list[Passage] = []


async def measure(target: Target, contract: Contract, repeat: int, policy: str, folder: Path) -> Run:
    recipe, traffic = target.recipe, Traffic(timetable(contract, repeat), secrets.token_hex(8))
    keep_warm = _keep_warm_files(traffic, contract.chosen if policy == PLANNED else [], folder)
    limiter = Limiter(target.url, contract.speed, traffic.subject_of)
    before = await _counters(target)
    async with limiter.serving() as url:
        config = contract.gateway_config(policy, url, recipe.kind, recipe.shared_tier_tokens, keep_warm)
        async with run_gateway(config, folder) as gateway:
            meters = Meter(lambda: [gateway.pid]), Meter(lambda: target.pids)
            began, others = time.monotonic(), _others_cpu_seconds()
            async with meters[0].running(), meters[1].running():
                results = await _send(traffic, gateway.url, contract.speed)
            seconds, others = time.monotonic() - began, _others_cpu_seconds() - others
            status = await read_status(gateway.url)
    if await fetch(f"{target.url}/health") is None:
        raise RuntimeError(f"{recipe.label} broke down during a run")
    rose = {name: value - before.get(name, 0) for name, value in (await _counters(target)).items()}

    figures = figures_of(limiter.passages, contract)
    arm = _arm(policy, results, limiter.passages, figures, seconds)
    arm.label, arm.gateway, arm.engine = recipe.label, *(meter.resources() for meter in meters)
    arm.hits_by_tier = {
        tier: round(rose[name]) for name, tier in _HIT_COUNTERS.items() if rose.get(name)
    } or None
    arm.planning_latency = status.totals.planning_seconds if status else None
    for used in filter(None, (arm.gateway, arm.engine)):
        used.network_bytes = None  # It is counted by namespace, which they share.
        others -= used.cpu_seconds or 0
    machine = Machine(
        os.cpu_count() or 1, round(os.getloadavg()[0], 1), round(max(0, others) / seconds, 2), _commit()
    )
    return Run(
        contract,
        target.evidence,
        repeat,
        target.versions,
        arm,
        figures,
        {name: rose.get(name, 0) for name in recipe.tier_counters},
        status.totals if status else None,
        machine,
        limiter.passages,
    )


def _keep_warm_files(traffic: Traffic, keys: Sequence[str], folder: Path) -> list[Path]:
    paths = [folder / f"keep-warm-{number}.json" for number in range(len(keys))]
    for key, path in zip(keys, paths, strict=True):
        path.write_text(json.dumps(traffic.prefix(key)))
    return paths


async def _send(traffic: Traffic, url: str, speed: float) -> list[Result]:
    options = Options(speed=speed, timeout=_REQUEST_SECONDS)
    async with aclosing(AiohttpSender(url, None)) as sender:
        return await send_trace(traffic.requests(), traffic.outgoing, sender, options, (), lambda: None)


def _arm(
    policy: str, results: list[Result], passages: list[Passage], figures: Figures, seconds: float
) -> Arm:
    """The figures that `loadgen replay` reports, with the warms and violations that the limiter saw."""
    tally = ArmTally(policy)
    bill.tally_requests(tally, results, bill.prices_by_model([], ENGINE_TERMS), 1.0)
    for warm in (each for each in passages if each.is_warm):
        tally.warm(warm.at, Usage(warm.input_tokens, warm.output_tokens, warm.read_tokens), ENGINE_TERMS)
    arm = tally.arm(wasted_writes=figures.wasted_warms, wall_seconds=seconds)
    arm.quota_violations, arm.useful_warm_hits = figures.violations, figures.useful_warms
    arm.series = arm.captured_value = None
    return arm


async def _counters(target: Target) -> dict[str, float]:
    tier = target.recipe.tier_metrics
    return await scrape(f"{target.url}/metrics") | (await scrape(tier) if tier else {})


def _others_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system) - time.process_time()


def _commit() -> str | None:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    return None
