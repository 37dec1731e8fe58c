"""One cap covers what requests hold, each tenant has a share of it, and large bodies are read aside."""

import asyncio
import json
import socket
import zlib

import aiohttp
import psutil
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from gateway import apis
from gateway._released.renamed import GivenClock
from gateway.apis.base import ReplyReading
from gateway.budgets import ledger
from gateway.budgets.registry import BudgetRegistry
from gateway.request._long_reply import UsageFinder
from gateway.state.meter_store import MemoryStore
from policies.limits._memory import MemoryShares
from tests.gateway.harness import CHAT, MESSAGES, chat, text, until

MEBIBYTE = 1 << 20
USAGE = {"prompt_tokens": 7, "completion_tokens": 3}


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(-400, 400)), max_size=60))
def test_shares_keep_within_the_cap_and_a_quiet_tenant_always_has_room(steps):
    shares = MemoryShares()
    for tenant, size in steps:
        if size < 0:
            shares.add(tenant, max(size, -shares.held.get(tenant, 0)))
        elif shares.fits(tenant, size, 1000, 5):
            shares.add(tenant, size)
        assert shares.total <= 1000 - 50
        assert shares.fits("quiet", 50, 1000, 5)
    assert not shares.fits("a", 700, 1000, 5)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.text(max_size=30))
def test_usage_is_found_however_a_reply_is_cut(sizes, words):
    decoy = {"usage": {"prompt_tokens": 999}}
    reply = json.dumps({"tool": decoy, "usage": USAGE, "text": words + json.dumps(decoy)}).encode()
    finder, reading, position = UsageFinder(), ReplyReading(), 0
    while position < len(reply):
        size = sizes[position % len(sizes)]
        finder.feed(reply[position : position + size])
        position += size
    finder.read_into(reading, apis.CHAT)
    assert (reading.usage.input_tokens, reading.usage.output_tokens) == (7, 3)


@pytest.fixture
async def upstream(start_scripted):
    """It answers as the model's name says."""

    async def answer(request):
        body = await request.read()
        if b'"long"' in body[:30]:
            return web.json_response({"data": "x" * 30 * MEBIBYTE, "usage": USAGE})
        if b'"held"' in body[:30]:
            await asyncio.Event().wait()
        if b'"endless"' in body[:30]:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            await response.write(b'data: {"choices":[{"delta":{"content":"hi"}}]}\n\n')
            await asyncio.Event().wait()
        return web.json_response({"usage": USAGE, "ends": body[-60:].decode(), "size": len(body)})

    return await start_scripted(answer)


async def test_a_tenant_that_fills_its_share_loses_only_its_own_requests(start_gateway, upstream, tenant_key):
    tenants = (
        f'tenants = [{{name = "hog", rpm = 1, {tenant_key("hog")}}}, {{name = "calm", {tenant_key("calm")}}}]'
    )
    gateway = await start_gateway(
        "--upstream", upstream, "--policy", "demand-only", config=f"http.buffered_mebibytes = 4\n{tenants}"
    )
    flood = []
    for number in range(12):
        flood.append(asyncio.create_task(gateway.post(chat(text(100_000)), x_api_key="hog")))

        async def has_arrived(sent=number + 1):
            return sum(each.done() for each in flood) + await gateway.metric("queued_requests") == sent

        await until(has_arrived)
    assert {each.result().status for each in flood if each.done()} == {200, 503}
    assert (await gateway.post(chat(text(100_000)), x_api_key="calm")).status == 200
    for each in flood:
        each.cancel()


