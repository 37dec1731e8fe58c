"""Real traffic stays inside the limits, as each provider counts them."""

import asyncio
import collections
import email.utils
import time

import pytest
from aiohttp import web

from tests.gateway.harness import HELD_KEY, MESSAGES, chat, marked, text, until

SHORT_QUEUE = "queue.seconds = 4"


async def burst(gateways, count, tokens, **fields):
    bodies = (chat(f"{index:4}" + text(tokens - 1), **fields) for index in range(count))
    responses = await asyncio.gather(
        *(gateways[n % len(gateways)].post(body) for n, body in enumerate(bodies))
    )
    return collections.Counter(response.status for response in responses), responses


async def two_gateways(start_gateway, *flags, config=SHORT_QUEUE):
    return await asyncio.gather(*(start_gateway(*flags, config=config) for _ in range(2)))


async def remaining(gateway):
    return {each["unit"]: each["remaining"] for each in (await gateway.status())["budgets"]}


async def test_a_burst_over_two_gateways_fills_the_budget_and_no_more(
    start_gateway, start_provider, redis_server
):
    provider = await start_provider(tpm=60_000, counting="input+output", limit_headers=False, latency=0.5)
    flags = "--upstream", provider.url, "--redis", redis_server.url, "--tpm", 60_000
    gateways = await two_gateways(start_gateway, *flags, config="queue.seconds = 8")
    statuses, responses = await burst(gateways, 200, 984, max_tokens=16)
    assert provider.counters.rate_limited == 0
    assert statuses[200] >= 59 and statuses.keys() == {200, 429}
    refused = next(response for response in responses if response.status == 429)
    assert 1 <= int(refused.headers["Retry-After"]) <= 63
    assert "60000 tokens a minute" in (await refused.json())["error"]["message"]


async def test_tokens_are_reserved_before_a_slow_upstream_answers(
    start_gateway, start_provider, redis_server
):
    provider = await start_provider(latency=2, output_tokens=1)
    gateways = await two_gateways(
        start_gateway, "--upstream", provider.url, "--redis", redis_server.url, "--tpm", 1000
    )
    statuses, _ = await burst(gateways, 20, 300, max_tokens=1)
    assert provider.counters.peak_in_flight <= statuses[200] == 3


async def test_what_can_never_fit_is_refused_at_once(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url, "--tpm", 500)
    refused = await gateway.post(chat(text(2000)))
    assert refused.status == 413
    assert (
        "about 2005 tokens, which is over the limit of 500 tokens"
        in (await refused.json())["error"]["message"]
    )
    assert (await gateway.post(chat("two words"))).status == 200


async def test_a_waiting_request_goes_when_the_window_has_moved(start_gateway, start_provider):
    provider = await start_provider(rpm=2, period=3, limit_headers=False)
    gateway = await start_gateway(
        "--upstream", provider.url, "--rpm", 2, config="time_scale = 20\nqueue.seconds = 600"
    )
    statuses, _ = await burst([gateway], 4, 10)
    assert (statuses, provider.counters.rate_limited) == ({200: 4}, 0)


async def test_the_queue_is_bounded_and_a_client_that_hangs_up_leaves_it(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url, "--rpm", 1, config="queue.requests = 2")
    await gateway.post(chat())
    waiting = [asyncio.create_task(gateway.post(chat())) for _ in range(2)]
    await gateway.metric_reaches(2, "queued_requests")
    assert "queue is full" in (await (await gateway.post(chat())).json())["error"]["message"]
    for task in waiting:
        task.cancel()
    await gateway.metric_reaches(0, "queued_requests")
    assert len(provider.log) == 1


@pytest.mark.parametrize(
    ("kind", "charged"), [("openai", 4000), ("azure", 5000), ("deepseek", 1016), ("gemini", 1000)]
)
async def test_the_output_cap_is_charged_where_the_provider_charges_it(
    start_gateway, provider, kind, charged
):
    gateway = await start_gateway("--upstream", provider.url, "--kind", kind, "--tpm", 10_000)
    await gateway.post(chat(text(1000), max_tokens=4000))
    assert await remaining(gateway) == {"tokens": 10_000 - charged}


async def test_anthropic_counts_output_apart_and_no_cached_reads(start_gateway, start_provider):
    provider = await start_provider(dialect="anthropic")
    upstream = f'urls = ["{provider.url}"], kind = "anthropic", tpm = 4000, output_tpm = 100'
    gateway = await start_gateway(config=f"upstreams = [{{{upstream}}}]\n{SHORT_QUEUE}")
    for _ in range(4):
        response = await gateway.post(chat(marked(text(3000)), max_tokens=50_000), MESSAGES)
        assert response.status == 200
    assert await gateway.metric("budget_spent_total", unit="tokens") == 3000
    assert await gateway.metric("budget_spent_total", unit="output_tokens") == 4 * 16


