"""The queue, steps and refills in front of real engines.

bench/engines/setup.sh all && python -m bench.queue.engines agent-sessions.tar.xz
"""

import asyncio
import secrets
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from bench.engines.launch import MODEL, Engine, isolate, warm_up
from bench.queue import workloads
from bench.queue.drive import drive, prefilled, steps_sent
from bench.queue.outcomes import RESULTS, Outcome, Outcomes, spread
from bench.tables import markdown, progress, verdict
from gateway.errors import BadInput, run_command
from loadgen.replay.options import Options
from loadgen.replay.processes import Server, run_gateway
from loadgen.traces import Trace, read_trace
from policies.routing.settings import PoolSettings

_QUIET_SECONDS = 15.0
"""Refills are over when the engine has prefilled nothing for this long."""
_MOST_QUIET_SPELLS = 20


class Setup(NamedTuple):
    recipe: str
    flags: str
    arms: Mapping[str, Sequence[str]]
    """By workload."""
    engine_priority: str = "off"


SETUPS = {
    "vllm": Setup(
        "vllm",
        "",
        {
            "sessions": ("arrival", "cache-aware", "lead-1"),
            "openings": ("arrival", "cache-aware"),
            "long": ("no-steps", "cache-aware"),
            "short": ("arrival", "cache-aware", "lead-1", "lead-2"),
            "restart": ("demand-only", "learned"),
        },
    ),
    "sglang-lpm": Setup(
        "sglang",
        "--schedule-policy lpm",
        {"sessions": ("arrival", "cache-aware"), "openings": ("arrival", "cache-aware")},
    ),
    # As in deploy/engines/sglang.sh. Priorities rule out `lpm`.
    "sglang-priority": Setup(
        "sglang",
        "--enable-priority-scheduling --default-priority-value 0",
        {"sessions": ("cache-aware",)},
        engine_priority="native",
    ),
}
POOLS: dict[str, dict[str, object]] = {
    "arrival": {"queue": "arrival"},
    "no-steps": {"queue_step_seconds": 0},
    "lead-1": {"prefill_lead_seconds": 1},
    "lead-2": {"prefill_lead_seconds": 2},
}
WORKLOADS: dict[str, Callable[[Trace, int, bool, int], workloads.Workload]] = {
    "sessions": workloads.sessions,
    "openings": workloads.openings,
    "long": workloads.long_prompts,
    "short": workloads.short_requests,
}
KINDS = (*WORKLOADS, "restart")


class Case(NamedTuple):
    setup: str
    workload: str
    arm: str


class Run(NamedTuple):
    case: Case
    seed: int
    pace: int = 1

    @property
    def name(self) -> str:
        return "_".join((*self.case, str(self.seed)))


def plan(setup: str, kinds: Sequence[str], runs: int, pace: int) -> Iterator[Run]:
    """The order of the arms alternates, so that a drift in the machine's speed favours none."""
    for kind, arms in SETUPS[setup].arms.items():
        for seed in range(0 if kind not in kinds else 1 if kind == "restart" else runs):
            for arm in arms[:: -1 if seed % 2 else 1]:
                yield Run(Case(setup, kind, arm), seed, pace)


def _gateway(engine: Engine, run: Run, folder: Path) -> AbstractAsyncContextManager[Server]:
    setup, workload, arm = run.case
    # A quick engine is through the longest prompt that fits its cache before a step of the usual length.
    steps = {"queue_step_seconds": PoolSettings().queue_step_seconds / run.pace} if workload == "long" else {}
    upstream = {
        "urls": [engine.url],
        "kind": engine.recipe.kind,
        "engine_priority": SETUPS[setup].engine_priority,
        "pool": POOLS.get(arm, steps),
    }
    (logs := folder / run.name).mkdir(exist_ok=True)
    policy = "learned" if arm == "learned" else "demand-only"
    return run_gateway({"policy": policy, "upstreams": [upstream]}, logs)


