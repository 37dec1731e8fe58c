"""Reads a request body of any API into the parts that a provider would render."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

Api = Literal["chat", "completions", "embeddings", "responses", "messages", "count_tokens"]
Json = dict[str, Any]

CHARACTERS_PER_TOKEN = 4
MEDIA_TOKENS = 800
MEDIA = frozenset({"image", "image_url", "input_image", "input_audio", "input_file", "file", "document"})
TEXT = frozenset({"text", "input_text", "output_text"})
MARKERS = ("cache_control", "prompt_cache_breakpoint")
OPENAI_KEY_FIELDS = (
    "prompt_cache_key",
    "parallel_tool_calls",
    "response_format",
    "text",
    "reasoning",
    "reasoning_effort",
    "verbosity",
)


class Refused(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Script(Struct, forbid_unknown_fields=True):
    """The body's `simulate` field, with which a client says what the answer is to be like."""

    output_tokens: int | None = None
    stop: Literal["tool_use", "end_turn", "length"] | None = None
    seconds: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    """How long the whole answer takes, at least."""
    chunks: Annotated[int, Meta(ge=1)] = 1000
    """A longer answer streams several tokens a chunk."""
    tag: int | None = None
    """Copied to the log."""


class Part(Struct):
    """A tool definition or one content block."""

    role: str
    kind: str
    text: str
    tokens: int
    marker: Json | None = None
    ends_message: bool = False
    setting: str = ""
    """Request settings that invalidate the cache from here on."""


class Call(Struct):
    api: Api
    body: Json
    model: str
    parts: list[Part]
    tokens: int
    output_cap: int | None
    stream: bool
    script: Script

    def option(self, field: str, name: str) -> Any:
        options = self.body.get(field)
        return options.get(name) if isinstance(options, dict) else None


def count_tokens(text: str) -> int:
    return -(-len(text) // CHARACTERS_PER_TOKEN)


def read_call(api: Api, raw: bytes) -> Call:
    try:
        body = json.loads(raw)
        parts = _READERS[api](body)
        caps = [body.get(name) for name in ("max_completion_tokens", "max_output_tokens", "max_tokens")]
        return Call(
            api,
            body,
            model=msgspec.convert(body["model"], str),
            parts=parts,
            tokens=sum(part.tokens for part in parts),
            output_cap=msgspec.convert(next((cap for cap in caps if cap is not None), None), int | None),
            stream=msgspec.convert(body.get("stream") or False, bool),
            script=msgspec.convert(body.get("simulate", {}), Script),
        )
    except KeyError as error:
        raise Refused(f"{error.args[0]}: field required") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Refused(f"The body is not a valid {api} request: {error}") from error


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _block(role: str, block: Json) -> Part:
    kind = block.get("type", "")
    marker = msgspec.convert(block.get(MARKERS[0]) or block.get(MARKERS[1]), Json | None)
    if kind in TEXT:
        return Part(role, "text", block["text"], count_tokens(msgspec.convert(block["text"], str)), marker)
    if kind == "tool_result":
        inner = _content(role, block.get("content"))
        text = block["tool_use_id"] + "".join(part.text for part in inner)
        marker = marker or next((part.marker for part in inner if part.marker), None)
        return Part(role, kind, text, sum(part.tokens for part in inner), marker)
    text = _compact({name: value for name, value in block.items() if name not in MARKERS})
    return Part(role, kind, text, MEDIA_TOKENS if kind in MEDIA else count_tokens(text), marker)


def _content(role: str, content: Any) -> list[Part]:
    if isinstance(content, str):
        return [Part(role, "text", content, count_tokens(content))]
    return [_block(role, block) for block in content or ()]


def _turns(messages: list[Json]) -> Iterator[Part]:
    if not messages:
        raise ValueError("at least one message is required")
    for message in messages:
        if "role" in message:
            role = msgspec.convert(message["role"], str)
            parts = _content(role, message.get("content"))
            parts += _content(role, message.get("tool_calls"))
        else:
            parts = [_block("tool" if message["type"].endswith("_output") else "assistant", message)]
        if parts:
            parts[-1].ends_message = True
        yield from parts


def _keyed(parts: list[Part], *settings: object) -> list[Part]:
    if parts:
        parts[0].setting += _compact(settings)
    return parts


def _openai(body: Json, turns: list[Part]) -> list[Part]:
    return _keyed(_content("tools", body.get("tools")) + turns, *map(body.get, OPENAI_KEY_FIELDS))


def _chat(body: Json) -> list[Part]:
    return _openai(body, list(_turns(body["messages"])))


def _responses(body: Json) -> list[Part]:
    given = body["input"]
    turns = _turns([{"role": "user", "content": given}] if isinstance(given, str) else given)
    return _openai(body, [*_content("instructions", body.get("instructions")), *turns])


def _messages(body: Json) -> list[Part]:
    system = _content("system", body.get("system"))
    if system and system[0].text.startswith("x-anthropic-billing-header"):
        del system[0]
    turns = _keyed(
        list(_turns(body["messages"])), *map(body.get, ("tool_choice", "thinking", "output_config"))
    )
    return _content("tools", body.get("tools")) + _keyed(system + turns, body.get("speed"))


def _texts(given: Any) -> list[Part]:
    """A string, a list of token ids, or a list of either."""
    texts = [given] if isinstance(given, str) or all(isinstance(item, int) for item in given) else given
    return [
        Part(
            "user", "text", str(text), count_tokens(text) if isinstance(text, str) else len(text), None, True
        )
        for text in texts
    ]


_READERS = {
    "chat": _chat,
    "completions": lambda body: _texts(body["prompt"]),
    "embeddings": lambda body: _texts(body["input"]),
    "responses": _responses,
    "messages": _messages,
    "count_tokens": _messages,
}