async def test_a_family_shares_its_limit(start_gateway, provider):
    gateway = await start_gateway(
        config=f"""
        queue.seconds = 0
        [[upstreams]]
        urls = ["{provider.url}"]
        model = [{{match = "big-*", family = "big", rpm = 2}}]
        """
    )
    statuses = [
        (await gateway.post(chat(model=model))).status for model in ("big-1", "big-2", "big-3", "small")
    ]
    assert statuses == [200, 200, 429, 200]


async def test_limits_and_other_users_are_learned_from_headers(start_gateway, start_provider):
    provider = await start_provider(tpm=20_000, counting="input+output")
    gateway, other_user = await two_gateways(start_gateway, "--upstream", provider.url, *HELD_KEY)
    await other_user.post(chat(text(12_000)))
    await gateway.post(chat(text(984), max_tokens=16))
    statuses, _ = await burst([gateway], 20, 984, max_tokens=16)
    assert statuses[200] in (6, 7) and provider.counters.rate_limited == 0


async def test_each_client_key_has_its_own_learned_limit(start_gateway, start_provider):
    provider = await start_provider(rpm=1)
    gateway = await start_gateway("--upstream", provider.url, config="queue.seconds = 0")
    statuses = [(await gateway.post(chat(), Authorization=f"Bearer {key}")).status for key in "aab"]
    assert (statuses, provider.counters.rate_limited) == ([200, 429, 200], 0)


async def test_the_estimate_follows_real_usage(start_gateway, start_scripted):
    async def a_token_a_byte(request):
        tokens = len((await request.json())["messages"][0]["content"])
        await asyncio.sleep(0.5)
        return web.json_response({"usage": {"prompt_tokens": tokens, "completion_tokens": 0}})

    url = await start_scripted(a_token_a_byte)
    gateway = await start_gateway("--upstream", url, "--tpm", 10_500, config="queue.seconds = 0")
    await gateway.post(chat(text(250)))
    statuses, _ = await burst([gateway], 30, 250)
    assert statuses[200] == 9


async def test_a_long_reply_renews_its_lease(start_gateway, provider):
    provider.settings.token_interval = 0.3
    gateway = await start_gateway("--upstream", provider.url, "--tpm", 5000, config="time_scale = 40")
    request = asyncio.create_task(gateway.post(chat(text(1000), stream=True)))

    async def only_output_is_counted():
        return 4800 < (await remaining(gateway)).get("tokens", 0) < 5000

    await until(only_output_is_counted)
    assert not request.done()
    await request


def rate_limited(code="rate_limit_exceeded", **headers):
    return web.json_response({"error": {"message": "no", "code": code}}, status=429, headers=headers)


async def test_valid_retry_after_values_are_honoured_and_the_rest_back_off(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url)
    for value, at_least in (("2", 2), ("1.5", 1.5), ("date", 1.9), ("later", 0.3), ("-1", 0.3), ("nan", 0.3)):
        header = email.utils.formatdate(time.time() + 3, usegmt=True) if value == "date" else value
        began = time.monotonic()
        provider.canned.append(rate_limited(**{"Retry-After": header}))
        assert (await gateway.post(chat())).status == 200
        assert provider.log[-1].at - began >= at_least - 0.01
    provider.canned.append(rate_limited(**{"Retry-After": "3600"}))
    response = await gateway.post(chat())
    assert (response.status, response.headers["Retry-After"]) == (429, "3600")
    assert await gateway.metric("quota_violations_total") == 7


async def test_insufficient_quota_is_passed_on_after_one_attempt(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url, "--rpm", 1, "--tpm", 1000)
    provider.canned.append(rate_limited("insufficient_quota"))
    response = await gateway.post(chat(text(500)))
    assert (response.status, (await response.json())["error"]["code"]) == (429, "insufficient_quota")
    assert len(provider.log) == 1
    assert await remaining(gateway) == {"requests": 1, "tokens": 1000}


async def test_retries_stop_at_their_budget(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url)
    provider.canned.extend(web.Response(status=503) for _ in range(300))
    statuses, _ = await burst([gateway], 100, 5)
    assert statuses == {503: 100}
    assert 120 <= len(provider.log) <= 140


async def test_a_burst_on_one_cold_prefix_can_wait_for_the_first_write(start_gateway, start_provider):
    provider = await start_provider(dialect="anthropic", latency=0.5)
    flags = "--upstream", provider.url, "--kind", "anthropic"
    gateway = await start_gateway(*flags, config="queue.hold_cold_bursts = true")
    shared = {"system": marked(text(3000)), "max_tokens": 5}
    await asyncio.gather(*(gateway.post(chat(f"question {n}") | shared, MESSAGES) for n in range(8)))
    assert sorted(each.usage.read_tokens for each in provider.log) == [0] + [3000] * 7


async def test_output_can_be_left_out_of_the_token_limit(start_gateway, provider):
    gateway = await start_gateway(
        config=f'[[upstreams]]\nurls = ["{provider.url}"]\ntpm = 5000\ncounts_output = false'
    )
    await gateway.post(chat(text(1000), max_tokens=100))
    assert await remaining(gateway) == {"tokens": 4000}
