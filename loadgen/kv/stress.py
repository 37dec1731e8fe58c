"""Stress scenarios. Each brings its own pool, sized in tokens so that it binds on any model."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from loadgen.kv.corpus import Corpus
from loadgen.kv.engine import Request
from loadgen.kv.manifest import Setup


@dataclass(frozen=True)
class Scenario:
    requests: list[Request]
    pool_tokens: int
    max_queue: int = 64
    telemetry: Callable[[Tensor], Tensor] = torch.clone
    patience_steps: float = math.inf


def _garbling() -> Callable[[Tensor], Tensor]:
    faults: list[Callable[[Tensor], Tensor]] = [
        lambda queries: queries * torch.nan,
        lambda queries: queries,
        lambda queries: queries + torch.inf,
        lambda queries: queries[1:],
        lambda queries: queries * 1e30,
    ]
    turns = itertools.cycle(faults)
    return lambda queries: next(turns)(queries)  # noqa: PLW0108 (each call takes the next fault)


def scenarios(setup: Setup, corpus: Corpus) -> dict[str, Scenario]:
    unit = max(64, setup.prompt_tokens // 8)
    output = max(64, setup.output_tokens // 2)
    numbers = itertools.count()

    def request(prompt: int, tokens: int, step: int = 0) -> Request:
        return Request(corpus.passage(next(numbers), prompt), tokens, tokens, step)

    def returning(prefix: int, step: int) -> Request:
        return Request(corpus.passage(prefix, unit + 32) + corpus.passage(next(numbers), 32), 4, 4, step)

    text = corpus.passage(0, unit)
    bad_lengths = [Request(text, 8, -1), Request(text, 8, 10**12), Request([], 8, 8), Request(text, 0, 0)]
    small_stream = [request(unit // 4, 16, step) for step in range(0, 64, 4)]
    # Each must fit alone, or an arm that admits it runs out of memory where one that refuses it passes.
    pressing = unit // 2 + output * 3 // 4
    sized = {
        "burst": Scenario([request(unit, 8) for _ in range(24)], 5 * unit, max_queue=16),
        "long-outputs": Scenario([request(unit, 3 * output) for _ in range(2)], 3 * unit + 6 * output),
        "prefix-churn": Scenario([returning(index // 2 % 5, index) for index in range(12)], 6 * unit),
        "tiny-and-huge": Scenario(
            [request(prompt, 8) for prompt in (2, 8, 16 * unit, 2, 8, 20 * unit, 2, 8, 2, 8)], 18 * unit
        ),
        "memory-pressure": Scenario(
            [*(request(unit // 2, output * 3 // 4) for _ in range(4)), request(3 * unit, 8)],
            max(4 * unit, 2 * pressing),
        ),
        "malformed-telemetry": Scenario(
            [*(request(unit, 72) for _ in range(3)), *bad_lengths], 4 * (unit + 96), telemetry=_garbling()
        ),
        # The large request needs nearly the whole pool, which the stream of small ones never leaves empty.
        # The stream is over in seconds, so the wait is judged in steps: over 64 if they may overtake it.
        "starvation": Scenario(
            [*small_stream, request(4 * unit, 8, 6)],
            4 * unit + 32,
            patience_steps=48 + 4 * unit // setup.prefill_chunk,
        ),
    }
    # Whole pages, the pool's and GrowPage's, or a request that just fits would be refused by some arms.
    page = math.lcm(setup.block_size, 32)
    return {
        title: replace(scenario, pool_tokens=math.ceil(scenario.pool_tokens / page) * page)
        for title, scenario in sized.items()
    }
