"""The floor: an ordinary aiohttp proxy, with no keys, budgets, metrics, log or parsing."""

import sys
from collections.abc import AsyncIterator

import aiohttp
import uvloop
from aiohttp import web

SESSION = web.AppKey("session", aiohttp.ClientSession)
HOP_HEADERS = {"connection", "content-length", "host", "keep-alive", "transfer-encoding"}


async def relay(request: web.Request) -> web.StreamResponse:
    headers = {name: value for name, value in request.headers.items() if name.lower() not in HOP_HEADERS}
    async with request.app[SESSION].post(request.path, data=await request.read(), headers=headers) as reply:
        headers = {name: value for name, value in reply.headers.items() if name.lower() not in HOP_HEADERS}
        if reply.content_type != "text/event-stream":
            return web.Response(status=reply.status, headers=headers, body=await reply.read())
        response = web.StreamResponse(status=reply.status, headers=headers)
        await response.prepare(request)
        async for chunk in reply.content.iter_any():
            await response.write(chunk)
        await response.write_eof()
        return response


def main(port: str, upstream: str) -> None:
    async def session(app: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(upstream, connector=aiohttp.TCPConnector(limit=0)) as app[SESSION]:
            yield

    app = web.Application(client_max_size=64 << 20)
    app.cleanup_ctx.append(session)
    app.router.add_post("/{path:.*}", relay)
    web.run_app(app, host="127.0.0.1", port=int(port), access_log=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    main(*sys.argv[1:])
