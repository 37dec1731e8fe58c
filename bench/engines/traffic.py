"""The contract's real requests: the plan's prefixes among one-offs, at the plan's rates."""

import random
from typing import Any, NamedTuple

import msgspec

from bench.engines.contract import MINUTE, Contract
from bench.engines.launch import MODEL
from gateway.errors import BadInput
from loadgen.replay.bodies import Outgoing
from loadgen.replay.text import words
from loadgen.traces import TraceRequest

ONE_OFF, UNKNOWN = "one-off", "unknown"
QUESTION_TOKENS, OUTPUT_TOKENS = 8, 2
TEMPLATE_TOKENS = 14
"""What SmolLM2's chat template adds to two messages."""
_BESIDE_THE_PREFIX = QUESTION_TOKENS + OUTPUT_TOKENS + TEMPLATE_TOKENS
_PREFIXES_SHARE = 2 / 3
"""The most of the requests, and of the tokens, that go to the plan's prefixes."""
_JITTER = 0.25
"""Of the time between two requests, or between two uses of a prefix."""


class Ask(NamedTuple):
    at: float
    subject: str
    """A candidate's key, or `one-off N`."""
    tokens: int
    label: str = "internal"


def timetable(contract: Contract, seed: int) -> list[Ask]:
    """The rarest prefix is asked for once a round, the next twice, and so on.

    Only the order of the frequencies is kept, since their ratios need not fit the plan's own token rate.
    """
    rates, rng = contract.plan.traffic, random.Random(seed)
    requests, tokens = round(rates.rpm * contract.minutes), contract.scaled(rates.tpm * contract.minutes)
    ranked = [
        (rank, Ask(0, each.key, contract.scaled(each.tokens), each.label))
        for rank, each in enumerate(contract.prefixes, 1)
    ]
    if not ranked or min(ask.tokens for _, ask in ranked) < 1:
        raise BadInput("the plan needs a valid candidate, and none may scale to nothing")
    round_requests = sum(rank for rank, _ in ranked)
    round_tokens = sum(rank * ask.tokens for rank, ask in ranked)
    rounds = int(_PREFIXES_SHARE * min(requests / round_requests, tokens / round_tokens))
    one_offs = requests - rounds * round_requests
    left = tokens - rounds * round_tokens - requests * _BESIDE_THE_PREFIX
    if not rounds or left < one_offs:
        raise BadInput("the plan's traffic is too little to ask for every prefix: raise --minutes or --scale")

    series = [[ask] * (rounds * rank) for rank, ask in ranked]
    series.append([Ask(0, f"{ONE_OFF} {number}", left // one_offs) for number in range(one_offs)])
    spread = []
    for asks in series:
        phase = rng.random()
        spread += [((turn + phase + _jitter(rng)) / len(asks) % 1, ask) for turn, ask in enumerate(asks)]
    return [
        ask._replace(at=(turn + 1 + _jitter(rng)) * MINUTE / rates.rpm)
        for turn, (_, ask) in enumerate(sorted(spread))
    ]


def _jitter(rng: random.Random) -> float:
    return rng.uniform(-_JITTER, _JITTER)


class Traffic:
    """A timetable put into words. Another `salt` gives the same traffic in words that no cache holds."""

    def __init__(self, asks: list[Ask], salt: str) -> None:
        self.asks = asks
        self._salt = salt
        self._texts = {ask.subject: words(f"{salt} {ask.subject}", ask.tokens) for ask in asks}

    def requests(self) -> list[TraceRequest]:
        sizes = [ask.tokens + QUESTION_TOKENS for ask in self.asks]
        return [
            TraceRequest(ask.at, size, OUTPUT_TOKENS, [number], [size], 1)
            for number, (ask, size) in enumerate(zip(self.asks, sizes, strict=True))
        ]

    def prefix(self, subject: str) -> dict[str, Any]:
        """As a `keep_warm` file has it."""
        return {"model": MODEL, "messages": [{"role": "system", "content": self._texts[subject]}]}

    def outgoing(self, number: int) -> Outgoing:
        ask = self.asks[number]
        body = self.prefix(ask.subject)
        question = words(f"{self._salt} question {number}", QUESTION_TOKENS)
        body["messages"].append({"role": "user", "content": question})
        body |= {"max_tokens": OUTPUT_TOKENS, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return Outgoing("chat", MODEL, msgspec.json.encode(body), True, {"x-warmgate-class": ask.label})

    def subject_of(self, opening: str) -> str:
        """By a request's first message, of which a warm may send only the start."""
        subjects = [subject for subject, text in self._texts.items() if text.startswith(opening)]
        return subjects[0] if len(subjects) == 1 else UNKNOWN
