"""A relay in front of an engine that counts what passes a limit. It shares no code with the gateway.

It refuses nothing and tells nothing of its limits, so that the gateway has only its own budgets to go by.
"""

import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import aiohttp
from aiohttp import web
from msgspec import Struct

from bench.engines.contract import MINUTE
from bench.engines.traffic import TEMPLATE_TOKENS
from loadgen.replay.clients import Failed
from loadgen.replay.replies import ReceivedReply


class Passage(Struct):
    """One request on its way to the engine. The counts are the engine's own, if it answered."""

    at: float
    """In the contract's seconds."""
    subject: str
    is_warm: bool
    """Every real request of the contract is a stream, and no warm is."""
    input_tokens: int
    output_tokens: int
    read_tokens: int | None = None
    answered: bool = False


class Use(NamedTuple):
    violations: int
    peak_rpm: int
    peak_tpm: int


def use_of(passages: Sequence[Passage], rpm: int, tpm: int) -> Use:
    """A violation is a request with which the last minute is over a limit. Cached tokens count too."""
    violations = peak_rpm = peak_tpm = 0
    for number, newest in enumerate(passages, 1):
        minute = [each for each in passages[:number] if newest.at - each.at < MINUTE]
        tokens = sum(each.input_tokens + each.output_tokens for each in minute)
        violations += len(minute) > rpm or tokens > tpm
        peak_rpm, peak_tpm = max(peak_rpm, len(minute)), max(peak_tpm, tokens)
    return Use(violations, peak_rpm, peak_tpm)


class Limiter:
    def __init__(self, engine_url: str, speed: float, subject_of: Callable[[str], str]) -> None:
        self.passages: list[Passage] = []
        self._engine_url = engine_url
        self._speed = speed
        self._subject_of = subject_of
        self._began = time.monotonic()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Gives its URL. A caller that hangs up also hangs up on the engine."""
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._relay)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as self._session:
            try:
                await web.TCPSite(runner, "127.0.0.1", 0).start()
                yield f"http://127.0.0.1:{runner.addresses[0][1]}"
            finally:
                await runner.cleanup()

    async def _relay(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        passage = self._arrived(body) if request.method == "POST" else None
        response, answer = web.StreamResponse(), bytearray()
        try:
            async with self._session.request(
                request.method,
                self._engine_url + request.path_qs,
                data=body or None,
                headers={"Content-Type": "application/json"},
                allow_redirects=False,
            ) as reply:
                response.set_status(reply.status)
                response.content_type = reply.content_type
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    answer += chunk
                    await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            if not response.prepared:
                return web.Response(status=502)
        finally:
            if passage:
                _settle(passage, bytes(answer))
        return response

    def _arrived(self, body: bytes) -> Passage:
        """Until the engine says, a word is a token, as it is in the contract's traffic."""
        chat = json.loads(body)
        texts = [message["content"] for message in chat["messages"]]
        passage = Passage(
            at=round((time.monotonic() - self._began) * self._speed, 3),
            subject=self._subject_of(texts[0]),
            is_warm=not chat.get("stream"),
            input_tokens=sum(len(text.split()) for text in texts) + TEMPLATE_TOKENS,
            output_tokens=chat.get("max_tokens", 0),
        )
        self.passages.append(passage)
        return passage


def _settle(passage: Passage, answer: bytes) -> None:
    reply = ReceivedReply("chat")
    for event in [answer] if passage.is_warm else answer.splitlines():
        with suppress(ValueError, Failed):
            reply.read(json.loads(event.removeprefix(b"data:")), 0.0)
    if usage := reply.usage():
        passage.input_tokens, passage.output_tokens = usage.input_tokens, usage.output_tokens
        passage.read_tokens, passage.answered = usage.read_tokens, True
