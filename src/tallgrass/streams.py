"""Random streams that depend on a seed and a name, never on the order of work."""

import zlib

import numpy as np


def stream(seed: int, *key: int | str) -> np.random.Generator:
    """An independent generator for each key, such as `stream(seed, "draws", block, segment)`."""
    words = [
        int(part) if isinstance(part, int | np.integer) and part >= 0 else zlib.crc32(str(part).encode())
        for part in key
    ]
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=words)))
