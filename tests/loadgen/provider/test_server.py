import asyncio
import json

import aiohttp
import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from loadgen.provider import refusals
from loadgen.provider.calls import Refused, read_call
from loadgen.provider.server import ROUTES, Provider
from loadgen.provider.settings import DIALECTS, Settings

MARK = {"type": "ephemeral"}
LONG_MARK = {"type": "ephemeral", "ttl": "1h"}
SCHEMA = {"type": "object", "properties": {}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA" * 5000}}


def words(tokens, word="cat"):
    return f" {word}" * tokens


def text(tokens, word="cat", **fields):
    return {"type": "text", "text": words(tokens, word), **fields}


def user(*content):
    return {"role": "user", "content": list(content)}


def chat(system, question="dog"):
    return [{"role": "system", "content": words(system)}, {"role": "user", "content": words(10, question)}]


def openai_client(provider, key="k"):
    return openai.AsyncOpenAI(
        base_url=f"{provider.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )


def anthropic_client(provider):
    return anthropic.AsyncAnthropic(
        base_url=provider.url, api_key="k", max_retries=0, _strict_response_validation=True
    )


async def post(provider, path, **body):
    async with aiohttp.ClientSession(headers={"anthropic-version": "2023-06-01"}) as session:
        response = await session.post(f"{provider.url}/v1/{path}", json={"model": "m", **body})
        await response.read()
        return response


async def cache_use(provider, path, **body):
    response = await post(provider, path, **body)
    assert response.status == 200, provider.log[-1].error
    usage = provider.log[-1].usage
    return usage.read_tokens, usage.write_tokens


async def test_a_prefix_is_cached_per_key_and_model_until_its_ttl():
    async with Provider(Settings(ttl=3000, time_scale=1000)) as provider:

        async def cached(question, key="k", model="m"):
            async with openai_client(provider, key) as client:
                reply = await client.chat.completions.create(model=model, messages=chat(300, question))
            assert reply.usage.prompt_tokens == 310
            return reply.usage.prompt_tokens_details.cached_tokens

        assert [await cached("one"), await cached("two")] == [0, 300]
        assert [await cached("one", key="other"), await cached("one", model="other")] == [0, 0]
        await asyncio.sleep(3)
        assert await cached("one") == 0


async def test_the_openai_sdk_reads_every_api():
    async with Provider() as provider, openai_client(provider) as client:
        tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
        options = {"include_usage": True}
        async with client.chat.completions.stream(
            model="m", messages=chat(5), tools=tools, stream_options=options
        ) as stream:
            final = await stream.get_final_completion()
        assert final.choices[0].message.tool_calls[0].function.name == "look"
        assert (final.choices[0].finish_reason, final.usage.completion_tokens) == ("tool_calls", 16)

        completion = await client.completions.create(model="m", prompt=words(7), max_tokens=3)
        assert (completion.choices[0].text, completion.choices[0].finish_reason) == (" the" * 3, "length")
        assert [model.id async for model in client.models.list()] == ["simulated"]

        tools = [{"type": "function", "name": "look", "parameters": SCHEMA, "strict": False}]
        async with client.responses.stream(model="m", input=words(9), tools=tools) as events:
            response = await events.get_final_response()
        assert (response.output_text, response.output[1].name) == (" the" * 16, "look")
        again = await client.responses.create(model="m", input=words(9), tools=tools)
        assert again.usage.input_tokens_details.cached_tokens == again.usage.input_tokens

        async with openai.AsyncOpenAI(base_url=f"{provider.url}/v1", api_key="k") as decoding_client:
            embeddings = await decoding_client.embeddings.create(model="m", input=["a", "b"])
        assert [len(row.embedding) for row in embeddings.data] == [8, 8]


async def test_the_anthropic_sdk_reads_thinking_tools_and_usage():
    async with Provider(Settings(dialect="anthropic")) as provider, anthropic_client(provider) as client:
        request = {
            "model": "m",
            "messages": [user(IMAGE, text(2000, cache_control=MARK), text(10))],
            "tools": [{"name": "look", "input_schema": SCHEMA}],
            "thinking": {"type": "adaptive"},
        }
        total = (await client.messages.count_tokens(**request)).input_tokens
        async with client.messages.stream(max_tokens=100, **request) as stream:
            first = await stream.get_final_message()
        assert [block.type for block in first.content] == ["thinking", "text", "tool_use"]
        assert (first.usage.input_tokens, first.usage.cache_creation_input_tokens) == (10, total - 10)
        warm = await client.messages.create(max_tokens=0, **request)
        assert (warm.content, warm.stop_reason, warm.usage.cache_read_input_tokens) == (
            [],
            "max_tokens",
            total - 10,
        )


async def test_anthropic_caches_only_at_markers_within_reach():
    async with Provider(Settings(dialect="anthropic")) as provider:

        async def use(*content, **body):
            return await cache_use(provider, "messages", max_tokens=1, messages=[user(*content)], **body)

        assert await use(text(2000)) == (0, 0)
        assert await use(text(1000, cache_control=MARK)) == (0, 0)
        assert await use(text(2000, cache_control=LONG_MARK), text(50), cache_control=MARK) == (0, 2050)
        assert provider.log[-1].usage.long_write_tokens == 2000
        assert await use(text(2000), *[text(1, "far")] * 20, cache_control=MARK) == (0, 2020)
        assert await use(text(2000), *[text(1, "dog")] * 19, cache_control=MARK) == (2000, 19)
        assert await use(text(2000), cache_control=MARK, thinking={"type": "adaptive"}) == (0, 2000)


async def test_breakpoints_need_a_prewarm_to_share_a_system_prompt():
    async with Provider(Settings(dialect="openai-breakpoints")) as provider:
        assert await cache_use(provider, "responses", input=chat(2000, "one")) == (0, 2010)
        assert await cache_use(provider, "responses", input=chat(2000, "two")) == (0, 2010)
        options = {"prewarm": True}
        assert await cache_use(provider, "responses", input=chat(2000)[:1], prompt_cache_options=options) == (
            0,
            2000,
        )
        assert provider.log[-1].usage.output_tokens == 0
        assert await cache_use(provider, "responses", input=chat(2000, "six")) == (2000, 10)
        assert await cache_use(
            provider, "responses", input=chat(2000), prompt_cache_options={"ttl": "12h"}
        ) == (0, 2010)


async def test_earlier_openai_models_read_in_steps_and_write_for_free():
    async with Provider(Settings(dialect="openai")) as provider:
        assert await cache_use(provider, "chat/completions", messages=chat(2000, "one")) == (0, 0)
        assert await cache_use(provider, "chat/completions", messages=chat(2000, "two")) == (1920, 0)


@pytest.mark.parametrize(
    ("dialect", "path", "body", "cause"),
    [
        ("anthropic", "messages", {"max_tokens": 0, "stream": True}, "max_tokens: 0"),
        ("anthropic", "messages", {"max_tokens": 0, "tool_choice": {"type": "any"}}, "max_tokens: 0"),
        ("anthropic", "messages", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "budget_tokens"),
        (
            "anthropic",
            "messages",
            {"system": [text(1, cache_control=MARK)] * 4, "cache_control": MARK},
            "maximum of 4",
        ),
        (
            "anthropic",
            "messages",
            {"system": [text(1, cache_control=MARK)], "cache_control": LONG_MARK},
            "1h block",
        ),
        ("anthropic", "messages", {"messages": [user(text(0))]}, "non-whitespace"),
        (
            "anthropic",
            "messages",
            {"messages": [user({"type": "tool_result", "tool_use_id": "a"})]},
            "tool_use",
        ),
        ("openai", "responses", {"input": "a", "max_output_tokens": 15}, "at least 16"),
        ("openai", "chat/completions", {"stream_options": {"include_usage": True}}, "stream_options"),
        ("openai", "chat/completions", {"prompt_cache_options": {}}, "does not support"),
        ("openai-breakpoints", "chat/completions", {"prompt_cache_options": {"prewarm": True}}, "Responses"),
        ("engine", "chat/completions", {"max_tokens": 0}, "at least 1"),
        ("plain", "chat/completions", {"messages": []}, "at least one message"),
    ],
)
async def test_refusals(dialect, path, body, cause):
    async with Provider(Settings(dialect=dialect)) as provider:
        response = await post(provider, path, **{"messages": [user(text(5))], "max_tokens": 1, **body})
        assert response.status == 400
        assert cause in (await response.json())["error"]["message"]


async def test_openai_charges_the_larger_of_prompt_and_cap():
    async with Provider(Settings(dialect="openai", tpm=1000, rpm=10, period=3600)) as provider:
        first = await post(provider, "chat/completions", messages=chat(90), max_tokens=950)
        assert first.headers["x-ratelimit-remaining-tokens"] == "50"
        second = await post(provider, "chat/completions", messages=chat(90))
        assert (second.status, second.headers["x-ratelimit-remaining-requests"]) == (429, "8")
        assert int(second.headers["retry-after"]) > 3000
        too_large = await post(provider, "chat/completions", messages=chat(1000))
        assert (too_large.status, "retry-after" in too_large.headers) == (429, False)
        assert provider.counters.rate_limited == 2


async def test_anthropic_exempts_reads_and_counts_real_output():
    async with Provider(Settings(dialect="anthropic", tpm=3000, otpm=40, period=360_000)) as provider:
        body = {"max_tokens": 9000, "messages": [user(text(2000, cache_control=MARK))]}
        replies = [await post(provider, "messages", **body) for _ in range(4)]
        assert [reply.status for reply in replies] == [200, 200, 200, 429]
        assert replies[2].headers["anthropic-ratelimit-input-tokens-remaining"] == "1000"
        assert "output-tokens" in provider.log[-1].error


async def test_an_engine_evicts_and_drops_a_prefill_when_its_client_leaves():
    async with Provider(Settings(dialect="engine", cache_tokens=1000)) as provider:
        reads = [
            (await cache_use(provider, "completions", prompt=words(512, word)))[0]
            for word in ("one", "one", "two", "six", "one")
        ]
        assert reads == [0, 512, 0, 0, 0]
        provider.settings.prefill_rate = 1
        slow = asyncio.create_task(post(provider, "completions", prompt=words(900, "ten")))
        while not provider.counters.in_flight:
            await asyncio.sleep(0.01)
        async with aiohttp.ClientSession() as session:
            page = await (await session.get(f"{provider.url}/metrics")).text()
        metrics = {
            sample.name: sample.value
            for family in text_string_to_metric_families(page)
            for sample in family.samples
        }
        assert (metrics["vllm:num_requests_running"], metrics["vllm:prefix_cache_hits_total"]) == (1, 512)
        slow.cancel()
        assert await cache_use(provider, "completions", prompt=words(512, "one")) == (512, 0)
        assert provider.counters.cancelled == 1


FIELDS = [
    "model",
    "messages",
    "input",
    "prompt",
    "role",
    "content",
    "type",
    "text",
    "max_tokens",
    "cache_control",
    "tools",
]
values = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["", "user", "text", "tool_result"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=4),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(st.sampled_from(FIELDS), values))
def test_any_json_is_read_or_refused(fields):
    raw = json.dumps({"model": "m", "messages": [user(text(1))], **fields}).encode()
    for api in ROUTES.values():
        for dialect in DIALECTS:
            try:
                call = read_call(api, raw)
                refusals.check(dialect, call, {"anthropic-version": "2023-06-01"})
            except Refused as refusal:
                assert refusal.status == 400
            else:
                assert call.tokens >= 0
