"""Tells copies of one record from rows that are equal by chance.

A new row may equal an example by chance, so such duplicates rightly judge each other. It has no copy among the
examples, so copies are held out together.
"""

import numpy as np

from knnsql.model.model import Model
from knnsql.neighbors.arrays import count_repeats, distinct_rows, stable_order


def copy_groups(model: Model) -> np.ndarray | None:
    """Each example's group of copies, numbered from 0. None unless most examples have a copy."""
    return model.cached("copy groups", lambda: _copy_groups(model))


def originals(model: Model) -> np.ndarray:
    """One example of each group of copies, in the order of the groups."""
    groups = copy_groups(model)
    return np.arange(len(model.examples)) if groups is None else np.unique(groups, return_index=True)[1]


def _copy_groups(model: Model) -> np.ndarray | None:
    matrix, rows = model.examples.matrix, len(model.examples)
    if 4 * count_repeats(matrix) < rows:
        return None
    points, point_of = distinct_rows(matrix)
    _, label, label_sizes = np.unique(model.outcomes, return_inverse=True, return_counts=True)
    # A set is the rows with equal features and label.
    keys = point_of.astype(np.int64) * len(label_sizes) + label
    _, set_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if 2 * sizes[sizes > 1].sum() <= rows:
        return None

    # Duplicates come in small sets, and hardly ever differ in label where other rows often would.
    would_differ = (rows - len(points)) * (1 - np.square(label_sizes / rows).sum())
    too_alike = rows <= 10 * len(points) and 20 * (len(sizes) - len(points)) + 7 < would_differ
    # A label may follow from the features, so it also takes more equal pairs than the features give by chance.
    if too_alike and sizes @ (sizes - 1) > 2 * rows**2 * _chance_of_equal(model, points):
        return set_of

    # The whole table was repeated: by chance, a set's size is a multiple of n once in n times.
    repeats = int(np.gcd.reduce(sizes))
    if repeats < len(sizes) and len(sizes) * np.log10(repeats) > 3:
        # A larger set also holds rows that are equal by chance, so it makes several groups.
        groups = np.empty(rows, np.int64)
        groups[stable_order(set_of)] = np.arange(rows) // repeats
        return groups
    return None


def _chance_of_equal(model: Model, points: np.ndarray) -> float:
    """That two rows have equal features, if those are independent. `points` are the distinct rows."""
    chance = 1.0
    for column, distinct, texts in zip(model.examples.matrix.T, points.T, model.encoding.categories(), strict=True):
        if texts is None:
            # Among distinct rows, or copies would make any number look likely to repeat.
            counts = np.unique(distinct, return_counts=True)[1]
            chance *= int(counts @ (counts - 1)) / (len(points) * (len(points) - 1))
        else:
            chance *= np.square(np.unique(column, return_counts=True)[1] / len(column)).sum()
    return chance
