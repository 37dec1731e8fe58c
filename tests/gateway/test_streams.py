"""Replies as they pass through, however the upstream cuts, frames or breaks them."""

import asyncio
import json

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from tests.gateway.harness import CHAT, MESSAGES, chat, free_port, text, until

CONTENT = 'data: {"choices":[{"index":0,"delta":{"content":"雪"}}]}\n\n'.encode()
FINISH = b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":2}}\n\n'
DONE = b"data: [DONE]\n\n"
SHOWN = {"stream": True, "stream_options": {"include_usage": True}}


async def begin(request):
    await request.read()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


@pytest.fixture
async def piecewise(start_gateway, start_scripted):
    """A gateway whose upstream sends whatever pieces are put in `gateway.pieces`."""

    async def answer(request):
        response = await begin(request)
        for piece in gateway.pieces:
            await response.write(piece)
            await asyncio.sleep(0.002)
        return response

    gateway = await start_gateway("--upstream", await start_scripted(answer))
    return gateway


async def test_a_stream_cut_in_two_at_every_byte(piecewise):
    stream = CONTENT + FINISH + USAGE + DONE
    for cut in range(1, len(stream)):
        piecewise.pieces = stream[:cut], stream[cut:]
        assert await (await piecewise.post(chat(**SHOWN))).text() == stream.decode()
        assert await (await piecewise.post(chat(stream=True))).text() == (CONTENT + FINISH + DONE).decode()
    await piecewise.metric_reaches(2 * 7 * (len(stream) - 1), "tokens_total", kind="input")


async def test_a_megabyte_on_one_data_line(piecewise):
    piecewise.pieces = CONTENT.replace("雪".encode(), b"x" * 1_000_000), FINISH, USAGE, DONE
    chunks = [each async for each in await piecewise.openai().chat.completions.create(**chat(stream=True))]
    assert len(chunks[0].choices[0].delta.content) == 1_000_000
    await piecewise.metric_reaches(7, "tokens_total", kind="input")


async def test_a_later_anthropic_count_replaces_and_an_absent_one_keeps(piecewise):
    start = {"input_tokens": 20, "cache_read_input_tokens": 800, "output_tokens": 1}
    for turn, delta in enumerate(
        [start | {"output_tokens": 30}, {"output_tokens": 30, "input_tokens": None}], 1
    ):
        events = [
            {"type": "message_start", "message": {"usage": start}},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": delta},
            {"type": "message_stop"},
        ]
        piecewise.pieces = [
            f"event: {each['type']}\ndata: {json.dumps(each)}\n\n".encode() for each in events
        ]
        await piecewise.post(chat(stream=True), MESSAGES)
        for kind, tokens in (("input", 820), ("read", 800), ("output", 30)):
            await piecewise.metric_reaches(turn * tokens, "tokens_total", kind=kind)


async def test_crlf_and_comments_flow_at_once(start_gateway, start_scripted):
    def terse(event):
        return event.replace(b"data: ", b"data:").replace(b"\n", b"\r\n")

    seen = asyncio.Queue()

    async def answer(request):
        response = await begin(request)
        for piece in (b": wait\r\n", b"\r\n", terse(CONTENT)):
            await response.write(piece)
            assert await seen.get() == piece
        await response.write(terse(FINISH + USAGE + DONE))
        return response

    gateway = await start_gateway("--upstream", await start_scripted(answer))
    async with gateway.session.post(CHAT, json=chat(stream=True)) as response:
        for _ in range(3):
            seen.put_nowait(await asyncio.wait_for(response.content.readany(), 20))
        assert await response.read() == terse(FINISH + DONE)
    await gateway.metric_reaches(7, "tokens_total", kind="input")


