"""Holds each real engine and cache tier to one contract, under three policies, and writes one table.

bench/engines/setup.sh all && python -m bench.engines.arms --resume
"""

import asyncio
import signal
import traceback
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from bench.engines import saved, table
from bench.engines.chart import chart
from bench.engines.checks import faults
from bench.engines.contract import PLAN, Contract
from bench.engines.handover import Handover, hand_over
from bench.engines.launch import RECIPES, RESULTS, Engine, isolate, warm_up
from bench.engines.run import Target, measure
from bench.engines.saved import SavedRuns
from bench.engines.traffic import timetable
from bench.tables import progress
from gateway.errors import BadInput, run_command

ON_A_CPU = ("vllm", "lmcache", "mooncake", "nixl", "sglang", "llamacpp")
HICACHE, HANDOVER = "hicache", "handover"
NAMES = (*ON_A_CPU, HICACHE, HANDOVER)
_NEEDS_A_GPU = "it needs CUDA; `make engines ENGINES=hicache` adds it on a machine with a GPU"


async def complete(target: Target, contract: Contract, runs: SavedRuns) -> None:
    for repeat, policy in runs.missing():
        run = await measure(target, contract, repeat, policy, runs.folder)
        runs.add(run)
        figures = (f"{each.title} {table.spread(each.values([run]))}" for each in table.MEASURES)
        progress(f"{run.arm.name}, repeat {repeat + 1}: {'; '.join(figures)}")


async def _run_engine(name: str, contract: Contract, runs: SavedRuns) -> None:
    """The engine starts once. Every run has words of its own, so none finds another's in a cache."""
    if runs.missing():
        async with Engine(name, runs.folder, contract.build) as engine:
            await warm_up(engine, contract.scaled(max(each.tokens for each in contract.prefixes)))
            await complete(Target(engine.recipe, engine.url, engine.pids, engine.versions()), contract, runs)


async def _run_handover(path: Path) -> None:
    if not saved.read(path, Handover):
        saved.write(path, await hand_over(path.parent))


def _attempt(work: Coroutine[Any, Any, None]) -> str | None:
    """The error, if any: one engine's failure must not cost the others' results."""
    try:
        asyncio.run(work)
    except Exception as error:
        traceback.print_exc()
        return str(error) or type(error).__name__
    return None


def _stop_engines_on_signals() -> None:
    """They are in sessions of their own, and would outlive this process. asyncio unwinds on SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda *_: signal.raise_signal(signal.SIGINT))


def _column(name: str, contract: Contract, runs: SavedRuns, error: str | None) -> table.Column:
    runs.folder.mkdir(parents=True, exist_ok=True)
    label, done, why = RECIPES[name](runs.folder, contract.build).label, runs.runs(), ""
    if missing := len(runs.missing()):
        why = error or (_NEEDS_A_GPU if name == HICACHE and not done else f"{missing} runs are still to do")
    return table.Column(label, done, why)


def main(
    engines: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(NAMES)}.")] = None,
    resume: Annotated[bool, typer.Option(help="Keep the runs that are saved under this contract.")] = False,
    results: Path = RESULTS,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    plan: Annotated[Path, typer.Option(help="A file for `warmgate plan`.", show_default=False)] = PLAN,
    scale: Annotated[float, typer.Option(min=0.01, max=1, help="Multiplies the plan's tokens.")] = 0.25,
    speed: Annotated[float, typer.Option(min=1, max=100, help="The plan's seconds in a real one.")] = 10,
    minutes: Annotated[int, typer.Option(min=1, max=600, help="The plan's minutes in a run.")] = 10,
    repeats: Annotated[int, typer.Option(min=1, max=100)] = 3,
    run: Annotated[bool, typer.Option(help="With --no-run, only report what is saved.")] = True,
) -> None:
    if unknown := set(engines or ()) - set(NAMES):
        raise BadInput(f"unknown engine {unknown.pop()!r}: choose from {', '.join(NAMES)}")
    names = (engines or [*ON_A_CPU, HANDOVER]) if run else []
    if names:
        isolate()
        _stop_engines_on_signals()
    contract = Contract.read(plan, scale=scale, speed=speed, minutes=minutes)
    timetable(contract, 0)  # Refuses a plan that gives no traffic, before any engine starts.
    results = results.resolve()
    kept = {name: SavedRuns(results / name, contract, repeats) for name in (*ON_A_CPU, HICACHE)}
    handover_file = results / HANDOVER / "handover.json"
    for name in () if resume else names:
        if name == HANDOVER:
            handover_file.unlink(missing_ok=True)
        else:
            kept[name].clear()
    errors = {
        name: _attempt(
            _run_handover(handover_file) if name == HANDOVER else _run_engine(name, contract, kept[name])
        )
        for name in names
    }

    columns = [_column(name, contract, runs, errors.get(name)) for name, runs in kept.items()]
    handover = saved.read(handover_file, Handover) or errors.get(HANDOVER) or "it is still to do"
    page, full = table.page(columns, contract, handover), table.as_json(columns, contract, handover).decode()
    for file, text in (("engines.md", page), ("engines.json", full), (table.CHART_FILE, chart(columns))):
        (results / file).write_text(text, encoding="utf-8")
    print(full if as_json else page)
    raise typer.Exit(any(errors.values()) or any(faults(column.runs) for column in columns))


if __name__ == "__main__":
    run_command(lambda: typer.run(main))
