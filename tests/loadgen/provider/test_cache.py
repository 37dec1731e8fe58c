from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.provider.cache import BlockCache, LruCache, MarkerCache

seeded = settings(derandomize=True, deadline=None, max_examples=150)
paths = st.text("ab", min_size=1, max_size=7)


def chain_of(path):
    return [int(path[: i + 1], 16) for i in range(len(path))]


def leading(chain, is_cached):
    return next((i for i, block in enumerate(chain) if not is_cached(block)), len(chain))


@seeded
@given(st.lists(st.tuples(paths, st.integers(0, 6), st.sampled_from([None, None, 25])), max_size=40))
def test_block_cache_agrees_with_one_expiry_per_block(requests):
    cache, expiry, now = BlockCache(10), {}, 0
    for path, gap, ttl in requests:
        now += gap
        chain = chain_of(path)
        expected = leading(chain, {block for block, at in expiry.items() if at > now}.__contains__)
        assert cache.peek(chain, now) == expected
        assert cache.use(chain, now, ttl) == expected
        expiry |= {block: max(expiry.get(block, 0), now + (ttl or 10)) for block in chain}


@seeded
@given(st.lists(paths, max_size=40), st.integers(0, 40))
def test_lru_cache_agrees_with_a_list_of_blocks(requests, capacity):
    cache, newest_first = LruCache(capacity), []
    for path in requests:
        chain = chain_of(path)
        expected = leading(chain, newest_first.__contains__)
        assert cache.peek(chain) == expected
        assert cache.use(chain, range(3, 3 * len(chain) + 1, 3)) == expected
        newest_first = (chain + [block for block in newest_first if block not in chain])[: capacity // 3]
        assert cache.tokens == 3 * len(newest_first)


def test_expired_entries_are_forgotten():
    blocks, marked = BlockCache(10), MarkerCache(10)
    for second in range(1000):
        blocks.use([second], second)
        marked.use([second], second, [1])
    assert (len(blocks), len(marked)) == (10, 10)


def test_a_marker_reads_only_an_earlier_marker_within_reach():
    cache, chain = MarkerCache(10), range(100)
    assert cache.use(chain, 0, [5]) == 0
    assert cache.use(chain, 1, [4]) == 0
    assert cache.use(chain, 2, [25]) == 0
    assert cache.use(chain, 9, [24]) == 5
    assert cache.use(chain, 18, [6]) == 5
    assert cache.use(chain, 28, [6]) == 0
