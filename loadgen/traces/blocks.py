"""Turns a trace's block ids into a chain of running hashes, and counts the tokens along it."""

import struct
from array import array
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

OPENING_BLOCKS = 2
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def _salt(*names: object) -> int:
    return xxh3_64_intdigest(ascii(names).encode())


@cache
def _weights(bits: int) -> NDArray[np.uint64]:
    """An odd multiplier for each of 2**bits positions."""
    weights = np.arange(1, (1 << bits) + 1, dtype=np.uint64)
    for _ in range(2):
        weights *= _ODD
        weights ^= weights >> _HALF
    return weights | np.uint64(1)


def link(ids: Sequence[int], *namespace: object) -> "array[int]":
    """Links are equal only if the namespace and all ids so far are, even if each id hashes one block."""
    if not ids:
        return array("q")
    try:
        packed = struct.pack(f"{len(ids)}q", *ids)
    except struct.error:
        return link([n if -(1 << 63) <= n < 1 << 63 else _salt(n) >> 1 for n in ids], *namespace)
    mixed = np.frombuffer(packed, np.uint64) * _ODD
    mixed ^= mixed >> _HALF
    mixed += np.uint64(_salt(*namespace))
    mixed *= _ODD
    mixed ^= mixed >> _HALF
    mixed *= _weights(len(ids).bit_length())[: len(ids)]
    chain = array("q", [0]) * len(ids)
    np.right_shift(mixed.cumsum(), np.uint64(1), out=np.frombuffer(chain, np.uint64))
    return chain


def unshared(number: int) -> "array[int]":
    return array("q", [_salt("unshared", number) >> 1])


def block_tokens(input_tokens: int, blocks: int, block_size: int) -> Sequence[int]:
    """A partial last block may have an id or not."""
    whole, rest = divmod(input_tokens, block_size)
    ends = range(block_size, whole * block_size + 1, block_size)
    if blocks == whole:
        return ends
    if rest and blocks == whole + 1:
        return array("q", [*ends, input_tokens])
    raise ValueError(
        f"{input_tokens:,} input tokens do not make {blocks:,} blocks of {block_size}; "
        "if the trace has another block size, give --block-size"
    )
