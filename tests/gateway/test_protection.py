"""A label sticks to what was said under it and to its session, whatever else the next request changes."""

import asyncio
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.apis._fingerprints import fingerprints
from policies.cache._protected import Protected
from tests.gateway.harness import AMPLE, CHAT, HELD_KEY, MESSAGES, RESPONSES, text, until

TTL = 4
SECRET = {"x_warmgate_class": "secret"}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def talk(*said, model="m", system="Be brief.", **fields):
    messages = []
    for words in said:
        messages += [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": words}]
    return {"model": model, "messages": [{"role": "system", "content": system}, *messages[1:]], **fields}


def blocks(*texts):
    return [{"type": "text", "text": each} for each in texts]


def stories(name):
    """For each, the request that has the label and one that does not, with their paths and headers."""

    def story(kind, other, labelled=talk, path=CHAT, **headers):
        words = f"{name} {kind} é" + text(1200)
        return f"{name} {kind} ", (labelled(words), CHAT, headers), (other(words), path, headers)

    def as_messages(words):
        return {"model": "m", "max_tokens": 9, "messages": talk(blocks(words), "And?")["messages"][1:]}

    def unescaped(words):
        return json.dumps(talk(words, "And?", model="other"), ensure_ascii=False).encode()

    return [
        story("tool", lambda words: talk(words, "And?", tools=[TOOL])),
        story("model", lambda words: talk(words, "And?", model="other")),
        story("system", lambda words: talk(words, "And?", system="It is Tuesday.")),
        story("responses", lambda words: {"model": "m", "input": words}, path=RESPONSES),
        story("messages", as_messages, path=MESSAGES),
        story("escapes", unescaped),
        story("reminder", lambda words: talk(words, "And?"), lambda words: talk(blocks(words, f"By {name}"))),
        story("window", lambda words: talk(f"{name} two", words), lambda words: talk(f"{name} one", words)),
        story("session", lambda words: talk(f"In short: {words}"), x_warmgate_session=name),
        story("agent", lambda words: talk(f"In short: {words}"), x_claude_code_session_id=f"run {name}"),
    ]


@pytest.mark.parametrize("gateways", [1, 2])
async def test_labelled_content_is_never_warmed_whatever_else_changed(
    gateways, start_gateway, start_provider, request
):
    provider = await start_provider(ttl=600)
    flags = ["--upstream", provider.url, "--policy", "fixed", "--cache-ttl", TTL, *AMPLE, *HELD_KEY]
    if gateways == 2:
        flags += "--redis", request.getfixturevalue("redis_server").url
    started = await asyncio.gather(*(start_gateway(*flags) for _ in range(gateways)))
    labelling, holding = started[0], started[-1]

    async def send(gateway, body, path, headers, **label):
        assert (await gateway.post(body, path, **headers, **label)).status == 200

    for _, labelled, other in stories("first"):
        await send(labelling, *labelled, **SECRET)
        await send(holding, *other)
    for _, labelled, other in stories("later"):
        await send(holding, *other)
        await send(labelling, *labelled, **SECRET)
    for _, _, other in stories("public"):
        await send(holding, *other)

    def times_sent(name):
        return {sum(words.encode() in row.body for row in provider.log) for words, _, _ in stories(name)}

    await until(lambda: min(times_sent("public")) > 1)
    assert times_sent("first") == times_sent("later") == {2}


async def test_a_label_purges_what_was_held_under_other_settings(start_gateway, provider):
    gateway = await start_gateway("--upstream", provider.url, "--policy", "fixed", *AMPLE, *HELD_KEY)
    await gateway.post(talk(text(1200)))
    assert await gateway.metric("prompt_bytes") > 0
    await gateway.post(talk(text(1200), "And?", model="other"), **SECRET)
    await gateway.metric_reaches(0, "prompt_bytes")
    await gateway.post(talk(text(1200), "And?", "Then?", model="a third"))
    assert await gateway.metric("prompt_bytes") == 0


def is_covered(labelled, other, scope="scope"):
    kept = fingerprints(json.dumps(labelled).encode(), "scope")
    return not {*kept.opening, *kept.recent}.isdisjoint(
        fingerprints(json.dumps(other).encode(), scope).present
    )


def test_what_unrelated_conversations_have_in_common_carries_no_label():
    reminder = "<system-reminder>Today is Tuesday, and these are the rules.</system-reminder>"

    def agent(task, call):
        body = talk(blocks(reminder, task), "go on")
        body["messages"].append(
            {"role": "tool", "tool_call_id": call, "content": "The file has been written."}
        )
        return body

    assert not is_covered(agent("Fix the payroll", "call_1"), agent("Fix the docs", "call_2"))
    assert not is_covered(
        agent("Fix the payroll", "call_1"), agent("Fix the payroll", "call_1"), "another key"
    )
    assert is_covered(agent("Fix the payroll", "call_1"), agent("Fix the docs", "call_1"))


def test_a_plain_prompt_is_recognised_when_more_follows_it():
    assert is_covered({"prompt": text(50)}, {"prompt": text(50) + text(900, "dog")})
    assert not is_covered({"prompt": text(50)}, {"prompt": text(900, "dog")})


def test_a_label_passes_between_a_plain_prompt_a_list_of_them_and_a_message():
    def forms(words):
        return {"prompt": words}, {"prompt": [f"By {words:.4}", words]}, talk(words)

    for labelled, other, unrelated in itertools.product(*[forms(text(900))] * 2, forms(text(900, "dog"))):
        assert is_covered(labelled, other) and not is_covered(labelled, unrelated)


@pytest.mark.parametrize("stray", ["x", ["x"]])
def test_a_stray_prompt_does_not_hide_the_messages(stray):
    plain, with_stray = talk(text(900)), talk(text(900)) | {"prompt": stray}
    assert is_covered(plain, with_stray) and is_covered(with_stray, plain)


def test_a_long_list_of_prompts_gives_no_more_hashes_than_its_first_64():
    def hashes(count):
        body = json.dumps({"prompt": [f'prompt "{number}"' for number in range(count)]}).encode()
        return fingerprints(body, "scope").present

    assert len(hashes(63)) < len(hashes(64)) and hashes(64) == hashes(10_000)


KEYS = st.sampled_from(["role", "content", "text", "output", "call_id", "tool_call_id", "type"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text(st.characters(), max_size=30) | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(["messages", "input", "prompt"]), VALUES)
def test_any_body_that_has_fingerprints_covers_itself(field, value):
    found = fingerprints(json.dumps({field: value}).encode(), "scope")
    assert is_covered({field: value}, {field: value}) == bool(found.present)


def test_a_tenant_that_labels_without_end_pushes_out_only_its_own():
    protected = Protected(capacity=100)
    protected.add("quiet", [1], 0)
    for number in range(2, 1000):
        protected.add("busy", [number], 0)
    assert protected.covers("quiet", [1]) and protected.covers("busy", [999])
    assert not protected.covers("busy", [1, 900])