async def test_usage_is_always_booked_and_shown_only_when_asked_for(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url)
    client = gateway.openai()
    for options in ({}, {"stream_options": None}, {"stream_options": {"include_usage": False}}, SHOWN):
        stream = await client.chat.completions.create(**chat(text(100)) | {"stream": True} | options)
        assert [bool(each.usage) async for each in stream].count(True) == (options is SHOWN)
    await gateway.metric_reaches(400, "tokens_total", kind="input")


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_hangs_up_closes_the_upstream_and_settles_once(start_gateway, provider, stream):
    provider.settings.token_interval = 5
    gateway = await start_gateway("--upstream", provider.url, "--rpm", 10)
    request = asyncio.create_task(gateway.post(chat(stream=stream)))
    await gateway.metric_reaches(1, "open_reservations")
    await until(lambda: provider.counters.in_flight)
    request.cancel()
    await until(lambda: provider.counters.cancelled)
    await gateway.metric_reaches(0, "open_reservations")
    assert await gateway.metric("budget_spent_total", unit="requests") == 1
    assert [line["status"] for line in await until(lambda: gateway.events("request"))] == [499]


@pytest.mark.parametrize("ending", ["reset", "clean end of body"])
async def test_an_upstream_that_stops_mid_answer_never_looks_finished(start_gateway, start_scripted, ending):
    async def answer(request):
        if not (await request.json()).get("stream"):
            request.transport.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"choices"')
            request.transport.close()
            return web.Response()
        response = await begin(request)
        await response.write(CONTENT if request.path == CHAT else b'event: ping\ndata: {"type":"ping"}\n\n')
        await asyncio.sleep(0.3)
        if ending == "reset":
            request.transport.abort()
        return response

    gateway = await start_gateway("--upstream", await start_scripted(answer))
    with pytest.raises(openai.APIError, match="before its reply was complete"):
        [each async for each in await gateway.openai().chat.completions.create(**chat(stream=True))]
    with pytest.raises(anthropic.APIError, match="before its reply was complete"):
        [each async for each in await gateway.anthropic().messages.create(**chat(stream=True, max_tokens=1))]
    with pytest.raises(aiohttp.ClientPayloadError):
        await gateway.post(chat(stream=True))
    assert (await gateway.post(chat())).status == 502
    await gateway.metric_reaches(4, "requests_total", status="502")
    await gateway.metric_reaches(0, "open_reservations")


async def test_a_dead_upstream_is_a_502_that_costs_no_budget(start_gateway):
    gateway = await start_gateway("--upstream", f"http://127.0.0.1:{free_port()}", "--rpm", 2, "--tpm", 1000)
    for _ in range(3):
        response = await gateway.post(chat(text(600)))
        assert (response.status, (await response.json())["error"]["code"]) == (502, "upstream_unreachable")
    assert [budget["remaining"] for budget in (await gateway.status())["budgets"]] == [2, 1000]


async def test_a_stalled_upstream_is_a_504_and_is_not_asked_twice(start_gateway, start_scripted):
    asked = []

    async def answer(request):
        asked.append(await request.json())
        if asked[-1].get("stream"):
            await (await begin(request)).write(CONTENT)
        await asyncio.Event().wait()

    url = await start_scripted(answer)
    gateway = await start_gateway("--upstream", url, "--tpm", 1000, config="http.upstream_stall_seconds = 1")
    assert (await gateway.post(chat(text(600)))).status == 504
    with pytest.raises(openai.APIError, match="did not answer in time"):
        [
            each
            async for each in await gateway.openai().chat.completions.create(**chat(text(600), stream=True))
        ]
    assert len(asked) == 2
    await gateway.metric_reaches(0, "open_reservations")


async def test_a_client_that_stops_reading_holds_the_upstream_back_and_is_dropped(
    start_gateway, start_scripted
):
    sent, closed = [], asyncio.Event()

    async def answer(request):
        response = await begin(request)
        try:
            while len(sent) < 2000:
                await response.write(CONTENT.replace("雪".encode(), b"x" * 100_000))
                sent.append(1)
        finally:
            closed.set()

    gateway = await start_gateway(
        "--upstream", await start_scripted(answer), config="http.client_stall_seconds = 1"
    )
    async with gateway.session.post(CHAT, json=chat(stream=True)):
        await asyncio.wait_for(closed.wait(), 60)
    assert len(sent) < 500
    await gateway.metric_reaches(1, "requests_total", status="499")
