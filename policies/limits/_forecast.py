"""What one caller's requests of one shape will use, and how far that can be trusted."""

import math
from typing import NamedTuple

from policies.events import Usage
from policies.limits.estimates import Average, TokenEstimator

_BYTES_AN_ATTACHMENT = 6400
_MOST_BYTES_A_TOKEN = 8
_MOST_WIDE_BYTES_A_TOKEN = 12
_SPARSER_THAN_SEEN = 0.8
_LONGEST_UNSEEN_TOKENS = 200_000
_LONGEST_OUTPUT_TOKENS = 32_000
_A_FEW = 3
_REPLIES_UNTIL_SURE = 5
_NOISE = 1.1


class Shape(NamedTuple):
    """Requests that differ in any of these say little about each other's use."""

    unseen: str = ""
    """What adds to the prompt that its text does not show, such as a file. Empty if nothing does."""
    is_wide: bool = False
    """Whether most of its characters take several bytes."""
    is_stream: bool = False
    is_capped: bool = False


class Sizes(NamedTuple):
    """Of one request."""

    text: int
    media: int = 0
    choices: int = 1


class Forecast:
    """Input is its text at a learned rate, and whatever replies have shown beyond that.

    `text` belongs to all the caller's shapes in one script, and learns only where nothing is unseen.
    """

    __slots__ = ("_last_missed", "_missed", "_missed_twice", "_output", "_unseen", "replies", "shape", "text")

    def __init__(self, shape: Shape, text: TokenEstimator) -> None:
        self.shape = shape
        self.text = text
        self.replies = 0
        self._unseen = Average(0.0)
        self._output = TokenEstimator()
        self._missed = self._missed_twice = self._last_missed = 0.0

    def likely_input(self, sizes: Sizes) -> int:
        return self.text.likely_input(sizes.text + sizes.media) + int(self._unseen.mean * _parts(sizes))

    def cautious_input(self, sizes: Sizes) -> int:
        return self.text.cautious_input(sizes.text + sizes.media) + int(self._unseen.high * _parts(sizes))

    def least_input(self, sizes: Sizes) -> int:
        """What no ordinary text of this size comes under. Replies can only lower it."""
        most = _MOST_WIDE_BYTES_A_TOKEN if self.shape.is_wide else _MOST_BYTES_A_TOKEN
        return int(sizes.text * min(1 / most, _SPARSER_THAN_SEEN * self.text.tokens_per_byte))

    def worst_input(self, sizes: Sizes) -> int:
        text = sizes.text if self.shape.is_wide else self.cautious_input(sizes)
        return text + (_LONGEST_UNSEEN_TOKENS if self.shape.unseen else 0)

    def cautious_output(self, sizes: Sizes) -> int:
        return self._output.cautious_output() * sizes.choices

    def worst_output(self, sizes: Sizes) -> int:
        return _LONGEST_OUTPUT_TOKENS * sizes.choices

    def read(self, tokens: int, cached_share: float) -> int:
        """One miss is chance, and counts a little. Two in a row are taken to go on."""
        return int(tokens * cached_share * (1 - max(self._missed, self._missed_twice)))

    @property
    def is_sure(self) -> bool:
        return self.replies >= _REPLIES_UNTIL_SURE

    def at_a_time(self, limit: int, doubt: int) -> float:
        """How many may be in flight, if each could use `doubt` more of `limit` than it reserved."""
        return max(_A_FEW, limit // doubt) * _A_FEW**self.replies if doubt > 0 else math.inf

    def learn(
        self, sizes: Sizes, cached_share: float, usage: Usage, is_one_pass: bool, is_partial: bool = False
    ) -> None:
        """A partial reply shows only that outputs can be that long."""
        size = sizes.text + sizes.media
        if not self.shape.unseen and is_one_pass:
            self.text.answered()
            self.text.learn_input(size, usage.input_tokens)
        beyond = usage.input_tokens - self.text.likely_input(size)
        if not self.shape.unseen and usage.input_tokens <= _NOISE * self.text.cautious_input(size):
            beyond = 0
        self._unseen.add(max(0, beyond) / _parts(sizes))
        if not is_partial or usage.output_tokens > self.cautious_output(sizes):
            self._output.learn_output(math.ceil(usage.output_tokens / sizes.choices))
        if expected := cached_share * usage.input_tokens:
            missed = max(0.0, 1 - (usage.read_tokens or 0) / expected)
            self._missed += (missed - self._missed) / 10
            self._missed_twice, self._last_missed = min(missed, self._last_missed), missed


def _parts(sizes: Sizes) -> float:
    """What is unseen grows with the number and size of attachments."""
    return sizes.media / _BYTES_AN_ATTACHMENT or 1.0
