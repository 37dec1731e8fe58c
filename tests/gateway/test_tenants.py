"""One gateway shared between teams and upstreams."""

import asyncio
import json

import openai
import pytest
from aiohttp import web

from tests.gateway.harness import AMPLE, HELD_KEY, UPSTREAM_KEY, chat, free_port, text, until, warmgate


async def test_one_config_serves_anthropic_openai_and_an_engine(start_gateway, start_provider):
    claude = await start_provider(dialect="anthropic", models=("claude-x",))
    gpt = await start_provider(dialect="openai", models=("gpt-x", "gpt-hidden", "whisper"))
    engine = await start_provider(dialect="engine", models=("llama",))
    key = json.loads(warmgate("key", "new", "--json").stdout)
    gateway = await start_gateway(
        config=f"""
        upstreams = [
          {{name = "claude", kind = "anthropic", urls = ["{claude.url}"], api_key_env = "CLAUDE_KEY"}},
          {{name = "gpt", urls = ["{gpt.url}/v1"], api_key_env = "UPSTREAM_KEY", models = ["gpt-*"]}},
          {{name = "local", kind = "vllm", urls = ["{engine.url}"], models = ["llama"]}},
        ]
        tenants = [{{name = "team", key_hashes = ["{key["hash"]}"], models = ["*-x", "llama"]}}]
        """,
        env={"CLAUDE_KEY": "claude-key"},
    )
    sdk, claude_sdk = gateway.openai(key["key"]), gateway.anthropic(key["key"])
    await claude_sdk.messages.create(**chat(model="claude-x"), max_tokens=5)
    await sdk.responses.create(model="gpt-x", input="hi")
    await sdk.chat.completions.create(**chat(model="llama"))
    assert claude.log[-1].headers["x-api-key"] == "claude-key"
    assert gpt.log[-1].headers["Authorization"] == f"Bearer {UPSTREAM_KEY}"
    assert engine.counters.answered == 1 and key["key"] not in str([each.headers for each in engine.log])
    for client in (sdk, claude_sdk):
        assert [model.id async for model in client.models.list()] == ["claude-x", "gpt-x", "llama"]

    with pytest.raises(openai.PermissionDeniedError):
        await sdk.chat.completions.create(**chat(model="gpt-hidden"))
    with pytest.raises(openai.NotFoundError):
        await sdk.chat.completions.create(**chat(model="other-x"))
    with pytest.raises(openai.AuthenticationError):
        await gateway.openai(key["hash"]).chat.completions.create(**chat(model="llama"))


async def test_each_tenant_is_warmed_under_its_own_key_and_budget(start_gateway, start_provider, tenant_key):
    provider = await start_provider(ttl=4)

    def config(removed_key):
        return f"""
        tenants = [
          {{name = "own", {tenant_key("own")}, api_key_envs = {{default = "OWN_KEY"}}, rpm = 100}},
          {{name = "secret", {tenant_key("secret")}, content_class = "regulated"}},
          {{name = "thrifty", {tenant_key("thrifty")}, daily_warm_spend = 0}},
          {{name = "removed", {tenant_key(removed_key)}}},
        ]
        """

    flags = "--upstream", provider.url, "--policy", "fixed", "--cache-ttl", 4, *AMPLE, *HELD_KEY
    gateway = await start_gateway(*flags, config=config("removed"), env={"OWN_KEY": "own-upstream-key"})
    for key in ("secret", "thrifty", "removed", "own"):
        await gateway.post(chat(text(3000)), x_api_key=key, x_warmgate_class="public")
    await gateway.reload(config("another"))
    await gateway.metric_reaches(1, "warms_total")
    assert [each.headers["Authorization"] for each in provider.log][3:] == ["Bearer own-upstream-key"] * 2
    assert await gateway.metric("budget_spent_total", budget="tenant:own", traffic="warm") == 1
    assert await gateway.metric("spend_total", traffic="warm") == await gateway.metric(
        "spend_total", traffic="warm", tenant="own"
    )
    assert (await gateway.post(chat(), x_api_key="removed")).status == 401


