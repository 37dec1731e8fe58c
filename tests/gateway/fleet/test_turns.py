"""The cache-aware queue, through a gateway in front of a simulated engine."""

import asyncio
import json
import re
import shlex
from pathlib import Path

import pytest
from aiohttp import web

from tests.gateway.harness import CHAT, MESSAGES, chat, text, until

HISTORY = text(2000, "old")


@pytest.fixture
def start(start_provider, start_gateway):
    async def start(pool="", upstream="", queue="", prefill_rate=4000):
        engine = await start_provider(dialect="engine", prefill_rate=prefill_rate)
        config = f"""policy = "demand-only"
            [queue]
            {queue}
            [[upstreams]]
            kind = "vllm"
            urls = ["{engine.url}"]
            {upstream}
            [upstreams.pool]
            {pool}"""
        gateway = await start_gateway(config=config)
        await gateway.post(chat("first", HISTORY, stream=True))
        return engine, gateway

    return start


def asked(engine):
    return [call.json()["messages"][-1]["content"][:4].strip() for call in engine.log if call.body]


async def arrived(gateway, count):
    async def are_there():
        (replica,) = (await gateway.status())["upstreams"][0]["replicas"]
        return replica["in_flight"] + replica["waiting"] >= count

    await until(are_there)


async def send_in_turn(gateway, *bodies):
    sent = []
    for body in bodies:
        sent.append(asyncio.create_task(gateway.post(body)))
        await arrived(gateway, len(sent))
    return sent


@pytest.mark.parametrize(("order", "last"), [("cache-aware", "two"), ("arrival", "hit")])
async def test_a_cached_turn_goes_first_and_the_wait_refuses_nobody(start, order, last):
    engine, gateway = await start(f'queue = "{order}"', queue="seconds = 0.2")
    cold = [chat(text(tokens, word), stream=True) for tokens, word in ((12_000, "one"), (4000, "two"))]
    replies = await asyncio.gather(*await send_in_turn(gateway, *cold, chat("hit", HISTORY, stream=True)))
    assert [reply.status for reply in replies] == [200] * 3
    assert asked(engine)[-1] == last
    await until(lambda: gateway.metric("cache_reported_tokens_total"))
    reported = await gateway.metric("cache_reported_tokens_total")
    assert await gateway.metric("cache_predicted_tokens_total") == pytest.approx(reported, rel=0.1)


async def test_a_client_that_hangs_up_while_it_waits_is_never_sent(start):
    engine, gateway = await start()
    bodies = [
        chat(text(tokens, word), stream=True) for tokens, word in ((12_000, "one"), (99, "two"), (99, "six"))
    ]
    running, leaver, stayer = await send_in_turn(gateway, *bodies)
    leaver.cancel()
    await asyncio.gather(running, stayer)
    assert asked(engine) == ["firs", "one", "six"]
    await gateway.metric_reaches(0, "replica_waiting")
    await gateway.metric_reaches(0, "open_reservations")


async def test_a_request_that_waited_is_charged_once_to_the_engines_limit(start):
    _, gateway = await start(upstream="rpm = 3", queue="seconds = 0.2")
    bodies = [chat(text(tokens, word), stream=True) for tokens, word in ((12_000, "one"), (99, "two"))]
    replies = await asyncio.gather(*await send_in_turn(gateway, *bodies))
    assert [reply.status for reply in [*replies, await gateway.post(chat())]] == [200, 200, 429]


@pytest.mark.parametrize(("label", "is_stepped"), [("internal", True), ("secret", False)])
async def test_a_long_cold_prompt_goes_in_steps_that_count_as_cold(start, label, is_stepped):
    engine, gateway = await start("queue_step_seconds = 0.3", prefill_rate=10_000)
    await asyncio.gather(*(gateway.post(chat(f"hit {n}", HISTORY, stream=True)) for n in range(150)))
    before, body = (await gateway.status())["totals"], chat(text(30_000, "big"), max_tokens=5, stream=True)
    assert (await gateway.post(body, x_warmgate_class=label)).status == 200
    *steps, whole = [call.json() for call in engine.log if call.body and b" big" in call.body]
    totals = (await gateway.status())["totals"]
    assert whole["messages"] == body["messages"]
    assert (bool(steps), totals["step_tokens"] > 0) == (is_stepped, is_stepped)
    assert all(step["max_tokens"] == 1 for step in steps)
    assert (totals["read_tokens"], totals["warms"]) == (before["read_tokens"], 0)


