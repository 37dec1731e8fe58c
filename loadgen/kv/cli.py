"""`loadgen kv`. PyTorch is imported only once a command needs it."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from gateway.errors import BadInput
from loadgen.kv.gate import differences, read_result
from loadgen.kv.manifest import DEFAULT_MODEL, TINY_MODEL, Manifest, Setup

INSTALL = (
    'the KV benchmark needs PyTorch and transformers. In the project\'s folder, run: pip install ".[kv]"'
)
DEFAULT = Setup()
# Long outputs, and enough requests, rounds and cases for a verdict.
RUN = Setup(output_tokens=256, requests=32, concurrency=32, rounds=5, cases=320)

app = typer.Typer(help="Compare KV-cache policies on one model, memory pool and workload.")

Folder = Annotated[Path, typer.Argument(help="Where results go. A run that is there already is resumed.")]
ModelName = Annotated[str, typer.Option(help=f"A Llama-style model, by name or folder, or {TINY_MODEL}.")]
Revision = Annotated[str | None, typer.Option(help="The model's branch or commit.")]
Device = Annotated[str, typer.Option(help="cpu or cuda.")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16 or float16.")]
Threads = Annotated[int, typer.Option(help="CPU threads.")]
Clock = Annotated[str | None, typer.Option(help="process-cpu (the default on one CPU thread) or wall.")]
Text = Annotated[str | None, typer.Option(help="A UTF-8 file. By default, Python's language reference.")]
Prompt = Annotated[int, typer.Option(help="The length of each prompt.")]
Output = Annotated[int, typer.Option(help="The mean length of an output.")]
Cases = Annotated[int, typer.Option(help="Quality cases, each with one pass key.")]
Minutes = Annotated[float | None, typer.Option(min=0, help="Start no more work after this long.")]
Stress = Annotated[bool, typer.Option(help="Run the stress scenarios.")]
Workers = Annotated[
    int, typer.Option(min=1, max=256, help="Processes for the cases and stress. Rounds run alone.")
]


@app.callback(invoke_without_command=True)
def require_extra(context: typer.Context) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise BadInput(INSTALL)
    # Pages are gathered from all over the pool, which is slow without huge memory pages under it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def _setup(options: dict[str, Any]) -> Setup:
    chosen = {
        key: value for key, value in options.items() if key in Setup.__struct_fields__ and value is not None
    }
    if chosen.get("arrival_gap") == 0:
        del chosen["arrival_gap"]
    one_thread = chosen["device"] == "cpu" and chosen["threads"] == 1
    chosen["clock"] = chosen.get("clock") or ("process-cpu" if one_thread else "wall")
    try:
        return msgspec.convert(chosen, Setup)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).partition(" - at `$.")
        raise BadInput(f"--{key.rstrip('`').replace('_', '-')}: {cause}") from error


def _listed(values: list[str] | None) -> list[str]:
    return [name.strip() for listed in values or [] for name in listed.split(",")]


@app.command()
def run(
    context: typer.Context,
    folder: Folder,
    arm: Annotated[
        list[str] | None, typer.Option(help="Arms, repeated or with commas. By default, all.")
    ] = None,
    model: ModelName = DEFAULT_MODEL,
    revision: Revision = None,
    device: Device = DEFAULT.device,
    dtype: Dtype = DEFAULT.dtype,
    threads: Threads = DEFAULT.threads,
    clock: Clock = None,
    text: Text = None,
    prompt_tokens: Prompt = DEFAULT.prompt_tokens,
    output_tokens: Output = RUN.output_tokens,
    cases: Cases = RUN.cases,
    rounds: Annotated[int, typer.Option(help="Timed runs of each arm.")] = RUN.rounds,
    requests: Annotated[int, typer.Option(help="Requests in a timed run.")] = RUN.requests,
    concurrency: Annotated[int, typer.Option(help="Requests running at once.")] = RUN.concurrency,
    memory_cap_mib: Annotated[
        float | None, typer.Option(help="The size of the pool. By default, room for a third of the requests.")
    ] = None,
    block_size: Annotated[int, typer.Option(help="Tokens in a page.")] = DEFAULT.block_size,
    prefix_reuse: Annotated[bool, typer.Option(help="Let arms share prefixes.")] = DEFAULT.prefix_reuse,
    starvation_seconds: Annotated[
        float, typer.Option(help="A request is starved after this long with no token in its turn.")
    ] = DEFAULT.starvation_seconds,
    price_per_hour: Annotated[float | None, typer.Option(help="The device's price in USD.")] = None,
    seed: int = DEFAULT.seed,
    stress: Stress = True,
    minutes: Minutes = None,
    arrival_gap: Annotated[float, typer.Option(help="The mean number of steps between arrivals.")] = 8,
    workers: Workers = 1,
    only: Annotated[
        list[str] | None,
        typer.Option(help="Do only these parts now: cases, stress or rounds, repeated or with commas."),
    ] = None,
) -> None:
    """Score, time and stress the arms, and write one result for each."""
    setup = _setup(context.params)
    from loadgen.kv.benchmark import PARTS, Benchmark

    if unknown := [part for part in _listed(only) if part not in PARTS]:
        raise BadInput(f"--only {unknown[0]}: not one of {', '.join(PARTS)}")
    benchmark = Benchmark(setup, _listed(arm), folder, size_pool=memory_cap_mib is None)
    benchmark.run(stress=stress, minutes=minutes, workers=workers, only=_listed(only) or PARTS)
    report(folder)


@app.command()
def rerun(
    result: Annotated[Path, typer.Argument(help="A result of `run`.")],
    folder: Folder,
    stress: Stress = True,
    minutes: Minutes = None,
    workers: Workers = 1,
) -> None:
    """Run a result's arm again from its manifest, and say what could not be kept the same."""
    pinned = read_result(result).manifest
    try:
        manifest = msgspec.convert(pinned, Manifest)
    except msgspec.ValidationError as error:
        raise BadInput(f"{result}: no usable manifest: {error}") from error
    again = folder / f"{manifest.arm.name}.json"
    if again.resolve() == result.resolve():
        raise BadInput(f"{folder}: holds the result itself; use a new folder")
    from loadgen.kv.benchmark import Benchmark

    Benchmark(manifest.setup, [manifest.arm.name], folder).run(
        stress=stress, minutes=minutes, workers=workers
    )
    report(folder)
    for difference in differences(pinned, read_result(again).manifest):
        print(f"warning: the manifests differ in {difference}", file=sys.stderr)


