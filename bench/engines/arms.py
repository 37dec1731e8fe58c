"""Replays one trace on each real engine and cache tier, with and without warming, and prints one table.

bench/engines/setup.sh all && python -m bench.engines.arms
"""

import asyncio
import os
import traceback
from collections import Counter
from pathlib import Path
from typing import Annotated, cast

import msgspec
import typer

from bench.engines import workload
from bench.engines.launch import MODEL, RECIPES, RESULTS, Engine, isolate, scrape, warm_up
from bench.engines.workload import HotRequests
from gateway.config import Kind
from gateway.errors import BadInput, run_command
from loadgen.replay.options import Hooks, Options
from loadgen.replay.run import run_replay
from loadgen.reports import Arm, Report, Setting, emit

POLICIES = ("demand-only", "learned")
QUIET_SECONDS = 30.0
HICACHE = Arm("demand-only", label="SGLang + HiCache", not_measured="it needs CUDA, and these are CPU builds")
_HIT_COUNTERS = {
    "vllm:prompt_tokens_by_source_total/local_cache_hit": "local",
    "vllm:prompt_tokens_by_source_total/external_kv_transfer": "external",
    "sglang:cached_tokens_total/device": "local",
    "sglang:cached_tokens_total/host": "host",
    "sglang:cached_tokens_total/storage": "storage",
}


class Outcome(msgspec.Struct):
    """One engine's two arms. Every list is in the order of `POLICIES`."""

    versions: dict[str, str]
    report: Report
    after_churn: list[HotRequests]
    after_restart: list[HotRequests]
    tier_counters: list[dict[str, float]]
    load: list[float]
    version: int = 1


class _Counters:
    """How far the counters of a page rose in each arm, through restarts that set them back to zero."""

    def __init__(self, url: str | None) -> None:
        self.arms: list[Counter[str]] = []
        self._url = url
        self._before: dict[str, float] = {}

    async def begin_arm(self) -> None:
        self.arms.append(Counter())
        await self.mark()

    async def mark(self) -> None:
        self._before = await scrape(self._url) if self._url else {}

    async def collect(self) -> None:
        before = self._before
        await self.mark()
        self.arms[-1].update(
            {name: round(value - before.get(name, 0)) for name, value in self._before.items()}
        )


async def measure(engine: Engine, folder: Path) -> Outcome:
    recipe, load = engine.recipe, []
    own, tier = _Counters(f"{engine.url}/metrics"), _Counters(recipe.tier_metrics)

    async def before_arm(_: str) -> None:
        await asyncio.gather(own.begin_arm(), tier.begin_arm())

    async def after_arm(_: str) -> None:
        await asyncio.gather(own.collect(), tier.collect())
        load.append(round(os.getloadavg()[1], 1))

    async def restart() -> None:
        await own.collect()
        await engine.restart()
        await warm_up(engine)
        await own.mark()

    work = workload.churn(folder, bursts=1, quiet=QUIET_SECONDS, restart=True)
    options = Options(
        policies=POLICIES,
        upstreams=[engine.url],
        kind=cast(Kind, recipe.kind),
        model=MODEL,
        label=recipe.label,
        max_output=4,
        gateway_config={"warm_client_keys": True},
        upstream_config={"pool": {"shared_tier_tokens": recipe.shared_tier_tokens}},
    )
    hooks = Hooks(
        before_arm=before_arm,
        after_arm=after_arm,
        events=work.events(restart),
        engine_pids=lambda: engine.pids,
    )
    await warm_up(engine)
    replay = await run_replay(work.trace, options, hooks)
    for arm, rose in zip(replay.report.arms, own.arms, strict=True):
        arm.hits_by_tier = {tier: rose[name] for name, tier in _HIT_COUNTERS.items() if rose[name]} or None
    return Outcome(
        engine.versions(),
        replay.report,
        [workload.hot_requests(run.results, work.after_churn) for run in replay.runs],
        [workload.hot_requests(run.results, work.after_restart) for run in replay.runs],
        [{name: rose[name] for name in recipe.tier_counters} for rose in tier.arms],
        load,
    )


def _notes(label: str, outcome: Outcome) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in outcome.versions.items())
    cold, warmed = (hot.first_token_seconds[0] for hot in outcome.after_restart)
    notes = [
        f"{label}: {versions}; load average {' and '.join(map(str, outcome.load))}.",
        workload.comparison("  After the burst", *outcome.after_churn),
        workload.comparison("  After the restart", *outcome.after_restart),
        f"  The first of those started after {cold:.2f} s and {warmed:.2f} s ({cold / warmed:.1f}x).",
    ]
    for policy, counters in zip(POLICIES, outcome.tier_counters, strict=True):
        notes += [f"  {policy}: {name} rose by {value:,.0f}." for name, value in counters.items()]
    # The restart ejects and readmits the replica, which is no news.
    return notes + [f"  {note}" for note in outcome.report.notes if "replica_" not in note]


async def _outcome(name: str, results: Path, resume: bool) -> Outcome:
    folder = results / name
    saved = folder / "outcome.json"
    if not (resume and saved.exists()):
        async with Engine(name, folder) as engine:
            saved.write_bytes(msgspec.json.encode(await measure(engine, folder)))
    outcome = msgspec.json.decode(saved.read_bytes(), type=Outcome)
    for counters in outcome.tier_counters:
        if idle := [counter for counter, rose in counters.items() if rose <= 0]:
            raise RuntimeError(f"no bytes went through the tier: {idle[0]} did not rise")
    return outcome


def main(
    engines: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(RECIPES)}.")] = None,
    resume: Annotated[bool, typer.Option(help="Keep the engines that already have a result.")] = False,
    results: Path = RESULTS,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    if unknown := set(engines or ()) - set(RECIPES):
        raise BadInput(f"unknown engine {unknown.pop()!r}: choose from {', '.join(RECIPES)}")
    isolate()
    report, failed = Report(evidence="real", arms=[]), False
    for name in engines or RECIPES:
        try:
            outcome = asyncio.run(_outcome(name, results.resolve(), resume))
        except Exception as error:  # One engine's failure must not cost the others' results.
            traceback.print_exc()
            report.arms.append(Arm(POLICIES[0], label=name, not_measured=str(error)))
            failed = True
            continue
        report.arms += outcome.report.arms
        report.notes += _notes(outcome.report.arms[0].label or name, outcome)
        report.setting = msgspec.structs.replace(cast(Setting, outcome.report.setting), upstream=None)
    report.arms.append(HICACHE)
    report.notes.append("Hits by tier are the engine's own counters, so they include the reads of warms.")
    emit(report, as_json=as_json)
    raise typer.Exit(failed)


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
