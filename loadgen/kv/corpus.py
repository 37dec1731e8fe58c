"""The text, and the quality cases cut from it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from gateway.errors import BadInput
from loadgen.kv.manifest import Setup

MAX_TEXT_BYTES = 64 * 2**20
HELD_OUT_SHARE = 0.15
COPY_CUE, COPY_SCORED = 4, 16
GOLDEN_RATIO = 0.6180339887498949


@dataclass(frozen=True)
class Case:
    """A prompt that hides a pass key, and what follows: more text, a copy of an early span, the key."""

    prompt: list[int]
    continuation: list[int]
    text: slice
    copy: slice
    key: slice
    question: slice | None = None

    def asked_in_prompt(self) -> "Case":
        """The other protocol: the prompt ends on the question, so a policy sees it before it evicts."""
        question = self.continuation[self.question] if self.question else []
        key, nothing = self.continuation[self.key], slice(0, 0)
        return Case(self.prompt + question, key, nothing, nothing, slice(0, len(key)))


def read_text(path: str | None) -> str:
    """A file, or the Python language reference that ships with the interpreter, each paragraph once."""
    if path is None:
        paragraphs = (
            " ".join(part.split()) for _, page in sorted(topics.items()) for part in page.split("\n\n")
        )
        prose = (part for part in paragraphs if sum(map(str.isalpha, part)) > 0.6 * len(part))
        return "\n".join(dict.fromkeys(prose))
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise BadInput(f"{path}: cannot be read as UTF-8 text: {error}") from error
    if len(text) > MAX_TEXT_BYTES:
        raise BadInput(f"{path}: more than {MAX_TEXT_BYTES:,} characters")
    return text


class Corpus:
    def __init__(self, setup: Setup, encode: Callable[[str], list[int]]) -> None:
        text = read_text(setup.text)
        self.sha256 = hashlib.sha256(text.encode()).hexdigest()
        self.sample = text[:10_000]
        self._setup, self._encode = setup, encode
        self._scored = setup.output_tokens * 3 // 4
        tokens = encode(text)
        split = int(len(tokens) * (1 - HELD_OUT_SHARE))
        self._tokens = {False: tokens[:split], True: tokens[split:]}
        needed = int(2 * (setup.prompt_tokens + setup.output_tokens) / HELD_OUT_SHARE)
        if len(tokens) < needed:
            name = setup.text or "the built-in text"
            raise BadInput(f"{name}: {len(tokens):,} tokens, but these lengths need {needed:,}; see --text")

    @property
    def distinct_cases(self) -> int:
        """How many cases can be cut before their passages overlap."""
        return len(self._tokens[False]) // (self._setup.prompt_tokens + self._scored)

    def passage(self, index: int, length: int, *, held_out: bool = False) -> list[int]:
        """Passages of one length do not overlap until the text is used up."""
        tokens = self._tokens[held_out]
        count = max(1, len(tokens) // length)
        lap, place = divmod(index, count)
        start = int(np.random.default_rng(self._setup.seed).permutation(count)[place]) * length
        start += int(lap * GOLDEN_RATIO % 1 * length)
        return [tokens[at % len(tokens)] for at in range(start, start + length)]

    def case(self, index: int, *, held_out: bool = False) -> Case:
        random = np.random.default_rng([self._setup.seed, index, held_out])
        key = str(random.integers(10_000, 100_000))
        needle = self._encode(f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n")
        filler, scored = self._setup.prompt_tokens - len(needle), self._scored
        passage = self.passage(index, self._setup.prompt_tokens + scored, held_out=held_out)
        # Multiples of the golden ratio spread evenly, however early the run stops.
        depth = int((index + 1) * GOLDEN_RATIO % 1 * filler)
        start = int(random.integers(filler // 4))
        copy = [*self._encode("\n"), *passage[start : start + COPY_CUE + COPY_SCORED]]
        question = "\nWhat is the pass key? The pass key is"
        ending = self._encode(f"{question} {key}")
        continuation = passage[filler : filler + scored] + copy + ending
        copy_end = scored + len(copy)
        question_end = copy_end + len(self._encode(question))
        return Case(
            prompt=passage[:depth] + needle + passage[depth:filler],
            continuation=continuation,
            text=slice(0, scored),
            copy=slice(copy_end - COPY_SCORED, copy_end),
            key=slice(question_end, len(continuation)),
            question=slice(copy_end, question_end),
        )
