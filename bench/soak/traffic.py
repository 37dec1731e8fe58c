"""Open-loop conversations, sent to the live gateways in turn. Nothing is sent twice."""

import asyncio
import heapq
import io
import itertools
import json
import random
import time
from dataclasses import dataclass, field

import aiohttp

from bench.soak.rig import TENANTS, TOKENS_A_SECOND, Member, Rig
from loadgen.provider.replies.answer import WORD

CYCLES = 3
CYCLE_SECONDS = 200
RUSH_SECONDS = 120
RUSH_DEMAND, LULL_DEMAND = 1.2, 0.4
"""As shares of the token limit. Requests queue in a rush, and warms find room in a lull."""
OUTPUT_TOKENS = 20
_SYSTEM = {"role": "system", "content": " sys" * 1100}
_MOST_MESSAGES = 20
_LARGE_EVERY_SECONDS, _LARGE_SECONDS = 3, 20
_LARGE_OUTPUT_TOKENS = 3000
_PADDING = "x" * 3_000_000
"""In a field that costs no tokens."""

Messages = list[dict[str, str]]


@dataclass
class Call:
    """Its place in `Traffic.calls` is its tag in the provider's log."""

    member: Member
    sent_at: float
    ended_at: float = float("inf")
    failure: str | None = "it never ended"
    is_large: bool = False


@dataclass(order=True)
class _Conversation:
    due: float
    tenant: str = field(compare=False)
    messages: Messages = field(compare=False)


class Traffic:
    def __init__(self, rig: Rig, session: aiohttp.ClientSession, seed: int) -> None:
        self.calls: list[Call] = []
        self._rig = rig
        self._session = session
        self._random = random.Random(seed)
        self._waiting: list[_Conversation] = []
        self._turns = itertools.count()

    async def run(self, began: float, cycle: int) -> None:
        """Until the cycle's last reply. `began` is the moment that stands for second 0."""
        speed, at, large_due = self._rig.speed, float(cycle * CYCLE_SECONDS), cycle * CYCLE_SECONDS
        async with asyncio.TaskGroup() as tasks:
            while at < (cycle + 1) * CYCLE_SECONDS:
                await asyncio.sleep(began + at / speed - time.monotonic())
                if at >= large_due:
                    large_due += _LARGE_EVERY_SECONDS
                    if at % CYCLE_SECONDS < RUSH_SECONDS:
                        tasks.create_task(self._send_large(large_due // _LARGE_EVERY_SECONDS))
                conversation = self._next_turn(at)
                tasks.create_task(self._take_turn(conversation, began))
                tokens = sum(len(message["content"]) for message in conversation.messages) / 4 + OUTPUT_TOKENS
                demand = RUSH_DEMAND if at % CYCLE_SECONDS < RUSH_SECONDS else LULL_DEMAND
                at += speed * self._random.expovariate(demand * TOKENS_A_SECOND / tokens)

    async def send(
        self, member: Member, tenant: str, messages: Messages, seconds: float, stream: bool = True
    ) -> None:
        script = {"output_tokens": OUTPUT_TOKENS, "seconds": seconds, "chunks": 4, "tag": len(self.calls)}
        body = {"model": "m", "messages": messages, "max_tokens": 200, "stream": stream, "simulate": script}
        await self._post(Call(member, time.monotonic()), tenant, body, OUTPUT_TOKENS)

    async def _send_large(self, number: int) -> None:
        """A stream with a large body and a long reply."""
        tokens, alive = _LARGE_OUTPUT_TOKENS, self._rig.alive
        script = {
            "output_tokens": tokens,
            "seconds": _LARGE_SECONDS,
            "chunks": tokens // 10,
            "tag": len(self.calls),
        }
        body = {"model": "m", "messages": [self._says(100)], "max_tokens": tokens, "stream": True}
        call = Call(alive[number % len(alive)], time.monotonic(), is_large=True)
        await self._post(call, TENANTS[0], body | {"user": _PADDING, "simulate": script}, tokens)

    async def _post(self, call: Call, tenant: str, body: dict[str, object], words: int) -> None:
        self.calls.append(call)
        url, headers = f"{call.member.server.url}/v1/chat/completions", {"Authorization": f"Bearer {tenant}"}
        data = io.BytesIO(json.dumps(body).encode())
        try:
            async with self._session.post(url, data=data, headers=headers) as response:
                text = await response.text()
            is_whole = text.count(WORD) == words and (not body["stream"] or text.endswith("[DONE]\n\n"))
            call.failure = None if response.status == 200 and is_whole else f"status {response.status}"
        except (aiohttp.ClientError, OSError) as error:
            call.failure = type(error).__name__
        call.ended_at = time.monotonic()

    def _next_turn(self, at: float) -> _Conversation:
        if self._waiting and self._waiting[0].due <= at:
            conversation = heapq.heappop(self._waiting)
            conversation.messages += [{"role": "assistant", "content": WORD * OUTPUT_TOKENS}, self._says(100)]
            return conversation
        (tenant,) = self._random.choices(TENANTS, (3, 1))
        return _Conversation(at, tenant, [_SYSTEM, self._says(self._random.randint(400, 1600))])

    def _says(self, tokens: int) -> dict[str, str]:
        return {"role": "user", "content": self._random.randbytes(2 * tokens).hex()}

    async def _take_turn(self, conversation: _Conversation, began: float) -> None:
        dice, alive = self._random, self._rig.alive
        # In a rush, one reply in 150 outlasts its lease.
        is_rush = (time.monotonic() - began) * self._rig.speed % CYCLE_SECONDS < RUSH_SECONDS
        seconds = 75 if is_rush and dice.random() < 1 / 150 else dice.uniform(0.2, 2)
        member = alive[next(self._turns) % len(alive)]
        await self.send(member, conversation.tenant, conversation.messages, seconds, dice.random() < 0.8)
        if dice.random() < 0.85 and len(conversation.messages) < _MOST_MESSAGES:
            pause = dice.uniform(1, 8) if dice.random() < 0.7 else dice.uniform(22, 45)
            conversation.due = (time.monotonic() - began) * self._rig.speed + pause
            heapq.heappush(self._waiting, conversation)