async def test_streams_copies_and_unread_replies_stay_within_the_cap(start_gateway, upstream):
    gateway = await start_gateway(
        "--upstream", upstream, "--policy", "demand-only", config="http.buffered_mebibytes = 24"
    )
    process = psutil.Process(gateway.process.pid)
    idle = process.memory_info().rss
    body = json.dumps(chat(text(2_000_000), model="endless", stream=True)).encode()
    streams = [await gateway.session.post(CHAT, data=body) for _ in range(8)]
    unread = [await gateway.session.post(CHAT, json=chat(model="long")) for _ in range(4)]
    assert {each.status for each in streams + unread} == {200}
    assert process.memory_info().rss - idle < 2 * 24 * MEBIBYTE
    for each in unread:
        assert len((await each.json())["data"]) == 30 * MEBIBYTE
    assert await gateway.metric("tokens_total", kind="input") == 4 * 7
    for each in streams:
        each.close()
    await gateway.metric_reaches(0, "open_reservations")

    # Asking for a stream's usage takes a copy of the body, so two of these fill the cap.
    held = asyncio.create_task(gateway.post(body.replace(b"endless", b"held")))
    await gateway.metric_reaches(1, "open_reservations")
    assert (await gateway.post(body)).status == 503
    held.cancel()


async def test_an_unfinished_event_counts_and_one_past_the_share_ends_only_its_stream(
    start_gateway, start_scripted
):
    async def answer(request):
        size = int((await request.json())["model"])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices":[{"delta":{"content":"' + b"x" * size * MEBIBYTE)
        await may_end.wait()
        await response.write(b'"}}]}\n\ndata: [DONE]\n\n')
        return response

    may_end, url = asyncio.Event(), await start_scripted(answer)
    gateway = await start_gateway(
        "--upstream", url, "--policy", "demand-only", config="http.buffered_mebibytes = 10"
    )

    async def is_counted():
        return await gateway.metric("buffered_bytes") > 6 * MEBIBYTE

    first = await gateway.session.post(CHAT, json=chat(model="6", stream=True))
    await until(is_counted)
    second = await gateway.session.post(CHAT, json=chat(model="6", stream=True))
    assert b'"overloaded"' in await second.content.readline()
    may_end.set()
    assert len(await first.read()) > 6 * MEBIBYTE
    await gateway.metric_reaches(0, "buffered_bytes")
    await until(lambda: [line["status"] for line in gateway.events("request")] == [503, 200])


@pytest.fixture
async def narrow_session():
    """Left to itself, the kernel may take a whole reply on behalf of a client that reads nothing."""

    def narrow(address):
        connection = socket.socket(*address[:3])
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
        return connection

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(socket_factory=narrow)) as session:
        yield session


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("POST", f"{MESSAGES}/count_tokens", 200), ("GET", "/v1/models", 200), ("POST", MESSAGES, 400)],
)
async def test_a_count_a_listing_and_an_error_count_until_their_client_has_them(
    start_gateway, start_scripted, narrow_session, method, path, status
):
    async def answer(request):
        return web.json_response({"data": "x" * size}, status=status)

    size, url = 7 * MEBIBYTE, await start_scripted(answer)
    upstreams = f'upstreams = [{{kind = "anthropic", urls = ["{url}"]}}]'
    gateway = await start_gateway(
        "--policy", "demand-only", config=f"http.buffered_mebibytes = 20\n{upstreams}"
    )

    def ask():
        body = chat(max_tokens=1) if method == "POST" else None
        return narrow_session.request(method, gateway.url + path, json=body)

    assert (await gateway.post(b"{", MESSAGES)).status == 400  # The cap is read with the first body.
    unread = await ask()
    assert unread.status == status and unread.headers["x-request-id"]
    assert await gateway.metric("buffered_bytes") > size
    async with ask() as second:
        assert second.status == (503 if status == 200 else status) and len(await second.read()) < size
    assert len((await unread.json())["data"]) == size
    await gateway.metric_reaches(0, "buffered_bytes")
    size = 9 * MEBIBYTE
    async with ask() as too_long:
        assert too_long.status == (502 if status == 200 else status)


