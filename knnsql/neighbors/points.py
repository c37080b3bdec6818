"""Examples with equal coordinates are searched as one point with a count."""

import numpy as np

from knnsql.neighbors.arrays import count_repeats, distinct_rows
from knnsql.neighbors.eligibility import Eligibility


def _has_duplicates(points: np.ndarray, keys: list[np.ndarray]) -> bool:
    """Whether merging would pay. Among 16 √n rows, 128 collisions mean that an example has one duplicate on average."""
    n, d = points.shape
    rows = np.sort(np.random.default_rng(0).integers(n, size=int(16 * n**0.5))) if n > 1024 else np.arange(n)
    rows = rows[np.diff(rows, prepend=-1) > 0]  # np.unique takes ten times as long
    # The first features settle most wide data.
    samples = (
        np.column_stack([points[rows, :width], *(key[rows] for key in keys)]) for width in sorted({min(16, d), d})
    )
    return all(count_repeats(sample) > (32 if n > 1024 else 0) for sample in samples)


class UniquePoints:
    """`point_of` is each example's point, or None when example i is point i. `counts` is None when all are 1."""

    def __init__(self, points: np.ndarray, eligibility: Eligibility | None = None) -> None:
        self.point_of: np.ndarray | None = None
        self.counts: np.ndarray | None = None
        self.size, merges = len(points), _has_duplicates(points, eligibility.keys() if eligibility else [])
        if eligibility is None:
            self.points, self.point_of = distinct_rows(points) if merges else (points, None)
        else:
            examples = order = eligibility.order
            self.point_of = np.empty(len(points), np.int32)
            self.point_of[order] = np.arange(len(points), dtype=np.int32)
            if merges:
                # Distinct rows come in order of first appearance, so they stay sorted by group and time.
                self.point_of[order] = point = distinct_rows(np.column_stack([points, *eligibility.keys()])[order])[1]
                examples = order[np.diff(np.maximum.accumulate(point), prepend=-1) > 0]
            self.points = points.take(examples, axis=0)
            eligibility.keep(examples)
        if merges:
            assert self.point_of is not None
            self.counts = np.bincount(self.point_of).astype(np.int32)
