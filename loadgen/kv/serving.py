"""The timed workload, and the figures of one engine run."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loadgen.kv.corpus import Corpus
from loadgen.kv.engine import POLICY_ERROR, Engine, Job, Request
from loadgen.kv.machine import read_joules
from loadgen.kv.manifest import Setup

COUNTED = (
    "preemptions",
    "recomputed_tokens",
    "ranking_refreshes",
    "page_grants",
    "page_fallbacks",
    "twin_swaps",
    "malformed_telemetry",
    "peak_queue",
    "page_boundaries",
    "steps_waiting_for_pages",
)


def workload(setup: Setup, corpus: Corpus, round_number: int) -> list[Request]:
    """Requests that share an eighth of their prompt, and mostly stop short of max_tokens.

    Each round has its own seed. Arrivals are a Poisson stream in steps, so the schedule is free of noise.
    """
    longest = setup.output_tokens * 3 // 2
    lengths = np.linspace(longest, setup.output_tokens // 2, setup.requests).astype(int)
    random = np.random.default_rng([setup.seed, round_number])
    random.shuffle(lengths)
    gaps = random.exponential(setup.arrival_gap or 0, setup.requests)
    arrivals = np.cumsum(gaps) - gaps[0]
    first = round_number * setup.requests
    prompts = [corpus.passage(first + index, setup.prompt_tokens) for index in range(setup.requests)]
    shared = prompts[0][: setup.prompt_tokens // 8]
    return [
        Request(shared + prompt[len(shared) :], int(length), longest, int(arrival))
        for prompt, length, arrival in zip(prompts, lengths, arrivals, strict=True)
    ]


def binding_pool_mib(setup: Setup, token_bytes: int) -> float:
    """Room for a third of a round's requests at their longest, so that what an arm saves admits more."""
    pages = math.ceil((setup.prompt_tokens + setup.output_tokens * 3 // 2) / setup.block_size)
    return max(2, math.ceil(setup.requests / 3)) * pages * setup.block_size * token_bytes / 2**20


def _percentiles(name: str, times: Sequence[float], unit: str = "seconds") -> dict[str, float | None]:
    return {f"{name}p{p}_{unit}": float(np.percentile(times, p)) if times else None for p in (50, 99)}


def _longest_stalls(jobs: list[Job]) -> Iterator[float]:
    """Each request's longest time with no token, once all that came before it have had their first.

    A pool that binds makes a queue, and how long a fair turn in it takes is the machine's speed.
    """
    turn = -math.inf
    for job in (job for job in jobs if job.token_times):
        first = job.token_times[0]
        yield float(np.diff([min(max(job.arrived, turn), first), *job.token_times]).max())
        turn = max(turn, first)


def measure(engine: Engine, requests: list[Request], patience_steps: float = math.inf) -> dict[str, Any]:
    """A request is starved if it waits for a token past the setup's seconds, or past `patience_steps`."""
    setup, store = engine.setup, engine.store
    joules_before, started = read_joules(setup), engine.clock()
    jobs = engine.serve(requests)
    seconds, joules_after = engine.clock() - started, read_joules(setup)
    # A counter that went backwards has wrapped.
    joules = joules_after - joules_before if joules_before and joules_after else -1
    completed = [job for job in jobs if job.outcome == "completed"]
    waits = [np.diff([job.arrived, *job.token_times]).tolist() for job in jobs if job.token_times]
    step_waits = [np.diff([job.arrival_step, *job.token_steps]).max() for job in jobs if job.token_steps]
    outcomes = Counter(job.outcome for job in jobs)
    tokens = sum(len(job.output) for job in completed)
    cost = 1e6 * seconds / tokens if tokens else None
    return {
        "requests": len(jobs),
        "outcomes": dict(outcomes),
        "failures": len(jobs) - len(completed),
        "ooms": outcomes["out of memory"],
        "policy_errors": sum(job.outcome.startswith(POLICY_ERROR) for job in jobs),
        "starved": sum(
            stall > setup.starvation_seconds or int(steps) > patience_steps
            for stall, steps in zip(_longest_stalls(jobs), step_waits, strict=True)
        ),
        "longest_wait_seconds": max(map(max, waits), default=None),
        "longest_wait_steps": int(max(step_waits)) if step_waits else None,
        "seconds": seconds,
        "steps": engine.steps - engine.counts["idle_steps"],
        **_percentiles("", [job.token_steps[-1] - job.arrival_step for job in completed], "steps"),
        "output_tokens": tokens,
        "tokens_per_second": tokens / seconds if tokens else None,
        **_percentiles("", [job.token_times[-1] - job.arrived for job in completed]),
        **_percentiles("first_token_", [gaps[0] for gaps in waits]),
        **_percentiles("inter_token_", [gap for gaps in waits for gap in gaps[1:]]),
        "pool_bytes": store.pool.size * store.page_bytes,
        "peak_kv_bytes": store.pool.peak * store.page_bytes,
        "mean_request_bytes": engine.counts["page_steps"]
        * store.page_bytes
        / max(1, engine.counts["request_steps"]),
        "peak_held_bytes": round(engine.peak_held_tokens * store.model.token_bytes),
        "peak_nominal_bytes": round(engine.peak_nominal_tokens * store.model.token_bytes),
        "leaked_pages": store.pool.in_use,
        "hit_rate": engine.counts["reused_tokens"] / max(1, engine.counts["prompt_tokens"]),
        "evicted_tokens": engine.evicted,
        "page_acquisitions": store.pool.acquisitions,
        **{name: engine.counts[name] for name in COUNTED},
        "policy_seconds": engine.seconds["policy"],
        "scheduler_seconds": seconds - sum(engine.seconds.values()),
        "energy_joules": joules if joules >= 0 else None,
        "device_seconds_per_million_tokens": cost,
        "usd_per_million_tokens": cost * setup.price_per_hour / 3600
        if cost and setup.price_per_hour
        else None,
    }
