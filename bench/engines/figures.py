"""One run's figures, from what the limiter saw. The gateway's own estimates play no part in them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from bench.engines.contract import BLOCK_TOKENS, Contract
from bench.engines.limiter import Passage, use_of
from bench.engines.traffic import ONE_OFF

_LEAST_RESCUE = BLOCK_TOKENS // 2
"""More than unrelated prompts share through the chat template."""


class Figures(Struct):
    requests: int
    input_tokens: int
    uncounted: int
    """Real requests for which the engine gave no cached count. With any, the token figures are too high."""
    cold_tokens: int
    total_prefill: int
    """Cold tokens and what warms computed. A warm that was cut off counts whole."""
    useful_warms: int
    wasted_warms: int
    cut_off_warms: int
    """Neither useful nor wasted: with no reply, nothing shows how much of one the engine had done."""
    warmed: dict[str, int]
    """Warms by prefix."""
    violations: int
    peak_rpm: int
    peak_tpm: int
    kept_after: list[float]
    lost_after: list[float]
    """With `kept_after`: the idle seconds after which a request found over half of its prefix, or did not."""


def figures_of(passages: Sequence[Passage], contract: Contract) -> Figures:
    real = [each for each in passages if not each.is_warm]
    warms = [each for each in passages if each.is_warm]
    by_subject = defaultdict(list)
    for passage in passages:
        by_subject[passage.subject].append(passage)
    useful = sum(map(_useful, by_subject.values()))
    cut_off = sum(not each.answered for each in warms)
    idle: dict[bool, list[float]] = {True: [], False: []}
    for prefix in contract.prefixes:
        for before, use in pairwise(by_subject[prefix.key]):
            if not use.is_warm:
                was_kept = 2 * (use.read_tokens or 0) > contract.scaled(prefix.tokens)
                idle[was_kept].append(round(use.at - before.at, 1))
    return Figures(
        len(real),
        sum(each.input_tokens for each in real),
        sum(each.read_tokens is None for each in real),
        sum(map(_computed, real)),
        sum(map(_computed, passages)),
        useful,
        len(warms) - useful - cut_off,
        cut_off,
        dict(Counter(ONE_OFF if each.subject.startswith(f"{ONE_OFF} ") else each.subject for each in warms)),
        *use_of(passages, contract.rpm, contract.tpm),
        sorted(idle[True]),
        sorted(idle[False]),
    )


def _computed(passage: Passage) -> int:
    return passage.input_tokens - (passage.read_tokens or 0)


def _useful(uses: Sequence[Passage]) -> int:
    """A warm was useful if the next request read tokens that it was the last to compute."""
    useful = read = 0
    for use in reversed(uses):
        if not use.is_warm:
            read = use.read_tokens or 0
        elif use.read_tokens is not None:
            useful += min(read, use.input_tokens) - use.read_tokens > _LEAST_RESCUE
            read = min(read, use.read_tokens)
    return useful