async def test_a_large_body_is_read_and_edited_in_a_process_that_may_die(start_gateway, upstream):
    gateway = await start_gateway("--upstream", upstream, "--policy", "demand-only")
    process = psutil.Process(gateway.process.pid)
    assert (await gateway.post(chat())).status == 200
    assert not process.children()

    body = chat(text(500_000), stream=True, stream_options={})
    assert (await (await gateway.post(body)).json())["ends"].endswith('{"include_usage":true}}')
    [sideline] = process.children()
    sideline.kill()
    await until(lambda: sideline.status() == psutil.STATUS_ZOMBIE)
    refused = await gateway.post(json.dumps(body).encode()[:-1])
    assert refused.status == 400 and "not valid JSON" in await refused.text()

    [sideline] = process.children()
    process.kill()
    await until(lambda: not sideline.is_running() or sideline.status() == psutil.STATUS_ZOMBIE)


async def test_mistyped_models_add_no_metrics_and_show_in_none(start_gateway, start_scripted):
    async def know_one_model(request):
        return web.json_response({"usage": USAGE}, status=200 if b"real" in await request.read() else 404)

    rule = f'urls = ["{await start_scripted(know_one_model)}"], model = [{{match = "*", rpm = 1000}}]'
    gateway = await start_gateway("--policy", "demand-only", config=f"upstreams = [{{{rule}}}]")
    pages = []
    for models in (["real", "typo"], [f"typo-{number}" for number in range(30)]):
        for model in models:
            await gateway.post(chat(model=model))
        pages.append(await (await gateway.get("/metrics")).text())
    assert "typo" not in pages[1] + str(await gateway.status())
    assert pages[0].count("warmgate_budget") == pages[1].count("warmgate_budget")
    assert await gateway.metric("budget_spent_total", budget="default/real") == 1


async def test_only_so_many_client_keys_a_day_get_a_ledger(monkeypatch):
    monkeypatch.setattr(ledger, "_MOST_KEYS", 3)
    now = 0.0
    ledgers = ledger.Ledgers(BudgetRegistry(MemoryStore(), GivenClock(lambda: now, 1)), "account")

    async def spend(*scopes):
        for scope in scopes:
            ledgers.add(scope, 10, 0)
        await ledgers.post()
        return [ledgers.of(scope).real_spend for scope in scopes]

    assert await spend("a:1", "a:2", "a:3", "a:4", "tenant") == [10, 10, 10, 0, 10]
    now += 86_400
    assert await spend("a:4") == [10]


async def test_a_refused_body_is_not_decompressed_to_its_end(start_gateway, upstream):
    gateway = await start_gateway("--upstream", upstream, "--policy", "demand-only")
    packer = zlib.compressobj(wbits=31)
    start = packer.compress(b" " * MEBIBYTE) + packer.flush(zlib.Z_FULL_FLUSH)
    mebibyte = packer.compress(b" " * MEBIBYTE) + packer.flush(zlib.Z_FULL_FLUSH)
    body = start + mebibyte * 20_000
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nContent-Encoding: gzip\r\n")
    writer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    assert b" 404 " in await reader.readline()
    await writer.drain()  # All 20 GiB of it would take longer than the gateway listens on.
    writer.close()


async def test_the_stated_limits_on_a_bodys_parts(start_gateway, upstream):
    gateway = await start_gateway("--upstream", upstream, "--policy", "fixed")

    def bodies(more):
        return {
            "100,000 messages": {"model": "m", "messages": [{}] * (100_000 + more)},
            "100,000 tools and content blocks": chat([{"type": "text"}] * (100_000 + more)),
            "1,000,000 strings and keys": {"model": "m", "messages": [], "stop": [""] * (999_996 + more)},
            "10,000 fields": chat(stream=True, stream_options={}) | dict.fromkeys(range(9996 + more), 0),
        }

    for limit, body in bodies(1).items():
        refused = await gateway.post(body)
        assert refused.status == 400 and f"more than {limit}" in await refused.text()
    assert [(await gateway.post(body)).status for body in bodies(0).values()] == [200] * 4
    assert await gateway.metric("warms_skipped_total", reason="too_large") >= 1
