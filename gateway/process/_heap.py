"""When a serving process collects its garbage, and when it gives memory back."""

import ctypes
import gc

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_REUSED_BYTES = 8 << 20
"""Larger bodies do get fresh pages. Reusing theirs raises the peak of a flood by tens of MiB."""
_MOST_SPARE_BYTES = 64 << 20


def take_charge() -> None:
    """Call it before any thread starts."""
    # A full collection would walk every tracked prefix while requests wait.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 1_000)
    if _IS_GLIBC:
        # Left to itself it gives a long body fresh pages, and faulting them in costs as much as parsing it.
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _MOST_SPARE_BYTES)
        _LIBC.mallopt(_M_ARENA_MAX, 1)  # `tidy` cannot shrink the heap of another thread.


def tidy(*, fully: bool) -> None:
    """Steady traffic frees as much as it allocates, and so never sets off the collector."""
    gc.collect(2 if fully else 1)
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)  # Or it keeps what a rush of large bodies once took.