@app.command()
def bridge(
    context: typer.Context,
    folder: Folder,
    source: Annotated[str, typer.Option(help="The model whose cache is mapped.")] = DEFAULT_MODEL,
    source_revision: Revision = None,
    model: Annotated[
        str, typer.Option(help="The model that uses it.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    revision: Revision = None,
    texts: Annotated[int, typer.Option(min=1, max=10_000, help="Held-out texts to fit the maps on.")] = 16,
    device: Device = DEFAULT.device,
    dtype: Dtype = DEFAULT.dtype,
    threads: Threads = DEFAULT.threads,
    clock: Clock = None,
    text: Text = None,
    prompt_tokens: Prompt = DEFAULT.prompt_tokens,
    output_tokens: Output = DEFAULT.output_tokens,
    cases: Cases = 16,
    seed: int = DEFAULT.seed,
    minutes: Minutes = None,
) -> None:
    """CacheBridge: map one model's cache to another's, and compare with a fresh prefill."""
    setup = _setup(context.params)
    from loadgen.kv.bridge import Bridge
    from loadgen.kv.report import bridge_table

    print(bridge_table(Bridge(setup, source, source_revision, texts, folder).run(minutes)))


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="The folder of a run.")],
    plot: Annotated[
        Path | None, typer.Option(help="Draw quality against KV memory in this SVG file.")
    ] = None,
) -> None:
    """Print a run's tables, with each arm's verdict."""
    from loadgen.kv.report import write_report

    write_report(folder, plot)
