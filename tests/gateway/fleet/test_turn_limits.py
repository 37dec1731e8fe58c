"""An engine's rate limit, for a request that has waited for its turn."""

import asyncio

import pytest

from tests.gateway.fleet.test_turns import HISTORY, asked, send_in_turn
from tests.gateway.harness import chat, text, until


@pytest.mark.parametrize(("rpm", "status"), [(2, 429), (3, 200)])
async def test_a_request_that_waited_reserves_afresh(start_provider, start_gateway, rpm, status):
    """The limit is lowered during the wait, since filling it would be a race with its window."""

    def config(rpm):
        upstream = f'{{kind = "vllm", urls = ["{engine.url}"], rpm = {rpm}}}'
        return f'policy = "demand-only"\nqueue.seconds = 0.2\nupstreams = [{upstream}]'

    engine = await start_provider(dialect="engine", prefill_rate=4000)
    gateway = await start_gateway(config=config(10))
    await gateway.post(chat("first", HISTORY, stream=True))
    bodies = [chat(text(tokens, word), stream=True) for tokens, word in ((120_000, "one"), (99, "two"))]
    running, waiting = await send_in_turn(gateway, *bodies)
    await until(lambda: "one" in asked(engine))
    await asyncio.sleep(1.1)  # A reservation is good for a second.
    assert (await gateway.reload(config(rpm)))["event"] == "reloaded"
    assert not waiting.done()
    running.cancel()
    reply = await waiting
    assert (reply.status, "two" in asked(engine)) == (status, status == 200)
    assert (f"limit of {rpm} requests a minute" in await reply.text()) == (status == 429)
    await gateway.metric_reaches(0, "open_reservations")