async def _send(
    work: workloads.Workload, gateway: Server, engine: Engine, salt: str | None = None
) -> Outcome:
    options = Options(
        kind="vllm", model=MODEL, scale=work.scale, speed=work.speed, max_output=work.max_output, paced=True
    )
    return await drive(work.trace, options, [gateway.url], [engine.url], simulated=False, salt=salt)


async def _restart(engine: Engine, runs: Sequence[Run], saved: Outcomes) -> None:
    """One restart serves every arm, each with a gateway and hot prefixes of its own."""
    async with AsyncExitStack() as stack:
        gateways = {run: await stack.enter_async_context(_gateway(engine, run, saved.folder)) for run in runs}
        salts = {run: secrets.token_hex(8) for run in runs}
        for run, gateway in gateways.items():
            await _send(workloads.hot_questions(range(3)), gateway, engine, salts[run])
        await engine.restart()
        await warm_up(engine)
        for _ in range(_MOST_QUIET_SPELLS):
            before = await prefilled([engine.url])
            await asyncio.sleep(_QUIET_SECONDS)
            if await prefilled([engine.url]) == before:
                break
        for run, gateway in gateways.items():
            saved[run.name] = await _send(workloads.hot_questions(range(3, 4)), gateway, engine, salts[run])


async def _measure(setup: str, runs: Sequence[Run], whole: Trace, smoke: bool, saved: Outcomes) -> None:
    engine = Engine(SETUPS[setup].recipe, saved.folder / setup)
    engine.recipe.command += SETUPS[setup].flags.split()
    progress(f"Starting {setup}: {engine.versions()}")
    async with engine:
        await warm_up(engine)
        for run in (run for run in runs if run.case.workload in WORKLOADS):
            async with _gateway(engine, run, saved.folder) as gateway:
                await _send(workloads.primer(), gateway, engine)
                work = WORKLOADS[run.case.workload](whole, run.seed, smoke, run.pace)
                outcome = await _send(work, gateway, engine)
                outcome.steps = await steps_sent([gateway.url])
            saved[run.name] = outcome
            progress(f"{run.name}, in {outcome.seconds:.0f} s: {' | '.join(_cells([outcome]))}")
        if restarts := [run for run in runs if run.case.workload == "restart"]:
            await _restart(engine, restarts, saved)


_COLUMNS = {
    "prefilled": ("prefilled", ",.0f"),
    "cached": ("hit_rate", ".0%"),
    "mean first token, s": ("mean", ".2f"),
    "longest, s": ("longest", ".1f"),
    "requests a second": ("throughput", ".2f"),
    "steps": ("steps", ".0f"),
    "failed": ("failures", ".0f"),
    "load average": ("load", ".1f"),
}


def _cells(outcomes: Sequence[Outcome]) -> list[str]:
    return [spread([getattr(each, field) for each in outcomes], form) for field, form in _COLUMNS.values()]


class Comparison(NamedTuple):
    what: str
    ours: Case
    baseline: Case
    figure: str
    is_met: Callable[[float], bool] | None = None
    """Given the change in the figure."""
    target: str = ""


COMPARISONS = (
    *(
        Comparison(
            f"vLLM, tokens prefilled for {traffic} with `{arm}` against `arrival`",
            Case("vllm", traffic, arm),
            Case("vllm", traffic, "arrival"),
            "prefilled",
            lambda change: change <= -0.25,
            "25% fewer",
        )
        for traffic in ("sessions", "openings")
        for arm in SETUPS["vllm"].arms[traffic][1:]
    ),
    Comparison(
        "vLLM, mean first token against no steps",
        Case("vllm", "long", "cache-aware"),
        Case("vllm", "long", "no-steps"),
        "mean",
        lambda change: change < 0,
        "sooner",
    ),
    *(
        Comparison(
            f"vLLM, short requests a second with `{arm}` against `arrival`",
            Case("vllm", "short", arm),
            Case("vllm", "short", "arrival"),
            "throughput",
            lambda change: change >= -0.05,
            "at most 5% fewer",
        )
        for arm in ("cache-aware", "lead-1", "lead-2")
    ),
    Comparison(
        "vLLM, tokens that hot requests prefill after a restart, `learned` against `demand-only`",
        Case("vllm", "restart", "learned"),
        Case("vllm", "restart", "demand-only"),
        "prefilled",
        lambda change: change <= -0.7,
        "70% fewer",
    ),
    *(
        Comparison(
            f"SGLang with {order} and our queue, {name} for {traffic} against `lpm` alone",
            Case(setup, traffic, "cache-aware"),
            Case("sglang-lpm", traffic, "arrival"),
            figure,
        )
        for setup, order in (("sglang-lpm", "`lpm`"), ("sglang-priority", "priorities"))
        for traffic in SETUPS[setup].arms
        for figure, name in (("prefilled", "tokens prefilled"), ("mean", "mean first token"))
    ),
)


