"""OpenAI's Chat Completions, and the parts that the older Completions API shares with it."""

import re
from collections.abc import Sequence

from msgspec import Raw, Struct
from msgspec.json import Decoder

from gateway.apis import splice
from gateway.apis._endings import end_chat, end_for_openai
from gateway.apis._escapes import utf8_size
from gateway.apis._tools import judge_tools
from gateway.apis.base import (
    ABSENT,
    DONE,
    Api,
    Number,
    Reading,
    ReplyReading,
    WarmStyle,
    count,
    dollars,
    first_messages,
    has_items,
    is_set,
    reading_of,
    word,
)
from gateway.apis.chain import ChainBuilder, Fields
from policies.events import Usage

CLIENT_TOOLS = {b"function", b"custom"}
_STOPS = {"stop": "end_turn", "tool_calls": "tool_use", "function_call": "tool_use"}
_DEVELOPER = (Raw(b'"developer"'), Raw(b'"system"'))
_TICKS_A_DOLLAR = 1e10
_OUTPUT_FIELDS = ("max_completion_tokens", "max_tokens")
_NOT_IN_A_WARM: dict[str, bytes | None] = dict.fromkeys(
    (
        *_OUTPUT_FIELDS,
        "min_tokens",
        "n",
        "best_of",
        "stream",
        "stream_options",
        "store",
        "metadata",
        "prediction",
    )
)


class CacheOptions(Struct):
    mode: str | None = None
    ttl: str | None = None


class _WriteDetails(Struct):
    ttl_12h_tokens: Number = None


class TokenDetails(Struct):
    cached_tokens: Number = None
    cache_write_tokens: Number = None
    cache_write_tokens_details: _WriteDetails | None = None

    def usage(self, input_tokens: int, output_tokens: Number) -> Usage:
        split = self.cache_write_tokens_details
        return Usage(
            input_tokens,
            count(output_tokens) or 0,
            count(self.cached_tokens),
            count(self.cache_write_tokens),
            long_write_tokens=(count(split.ttl_12h_tokens) or 0) if split else None,
        )


class StatedCost(Struct):
    """Some resellers put the charge in the usage: OpenRouter in dollars, xAI in ticks."""

    cost: Raw = ABSENT
    cost_in_usd_ticks: Raw = ABSENT

    @property
    def usd(self) -> float | None:
        if not (self.cost or self.cost_in_usd_ticks):
            return None
        stated = dollars(self.cost)
        return dollars(self.cost_in_usd_ticks, _TICKS_A_DOLLAR) if stated is None else stated


class _StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionBody(Struct):
    model: str | None = None
    stream: bool | None = None
    stream_options: Raw = ABSENT
    max_tokens: Number = None
    max_completion_tokens: Number = None
    n: Number = None
    best_of: Number = None

    def describe_output(self, reading: Reading) -> None:
        cap = count(self.max_completion_tokens) or count(self.max_tokens)
        reading.choices = count(self.best_of) or count(self.n) or 1
        if cap is not None:
            reading.max_output = cap * reading.choices
        if self.stream:
            options = splice.parse(_STREAM_OPTIONS, bytes(self.stream_options) or b"null")
            reading.stream = True
            reading.has_stream_options = bool(self.stream_options)
            reading.hides_usage = not (options and options.include_usage)


class _Body(CompletionBody):
    messages: list[Fields] = []
    tools: list[Fields] | None = None
    functions: list[Fields] | None = None
    response_format: Raw = ABSENT
    parallel_tool_calls: Raw = ABSENT
    reasoning_effort: Raw = ABSENT
    thinking: Raw = ABSENT
    verbosity: Raw = ABSENT
    chat_template_kwargs: Raw = ABSENT
    prompt_cache_key: Raw = ABSENT
    user_id: Raw = ABSENT
    prompt_cache_options: CacheOptions | None = None
    prompt_cache_retention: str | None = None
    web_search_options: Raw = ABSENT
    data_sources: Raw = ABSENT
    audio: Raw = ABSENT
    plugins: Raw = ABSENT
    search_parameters: Raw = ABSENT
    enable_search: Raw = ABSENT
    service_tier: Raw = ABSENT


class _Usage(StatedCost):
    prompt_tokens: Number = None
    completion_tokens: Number = None
    prompt_tokens_details: TokenDetails | None = None
    prompt_cache_hit_tokens: Number = None


class _Timings(Struct):
    cache_n: Number = None


class _Choice(Struct):
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Raw = ABSENT
    service_tier: Raw = ABSENT


_BODY = Decoder(_Body, strict=False)
_CHUNK = Decoder(_Chunk)
_STREAM_OPTIONS: Decoder[_StreamOptions | None] = Decoder(_StreamOptions | None)


def describe_caching(reading: Reading, options: CacheOptions | None, retention: str | None) -> None:
    """A breakpoint with no lifetime of its own, the implicit one included, takes the request's."""
    default = (options and options.ttl) or ""
    reading.explicit_caching = options is not None and options.mode == "explicit"
    if default:
        reading.marker_tiers = [tier or default for tier in reading.marker_tiers]
    ends_marked = reading.markers and (reading.explicit_caching or reading.markers[-1] == len(reading.chain))
    reading.tier = (reading.marker_tiers[-1] if ends_marked else default) or retention or ""