async def test_a_tenant_at_its_own_limit_holds_nobody_else_up(start_gateway, provider, tenant_key):
    gateway = await start_gateway(
        *("--upstream", provider.url, *AMPLE),
        config=f"""
        tenants = [
          {{name = "a", rpm = 1, {tenant_key("a")}}},
          {{name = "b", daily_spend = 2000, {tenant_key("b")}}},
        ]
        """,
    )
    await gateway.post(chat(), x_api_key="a")
    waiting = asyncio.create_task(gateway.post(chat(), x_api_key="a"))
    await gateway.metric_reaches(1, "queued_requests", tenant="a")
    assert (await gateway.post(chat(text(1200)), x_api_key="b")).status == 200
    spent = await gateway.post(chat(text(1200, "dog")), x_api_key="b")
    assert (spent.status, (await spent.json())["error"]["code"]) == (429, "insufficient_quota")
    assert not waiting.done()
    waiting.cancel()


async def test_failover_happens_only_where_configured_and_without_the_clients_key(start_gateway, provider):
    dead = f"http://127.0.0.1:{free_port()}"
    gateway = await start_gateway(
        config=f"""
        upstreams = [
          {{name = "private", kind = "vllm", urls = ["{dead}"], models = ["private"]}},
          {{name = "first", urls = ["{dead}"], fallback = ["second"]}},
          {{name = "second", urls = ["{provider.url}"]}},
        ]
        """
    )
    assert (await gateway.post(chat(model="private"))).status == 502
    assert not provider.log
    assert (await gateway.post(chat(), Authorization="Bearer mine")).status == 200
    assert "Authorization" not in provider.log[0].headers


async def test_model_labels_are_bounded_and_an_unknown_model_is_logged_once(start_gateway, start_provider):
    provider = await start_provider(models=("real",), refuse_other_models=True)
    gateway = await start_gateway("--upstream", provider.url)
    for model in ("real", "real", 'made "up"\n'):
        await gateway.post(chat(model=model))
    assert await gateway.metric("requests_total", model="real") == 2
    assert await gateway.metric("requests_total", model="other") == 1
    assert [line["model"] for line in gateway.events("unknown_model")] == ["real"]


@pytest.mark.parametrize("key", [HELD_KEY, ("--warm-client-keys",)])
async def test_no_key_password_or_prompt_is_written_anywhere(
    start_gateway, start_redis, start_scripted, tmp_path, key
):
    statuses = [200, 200, 429, 429, 429, 401, None, None, None]

    async def echo_the_key(request):
        status = statuses.pop(0)
        if status is None:
            request.transport.abort()
        usage = {"prompt_tokens": 3000, "prompt_tokens_details": {"cached_tokens": 3000}}
        error = {"message": f"Bad key: {request.headers['Authorization']}"}
        return web.json_response(
            {"usage": usage} if status == 200 else {"error": error}, status=status or 500
        )

    redis = start_redis("--requirepass", "MARKER-password")
    gateway = await start_gateway(
        *(
            "--upstream",
            await start_scripted(echo_the_key),
            "--policy",
            "fixed",
            "--cache-ttl",
            4,
            *AMPLE,
            *key,
        ),
        *(
            "--redis",
            f"redis://:MARKER-password@127.0.0.1:{redis.port}",
            "--record",
            tmp_path / "trace.jsonl",
        ),
        config='log_level = "debug"',
        env={"UPSTREAM_KEY": "MARKER-upstream"},
    )

    async def ask(body):
        response = await gateway.post(
            body, Authorization="Bearer MARKER-client", x_warmgate_session="MARKER-id"
        )
        return response.status, await response.text()

    answers = [await ask(chat("MARKER-prompt" + text(3000)))]
    await gateway.metric_reaches(1, "warms_total")
    answers += [await ask(chat("MARKER-prompt")) for _ in range(3)] + [await ask(b'{"MARKER-prompt')]
    assert [status for status, _ in answers] == [200, 429, 401, 502, 400]
    client = redis.client(password="MARKER-password")
    client.config_set("rdbcompression", "no")
    stored = [(name, client.dump(name)) for name in client.scan_iter()]
    redis.kill()
    await until(lambda: gateway.events("redis_down"))

    shown = [await (await gateway.get(path)).text() for path in ("/metrics", "/warmgate/status")]
    files = [path.read_text() for path in (gateway.log_path, tmp_path / "trace.jsonl")]
    assert len(stored) > 5
    assert "MARKER" not in repr([answers, stored, shown, files])