def verdicts(outcomes: Mapping[Case, Mapping[int, Outcome]]) -> Iterator[str]:
    """Runs are paired by their seed, and a target is judged on their sum."""
    for what, case, baseline, figure, is_met, target in COMPARISONS:
        ours, theirs = outcomes.get(case, {}), outcomes.get(baseline, {})
        if not (seeds := sorted(ours.keys() & theirs.keys())):
            continue
        new, old = ([getattr(arm[seed], figure) for seed in seeds] for arm in (ours, theirs))
        change = statistics.fmean(new) / statistics.fmean(old) - 1
        each = ", ".join(f"{one / other - 1:+.0%}" for one, other in zip(new, old, strict=True))
        line = f"{what}: {change:+.1%} (by run: {each})."
        if is_met:
            failed = any(arm[seed].failures for arm in (ours, theirs) for seed in seeds)
            untried = baseline.arm == "no-steps" and not all(ours[seed].steps for seed in seeds)
            line += f" Target: {target}: {verdict(None if failed or untried else is_met(change))}."
        yield line


def main(
    agent_sessions: Path,
    setups: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(SETUPS)}.")] = None,
    only: Annotated[str, typer.Option(help=f"Of {', '.join(KINDS)}.")] = ",".join(KINDS),
    runs: Annotated[int, typer.Option(min=1)] = 3,
    pace: Annotated[int, typer.Option(min=1, help="The engine's prefill rate, in 200 tokens a second.")] = 1,
    smoke: Annotated[bool, typer.Option(help="One tiny run of each, to show only that it works.")] = False,
    resume: Annotated[bool, typer.Option(help="Keep the runs that already have a result.")] = False,
    results: Path = RESULTS,
) -> None:
    for given, known in (setups or (), SETUPS), (only.split(","), KINDS):
        if unknown := set(given) - set(known):
            raise BadInput(f"unknown {unknown.pop()!r}: choose from {', '.join(known)}")
    isolate()
    whole = read_trace(agent_sessions)
    folder = ("engines-smoke" if smoke else "engines") + ("" if pace == 1 else f"-pace-{pace}")
    saved = Outcomes(results.resolve() / folder, resume=resume)
    outcomes: dict[Case, dict[int, Outcome]] = {}
    failed = False
    for setup in setups or SETUPS:
        planned = list(plan(setup, only.split(","), 1 if smoke else runs, pace))
        try:
            if left := [run for run in planned if run.name not in saved]:
                asyncio.run(_measure(setup, left, whole, smoke, saved))
        except Exception:  # One engine's failure must not cost the others' results.
            traceback.print_exc()
            failed = True
        for run in (run for run in planned if run.name in saved):
            outcomes.setdefault(run.case, {})[run.seed] = saved[run.name]
    rows = [[*case, str(len(each)), *_cells(list(each.values()))] for case, each in outcomes.items()]
    print(markdown(["engine", "traffic", "arm", "runs", *_COLUMNS], rows))
    print("Real engines. A cell gives the median and the range of the runs.")
    print(*(["A smoke run gives no verdict."] if smoke else verdicts(outcomes)), sep="\n")
    raise typer.Exit(failed)


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