def keyed_tier(service_tier: Raw) -> bytes:
    """Unless a project is set up otherwise, `auto` is served as `default` is."""
    name = word(service_tier)
    return b"" if name in ("auto", "default") else name.encode()


def preamble_links(builder: ChainBuilder, messages: Sequence[Fields]) -> int:
    """For `Reading.preamble`, before the messages are added."""
    opening = 0
    while opening < len(messages) and messages[opening].get("role") in _DEVELOPER:
        opening += 1
    return opening and len(builder.chain) + opening


def asking_for_usage(body: bytes, reading: Reading) -> bytes:
    has_options = reading.has_stream_options
    return splice.set_option(body, "stream_options", "include_usage", b"true", has_options=has_options)


def _usage_of(chunk: _Chunk) -> Usage | None:
    usage = chunk.usage
    if usage is None or (input_tokens := count(usage.prompt_tokens)) is None:
        return None
    details = usage.prompt_tokens_details or TokenDetails()
    if details.cached_tokens is None:
        details.cached_tokens = usage.prompt_cache_hit_tokens
    if details.cached_tokens is None and chunk.timings:
        details.cached_tokens = chunk.timings.cache_n
    return details.usage(input_tokens, usage.completion_tokens)


class CompletionApi(Api):
    notable_events = re.compile(rb'"(?:usage"\s*:\s*\{|finish_reason"\s*:\s*"|error")')

    def read_event(self, data: bytes, reply: ReplyReading) -> bool:
        if data == DONE:
            reply.ended = True
            return False
        chunk = splice.parse(_CHUNK, data)
        reply.usage = _usage_of(chunk) or reply.usage
        reply.service_tier = word(chunk.service_tier) or reply.service_tier
        if chunk.usage:
            reply.cost_usd = chunk.usage.usd
        for choice in chunk.choices or ():
            if choice.finish_reason:
                reply.stop = _STOPS.get(choice.finish_reason, "")
                reply.ended = True
        if is_set(chunk.error):
            reply.ended = reply.failed = True
        return chunk.usage is not None and not chunk.choices and not reply.failed

    def _warm_changes(self, fields: dict[str, bytes], style: WarmStyle) -> dict[str, bytes | None]:
        # A model that took the client's spelling of the cap may refuse the other one.
        used = (name for name in _OUTPUT_FIELDS if fields.get(name, b"null") != b"null")
        cap = next(used, style.output_field) if style.any_output_field else style.output_field
        return _NOT_IN_A_WARM | {cap: b"%d" % style.output_tokens}


class Chat(CompletionApi):
    name = "chat"
    path = "/v1/chat/completions"

    def _read(self, body: bytes, scope: bytes) -> Reading:
        fields = splice.parse(_BODY, body)
        model = fields.model or ""
        tools = fields.tools or fields.functions
        builder = ChainBuilder(scope, body)
        builder.add_settings(
            b"chat",
            model.encode(),
            response_format=fields.response_format,
            parallel_tool_calls=fields.parallel_tool_calls,
            reasoning_effort=fields.reasoning_effort,
            thinking=fields.thinking,
            verbosity=fields.verbosity,
            chat_template_kwargs=fields.chat_template_kwargs,
            prompt_cache_key=fields.prompt_cache_key,
            user_id=fields.user_id,
            service_tier=fields.service_tier and keyed_tier(fields.service_tier),
        )
        builder.add_tools(tools)
        preamble = preamble_links(builder, fields.messages)
        builder.add_messages(fields.messages)
        reading = reading_of(builder, model)
        reading.preamble = preamble
        if fields.service_tier:
            reading.service_tier = word(fields.service_tier)
        if fields.response_format:
            reading.size += utf8_size(fields.response_format)
        judge_tools(reading, "tools", tools)
        reading.rule_out_warms(
            web_search_options=fields.web_search_options and is_set(fields.web_search_options),
            data_sources=fields.data_sources and is_set(fields.data_sources),
            audio=fields.audio and is_set(fields.audio),
            plugins=fields.plugins and is_set(fields.plugins),
            search_parameters=fields.search_parameters and is_set(fields.search_parameters),
            enable_search=fields.enable_search and is_set(fields.enable_search),
        )
        fields.describe_output(reading)
        describe_caching(reading, fields.prompt_cache_options, fields.prompt_cache_retention)
        return reading

    def cut(self, body: bytes, links: int) -> bytes:
        fields = splice.members(body)
        links -= any(has_items(fields, name) for name in ("tools", "functions"))
        return splice.edit(body, {"messages": first_messages(fields.get("messages", b"[]"), links)})

    def warm(self, body: bytes, style: WarmStyle) -> bytes:
        fields = splice.members(body)
        messages = end_chat(fields.get("messages", b"[]"), fields.get("continue_final_message") != b"true")
        messages = end_for_openai(messages, fields.get("response_format", b""), style.prewarm)
        return splice.edit(body, self._warm_changes(fields, style) | {"messages": messages})
