"""What a request reserves, when its body does not show what it will use."""

import asyncio
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from gateway import apis
from gateway.apis.base import ReplyReading
from gateway.upstream._forecasts import Forecasts
from policies.events import Usage
from policies.limits._forecast import Forecast, Shape, Sizes
from policies.limits.estimates import TokenEstimator
from tests.gateway.harness import CHAT, HELD_KEY, MESSAGES, RESPONSES, chat, marked, text, until

LIMIT = 100_000
BURST = 75
PDF_BY_ID = [{"type": "file", "file": {"file_id": "file-1"}}]
INLINE_PDF = [{"type": "file", "file": {"file_data": "data:application/pdf;base64," + "A" * 20_000}}]


@pytest.fixture
async def upstream(start_scripted):
    """It bills the input and output that a body's `metadata` names, and has no cache."""

    async def answer(request):
        body = await request.json()
        tokens, output = body.get("metadata", (10, 1))
        billed[body["model"]] = billed.get(body["model"], 0) + tokens + output
        await asyncio.sleep(0.2)
        usage = {"prompt_tokens": tokens, "completion_tokens": output}
        usage |= {"input_tokens": tokens, "output_tokens": output, "cache_read_input_tokens": 0}
        if not body.get("stream"):
            return web.json_response({"usage": usage})
        events = f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n"
        return web.Response(text=events, content_type="text/event-stream")

    billed = {}
    return await start_scripted(answer), billed


async def test_a_burst_that_its_bodies_understate_stays_within_the_limit(start_gateway, upstream):
    url, billed = upstream
    rule = f'urls = ["{url}"], model = [{{match = "*", tpm = {LIMIT}}}]'
    upstreams = f'{{name = "a", kind = "anthropic", models = ["uncached"], {rule}}}, {{name = "o", {rule}}}'
    gateway = await start_gateway("--policy", "demand-only", config=f"upstreams = [{upstreams}]")
    bursts = {
        "stored": (RESPONSES, {"input": "go on", "previous_response_id": "r", "metadata": (15_000, 10)}),
        "by-id": (CHAT, chat(PDF_BY_ID, max_tokens=10, metadata=(11_000, 10))),
        "inline": (CHAT, chat(INLINE_PDF, max_tokens=10, metadata=(14_000, 10))),
        "choices": (CHAT, chat(n=8, metadata=(10, 2400))),
        "chinese": (CHAT, chat("字" * 3000, max_tokens=10, metadata=(3000, 10))),
        "streams": (CHAT, chat(stream=True, metadata=(10, 1800))),
        "uncached": (MESSAGES, chat(marked(text(5000)), max_tokens=1, metadata=(5000, 1))),
    }

    async def teach(model, path, body):
        """Ordinary traffic first, which must not pass for knowledge of the rest."""
        for _ in range(6):
            await gateway.post(chat(text(100), model=model, max_tokens=10, metadata=(100, 1)))
        for _ in range(3 if model == "uncached" else 0):
            await gateway.post(body | {"model": model}, path)

    await asyncio.gather(*(teach(model, *burst) for model, burst in bursts.items()))
    sent = [
        asyncio.create_task(gateway.post(body | {"model": model}, path))
        for model, (path, body) in bursts.items()
        for _ in range(BURST)
    ]

    async def all_wait_or_are_done():
        return sum(each.done() for each in sent) + await gateway.metric("queued_requests") == len(sent)

    try:
        await until(all_wait_or_are_done)
        # A bucket refills meanwhile.
        most = dict.fromkeys(bursts, 1.05 * LIMIT) | {"uncached": 2 * LIMIT}
        assert {model: used for model, used in billed.items() if not 0.8 * LIMIT < used < most[model]} == {}
    finally:
        for each in sent:
            each.cancel()


