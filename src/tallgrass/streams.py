"""Random streams that depend on a seed and a name, never on the order of work."""

import zlib

import numpy as np
from numpy.typing import NDArray


def stream(seed: int, *key: int | str) -> np.random.Generator:
    """An independent generator for each key, such as `stream(seed, "draws", block, segment)`."""
    words = [
        int(part) if isinstance(part, int | np.integer) and part >= 0 else zlib.crc32(str(part).encode())
        for part in key
    ]
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=words)))


def mix_bits(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64, which spreads any numbers evenly over 64 bits."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


def split_mix(counters: NDArray[np.uint64], key: int) -> NDArray[np.uint64]:
    """SplitMix64, whose n-th number costs no more than its first."""
    return mix_bits(counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key))
