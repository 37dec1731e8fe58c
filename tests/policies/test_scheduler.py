import math
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import policies
from policies.scheduler import FIRST_BATCH, LEAST_SHARE, choose


def plain_select(values, costs, requests, tokens):
    """The kernel's twin: sort everything, then take what fits."""
    per_token = 1 / tokens if 0 < tokens < math.inf else 0.0
    per_request = 1 / max(requests, 1) if requests < len(values) else LEAST_SHARE

    def rank(index):
        return values[index] / (max(per_request, costs[index] * per_token) if per_token else 1)

    chosen = []
    eligible = [index for index, value in enumerate(values) if value > 0 and 0 <= costs[index] < math.inf]
    for index in sorted(eligible, key=lambda index: (-rank(index), index)):
        if len(chosen) + 1 <= requests and costs[index] <= tokens:
            chosen.append(index)
            tokens -= costs[index]
    return chosen


ODD = st.sampled_from([math.nan, math.inf, -1.0, 0.0])
NUMBER = st.integers(1, 12).map(float) | st.floats(1e-3, 1e6) | ODD


@settings(derandomize=True, deadline=None, max_examples=600)
@given(st.lists(st.tuples(NUMBER, NUMBER), max_size=40), NUMBER, NUMBER)
def test_the_kernel_matches_its_twin(candidates, requests, tokens):
    values, costs = [value for value, _ in candidates], [cost for _, cost in candidates]
    assert choose(values, costs, requests, tokens) == plain_select(values, costs, requests, tokens)


@pytest.mark.parametrize(("requests", "tokens"), [(50, 1e4), (math.inf, 1e7), (20_000, math.inf), (900, 3e5)])
def test_it_matches_over_several_passes(requests, tokens):
    chance = random.Random(1)
    values = [float(chance.randrange(5000)) for _ in range(30 * FIRST_BATCH)]
    costs = [float(chance.randrange(1, 1000)) for _ in values]
    assert choose(values, costs, requests, tokens) == plain_select(values, costs, requests, tokens)


def test_the_scarcer_budget_decides():
    values, costs = [10, 6, 6], [100, 30, 30]
    assert choose(values, costs, requests=1, tokens=100) == [0]
    assert choose(values, costs, requests=3, tokens=100) == [1, 2]


def test_it_allocates_nothing_and_needs_no_writable_folder(tmp_path):
    package = tmp_path / "policies"
    package.mkdir()
    shutil.copy(Path(policies.__file__).with_name("scheduler.py"), package)
    (package / "__init__.py").touch()
    # A file in the way stops even root from making a cache folder.
    (package / "__pycache__").touch()
    script = """
import numpy as np
from numba.core.runtime import rtsys
from policies import scheduler
scheduler.compile_kernels()
assert scheduler.select.stats.cache_path is None
def allocations(count):
    values, order = np.arange(count) + 1.0, np.empty(count, np.int64)
    arrays = values, np.ones(count), count / 2, 1e9, order, np.empty(count)
    before = rtsys.get_allocation_stats().alloc
    assert scheduler.select(*arrays) == count // 2
    return rtsys.get_allocation_stats().alloc - before
# Numba wraps each of the four array arguments, and that is all.
assert allocations(2) == allocations(100_000) == 4
"""
    blocked = str(package / "__pycache__" / "home")
    env = os.environ | {"HOME": blocked, "XDG_CACHE_HOME": blocked, "NUMBA_NRT_STATS": "1"}
    env.pop("NUMBA_CACHE_DIR", None)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