async def test_only_a_request_that_cannot_fit_gets_a_413(start_gateway, upstream, tenant_key):
    url, _ = upstream
    tenants = ", ".join(f'{{name = "{name}", {tenant_key(name)}}}' for name in "ab")
    upstreams = f'{{urls = ["{url}"], model = [{{match = "*", tpm = 30_000}}]}}'
    gateway = await start_gateway(
        "--policy",
        "demand-only",
        config=f"time_scale = 60\nqueue.seconds = 3000\ntenants = [{tenants}]\nupstreams = [{upstreams}]",
    )

    async def statuses(model, *requests):
        return [(await gateway.post(body | {"model": model}, x_api_key=key)).status for key, body in requests]

    search = chat("news?", metadata=(31_000, 10))
    answers = await asyncio.gather(
        statuses("declared", ("a", search | {"web_search_options": {}}), ("b", chat()), ("a", chat())),
        statuses("built-in", ("a", search), ("b", chat()), ("a", chat())),
        statuses("dense", ("a", chat(text(100), metadata=(600, 1))), ("b", chat(text(25_000)))),
        statuses("sparse", ("a", chat(text(40_000), metadata=(28_000, 1)))),
        statuses("russian", ("a", chat("ж" * 24_000))),
    )
    assert {status for each in answers for status in each} == {200}
    assert await statuses("huge", ("a", chat(text(70_000))), ("a", chat(max_tokens=31_000))) == [413, 413]


async def test_one_tenants_replies_do_not_change_what_another_reserves(start_gateway, upstream, tenant_key):
    tenants = ", ".join(f'{{name = "{name}", {tenant_key(name)}}}' for name in "ab")
    gateway = await start_gateway(
        "--upstream", upstream[0], "--tpm", 30_000, config=f"queue.seconds = 0\ntenants = [{tenants}]"
    )
    await gateway.post(chat(metadata=(10_000, 10_000)), x_api_key="a")
    assert [(await gateway.post(chat(), x_api_key=key)).status for key in "ba"] == [200, 429]


