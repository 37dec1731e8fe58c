"""A Chat request's body as a Messages one."""

import hashlib
import re

from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from gateway.apis import MESSAGES, splice
from gateway.apis._translate._content import Block, Untranslatable, parsed
from gateway.apis._translate._models import Abilities, Target, abilities_of
from gateway.apis._translate._turns import prompt_of
from gateway.apis.base import ABSENT, Number, Reading, count, is_set

API_VERSION = "2023-06-01"
"""The one that this writes. The next refuses `temperature` for every model."""

REFUSED = ("audio", "logprobs", "moderation", "top_logprobs", "web_search_options")
DROPPED = (
    *("frequency_penalty", "logit_bias", "metadata", "prediction", "presence_penalty", "prompt_cache_key"),
    *("prompt_cache_options", "prompt_cache_retention", "seed", "service_tier", "store", "verbosity"),
)
_LEGACY = {"functions": "tools", "function_call": "tool_choice"}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_OPAQUE_ID = re.compile(r"[\w-]{1,256}", re.ASCII)
_NO_PARAMETERS = b'{"type":"object","properties":{}}'

Members = dict[str, bytes | Raw | None]


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Raw = ABSENT
    strict: bool | None = None
    cache_control: Raw = ABSENT


class _Tool(Struct):
    function: _Function | None = None
    cache_control: Raw = ABSENT


class _Typed(Struct):
    type: Raw = ABSENT


class _Schema(Struct):
    schema: Raw


class _Format(Struct):
    type: str
    json_schema: _Schema | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: int = 0


class _Settings(Struct):
    """The fields that are translated, but for the two long ones."""

    max_completion_tokens: Number = None
    max_tokens: Number = None
    modalities: list[str] | None = None
    model: Raw = ABSENT
    n: Number = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    response_format: _Format | None = None
    safety_identifier: str | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: Raw = ABSENT
    temperature: float | None = None
    tool_choice: str | _Tool | None = None
    top_k: int | None = None
    top_p: float | None = None
    user: str | None = None


_FIELDS = Decoder(dict[str, Raw])
_SETTINGS = Decoder(_Settings, strict=False)
_TOOLS = Decoder(list[_Tool])
_TYPED = Decoder(_Typed)
_THINKING = Decoder(_Thinking)
_KNOWN = {*_Settings.__struct_fields__, *REFUSED, *DROPPED, *_LEGACY, "messages", "tools"}


def to_messages(body: bytes, target: Target, scope: bytes = b"") -> tuple[bytes, Reading]:
    """The messages come last, so that one turn's bytes open the next one's."""
    fields = splice.parse(_FIELDS, body)
    settings = splice.parse(
        _SETTINGS, encode({name: fields[name] for name in _Settings.__struct_fields__ if name in fields})
    )
    _refuse_other_shapes(fields, settings)
    # What Chat does not define is left for the upstream to take or refuse, such as `thinking`.
    others: Members = {name: raw for name, raw in fields.items() if name not in _KNOWN and is_set(raw)}
    abilities, tools = abilities_of(target.like or target.name), _tools(fields.get("tools", ABSENT))
    thinking = _thinking(others.get("thinking"), has_tools=tools is not None)
    usual_cap = (target.default_max_tokens or abilities.max_tokens) + thinking.budget_tokens
    prompt = prompt_of(fields.get("messages", Raw(b"[]")))
    own: Members = {
        "model": encode(target.name),
        "max_tokens": b"%d" % (_cap(settings) or usual_cap),
        "stream": b"true" if settings.stream else None,
        **(_sampling(settings) if abilities.samples and thinking.type == "disabled" else {}),
        "stop_sequences": _stops(settings.stop),
        "metadata": _metadata(settings.safety_identifier or settings.user),
        "output_config": _output_config(settings, abilities),
        "tool_choice": _tool_choice(settings, has_tools=tools is not None),
        "tools": tools,
        "system": prompt.system,
    }
    own = {name: value for name, value in own.items() if value is not None}
    for name in sorted(others.keys() & own.keys()):
        raise Untranslatable(name, "clashes with what the rest of the request translates to")
    head = _object(others | own)
    whole = b"".join((memoryview(head)[:-1], b',"messages":', *prompt.pieces, b"}"))
    reading = MESSAGES.read_in_parts(head, prompt.turns, whole, scope)
    reading.message_sizes = prompt.sizes
    return whole, reading


def _object(members: Members) -> bytes:
    return encode({name: Raw(value) for name, value in members.items() if value is not None})


