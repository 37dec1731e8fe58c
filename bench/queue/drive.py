"""Sends a paced trace through some routers in turn, and reads what the engines behind them prefilled."""

import asyncio
import itertools
import os
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing

from msgspec.structs import replace

from bench.engines.launch import scrape
from bench.queue.outcomes import Outcome
from loadgen.replay.bodies import Bodies, Json, Outgoing
from loadgen.replay.clients import AiohttpSender
from loadgen.replay.options import Options
from loadgen.replay.sending import send_trace
from loadgen.traces import Trace

_COUNTER_LAG_SECONDS = 0.5


class _InTurn:
    """A load balancer that knows nothing of conversations."""

    def __init__(self, senders: Sequence[AiohttpSender]) -> None:
        self._senders = itertools.cycle(senders)

    def events(self, request: Outgoing) -> AsyncGenerator[Json, None]:
        return next(self._senders).events(request)

    async def aclose(self) -> None:
        pass


async def prefilled(engines: Sequence[str]) -> float:
    total = 0.0
    for url in engines:
        counters = await scrape(f"{url}/metrics")
        if "sglang:prompt_tokens_total" in counters:
            # It has no count of cached tokens until the first hit.
            total += counters["sglang:prompt_tokens_total"] - counters.get("sglang:cached_tokens_total", 0)
        else:
            total += counters["vllm:prompt_tokens_total"] - counters["vllm:prompt_tokens_cached_total"]
    return total


async def drive(
    trace: Trace,
    options: Options,
    routers: Sequence[str],
    engines: Sequence[str],
    *,
    simulated: bool,
    salt: str | None = None,
) -> Outcome:
    """Without a `salt`, each call has text of its own, so it finds nothing cached from the last."""
    # A simulated reply would last as long as the recorded one, and each of its steps a share of that.
    untimed = [replace(request, duration=0.0) for request in trace.requests]
    bodies, text = Bodies(untimed, options, simulated=simulated), salt or secrets.token_hex(8)
    before, started = await prefilled(engines), time.monotonic()
    async with AsyncExitStack() as stack:
        senders = [await stack.enter_async_context(aclosing(AiohttpSender(url, None))) for url in routers]
        results = await send_trace(
            trace.requests, lambda number: bodies.build(number, text), _InTurn(senders), options, (), bool
        )
    seconds = time.monotonic() - started
    first_tokens = [each.first_token for each in results if each.first_token is not None]
    if not first_tokens:
        raise RuntimeError(f"no request was answered: {results[0].error}")
    await asyncio.sleep(_COUNTER_LAG_SECONDS)
    usages = [each.usage for each in results if each.usage]
    return Outcome(
        first_tokens,
        failures=len(results) - len(first_tokens),
        seconds=seconds,
        prefilled=await prefilled(engines) - before,
        input_tokens=sum(usage.input_tokens for usage in usages),
        read_tokens=sum(usage.read_tokens or 0 for usage in usages),
        load=os.getloadavg()[0],
    )


async def steps_sent(gateways: Sequence[str]) -> int:
    return round(sum([(await scrape(f"{url}/metrics")).get("warmgate_steps_total", 0) for url in gateways]))
