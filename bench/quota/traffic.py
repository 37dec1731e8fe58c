"""Seeded, open-loop traffic: a request goes out when it is due, whatever became of the last."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import aiohttp

from loadgen.replay.text import words

TPM = 120_000
BROKEN = 0
"""The status of a call whose connection failed."""
OUTPUT_CAP, OUTPUT_TOKENS = 256, 64
_SIZES = {100: 25, 500: 25, 1_500: 25, 4_000: 20, 12_000: 5}
"""Input tokens, and how many requests in a hundred have about that many."""
_tags = itertools.count()


@dataclass
class Call:
    due: float
    tenant: str
    tokens: int
    tag: int | None = None
    """Finds it in the provider's log."""
    sent: float = 0.0
    status: int | None = None
    """None if it was still waiting when the run ended."""
    answered: float = 0.0

    def tagged(self) -> "Call":
        self.tag = next(_tags)
        return self


def key_of(tenant: str) -> str:
    return f"sk-bench-{tenant}-0123456789abcdefghijklmnopqrstuvwxyz"


def mixed_sizes(tenant: str, tokens_a_minute: float, seconds: float, seed: int) -> Iterator[Call]:
    """Poisson arrivals."""
    draw, due = random.Random(seed), 0.0
    mean = sum(size * share for size, share in _SIZES.items()) / sum(_SIZES.values())
    while due < seconds:
        size = draw.choices(list(_SIZES), list(_SIZES.values()))[0]
        yield Call(due, tenant, round(size * draw.uniform(0.5, 1.5)))
        due += draw.expovariate(tokens_a_minute / 60 / mean)


def troubles(calls: Sequence[Call], began: float) -> str:
    """What would make a run doubtful."""
    failed = Counter(call.status for call in calls if call.status not in (200, 429, None))
    lateness = max(call.sent - began - call.due for call in calls)
    statuses = ", ".join(f"{count} with {status or 'no reply'}" for status, count in failed.items())
    return f"Failed requests, 429s aside: {statuses or 'none'}. None was sent over {lateness:.2f} s late."


async def send(calls: Sequence[Call], urls: Sequence[str], model: str, began: float, seconds: float) -> None:
    """Each call goes to a random one of `urls`. Those unanswered after `seconds` are abandoned."""
    draw = random.Random(0)

    async def one(session: aiohttp.ClientSession, call: Call, number: int) -> None:
        message = {"role": "user", "content": words(f"{model} {number}", call.tokens)}
        body: dict[str, object] = {"model": model, "max_tokens": OUTPUT_CAP, "messages": [message]}
        if call.tag is not None:
            body["simulate"] = {"tag": call.tag}
        headers = {"Authorization": f"Bearer {key_of(call.tenant)}", "anthropic-version": "2023-06-01"}
        call.sent = time.monotonic()
        try:
            async with session.post(draw.choice(urls), json=body, headers=headers) as reply:
                await reply.read()
        except aiohttp.ClientError:
            call.status = BROKEN
        else:
            call.status, call.answered = reply.status, time.monotonic()

    # A reused connection could be one that the server is just closing for idleness.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with (
        aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session,
        asyncio.TaskGroup() as group,
    ):
        tasks = []
        for number, call in enumerate(sorted(calls, key=lambda each: each.due)):
            if (early := began + call.due - time.monotonic()) > 0:
                await asyncio.sleep(early)
            tasks.append(group.create_task(one(session, call, number)))
        await asyncio.sleep(began + seconds - time.monotonic())
        for task in tasks:
            task.cancel()
