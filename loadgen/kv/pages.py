"""Who holds which page. No tensors here: a page is a number."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


class PoolFull(Exception):
    """The pages asked for are not there. None was taken."""


def block_keys(tokens: Sequence[int], block_size: int) -> list[bytes]:
    """One key for each whole block, which stands for every token up to that block's end."""
    chain, keys = xxhash.xxh3_128(), []
    for end in range(block_size, len(tokens) + 1, block_size):
        chain.update(np.array(tokens[end - block_size : end], dtype=np.int64).tobytes())
        keys.append(chain.digest())
    return keys


class PagePool:
    """A fixed number of pages, each free, held by sequences, or kept only as a cached prefix."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = np.zeros(size, dtype=np.int64)
        self.cached = np.zeros(size, dtype=np.bool_)
        self.in_use = 0
        self.peak = 0
        self.acquisitions = 0
        self._free = list(range(size))
        self._prefixes: OrderedDict[bytes, Ints] = OrderedDict()

    @property
    def available(self) -> int:
        """Free pages, and cached ones that would be given up on demand."""
        return self.size - self.in_use

    def take(self, count: int) -> Ints:
        pages = self._pop_free(count)
        self.hold(pages)
        return pages

    def hold(self, pages: Ints) -> None:
        self.in_use += int((self.holders[pages] == 0).sum())
        self.holders[pages] += 1
        self.peak = max(self.peak, self.in_use)

    def release(self, pages: Ints) -> None:
        self.holders[pages] -= 1
        idle = pages[self.holders[pages] == 0]
        self.in_use -= len(idle)
        self._free += idle[~self.cached[idle]].tolist()

    def is_shared(self, pages: Ints) -> Mask:
        return (self.holders[pages] > 1) | self.cached[pages]

    def make_private(self, pages: Ints) -> Ints:
        """Swap each shared page for one that may be written. The caller copies the contents."""
        if self.is_shared(pages).sum() > self.available:
            # A page shared only with the prefix cache needs no copy once the cache lets go of it.
            for key in list(self._prefixes):
                self._forget(key)
        shared, private = self.is_shared(pages), pages.copy()
        private[shared] = self._pop_free(int(shared.sum()))
        self.release(pages[shared])
        self.hold(private[shared])
        return private

    def find_prefix(self, keys: list[bytes]) -> list[Ints]:
        found = []
        for key in keys:
            if key not in self._prefixes:
                break
            found.append(self._prefixes[key])
        return found

    def cache_prefix(self, keys: list[bytes], blocks: list[Ints]) -> None:
        # Last block first, so that a prefix is given up from its end.
        for key, pages in reversed(list(zip(keys, blocks, strict=True))):
            if key not in self._prefixes:
                self._prefixes[key] = pages
                self.cached[pages] = True
            self._prefixes.move_to_end(key)

    def _pop_free(self, count: int) -> Ints:
        if count > self.available:
            raise PoolFull
        if count > len(self._free):
            self._reclaim(count)
        self.acquisitions += count
        return np.array([self._free.pop() for _ in range(count)], dtype=np.int64)

    def _reclaim(self, count: int) -> None:
        for key, pages in list(self._prefixes.items()):
            if not self.holders[pages].all():
                self._forget(key)
            if len(self._free) >= count:
                return

    def _forget(self, key: bytes) -> None:
        pages = self._prefixes.pop(key)
        self.cached[pages] = False
        self._free += pages[self.holders[pages] == 0].tolist()
