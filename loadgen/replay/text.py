"""Turns a trace's block hashes into conversations in which equal blocks give equal tokens."""

import math
from collections.abc import Iterator, Sequence
from hashlib import shake_128

import numpy as np

from loadgen.provider.cache import BlockCache
from loadgen.traces import TraceRequest

# With its space, each is four characters, and one token in common vocabularies.
WORDS = """
    the and for are but not you all any can had her was one our out day get has him his how man new now old
    see two way who boy did its let put say she too use act add age ago air arm art ask bad bag bar bed big
    bit box bus buy car cat cup cut dog dry due ear eat egg end eye fan far fat few fit fix fly fun gap gas
    hat hit hot ice job key kid law lay leg lie lot low map may men mix net off oil own pay pen per pet pop
    pot raw red row run sea set sit six sky son sum sun tax ten tip top try war web why win yes yet
"""
_WORD_OF_BYTE = np.array([f" {word}".encode() for word in WORDS.split() * 2])

Message = dict[str, str]


def words(seed: str, count: int) -> str:
    picks = np.frombuffer(shake_128(seed.encode()).digest(count), np.uint8)
    return _WORD_OF_BYTE[picks].tobytes()[1:].decode()


class Layout:
    """Lays blocks out as messages, which end wherever some request ends or two requests part.

    Blocks before the opening one are the system prompt, and the opening one is the first user message. Each
    later stretch is an assistant message and a user message, so roles alternate and the user speaks last.
    """

    def __init__(self, requests: Sequence[TraceRequest], scale: float = 1.0) -> None:
        self._scale = scale
        self._ends: set[int] = set()
        self._system_ends: set[int] = set()
        seen = BlockCache(math.inf, max_entries=len(requests))
        for request in requests:
            chain, opening = request.chain, request.opening
            self._ends.update((chain[-1], chain[opening - 1], chain[seen.use(chain, 0.0) - 1]))
            if opening > 1:
                self._system_ends.add(chain[opening - 2])
        self._ends |= self._system_ends

    def messages(
        self, request: TraceRequest, number: int, salt: str, *, allow_empty: bool = True
    ) -> tuple[list[Message], int]:
        """The messages of the trace's `number`th request, and how many of them others may share."""
        least = 0 if allow_empty else 1
        has_user = request.chain[-1] not in self._system_ends or len(request.chain) > request.opening
        opening = request.opening if has_user else math.inf
        messages: list[Message] = []
        done = 0
        for length in (i for i, link in enumerate(request.chain, 1) if link in self._ends):
            seed, end = f"{salt} {request.chain[length - 1]}", self.scaled(request.tokens[length - 1])
            if length > opening:
                messages += _exchange(seed, end - done, least)
            else:
                messages.append(_message("user" if length == opening else "system", seed, max(end - done, 1)))
            done = end
        shared, seed, tail = len(messages), f"{salt} tail {number}", self.scaled(request.input_tokens) - done
        if not has_user:
            messages.append(_message("user", seed, max(tail, 1)))
        elif tail > 0:
            messages += _exchange(seed, tail, least)
        return messages, shared

    def scaled(self, tokens: int) -> int:
        return round(tokens * self._scale)


def _message(role: str, seed: str, tokens: int) -> Message:
    return {"role": role, "content": words(f"{seed} {role}", tokens)}


def _exchange(seed: str, tokens: int, least: int) -> Iterator[Message]:
    said = max(tokens // 2, least)
    yield _message("assistant", seed, said)
    yield _message("user", seed, max(tokens - said, 1))
