"""The official SDKs, through a real gateway."""

import base64
import json
import random

import anthropic
import openai
import pytest

from tests.gateway.harness import CHAT, HELD_KEY, MESSAGES, UPSTREAM_KEY, chat, marked, text, until

IMAGE = base64.b64encode(random.Random(1).randbytes(600_000)).decode()
SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}, "city": {"type": "string"}}}


async def booked_as_the_provider_counted(gateway, provider):
    for kind in ("input", "read", "output"):
        counted = sum(getattr(each.usage, f"{kind}_tokens") for each in provider.log if each.usage)
        await gateway.metric_reaches(counted, "tokens_total", kind=kind)
    await gateway.metric_reaches(0, "open_reservations")


async def test_the_openai_sdk_works_on_every_route(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url + "/v1", "--tpm", 20_000)
    client = gateway.openai()
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    picture = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}}]

    assert (await client.chat.completions.create(**chat())).choices[0].message.content
    called = await client.chat.completions.create(**chat(tools=tools))
    assert called.choices[0].message.tool_calls[0].function.name == "weather"
    assert (await client.chat.completions.create(**chat(picture))).usage.prompt_tokens < 2000
    chunks = [chunk async for chunk in await client.chat.completions.create(**chat(stream=True, tools=tools))]
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    assert (await client.completions.create(model="m", prompt=text(500))).choices[0].text
    assert [each async for each in await client.completions.create(model="m", prompt="a", stream=True)]
    assert len((await client.embeddings.create(model="m", input=["a", "b"])).data) == 2
    assert [model.id async for model in await client.models.list()] == ["simulated"]

    assert (await client.responses.create(model="m", input="hi", instructions=text(300))).output_text
    image = [
        {"role": "user", "content": [{"type": "input_image", "image_url": picture[0]["image_url"]["url"]}]}
    ]
    tool = {"type": "function", "name": "weather", "parameters": SCHEMA}
    async with client.responses.stream(
        model="m", input=image, tools=[tool], reasoning={"effort": "low"}
    ) as stream:
        assert (await stream.get_final_response()).output[-1].name == "weather"
    await booked_as_the_provider_counted(gateway, provider)
    await until(lambda: len(gateway.events("request")) == 10)


async def test_the_anthropic_sdk_works_with_streams_tools_thinking_and_images(start_gateway, start_provider):
    provider = await start_provider(dialect="anthropic")
    gateway = await start_gateway("--upstream", provider.url, "--kind", "anthropic", *HELD_KEY)
    client = gateway.anthropic()
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE}}
    request = chat([picture, *marked("what is it?")]) | {
        "system": marked(text(2000)),
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }

    first = await client.messages.create(**request, max_tokens=2048)
    async with client.messages.stream(**request, max_tokens=2048) as stream:
        second = await stream.get_final_message()
    assert [block.type for block in second.content] == [block.type for block in first.content]
    assert (second.content[0].type, second.content[-1].type) == ("thinking", "tool_use")
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens > 2000
    await booked_as_the_provider_counted(gateway, provider)
    assert (await client.messages.count_tokens(**request)).input_tokens > 2000
    assert {each.headers["x-api-key"] for each in provider.log} == {UPSTREAM_KEY}
    with pytest.raises(anthropic.BadRequestError):
        await client.messages.create(model="m", max_tokens=1, messages="not a list")


async def test_bodies_arrive_byte_for_byte(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url)
    marker = '"cache_control" : {"type":"ephemeral"}'
    anthropic_body = (
        '{ "system": "s",\n "model":"m", "max_tokens": 5, "future": 1e400, "tools": [{"name": "t", '
        f'"input_schema": {json.dumps(SCHEMA)}, {marker}}}], '
        '"messages": [{"role":"user","content":[{"type":"tool_result",'
        f'"tool_use_id":"a","content":"\\u96ea 雪", {marker}}}]}}] }} '
    ).encode()
    lone_surrogate = b'{"model":"m","messages":[{"role":"user","content":"cut \\ud83d"}]}'
    five_megabytes = json.dumps(chat(text(1_250_000))).encode()
    provider.settings.prefill_rate = 1e9

    for body, path in ((anthropic_body, MESSAGES), (lone_surrogate, CHAT), (five_megabytes, CHAT)):
        await gateway.post(body, path)
        assert provider.log[-1].body == body
    await booked_as_the_provider_counted(gateway, provider)
    assert await gateway.metric("tokens_total", kind="input") > 1_250_000


async def test_only_listed_paths_and_headers_go_upstream(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url, *HELD_KEY)
    for path in (
        "/reset_prefix_cache",
        "/v1/files",
        "/v1/chat/completions/x",
        "/v1/models/%2e%2e/%2e%2e/slots",
    ):
        assert (await gateway.get(path)).status == 404
    assert (await gateway.get(CHAT)).status == 405
    assert (await gateway.post(chat(), Sec_Fetch_Site="cross-site")).status == 403
    assert not provider.log

    await gateway.post(
        chat(),
        CHAT + "?api-version=1&other=2",
        Authorization="Bearer mine",
        OpenAI_Organization="mine",
        Cookie="a=b",
        X_Vllm_Priority="-9",
        x_warmgate_session="s",
        anthropic_beta="feature",
    )
    sent = {name.lower(): value for name, value in provider.log[0].headers.items()}
    plumbing = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
    assert sent.keys() - plumbing == {"authorization", "anthropic-beta"}
    assert sent["authorization"] == f"Bearer {UPSTREAM_KEY}"


async def test_engines_get_the_tenants_salt_and_priority_and_no_control_field(
    start_gateway, start_provider, tenant_key
):
    engine = await start_provider(dialect="engine")
    gateway = await start_gateway(
        config=f"""
        upstreams = [{{urls = ["{engine.url}"], kind = "vllm", engine_priority = "native"}}]
        tenants = [{{name = "a", {tenant_key("a")}}}, {{name = "b", priority = "high", {tenant_key("b")}}}]
        """
    )
    stolen = chat(cache_salt="theirs", priority=-99, kv_transfer_params={"remote_host": "x"})
    await gateway.post(stolen, x_api_key="a", x_warmgate_priority="high")
    await gateway.post(stolen, x_api_key="b")
    await gateway.post(chat(), x_api_key="b", x_warmgate_priority="low")
    a, b, b_low = (each.json() for each in engine.log if each.path == CHAT)
    assert [each["priority"] for each in (a, b, b_low)] == [0, -1, 1]
    assert "theirs" != a["cache_salt"] != b["cache_salt"] == b_low["cache_salt"]
    assert "kv_transfer_params" not in a

    twice = b'{"model":"m","messages":[],"priority":-99,"priority":-99}'
    assert (await gateway.post(twice, x_api_key="a")).status == 400
    link = chat([{"type": "image_url", "image_url": {"url": engine.url + "/picture.png"}}])
    with pytest.raises(openai.BadRequestError, match="data:"):
        await gateway.openai("a").chat.completions.create(**link)
