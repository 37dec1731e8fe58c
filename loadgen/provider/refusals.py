"""The requests that each dialect answers with a 400."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from loadgen.provider.calls import Call, Json, Refused
from loadgen.provider.settings import Dialect

MAX_MARKERS = 4
MIN_THINKING_BUDGET = 1024
MIN_RESPONSES_OUTPUT = 16


def check(dialect: Dialect, call: Call, headers: Mapping[str, str]) -> None:
    try:
        fault = next(_faults(dialect, call, headers), None)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"The body is not a valid {call.api} request: {error!r}"
    if fault:
        raise Refused(fault)


def _faults(dialect: Dialect, call: Call, headers: Mapping[str, str]) -> Iterator[str]:
    allows_no_output = dialect == "plain" or (dialect == "anthropic" and call.api == "messages")
    least = 0 if allows_no_output else 1
    if call.output_cap is not None and call.output_cap < least:
        yield f"max_tokens must be at least {least}"
    if dialect.startswith("openai"):
        yield from _openai(call)
        yield from _breakpoints(call) if dialect == "openai-breakpoints" else _no_breakpoints(call)
    elif dialect == "anthropic" and call.api in ("messages", "count_tokens"):
        if "anthropic-version" not in headers:
            yield "anthropic-version: header is required"
        yield from _turns(call)
        yield from _markers(call)
        if call.api == "messages":
            yield from _output(call)


def _openai(call: Call) -> Iterator[str]:
    if call.api == "responses" and call.output_cap is not None and call.output_cap < MIN_RESPONSES_OUTPUT:
        yield f"max_output_tokens must be at least {MIN_RESPONSES_OUTPUT}"
    if call.body.get("stream_options") and not call.stream:
        yield "stream_options is only allowed when stream is true"
    if call.body.get("max_tokens") and call.body.get("max_completion_tokens"):
        yield "max_tokens and max_completion_tokens cannot both be set"


def _no_breakpoints(call: Call) -> Iterator[str]:
    if "prompt_cache_options" in call.body or any(
        part.marker and "mode" in part.marker for part in call.parts
    ):
        yield "This model does not support prompt_cache_options or prompt_cache_breakpoint"


def _breakpoints(call: Call) -> Iterator[str]:
    tiers = {call.option("prompt_cache_options", "ttl")} | {
        p.marker.get("ttl") for p in call.parts if p.marker
    }
    if tiers - {None, "30m", "12h"}:
        yield "ttl must be 30m or 12h"
    if call.api != "responses" and ("12h" in tiers or call.option("prompt_cache_options", "prewarm")):
        yield "prewarm and a ttl of 12h are only supported by the Responses API"


def _ids(message: Json, kind: str, field: str) -> set[str]:
    content = message["content"]
    return set() if isinstance(content, str) else {b[field] for b in content if b["type"] == kind}


def _turns(call: Call) -> Iterator[str]:
    messages = call.body["messages"]
    if any(message["role"] not in ("user", "assistant") for message in messages):
        yield "messages: role must be user or assistant"
    if any(part.kind == "text" and not part.text.strip() for part in call.parts if part.role != "system"):
        yield "messages: text content blocks must contain non-whitespace text"
    for before, after in pairwise([{"content": ""}, *messages, {"content": ""}]):
        if _ids(before, "tool_use", "id") != _ids(after, "tool_result", "tool_use_id"):
            yield "messages: each tool_use needs its tool_result in the next message"


def _markers(call: Call) -> Iterator[str]:
    markers = [part.marker for part in call.parts if part.marker]
    if last := call.body.get("cache_control"):
        own = call.parts[-1].marker if call.parts else None
        if own and own.get("ttl", "5m") != last.get("ttl", "5m"):
            yield "cache_control: the last block is already marked with another ttl"
        markers += [] if own else [last]
    if len(markers) > MAX_MARKERS:
        yield f"A maximum of {MAX_MARKERS} blocks with cache_control may be provided. Found {len(markers)}."
    tiers = [marker.get("ttl", "5m") for marker in markers]
    if set(tiers) - {"5m", "1h"} or any(marker.get("type") != "ephemeral" for marker in markers):
        yield "cache_control: type must be ephemeral, and ttl 5m or 1h"
    if ("5m", "1h") in pairwise(tiers):
        yield "cache_control: a 1h block must not come after a 5m block"
    if any(part.marker and part.kind in ("thinking", "redacted_thinking") for part in call.parts):
        yield "cache_control cannot be set on a thinking block"


def _output(call: Call) -> Iterator[str]:
    if call.body.get("max_tokens") is None:
        yield "max_tokens: field required"
    if call.option("thinking", "type") == "enabled":
        budget = call.option("thinking", "budget_tokens")
        if not MIN_THINKING_BUDGET <= budget < call.output_cap:
            yield f"thinking.budget_tokens must be at least {MIN_THINKING_BUDGET} and less than max_tokens"
    forces_output = call.option("output_config", "format") or call.option("tool_choice", "type") in (
        "tool",
        "any",
    )
    if call.output_cap == 0 and (call.stream or forces_output):
        yield "max_tokens: 0 cannot be used with stream, output_config.format or a forced tool"
