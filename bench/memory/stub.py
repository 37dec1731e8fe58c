"""`python -m bench.memory.stub PORT`: an upstream that keeps no body, and answers by the model's name."""

import asyncio
import sys

from aiohttp import web

LONG_REPLY_BYTES = 100_000_000
_UNFINISHED_EVENT_BYTES = 60_000_000
_PIECE = b"x" * 1_000_000
_USAGE = b'"usage":{"prompt_tokens":10,"completion_tokens":1,"input_tokens":10,"output_tokens":1}}'


async def _answer(request: web.Request) -> web.StreamResponse:
    start = await request.content.read(40)
    while await request.content.readany():
        pass
    if b'"typo' in start:
        return web.json_response({"error": {"message": "No such model."}}, status=404)
    if b'"endless"' in start or b'"unfinished"' in start:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices":[{"delta":{"content":"hi"}}]}\n\n')
        if b'"unfinished"' in start:
            await response.write(b'data: {"choices":[{"delta":{"content":"')
            for _ in range(_UNFINISHED_EVENT_BYTES // len(_PIECE)):
                await response.write(_PIECE)
        await asyncio.Event().wait()
    if b'"wordy"' in start:
        return web.Response(body=b'{"text":"%b"}' % (8 * _PIECE), content_type="application/json")
    if b'"long"' in start:
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        await response.write(b'{"text":"')
        for _ in range(LONG_REPLY_BYTES // len(_PIECE)):
            await response.write(_PIECE)
        await response.write_eof(b'",' + _USAGE)
        return response
    return web.Response(body=b"{" + _USAGE, content_type="application/json")


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/{path:.*}", _answer)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), handler_cancellation=True, shutdown_timeout=0.1)
