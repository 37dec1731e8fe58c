"""What is malformed, too large or too slow is refused, and costs the gateway little."""

import asyncio
import gzip
import json

import psutil
from aiohttp import web

from tests.gateway.harness import CHAT, MESSAGES, chat, text

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n"


async def send_raw(gateway, *pieces, pause=0.0):
    """All that the gateway answers before it closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    answer = asyncio.create_task(reader.read(4096))
    for piece in pieces:
        if not answer.done():
            writer.write(piece)
            await asyncio.sleep(pause)
    try:
        return await asyncio.wait_for(answer, 30)
    finally:
        writer.close()


async def test_bad_bodies_get_a_4xx_in_the_shape_of_their_api(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url, "--rpm", 5)
    bodies = {
        b"": "not valid JSON",
        b'{"model": "m", "messages": [': "not valid JSON",
        b'{"model": "\xff"}': "not valid JSON",
        b"[]": "wrong shape",
        b'{"model": "m", "messages": [1]}': "$.messages[0]",
        b'{"model": "%s"}' % (b"m" * 300): "model name is longer",
        b'{"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}": "nested too deeply",
        b'{"messages":[' + b"{}," * 2_000_000 + b"{}]}": "opening braces",
    }
    for body, cause in bodies.items():
        for path, keys in ((CHAT, {"error"}), (MESSAGES, {"type", "error"})):
            response = await gateway.post(body, path)
            answer = await response.json()
            assert (response.status, answer.keys(), answer["error"]["type"]) == (
                400,
                keys,
                "invalid_request_error",
            )
            assert cause in answer["error"]["message"]
    for header in (
        {"x_warmgate_hold": "nan"},
        {"x_warmgate_priority": "0"},
        {"x_warmgate_session": "s" * 300},
    ):
        assert (await gateway.post(chat(), **header)).status == 400
    assert not provider.log
    assert await gateway.metric("budget_spent_total") == 0


async def test_what_is_too_large_is_refused_without_being_held(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url)
    process = psutil.Process(gateway.process.pid)
    before = process.memory_info().rss

    answer = await send_raw(gateway, HEAD + b"Content-Length: %d\r\n\r\n" % (64 * 2**20 + 1))
    assert answer.startswith(b"HTTP/1.1 413") and b"64 MiB" in answer
    assert b" 400 " in await send_raw(gateway, HEAD + b"X-Long: " + b"a" * 100_000 + b"\r\n\r\n")
    assert b" 400 " in await send_raw(gateway, HEAD + b"X-Many: a\r\n" * 5000 + b"\r\n")
    inflates_to_two_gibibytes = gzip.compress(b" " * 2**26) * 32
    assert (await gateway.post(inflates_to_two_gibibytes, Content_Encoding="gzip")).status == 413
    assert (await gateway.post(b"not gzip", Content_Encoding="gzip")).status == 400

    assert process.memory_info().rss - before < 256 * 2**20
    body = json.dumps(chat()).encode()
    assert (await gateway.post(gzip.compress(body), Content_Encoding="gzip")).status == 200
    assert provider.log[-1].body == body


async def test_slow_clients_are_dropped(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url, config="http.client_send_seconds = 1")
    silent, slow_headers, slow_body = await asyncio.gather(
        send_raw(gateway),
        send_raw(gateway, HEAD, *[b"a"] * 300, pause=0.1),
        send_raw(gateway, HEAD + b"Content-Length: 400\r\n\r\n", *[b" "] * 300, pause=0.1),
        return_exceptions=True,
    )
    assert silent == b""
    assert slow_headers == b"" or isinstance(slow_headers, ConnectionResetError)
    assert slow_body.startswith(b"HTTP/1.1 408")
    async with gateway.session.post(CHAT, json=chat(), expect100=True) as response:
        assert response.status == 200


async def test_unanswered_bodies_are_capped_together(start_gateway, provider):
    provider.settings.latency = 3
    provider.settings.prefill_rate = 1e9
    gateway = await start_gateway("--upstream", provider.url, config="http.buffered_mebibytes = 1")
    first = asyncio.create_task(gateway.post(chat(text(200_000))))
    await gateway.metric_reaches(1, "open_reservations")
    refused = await gateway.post(chat(text(100_000)))
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    assert (await first).status == 200
    provider.settings.latency = 0
    assert (await gateway.post(chat(text(200_000)))).status == 200


async def test_refused_and_failed_requests_leave_no_body_behind(start_gateway, start_scripted):
    async def reset(request):
        if b'"full"' not in (await request.read())[:20]:
            request.transport.abort()
        return web.Response()

    gateway = await start_gateway(
        config=f"""
        queue.seconds = 0
        [[upstreams]]
        urls = ["{await start_scripted(reset)}"]
        attempts = 1
        model = [{{match = "full", rpm = 1}}]
        """
    )
    await gateway.post(chat(model="full"))
    process, sizes = psutil.Process(gateway.process.pid), []
    for model, status in [("m", 502), ("full", 429)] * 20:
        assert (await gateway.post(chat(text(2_000_000), model=model))).status == status
        sizes.append(process.memory_info().rss)
    assert max(sizes) - sizes[3] < 64 * 2**20