@given(
    st.sampled_from(["", "file", "stored"]),
    st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 10**6)), max_size=20),
    st.integers(0, 10**6),
)
def test_no_reply_raises_the_size_that_is_taken_for_certain(unseen, replies, size):
    forecast = Forecast(Shape(unseen), TokenEstimator())
    for text_bytes, tokens in replies:
        forecast.learn(Sizes(text_bytes), 0.5, Usage(tokens, 1, tokens // 3), is_one_pass=True)
        assert 0 <= forecast.read(1000, 0.5) <= 500
    sizes = Sizes(size)
    assert forecast.least_input(sizes) <= min(size / 8, forecast.likely_input(sizes))
    assert forecast.likely_input(sizes) <= forecast.cautious_input(sizes) <= forecast.worst_input(sizes)


async def test_requests_held_for_their_unknown_size_show_as_queued_and_come_before_warms(
    start_gateway, start_provider
):
    provider = await start_provider(ttl=2, limit_headers=False)
    flags = "--policy", "fixed", "--cache-ttl", 2, "--rpm", 1000, "--tpm", LIMIT, *HELD_KEY
    gateway = await start_gateway("--upstream", provider.url, *flags)
    uncapped = chat(stream=True, simulate={"seconds": 60})
    burst = [asyncio.create_task(gateway.post(uncapped)) for _ in range(5)]
    try:
        await gateway.metric_reaches(3, "open_reservations")
        await gateway.metric_reaches(2, "queued_requests")
        assert (await gateway.post(chat(text(3000), max_tokens=10))).status == 200
        await asyncio.sleep(2)
        assert len(provider.log) == 4
    finally:
        for each in burst:
            each.cancel()
    await gateway.metric_reaches(0, "queued_requests")
    await gateway.post(chat(text(3000, "dog"), max_tokens=10))
    await until(lambda: sum(b"dog" in each.body for each in provider.log) > 1)


async def test_requests_held_for_their_unknown_size_take_up_room_in_the_queue(
    start_gateway, provider, tenant_key
):
    tenants = ", ".join(f'{{name = "{name}", {tenant_key(name)}}}' for name in "ab")
    gateway = await start_gateway(
        *("--upstream", provider.url, "--policy", "demand-only", "--tpm", LIMIT, *HELD_KEY),
        config=f"queue.requests = 4\ntenants = [{tenants}]",
    )

    def burst(key, count):
        uncapped = chat(stream=True, simulate={"seconds": 200})
        return [asyncio.create_task(gateway.post(uncapped, x_api_key=key)) for _ in range(count)]

    def turned_away(requests):
        return [each.result() for each in requests if each.done()]

    sent = flood = burst("a", 3 + 4 + 2)
    try:
        await until(lambda: len(turned_away(flood)) == 2)
        sent = flood + burst("b", 3 + 1)
        await until(lambda: len(turned_away(flood)) == 3)
        assert [await gateway.metric("queued_requests", tenant=name) for name in "ab"] == [3, 1]
        for each in turned_away(sent):
            assert each.status == 429 and "The queue is full" in await each.text()
    finally:
        for each in sent:
            each.cancel()
    await gateway.metric_reaches(0, "queued_requests")


@pytest.mark.parametrize(("kind", "path"), [("openai", CHAT), ("anthropic", MESSAGES)])
async def test_streams_that_were_hung_up_on_do_not_make_a_forecast_sure(
    start_gateway, start_provider, kind, path
):
    provider = await start_provider(dialect=kind, limit_headers=False)
    gateway = await start_gateway(
        "--policy",
        "demand-only",
        config=f'upstreams = [{{kind = "{kind}", urls = ["{provider.url}"], output_tpm = 20_000}}]',
    )
    body = chat(stream=True, max_tokens=8000, simulate={"seconds": 200, "output_tokens": 8000})
    body = body if kind == "anthropic" else body | {"max_tokens": None}
    for _ in range(6):
        async with gateway.session.post(path, json=body, headers={"anthropic-version": "2023-06-01"}) as cut:
            assert cut.status == 200
        await gateway.metric_reaches(0, "open_reservations")
    burst = [asyncio.create_task(gateway.post(body, path)) for _ in range(8)]

    async def all_have_arrived():
        return await gateway.metric("open_reservations") + await gateway.metric("queued_requests") == 8

    try:
        await until(all_have_arrived)
        assert await gateway.metric("open_reservations") == 3
    finally:
        for each in burst:
            each.cancel()


def answer(forecasts, body, usage, is_partial=False):
    data = json.dumps(body).encode()
    outlook, reply = forecasts.of(apis.RESPONSES.read(data), data), ReplyReading()
    reply.usage = usage
    outlook.is_partial |= is_partial
    outlook.close(reply)
    return outlook.forecast


def test_a_job_or_a_cut_reply_says_only_that_outputs_can_be_that_long():
    forecasts, body = Forecasts(), {"model": "m", "input": "hi"}
    for _ in range(6):
        forecast = answer(forecasts, body | {"background": True}, None)
    answer(forecasts, body, Usage(10, 500))
    for _ in range(6):
        answer(forecasts, body, Usage(10, 1), is_partial=True)
    assert not forecast.is_sure and forecast.cautious_output(Sizes(1)) == 500
    answer(forecasts, body, Usage(10, 900), is_partial=True)
    assert forecast.cautious_output(Sizes(1)) >= 900


@pytest.mark.parametrize("caller", ["sends files", "gets no usage", "hangs up"])
async def test_only_a_burst_before_any_reply_reserves_half_as_much_again(
    start_gateway, start_scripted, caller
):
    async def reply(request):
        if (await request.json()).get("user"):
            await asyncio.Event().wait()
        usage = {"usage": {"prompt_tokens": 12_000, "completion_tokens": 0}}
        return web.json_response(usage if caller == "sends files" else {})

    async def charged():
        [budget] = (await gateway.status())["budgets"]
        return budget["limit"] - budget["remaining"]

    url = await start_scripted(reply)
    gateway = await start_gateway(
        "--upstream", url, "--policy", "demand-only", "--tpm", 10**7, config="time_scale = 0.01"
    )
    content = [{"type": "text", "text": text(10_000)}, *PDF_BY_ID * (caller == "sends files")]
    body, totals = chat(content, max_tokens=1), []
    for number in range(8):
        is_held = number == 7 or caller == "hangs up"
        sent = asyncio.create_task(gateway.post(body | {"user": "held" * is_held}))
        await (gateway.metric_reaches(1, "open_reservations") if is_held else sent)
        totals.append(await charged())
        sent.cancel()
        await gateway.metric_reaches(0, "open_reservations")
    assert 10_000 < totals[-1] - totals[-2] < 13_000