async def test_an_event_that_opens_a_stream_is_not_the_end_of_its_prefill(start_scripted, start_gateway):
    prefilled = asyncio.Event()

    async def engine(request):
        if request.path != MESSAGES:
            return web.Response()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'event: message_start\ndata: {"type":"message_start","message":{}}\n\n')
        await prefilled.wait()
        await response.write(b'data: {"type":"content_block_delta","delta":{"text":"a"}}\n\n')
        await asyncio.sleep(60)
        return response

    async def queued_tokens():
        return (await gateway.status())["upstreams"][0]["replicas"][0]["queued_tokens"]

    async def is_prefilled():
        return not await queued_tokens()

    gateway = await start_gateway("--kind", "vllm", "--upstream", await start_scripted(engine))
    async with gateway.session.post(MESSAGES, json=chat(text(999), max_tokens=9, stream=True)) as reply:
        await reply.content.readany()
        assert await queued_tokens() > 0
        prefilled.set()
        await until(is_prefilled)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("hit", "mispredicted"), [(2000, 2000), (None, 0)])
async def test_a_cached_count_that_is_left_out_is_a_miss_once_the_engine_has_given_one(
    start_scripted, start_gateway, stream, hit, mispredicted
):
    counts = [None, hit, None]

    async def engine(request):
        if request.path != CHAT:
            return web.Response()
        details = (cached := counts.pop(0)) and {"cached_tokens": cached}
        reply = json.dumps({"usage": {"prompt_tokens": 2000, "prompt_tokens_details": details}})
        if stream:
            return web.Response(text=f"data: {reply}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
        return web.json_response(text=reply)

    gateway = await start_gateway("--kind", "vllm", "--upstream", await start_scripted(engine))
    for _ in range(3):
        assert (await gateway.post(chat("hello", HISTORY, stream=stream))).status == 200
    await gateway.metric_reaches(0, "replica_in_flight")
    assert await gateway.metric("cache_mispredicted_tokens_total") == mispredicted


@pytest.mark.parametrize(("hangs_up", "mispredicted"), [(True, 0), (False, 2000)])
async def test_a_stream_that_is_cut_before_its_cached_count_is_no_miss(
    start_scripted, start_gateway, hangs_up, mispredicted
):
    async def engine(request):
        if request.path != CHAT:
            return web.Response()
        usage = {"prompt_tokens": 2000}
        if not (await request.json()).get("stream"):
            return web.json_response({"usage": usage | {"prompt_tokens_details": {"cached_tokens": 0}}})
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        last = json.dumps({"choices": [{"finish_reason": "stop"}], "usage": usage})
        await response.write(f"data: {last}\n\n".encode())
        await asyncio.sleep(60 * hangs_up)
        return response

    gateway = await start_gateway("--kind", "vllm", "--upstream", await start_scripted(engine))
    await gateway.post(chat("hello", HISTORY))
    async with gateway.session.post(CHAT, json=chat("hello", HISTORY, stream=True)) as reply:
        await (reply.content.readany() if hangs_up else reply.read())
    await gateway.metric_reaches(0, "replica_in_flight")
    assert await gateway.metric("cache_mispredicted_tokens_total") == mispredicted


@pytest.mark.parametrize(("drops", "stays"), [(1, True), (99, False)])
async def test_a_connection_closed_while_idle_does_not_count_against_the_replica(
    start_scripted, start_gateway, drops, stays
):
    calls = []

    async def engine(request):
        if request.path == CHAT:
            calls.append((request.host, await request.read()))
            if calls[-1][0] == calls[0][0] and calls.count(calls[-1]) <= drops:
                request.transport.close()
        return web.json_response({"usage": {"prompt_tokens": 2000, "completion_tokens": 1}})

    urls = [await start_scripted(engine) for _ in range(2)]
    gateway = await start_gateway("--kind", "vllm", "--upstream", urls[0], "--upstream", urls[1])
    assert (await gateway.post(chat("hello", HISTORY))).status == 200
    assert (calls[-1][0] == calls[0][0]) == stays


async def test_the_quick_start_refills_for_the_openai_sdk(start_provider, start_gateway):
    page = (Path(__file__).parents[3] / "docs/engines.md").read_text()
    command = re.search(r"^warmgate serve (.*)", page, re.MULTILINE)[1]
    engine = await start_provider(dialect="engine")
    gateway = await start_gateway(*shlex.split(re.sub(r"http://\S+", engine.url, command)))
    for number in range(3):
        await gateway.openai("EMPTY").chat.completions.create(**chat(f"question {number}", HISTORY))
    engine.engine.restart()
    await until(lambda: gateway.events("warm"))
