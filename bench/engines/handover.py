"""Has one vLLM prefill a prompt, and a second pull its KV blocks through NIXL and answer from them."""

import asyncio
import secrets
import time
from pathlib import Path
from typing import Any

import aiohttp
from msgspec import Struct

from bench.engines.launch import MODEL, Engine, scrape, warm_up
from loadgen.replay.text import words

PROMPT_TOKENS, ANSWER_TOKENS = 512, 12
_PULLED = "vllm:prompt_tokens_by_source_total/external_kv_transfer"
_BYTES = "vllm:nixl_bytes_transferred_sum"
_REQUEST_SECONDS, _COUNTER_SECONDS = 180, 15


class Handover(Struct):
    """Counts are the second engine's own."""

    error: str | None = None
    versions: dict[str, str] = {}
    prompt_tokens: int | None = None
    pulled_tokens: int | None = None
    pulled_bytes: int | None = None
    pulled_unasked: int | None = None
    """The control: for a prompt that the first engine holds, but did not hand over."""
    answer: str | None = None
    answer_alone: str | None = None
    """The first engine's, from its own blocks."""

    @property
    def fault(self) -> str | None:
        if self.error:
            return self.error
        if not self.pulled_tokens or not self.pulled_bytes:
            return "the second engine pulled nothing"
        if self.pulled_unasked:
            return "the second engine counted pulled tokens with no hand-over"
        return None if self.answer == self.answer_alone else "the answer from the pulled blocks differs"


async def hand_over(folder: Path) -> Handover:
    """On the whole model, whose answer depends on the blocks."""
    first, second = Engine("nixl_peer", folder / "prefill"), Engine("nixl_peer", folder / "decode")
    try:
        async with first, second:
            for engine in (first, second):
                await warm_up(engine)
            return await _measure(first, second)
    except (RuntimeError, OSError, aiohttp.ClientError) as error:
        causes = [f"{type(error).__name__}: {error}", first.first_error(), second.first_error()]
        return Handover(error="; ".join(filter(None, causes)), versions=first.versions())


async def _measure(first: Engine, second: Engine) -> Handover:
    start, other = await scrape(f"{second.url}/metrics"), _prompt()
    await _chat(first, other, 1)
    await _chat(second, other, 1)
    before, prompt = await scrape(f"{second.url}/metrics"), _prompt()
    offer = await _chat(first, prompt, 1, kv_transfer_params={"do_remote_decode": True})
    if not offer.get("kv_transfer_params"):
        raise RuntimeError("the first engine offered no blocks")
    reply = await _chat(second, prompt, ANSWER_TOKENS, kv_transfer_params=offer["kv_transfer_params"])
    alone = await _chat(first, prompt, ANSWER_TOKENS)
    deadline = time.monotonic() + _COUNTER_SECONDS
    while not (after := await scrape(f"{second.url}/metrics")).get(_BYTES) and time.monotonic() < deadline:
        await asyncio.sleep(0.5)
    return Handover(
        versions=first.versions(),
        prompt_tokens=reply["usage"]["prompt_tokens"],
        pulled_tokens=round(after.get(_PULLED, 0) - before.get(_PULLED, 0)),
        pulled_bytes=round(after.get(_BYTES, 0) - before.get(_BYTES, 0)),
        pulled_unasked=round(before.get(_PULLED, 0) - start.get(_PULLED, 0)),
        answer=reply["choices"][0]["message"]["content"],
        answer_alone=alone["choices"][0]["message"]["content"],
    )


def _prompt() -> str:
    """The answer is a number that only the first blocks hold."""
    code = 10_000 + secrets.randbelow(90_000)
    return f"The pass key is {code}. Remember it.\n{words(str(code), PROMPT_TOKENS)}\nWhat is the pass key?"


async def _chat(engine: Engine, prompt: str, tokens: int, **more: object) -> Any:
    messages = [{"role": "user", "content": prompt}]
    body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "temperature": 0, **more}
    url, timeout = f"{engine.url}/v1/chat/completions", aiohttp.ClientTimeout(_REQUEST_SECONDS)
    async with aiohttp.request("POST", url, json=body, timeout=timeout) as reply:
        if reply.status != 200:
            raise RuntimeError(f"HTTP {reply.status}: {(await reply.text())[:300]}")
        return await reply.json()
