"""Chat's messages as a system prompt and turns.

What a message becomes depends only on those before it, so a longer conversation extends a shorter one.
"""

import hashlib
import re
from collections import Counter, deque
from collections.abc import Sequence

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder

from gateway.apis import splice
from gateway.apis._translate._content import (
    STRING,
    Block,
    Untranslatable,
    blocks_of,
    is_string,
    mark_last,
    parsed,
    text_blocks,
)
from gateway.apis.base import ABSENT, is_set
from gateway.apis.chain import Fields
from gateway.errors import Refusal

_VALID_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NOT_IN_AN_ID = re.compile(r"[^A-Za-z0-9_-]")
_USER, _ASSISTANT = Raw(b'"user"'), Raw(b'"assistant"')
_opens_visibly = re.compile(rb'" ?[!#-\[\]-~]').match
_TEXT = b'{"type":"text","text":"'
_BEFORE_BLOCKS = (b',{"role":"assistant","content":', b',{"role":"user","content":')
_BEFORE_TEXT = tuple(each + b'[{"type":"text","text":' for each in _BEFORE_BLOCKS)
_BEGIN, _CONTINUE = Block(_TEXT + b'."'), Block(_TEXT + b'Continue."')


class _Function(Struct):
    name: str
    arguments: Raw = ABSENT


class _Call(Struct):
    id: str | None = None
    function: _Function | None = None
    cache_control: Raw = ABSENT


class _Message(Struct, gc=False):
    role: str
    content: Raw = ABSENT
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    refusal: Raw = ABSENT
    function_call: Raw = ABSENT
    audio: Raw = ABSENT
    cache_control: Raw = ABSENT


class _AnyObject(Struct):
    """Checks an object's syntax and keeps none of it."""


_MESSAGES = Decoder(list[_Message])
_ANY_OBJECT = Decoder(_AnyObject)


class Prompt(Struct):
    system: bytes | None
    pieces: list[bytes | Raw]
    """The array of turns, left in pieces so that a long prompt is put together only once."""
    turns: list[Fields]
    """The same turns, as a parser would give them but with a lone text left a string."""
    sizes: list[int]
    """The bytes of each turn."""


def prompt_of(messages: Raw) -> Prompt:
    conversation, given = _Conversation(), parsed(_MESSAGES, messages, "messages")
    if not given:
        raise Untranslatable("messages", "must have at least one message")
    for index, message in enumerate(given):
        try:
            conversation.add(message, index)
        except Untranslatable as refusal:
            is_placed = refusal.field.startswith("messages[")
            raise (refusal if is_placed else refusal.within(f"messages[{index}]")) from None
    conversation.hand_to_assistant()
    pieces: list[bytes | Raw] = []
    turns, sizes = [], []
    for role, content in conversation.turns:
        if isinstance(content, list):
            opening, value, ending = _BEFORE_BLOCKS[role is _USER], Raw(_array(content)), b"}"
        else:
            # A block even so, since a client that marks this text in another turn will send one.
            opening, value, ending = _BEFORE_TEXT[role is _USER], content, b"}]}"
        pieces += opening, value, ending
        turns.append({"role": role, "content": value})
        sizes.append(len(opening) + len(value) + len(ending) - 1)  # Less the comma before it.
    system = _array(conversation.system) if conversation.system else None
    return Prompt(system, [b"[", bytes(pieces[0])[1:], *pieces[1:], b"]"], turns, sizes)


def _array(blocks: Sequence[Block]) -> bytes:
    return b"[%b]" % b",".join([block.closed() for block in blocks])


