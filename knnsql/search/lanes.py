"""The sizes that vectors give to arrays. Unlike `simd`, this needs no compiler."""

from typing import Any

import numpy as np

LANES = 32
ALL_LANES = (1 << LANES) - 1
# Queries that meet a tile together.
GROUP = 6


def aligned(count: int, dtype: Any) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    size = count * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    skip = -raw.__array_interface__["data"][0] % 64
    return raw[skip : skip + size].view(dtype)
