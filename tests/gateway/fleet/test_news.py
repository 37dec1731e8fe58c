"""Gateways on one Redis know what the others have put into an engine's cache, and pushed out of it."""

import asyncio
import base64
import hashlib

import msgspec
import pytest
from cryptography.fernet import Fernet

from gateway.upstream._news import Outbox
from policies.routing._sharing import CacheUse
from tests.gateway.harness import chat, free_port, text, until

HISTORY = text(2000, "old")
HASH_KEY = "a key for the tests"


@pytest.fixture
async def engine(start_provider):
    return await start_provider(dialect="engine", cache_tokens=8000, prefill_rate=10**6)


@pytest.fixture
def start(start_gateway, redis_server, engine):
    def start(namespace="warmgate", urls=(), policy="demand-only"):
        config = configuration(redis_server, urls or [engine.url], namespace, policy)
        return start_gateway(config=config, env={"WARMGATE_HASH_KEY": HASH_KEY})

    return start


def configuration(redis_server, urls, namespace="warmgate", policy="demand-only"):
    return f"""policy = "{policy}"
        redis = {{ url = "{redis_server.url}", namespace = "{namespace}" }}
        [[upstreams]]
        kind = "vllm"
        urls = {urls}
        pool = {{ cache_tokens = 8000 }}"""


async def pictured(gateway):
    return sum(replica["cached_tokens"] for replica in (await gateway.status())["upstreams"][0]["replicas"])


async def hears(gateway, tokens):
    async def has_heard():
        return await pictured(gateway) >= tokens

    await until(has_heard)


async def predicted_and_reported(gateway, body):
    """Of a gateway that has had no hit yet."""
    reply = await (await gateway.post(body)).json()
    await asyncio.sleep(0.2)
    predicted = await gateway.metric("cache_predicted_tokens_total")
    return predicted, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def newest_entry(redis_server):
    """Its stream, and its sealed news."""
    with redis_server.client() as client:
        (stream,) = await until(lambda: client.keys("*:news:*"))
        ((_, fields),) = client.xrevrange(stream, count=1)
    return stream, *fields.values()


def cipher():
    key = hashlib.blake2b(key=hashlib.blake2b(HASH_KEY.encode()).digest(), digest_size=32, person=b"seal")
    return Fernet(base64.urlsafe_b64encode(key.digest()))


async def test_a_prefix_that_another_gateway_sent_is_known_to_be_cached(start):
    first, second, stranger = await asyncio.gather(start(), start(), start("elsewhere"))
    await first.post(chat("one", HISTORY))
    await hears(second, 1900)
    predicted, reported = await predicted_and_reported(second, chat("two", HISTORY))
    assert predicted == pytest.approx(reported, rel=0.1)
    assert await predicted_and_reported(stranger, chat("six", HISTORY)) == (0, reported)
    assert reported > 1900
    assert await pictured(first) < 2500


@pytest.mark.parametrize("label", ["public", "regulated"])
async def test_a_prefix_that_another_gateway_evicted_is_known_to_be_gone(start, label):
    first, second, stranger = await asyncio.gather(start(), start(), start("elsewhere"))
    await second.post(chat("one", HISTORY))
    await stranger.post(chat("one", text(2000, "own")))
    for word in ("aaa", "bbb", "ccc"):
        await first.post(chat(text(3000, word)), x_warmgate_class=label)
    await hears(second, 8000)
    await asyncio.sleep(1)  # The third may come in a message of its own.
    assert await predicted_and_reported(second, chat("two", HISTORY)) == (0, 0)
    predicted, reported = await predicted_and_reported(stranger, chat("two", text(2000, "own")))
    assert (predicted > 1900, reported) == (True, 0)


@pytest.mark.parametrize("edited", [None, -1, -3])
async def test_a_history_is_not_taken_for_cached_because_its_replica_is_known(start, engine, edited):
    """The second replica is down, so that all goes to one, in a pool that still asks for homes."""
    gateway = await start(urls=[engine.url, f"http://127.0.0.1:{free_port()}"])
    await until(lambda: gateway.events("replica_ejected"))
    body = chat("one", HISTORY)
    body["messages"] += [{"role": role, "content": "first"} for role in ("assistant", "user") * 2]
    await gateway.post(body)
    for word in ("aaa", "bbb", "ccc"):
        await gateway.post(chat(text(3000, word)))
    if edited:
        body["messages"][edited]["content"] = "second thoughts"
    body["messages"] += [{"role": role, "content": "more"} for role in ("assistant", "user") * 2]
    assert await predicted_and_reported(gateway, body) == (0, 0)


