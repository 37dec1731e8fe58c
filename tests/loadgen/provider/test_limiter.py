import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.provider.limiter import make_limiter


@pytest.mark.parametrize("shape", ["window", "bucket"])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 100)), max_size=30))
def test_waiting_as_told_keeps_to_the_limit(shape, requests):
    limiter, now, sent = make_limiter(shape, 100), 0.0, []
    for gap, amount in requests:
        now += gap
        now += limiter.wait(amount, now) + 1e-6
        assert limiter.wait(amount, now) == 0
        limiter.charge(amount, now)
        sent.append((now, amount))
    for start, _ in sent:
        in_a_minute = sum(amount for at, amount in sent if start <= at < start + 60)
        assert in_a_minute <= (100 if shape == "window" else 200)


@pytest.mark.parametrize(("shape", "wait"), [("window", 5.0), ("bucket", 2.0)])
def test_wait_and_correction(shape, wait):
    limiter = make_limiter(shape, 100, period=6)
    charge = limiter.charge(100, 0)
    assert limiter.wait(50, 1) == pytest.approx(wait)
    assert limiter.wait(101, 1) == math.inf
    limiter.correct(charge, 40, 1)
    assert limiter.wait(50, 1) == 0