class _Conversation:
    def __init__(self) -> None:
        self.system: list[Block] = []
        self.turns: list[tuple[Raw, Raw | list[Block]]] = []
        self._ids: set[str] = set()
        self._renamings: Counter[str] = Counter()
        self._unanswered: dict[str, deque[tuple[str, int]]] = {}
        """By the client's id: each such call's own id, and its message's index."""
        self._results: list[Block] | None = None
        """The turn that answers the assistant's calls, once anything has followed them."""

    def add(self, message: _Message, index: int) -> None:
        # A long prompt has hundreds of these, and what follows would make the same of them more slowly.
        has_more = message.tool_calls or message.refusal or message.function_call or message.audio
        if not (has_more or message.cache_control or self._unanswered) and _opens_visibly(message.content):
            if message.role == "user":
                self.turns.append((_USER, message.content))
                return
            if message.role == "assistant":
                self.hand_to_assistant()
                self.turns.append((_ASSISTANT, message.content))
                return
        blocks = blocks_of(message.content)
        match message.role:
            case "assistant":
                self._add_assistant(message, blocks, index)
            case "user":
                self._add_user(blocks)
            case "tool":
                blocks = [self._add_result(message, blocks)]
            case "system" | "developer" if not self.turns:
                self.system += blocks
            case "system" | "developer":
                # Moving it to the top would rewrite the cached prefix, and few places may hold one.
                blocks = [_as_reminder(block) for block in blocks]
                self._add_user(blocks)
            case _:
                raise Untranslatable("role", "must be system, developer, user, assistant or tool")
        if message.cache_control:
            mark_last(blocks, message.cache_control)

    def hand_to_assistant(self) -> None:
        """In Chat the assistant may open or speak twice in a row. Claude answers only a user."""
        if self._unanswered:
            _, index = next(iter(self._unanswered.values()))[0]
            raise Untranslatable(f"messages[{index}].tool_calls", "has a call with no `tool` message")
        self._results = None
        if not self.turns or self.turns[-1][0] is _ASSISTANT:
            self.turns.append((_USER, [_CONTINUE if self.turns else _BEGIN]))

    def _add_user(self, blocks: list[Block]) -> None:
        if blocks:
            if self._unanswered:
                self._results_turn()
            self.turns.append((_USER, blocks))

    def _add_assistant(self, message: _Message, blocks: list[Block], index: int) -> None:
        if message.function_call and is_set(message.function_call):
            raise Untranslatable("function_call", "is not translated: use `tool_calls`")
        if message.audio and is_set(message.audio):
            raise Untranslatable("audio")
        # Some clients split one turn into several messages, before any of its calls is answered.
        if not self._unanswered or self._results is not None:
            self.hand_to_assistant()
        if message.refusal:
            blocks += text_blocks(message.refusal, "refusal")
        for number, call in enumerate(message.tool_calls or ()):
            if call.function is None:
                raise Untranslatable(f"tool_calls[{number}]", "must be a call of a function")
            own_id = self._new_id(call.id or "")
            self._unanswered.setdefault(call.id or "", deque()).append((own_id, index))
            fields = own_id.encode(), msgspec.json.encode(call.function.name), _input(call.function.arguments)
            blocks.append(Block(b'{"type":"tool_use","id":"%b","name":%b,"input":%b' % fields))
            mark_last(blocks, call.cache_control)
        if blocks:
            self.turns.append((_ASSISTANT, blocks))

    def _add_result(self, message: _Message, blocks: list[Block]) -> Block:
        given = message.tool_call_id or ""
        if not (calls := self._unanswered.get(given)):
            raise Untranslatable("tool_call_id", "names no unanswered call of the assistant's last turn")
        own_id, _ = calls.popleft()
        if not calls:
            del self._unanswered[given]
        result = Block(b'{"type":"tool_result","tool_use_id":"%b"' % own_id.encode())
        for block in blocks:
            result.marker, block.marker = block.marker or result.marker, ABSENT
        if blocks:
            result.opening += b',"content":' + _array(blocks)
        self._results_turn().append(result)
        return result

    def _results_turn(self) -> list[Block]:
        """Results must come together, before any text that the client put among them."""
        if self._results is None:
            self._results = []
            self.turns.append((_USER, self._results))
        return self._results

    def _new_id(self, given: str) -> str:
        """Engines make ids such as `functions.Bash:0`, and use them again in every turn."""
        own = given
        while own in self._ids or not _VALID_ID.fullmatch(own):
            self._renamings[given] += 1
            digest = hashlib.blake2s(f"{self._renamings[given]} {given}".encode(), digest_size=8)
            own = f"{_NOT_IN_AN_ID.sub('_', given[:40])}_{digest.hexdigest()}"
        self._ids.add(own)
        return own


def _as_reminder(block: Block) -> Block:
    if not block.opening.startswith(_TEXT):
        return block
    text = block.opening[len(_TEXT) : -1]
    return Block(rb'%b<system-reminder>\n%b\n</system-reminder>"' % (_TEXT, text), block.marker)


def _input(arguments: Raw) -> bytes:
    """A model's broken arguments stay in its history, so refusing them would end the conversation."""
    if not is_set(arguments):
        return b"{}"
    given = parsed(STRING, arguments, "tool_calls").encode() if is_string(arguments) else bytes(arguments)
    given = splice.readable(given.strip(b" \t\r\n")) or b"{}"
    try:
        splice.parse(_ANY_OBJECT, given)
    except Refusal:
        return b'{"INVALID_JSON":%b}' % arguments
    return given
