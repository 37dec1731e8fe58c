"""A resumable run of several arms: calibrate, then score, time and stress them."""

import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, count
from pathlib import Path

import torch
from msgspec.structs import replace

from gateway.errors import BadInput
from loadgen.kv.arms import ARMS, STRESSED_ARMS
from loadgen.kv.arms.base import KvPolicy, Settings
from loadgen.kv.cache import Store
from loadgen.kv.corpus import Corpus
from loadgen.kv.engine import Engine, Request
from loadgen.kv.journal import Journal, write_json
from loadgen.kv.machine import describe, load_average, make_clock
from loadgen.kv.manifest import Arm, Manifest, Setup
from loadgen.kv.model import Model, load_model
from loadgen.kv.quality import Calibration, score_cases
from loadgen.kv.results import Figures, build_result
from loadgen.kv.serving import binding_pool_mib, measure, workload
from loadgen.kv.stress import scenarios

Work = tuple[str, Callable[[], object]]
CASES_PER_ROUND = 8
PARTS = ("cases", "stress", "rounds")
# Cases are scored together while their caches fit in this much memory.
BATCH_BYTES = {"cpu": 2 * 2**30, "cuda": 8 * 2**30}


def open_model(setup: Setup) -> tuple[Model, Corpus]:
    torch.set_num_threads(setup.threads)
    model = load_model(setup.model, setup.revision, setup.device, setup.dtype)
    corpus = Corpus(setup, model.encode)
    longest = setup.prompt_tokens + max(setup.output_tokens * 3 // 2, len(corpus.case(0).continuation))
    if longest > model.max_positions:
        raise BadInput(
            f"{setup.model}: has {model.max_positions:,} positions; these lengths need {longest:,}"
        )
    return model, corpus


def work_through(journal: Journal, pieces: Iterator[Work], minutes: float | None) -> None:
    deadline = time.monotonic() + 60 * (math.inf if minutes is None else minutes)
    for name, work in pieces:
        if journal.has(name):
            continue
        if time.monotonic() >= deadline:
            print("Out of time. The same command goes on from here.", file=sys.stderr)
            return
        started = time.process_time()
        journal.once(name, work)
        print(f"{name}: {time.process_time() - started:.1f} s of CPU", file=sys.stderr)


def _work_share(run: tuple[Setup, list[str], Path], parts: set[str], deadline: float, share: slice) -> None:
    benchmark = Benchmark(*run)
    pieces = chain.from_iterable(benchmark._untimed(parts)[share])
    with torch.inference_mode():
        work_through(benchmark.journal, pieces, _minutes_until(deadline))


def _minutes_until(deadline: float) -> float:
    return (deadline - time.monotonic()) / 60


class Benchmark:
    def __init__(self, setup: Setup, names: list[str], folder: Path, *, size_pool: bool = False) -> None:
        if unknown := [name for name in names if name not in ARMS]:
            raise BadInput(f"--arm {unknown[0]}: not one of {', '.join(ARMS)}")
        self.names = [name for name in ARMS if name in names or not names]
        self.model, self.corpus = open_model(setup)
        if size_pool:
            setup = replace(setup, memory_cap_mib=binding_pool_mib(setup, self.model.token_bytes))
        self.setup = replace(setup, revision=self.model.revision)
        self.environment = describe(self.model, self.corpus)
        self.folder = folder
        # More cases or rounds may be asked for later; nothing else may change.
        plan = {"arms": self.names, "setup": replace(self.setup, cases=0, rounds=0)}
        self.journal = Journal(folder, {**plan, "environment": self.environment})
        self._warmed_up = False
        self._scored: dict[int, dict[str, Figures]] = {}

    def run(
        self,
        *,
        stress: bool = True,
        minutes: float | None = None,
        workers: int = 1,
        only: Collection[str] = PARTS,
    ) -> None:
        """Does only the parts named. The results hold every part that the folder has."""
        parts = {part for part in only if stress or part != "stress"}
        deadline = time.monotonic() + 60 * (math.inf if minutes is None else minutes)
        try:
            with torch.inference_mode():
                if workers > 1:
                    work_through(self.journal, self._calibrations(), minutes)
                    self._share_out(parts, deadline, workers)
                work_through(self.journal, self._saving(self._pieces(parts)), _minutes_until(deadline))
        finally:
            self._write_results()

    def _saving(self, pieces: Iterator[Work]) -> Iterator[Work]:
        """Keeps the results up to date, so that a run may be read while it goes on or after it is killed."""
        for name, work in pieces:
            new = not self.journal.has(name)
            yield name, work
            if new and not self._scored:
                self._write_results()

    def _share_out(self, parts: set[str], deadline: float, workers: int) -> None:
        """Cases and stress go to other processes, which have ended before anything is timed."""
        done = all(self.journal.has(name) for group in self._untimed(parts) for name, _ in group)
        if done or time.monotonic() >= deadline:
            return
        work = partial(_work_share, (self.setup, self.names, self.folder), parts, deadline)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(work, [slice(first, None, workers) for first in range(workers)]))

    def _pieces(self, parts: set[str]) -> Iterator[Work]:
        """Every kind of result comes early. What follows only narrows the intervals."""
        yield from self._calibrations()
        for lap in range(max(1, self.setup.rounds, math.ceil(self.setup.cases / CASES_PER_ROUND))):
            if "cases" in parts:
                yield from self._cases(lap)
            if lap < self.setup.rounds and "rounds" in parts:
                # The order alternates, so that a drift in the machine's speed favours no arm.
                for name in self.names[:: -1 if lap % 2 else 1]:
                    yield f"round-{lap}-{name}", partial(self._time, lap, name)
            if lap == 0 and "stress" in parts:
                yield from self._stresses()

    def _untimed(self, parts: set[str]) -> list[list[Work]]:
        """In groups that one process should do together."""
        laps = range(math.ceil(self.setup.cases / CASES_PER_ROUND) if "cases" in parts else 0)
        return [[work] for work in self._stresses() if "stress" in parts] + list(map(self._cases, laps))

    def _calibrations(self) -> Iterator[Work]:
        held_out = Calibration(self.model, self.setup, self.corpus)
        for name in self.names:
            kind, settings = ARMS[name]
            yield f"settings-{name}", partial(kind.calibrate, settings, held_out)

    def _cases(self, lap: int) -> list[Work]:
        indices = range(self.setup.cases)[lap * CASES_PER_ROUND :][:CASES_PER_ROUND]
        return [(f"case-{index}", partial(self._score, indices[at:])) for at, index in enumerate(indices)]

    def _stresses(self) -> list[Work]:
        stressed = [name for name in self.names if name in STRESSED_ARMS]
        return [(f"stress-{name}", partial(self._stress, name)) for name in stressed]

    def _arm(self, name: str) -> tuple[type[KvPolicy], Settings]:
        return ARMS[name][0], self.journal.read(f"settings-{name}")

    def _score(self, indices: range) -> dict[str, Figures]:
        """The first of these cases. Those that fit in its batch are kept for their turn."""
        if indices[0] not in self._scored:
            tokens = (self.setup.prompt_tokens + self.setup.output_tokens) * (2 + len(self.names))
            batch = indices[: max(1, BATCH_BYTES[self.setup.device] // (tokens * self.model.token_bytes))]
            cases, arms = list(map(self.corpus.case, batch)), list(map(self._arm, self.names))
            for index, figures in zip(batch, score_cases(self.model, self.setup, cases, arms), strict=True):
                self._scored[index] = dict(zip(self.names, figures, strict=True))
        return self._scored.pop(indices[0])

    def _time(self, round_number: int, name: str) -> Figures:
        requests = workload(self.setup, self.corpus, round_number)

        def serve(kind: type[KvPolicy], settings: Settings, requests: list[Request] = requests) -> Figures:
            store = Store(self.model, self.setup.memory_cap_bytes, self.setup.block_size)
            return measure(Engine(store, self.setup, (kind, settings), make_clock(self.setup)), requests)

        kind, settings = self._arm(name)
        if not self._warmed_up:
            serve(kind, settings, [Request(request.prompt, 4, 4) for request in requests[:2]])
            self._warmed_up = True
        return {**serve(kind, kind.match(settings, serve)), "peak_load_average": load_average()}

    def _stress(self, name: str) -> dict[str, Figures]:
        figures = {}
        for title, scenario in scenarios(self.setup, self.corpus).items():
            store = Store(self.model, scenario.pool_tokens * self.model.token_bytes, self.setup.block_size)
            setup = replace(self.setup, max_queue=scenario.max_queue)
            engine = Engine(store, setup, self._arm(name), make_clock(setup), scenario.telemetry)
            figures[title] = measure(engine, scenario.requests, scenario.patience_steps)
        return figures

    def _write_results(self) -> None:
        """From the samples that every arm has, so that the manifests agree even if the run was cut short."""
        has, read = self.journal.has, self.journal.read
        rounds = next(lap for lap in count() if not all(has(f"round-{lap}-{name}") for name in self.names))
        cases = next(index for index in count() if not has(f"case-{index}"))
        setup = replace(self.setup, rounds=min(rounds, self.setup.rounds), cases=min(cases, self.setup.cases))
        scored = [read(f"case-{index}") for index in range(setup.cases)]
        for name in (name for name in self.names if has(f"settings-{name}")):
            result = build_result(
                Manifest(Arm(name, read(f"settings-{name}")), setup, self.environment),
                [read(f"round-{lap}-{name}") for lap in range(setup.rounds)],
                [case[name] for case in scored],
                read(f"stress-{name}") if has(f"stress-{name}") else {},
            )
            result["distinct_cases"] = min(setup.cases, self.corpus.distinct_cases)
            write_json(self.folder / f"{name}.json", result)
