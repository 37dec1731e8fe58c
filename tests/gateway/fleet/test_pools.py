"""Whole gateways in front of simulated engines, driven by the OpenAI SDK."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from openai import AsyncOpenAI, Omit

from loadgen.provider.server import Provider
from loadgen.provider.settings import Settings
from loadgen.replay.processes import run_gateway
from loadgen.replay.text import words
from tests.gateway.harness import until

SYSTEM = {"role": "system", "content": words("system", 3000)}


class Site:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        self.engines = []

    async def add_engines(self, count, **settings):
        for _ in range(count):
            engine = Provider(Settings(dialect="engine", **settings))
            self.engines.append(await self._stack.enter_async_context(engine))

    async def gateway(self, name="gateway", upstream=None, pool=None, **config):
        folder = self._folder / name
        folder.mkdir()
        pool = {"probe_seconds": 0.1, "refill_idle_seconds": 0.2, **(pool or {})}
        urls = [engine.url for engine in self.engines]
        config["upstreams"] = [{"urls": urls, "kind": "vllm", "pool": pool, **(upstream or {})}]
        server = await self._stack.enter_async_context(run_gateway(config, folder))
        client = AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
        return await self._stack.enter_async_context(client)

    def place_of(self, text):
        (place,) = [
            number
            for number, engine in enumerate(self.engines)
            if any(call.json()["messages"][-1]["content"] == text for call in engine.log if call.body)
        ]
        return place


@pytest.fixture
async def site(tmp_path):
    async with AsyncExitStack() as stack:
        yield Site(stack, tmp_path)


async def ask(client, *messages):
    """Returns the cached tokens."""
    reply = await client.chat.completions.create(
        model="simulated", messages=messages, max_tokens=8, extra_headers={"Authorization": Omit()}
    )
    return reply.usage.prompt_tokens_details.cached_tokens


def user(text):
    return {"role": "user", "content": text}


def warms(engine):
    return [call for call in engine.log if call.body and call.json().get("max_tokens") == 1]


async def chat(site, clients, name, turns, pause=0.0):
    """Returns the replica of each turn."""
    messages = [SYSTEM]
    for turn in range(turns):
        messages.append(user(f"chat {name}, turn {turn}"))
        await ask(clients[turn % len(clients)], *messages)
        messages.append({"role": "assistant", "content": words(f"{name} {turn}", 30)})
        await asyncio.sleep(pause)
    return [site.place_of(f"chat {name}, turn {turn}") for turn in range(turns)]


@pytest.mark.parametrize(("chats", "together"), [(8, True), (12, True), (12, False)])
async def test_chats_that_share_a_system_prompt_spread_and_return_to_their_history(site, chats, together):
    await site.add_engines(2, prefill_rate=30_000)
    client = await site.gateway(policy="demand-only")
    talks = [chat(site, [client], name, 6) for name in range(chats)]
    places = await asyncio.gather(*talks) if together else [await talk for talk in talks]
    spread = Counter(turns[0] for turns in places)
    assert min(spread[0], spread[1]) >= chats / 4
    assert all(len(set(turns)) == 1 for turns in places)


async def test_gateways_on_one_redis_send_a_conversation_to_the_same_replica(site, redis_server):
    await site.add_engines(3)
    clients = [
        await site.gateway(name, policy="demand-only", redis={"url": redis_server.url}) for name in "ab"
    ]
    # Each starts through either gateway. The pause lets that gateway write to Redis.
    talks = [chat(site, clients[:: 1 if name % 2 else -1], name, 4, pause=1.0) for name in range(12)]
    places = await asyncio.gather(*talks)
    assert len({turns[0] for turns in places}) > 1
    assert all(len(set(turns)) == 1 for turns in places)


async def test_no_replica_gets_more_than_its_cap_and_the_rest_wait(site):
    await site.add_engines(2, prefill_rate=2_000)
    client = await site.gateway(pool={"max_in_flight": 2})
    await asyncio.gather(*(ask(client, user(words(f"one-off {n}", 300))) for n in range(16)))
    assert [engine.counters.peak_in_flight for engine in site.engines] == [2, 2]


@pytest.mark.parametrize("loss", ["restart", "churn"])
async def test_a_hot_prefix_is_refilled_after_it_is_lost(site, loss):
    await site.add_engines(1, cache_tokens=8_000)
    (engine,), client = site.engines, await site.gateway()
    for question in range(3):
        await ask(client, SYSTEM, user(f"question {question}"))
    assert not warms(engine)
    if loss == "restart":
        engine.engine.restart()
    else:
        await asyncio.gather(*(ask(client, user(words(f"one-off {n}", 2000))) for n in range(5)))
    await until(
        lambda: any(call.status == 200 and SYSTEM in call.json()["messages"] for call in warms(engine))
    )
    assert await ask(client, SYSTEM, user("one more")) > 2_800


async def test_a_listed_prompt_is_warmed_in_steps_and_real_work_cancels_one(site, tmp_path):
    prompt = tmp_path / "prompt.json"
    prompt.write_text(json.dumps({"model": "simulated", "messages": [SYSTEM]}))
    await site.add_engines(1, prefill_rate=5)
    (engine,), client = site.engines, await site.gateway(upstream={"keep_warm": [str(prompt)]})
    await until(lambda: warms(engine))
    (step,) = warms(engine)
    text = step.json()["messages"][0]["content"]
    assert SYSTEM["content"].startswith(text)
    assert len(text) < len(SYSTEM["content"]) / 4
    await ask(client, user("hi"))
    assert step.status == 499


@pytest.mark.parametrize(("policy", "refills_traffic"), [("long-ttl", False), ("fixed", True)])
async def test_long_ttl_refills_only_the_listed_prompts(site, tmp_path, policy, refills_traffic):
    def refilled(message):
        return sum(call.status == 200 and message in call.json()["messages"] for call in warms(engine))

    listed, prompt = {"role": "system", "content": words("listed", 1500)}, tmp_path / "prompt.json"
    prompt.write_text(json.dumps({"model": "simulated", "messages": [listed]}))
    await site.add_engines(1)
    (engine,), client = site.engines, await site.gateway(policy=policy, upstream={"keep_warm": [str(prompt)]})
    await until(lambda: refilled(listed))
    for question in range(3):
        await ask(client, SYSTEM, user(f"question {question}"))
    before = refilled(listed)
    engine.engine.restart()
    await until(lambda: refilled(listed) > before)
    # Listed prompts go first, and the hottest prefix straight after.
    await (until(lambda: refilled(SYSTEM)) if refills_traffic else asyncio.sleep(1))
    assert (await ask(client, SYSTEM, user("one more")) > 2_800) == refills_traffic