async def test_a_turn_that_went_unheard_draws_the_next_to_its_replica(
    start, start_provider, redis_server, engine
):
    engines = [engine, await start_provider(dialect="engine")]
    with redis_server.client() as client:
        client.execute_command("ACL", "SETUSER", "default", "-@stream")
    first, second = await asyncio.gather(*(start(urls=[each.url for each in engines]) for _ in range(2)))
    bodies = [chat(text(500, word)) for word in ("aaa", "bbb", "ccc", "ddd")]
    for body in bodies:
        await first.post(body)
    await asyncio.sleep(0.5)
    for body in reversed(bodies):
        body["messages"] += [{"role": role, "content": "more"} for role in ("assistant", "user")]
        reply = await (await second.post(body)).json()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 400
    assert all(any(call.body for call in each.log) for each in engines)


async def test_a_refill_is_heard(start, engine):
    first, second = await asyncio.gather(start(policy="learned"), start())
    for question in "abcd":
        await first.post(chat(question, HISTORY))
    for word in ("aaa", "bbb", "ccc"):
        await first.post(chat(text(3000, word)))
    await until(lambda: first.events("warm"))
    await asyncio.sleep(2)  # For its other steps, and the news of them.
    predicted, reported = await predicted_and_reported(second, chat("two", HISTORY))
    assert predicted == pytest.approx(reported, rel=0.1)
    assert reported > 1900


async def test_a_redis_that_refuses_the_news_is_logged_once_and_harms_no_request(start, redis_server):
    gateway = await start()
    with redis_server.client() as client:
        client.execute_command("ACL", "SETUSER", "default", "-@stream")
    await until(lambda: gateway.events("caches_not_shared"))
    assert (await gateway.post(chat("one", HISTORY))).status == 200
    await asyncio.sleep(1)
    assert len(gateway.events("caches_not_shared")) == 1


@pytest.mark.parametrize(("label", "has_links"), [("public", True), ("regulated", False)])
async def test_news_is_sealed_and_has_no_hash_of_a_protected_prompt(start, redis_server, label, has_links):
    await (await start()).post(chat("one", HISTORY), x_warmgate_class=label)
    stream, sealed = await newest_entry(redis_server)
    version, _, ((_, chain, _, total, *_), *_) = msgspec.msgpack.decode(cipher().decrypt(sealed))
    assert (version, bool(chain), total > 1900) == (1, has_links, True)
    with redis_server.client() as client:
        assert 0 < client.pttl(stream) <= 2000


async def test_news_that_cannot_be_read_is_passed_over(start, redis_server):
    first, second = await asyncio.gather(start(), start())
    await first.post(chat("one", HISTORY))
    stream, sealed = await newest_entry(redis_server)
    later_version = cipher().encrypt(msgspec.msgpack.encode([2, "another gateway", []]))
    with redis_server.client() as client:
        for news in (b"", b"\xff", sealed[:-9], cipher().encrypt(b"\xc1"), later_version):
            client.xadd(stream, {"another gateway": news})
    await first.post(chat(text(3000, "new")))
    await hears(second, 4900)


async def test_news_goes_on_after_an_outage(start, redis_server):
    first, second = await asyncio.gather(start(), start())
    redis_server.kill()
    await asyncio.gather(*(gateway.metric_reaches(0, "redis_up") for gateway in (first, second)))
    assert (await first.post(chat("one", HISTORY))).status == 200
    await asyncio.sleep(1)
    redis_server.start()
    await asyncio.gather(*(gateway.metric_reaches(1, "redis_up") for gateway in (first, second)))

    async def has_heard_of_another():
        await first.post(chat(text(500, "new")))
        return await pictured(second)

    assert await until(has_heard_of_another) < 1000


async def test_a_reloaded_gateway_and_a_new_one_hear_each_other(start, start_provider, redis_server, engine):
    urls = [engine.url, (await start_provider(dialect="engine")).url]
    reloaded = await start(urls=urls)
    await reloaded.reload(configuration(redis_server, [max(urls)]))
    new = await start(urls=[max(urls)])
    await new.post(chat("one", HISTORY))
    await hears(reloaded, 1900)


def message_of(outbox, lengths):
    for number, links in enumerate(lengths):
        outbox.add(CacheUse("r0", range(links), range(1, links + 1), links, 1.0, number, turn=number))
    return [item.use() for item in outbox.take()]


def test_a_turn_whose_links_did_not_fit_takes_its_room_and_counts_as_unheard():
    outbox = Outbox()
    uses = message_of(outbox, [9000] * 7 + [8000, 500, 3])
    assert [(len(use.chain), use.total, use.turn) for use in uses[6:]] == [
        (8192, 9000, 6),
        (8000, 8000, 7),
        (192, 500, None),
        (0, 3, None),
    ]
    assert [(use.chain, use.turn) for use in message_of(outbox, [3])] == [([0, 1, 2], 0)]


def test_prompts_past_a_full_message_are_left_out():
    assert [use.number for use in message_of(Outbox(), [1] * 5000)] == list(range(4096))
