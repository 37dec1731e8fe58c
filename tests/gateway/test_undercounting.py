"""Ways in which a fault could hide spend that the upstream has counted."""

from aiohttp import web

from gateway.budgets.local_share import LocalShare, Snapshot
from policies.quota import Charge, Limit
from tests.gateway.harness import chat, free_port, text


def test_spend_since_the_last_listing_is_not_cancelled_by_slots_that_expired_meanwhile():
    limit = Limit("tokens", 1000)
    # The first slot had expired, and been spent again, by the time that the level was seen.
    snapshot = Snapshot(limit, level=0, slots=[(500, 300), (30_000, 700)], used_at=900)
    share = LocalShare({limit.key: snapshot}, gateways=3, now=1000)
    assert share.apply(Charge(limit, 0), 1000).levels == [0]
    assert share.apply(Charge(limit, 0), 30_000).levels == [700]


async def tokens_charged_for_a_failure(start_gateway, url):
    gateway = await start_gateway(config=f'[[upstreams]]\nurls = ["{url}"]\ntpm = 100000\nattempts = 1')
    assert (await gateway.post(chat(text(2000)))).status == 502
    return await gateway.metric("budget_spent_total", unit="tokens")


async def test_a_request_that_arrived_before_a_reset_stays_charged(start_gateway, start_scripted):
    async def reset(request):
        await request.read()
        request.transport.abort()
        return web.Response()

    assert await tokens_charged_for_a_failure(start_gateway, await start_scripted(reset)) >= 2000


async def test_a_request_that_never_connected_is_refunded(start_gateway):
    assert await tokens_charged_for_a_failure(start_gateway, f"http://127.0.0.1:{free_port()}") == 0