def _refuse_other_shapes(fields: dict[str, Raw], settings: _Settings) -> None:
    for name in REFUSED:
        if name in fields and is_set(fields[name]) and bytes(fields[name]) != b"0":
            raise Untranslatable(name)
    for name, successor in _LEGACY.items():
        if name in fields and is_set(fields[name]):
            raise Untranslatable(name, f"is not translated: use `{successor}`")
    if settings.n is not None and count(settings.n) != 1:
        raise Untranslatable("n", "must be 1, since the Messages API gives one answer")
    if set(settings.modalities or ()) - {"text"}:
        raise Untranslatable("modalities", "can only be text")


def _cap(settings: _Settings) -> int | None:
    for name in ("max_completion_tokens", "max_tokens"):
        if (given := getattr(settings, name)) is not None:
            if not (cap := count(given)):
                raise Untranslatable(name, "must be 1 or more")
            return cap
    return None


def _thinking(given: bytes | Raw | None, has_tools: bool) -> _Thinking:
    thinking = parsed(_THINKING, given, "thinking") if given else _Thinking("disabled")
    if thinking.type == "enabled" and has_tools:
        why = "of type `enabled` needs signatures beside tool calls, which Chat cannot carry: use `adaptive`"
        raise Untranslatable("thinking", why)
    return thinking


def _sampling(settings: _Settings) -> Members:
    """Claude's temperature ends at 1, and it refuses `top_p` beside one."""
    chosen: dict[str, float | None] = {"top_p": settings.top_p}
    if settings.temperature is not None:
        chosen = {"temperature": min(settings.temperature, 1.0)}
    chosen["top_k"] = settings.top_k
    return {name: encode(value) for name, value in chosen.items() if value is not None}


def _stops(stop: str | list[str] | None) -> bytes | None:
    stops = [each for each in ([stop] if isinstance(stop, str) else stop or ()) if each]
    if any(each.isspace() for each in stops):
        raise Untranslatable("stop", "has a sequence of white space alone, at which Claude cannot stop")
    return encode(stops) if stops else None


def _metadata(user: str | None) -> bytes | None:
    """Anthropic refuses an id that looks like an address."""
    if not user:
        return None
    return encode(
        {"user_id": user if _OPAQUE_ID.fullmatch(user) else hashlib.sha256(user.encode()).hexdigest()}
    )


def _output_config(settings: _Settings, abilities: Abilities) -> bytes | None:
    config: Members = {}
    if asked := settings.reasoning_effort:
        if asked not in _EFFORTS:
            raise Untranslatable("reasoning_effort", f"must be one of {', '.join(_EFFORTS)}")
        within = [each for each in abilities.efforts if _EFFORTS.index(each) <= _EFFORTS.index(asked)]
        if abilities.efforts:
            config["effort"] = encode(within[-1] if within else abilities.efforts[0])
    match settings.response_format:
        case None | _Format(type="text"):
            pass
        case _Format(type="json_schema", json_schema=_Schema(schema=schema)):
            config["format"] = b'{"type":"json_schema","schema":%b}' % schema
        case _:
            raise Untranslatable("response_format", "must be `text`, or `json_schema` with its schema")
    return _object(config) if config else None


def _tools(given: Raw) -> bytes | None:
    tools = []
    for index, tool in enumerate(parsed(_TOOLS, given, "tools") if is_set(given) else ()):
        if (function := tool.function) is None:
            raise Untranslatable(f"tools[{index}]", "must be of type `function`")
        members: Members = {
            "name": encode(function.name),
            "description": encode(function.description) if function.description else None,
            "input_schema": _input_schema(function.parameters, f"tools[{index}].function.parameters"),
            "strict": b"true" if function.strict else None,
        }
        marker = tool.cache_control if is_set(tool.cache_control) else function.cache_control
        tools.append(Block(_object(members)[:-1], marker).closed())
    return splice.array(tools) if tools else None


def _input_schema(parameters: Raw, field: str) -> bytes | Raw:
    """OpenAI lets a function leave out its parameters, or their type."""
    if not is_set(parameters):
        return _NO_PARAMETERS
    if parsed(_TYPED, parameters, field).type:
        return parameters
    return splice.append(bytes(parameters), "type", b'"object"')


def _tool_choice(settings: _Settings, has_tools: bool) -> bytes | None:
    choice: dict[str, object]
    match settings.tool_choice or "auto":
        case str(mode) if mode in _CHOICES:
            choice = {"type": _CHOICES[mode]}
        case _Tool(function=_Function(name=name)):
            choice = {"type": "tool", "name": name}
        case _:
            raise Untranslatable("tool_choice", "must be auto, none, required or one function")
    if not has_tools:
        if choice["type"] in ("any", "tool"):
            raise Untranslatable("tool_choice", "forces a call, but the request has no tools")
        return None
    if settings.parallel_tool_calls is False and choice["type"] != "none":
        choice["disable_parallel_tool_use"] = True
    # The choice is part of the cache key, so the default is written one way whether or not it is named.
    return None if choice == {"type": "auto"} else encode(choice)
