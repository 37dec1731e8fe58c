"""A benchmark's verdicts mean something only if they can go against warmgate."""

import pytest

from bench.overhead import stub
from bench.overhead.cases import CASES, WrongReply
from bench.quota.limiters import BUCKET, WINDOW
from bench.quota.saturation import Saturation
from bench.quota.traffic import TPM, Call
from loadgen.provider.caching import Usage
from loadgen.provider.server import Received

TAG = b"@@whole-1@@"
TEXT = TAG + stub.WORD * stub.CHUNKS
USAGE, DONE = b'"prompt_tokens":490', b"data: [DONE]\n\n"


@pytest.mark.parametrize(
    ("case", "right", "wrong"),
    [
        ("small", TEXT + USAGE, TEXT + b'"prompt_tokens":49'),
        ("small", TEXT + USAGE, TEXT.replace(TAG, b"@@whole-2@@") + USAGE),
        ("stream", TEXT + DONE, TEXT),
        ("stream", TEXT + DONE, TEXT.removesuffix(stub.WORD) + DONE),
    ],
)
def test_a_cut_prompt_or_a_wrong_reply_is_caught(case, right, wrong):
    CASES[case].check(right, TAG)
    with pytest.raises(WrongReply):
        CASES[case].check(wrong, TAG)


@pytest.mark.parametrize(
    ("limiter", "cycle", "refused", "expected"),
    [
        (WINDOW, 60, 0, ["100.0%", "100.0%", "met"]),
        (WINDOW, 60, 1, ["100.0%", "100.0%", "missed"]),
        (WINDOW, 70, 0, ["100.0%", "83.3%", "missed"]),
        (BUCKET, 60, 0, ["83.3%", "100.0%", "missed"]),
    ],
)
def test_quota_use_is_a_share_of_all_that_the_limiter_allows(limiter, cycle, refused, expected):
    provider = limiter.provider()
    provider.counters.rate_limited = refused
    for at in range(0, 300, cycle):
        usage = Usage(input_tokens=TPM)
        provider.log.append(Received(path="", at=at + 0.05, usage=usage, headers={}, body=b""))
    arm = Saturation("warmgate", limiter, provider, [Call(0, "flood", TPM, status=200)])
    assert arm.row(began=0, seconds=300)[-3:] == expected
