"""Tells copies of one record from rows that are equal by chance.

A new row may equal an example by chance, so such duplicates rightly judge each other. It has no copy among the
examples, so copies are held out together.
"""

import numpy as np

from knnsql.model.model import Model
from knnsql.neighbors.arrays import count_repeats, distinct_rows, stable_order

# Fewer repeated rows than this prove nothing, and change little.
_FEWEST = 7
# A value that one row in so many has, such as all zeros, is a common one and no copy.
_COMMON = 20


def copy_groups(model: Model) -> np.ndarray | None:
    """Each example's group of copies, numbered from 0. None if there are no copies."""
    return model.cached("copy groups", lambda: _copy_groups(model))


def originals(model: Model) -> np.ndarray:
    """One example of each group of copies, in the order of the groups."""
    groups = copy_groups(model)
    return np.arange(len(model.examples)) if groups is None else np.unique(groups, return_index=True)[1]


def _copy_groups(model: Model) -> np.ndarray | None:
    matrix, rows = model.examples.matrix, len(model.examples)
    if count_repeats(matrix) < min(_FEWEST, rows / 4):
        return None
    points, point_of = distinct_rows(matrix)
    labels, label = np.unique(model.outcomes, return_inverse=True)
    # A set is the rows with equal features and label.
    keys = point_of.astype(np.int64) * len(labels) + label
    _, firsts, set_of, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)

    at_point, most = np.bincount(point_of), max(rows / _COMMON, 5)
    is_rare = at_point[point_of] <= most
    # Where the label may follow from the features, only those can show copies. If they depend on each other, as
    # one-hot columns do, they too are often equal. Many rows at each of a few points are more likely that.
    labels_agree = _hardly_differ(model, point_of[is_rare], set_of[is_rare])
    if labels_agree and _features_repeat(model, points, point_of, is_rare, 2 if rows <= 10 * len(points) else 100):
        return _rare_sets(set_of, is_rare)

    labels_vary = not model.has_classes and len(sizes) - len(points) >= _FEWEST
    if labels_vary and _labels_repeat(point_of[firsts], model.outcomes[firsts], sizes):
        # A label that most rows at a point share may be a list price, from which a few rows depart.
        mostly_differ = 2 * _pairs(sizes) < _pairs(at_point)
        if mostly_differ or _features_repeat(model, points, point_of, is_rare, times=1.25):
            return _rare_sets(set_of, sizes[set_of] <= most)

    # The whole table was repeated: by chance, a set's size is a multiple of n once in n times.
    repeats = int(np.gcd.reduce(sizes))
    if repeats < len(sizes) and len(sizes) * np.log10(repeats) > 3:
        # A larger set also holds rows that are equal by chance, so it makes several groups.
        groups = np.empty(rows, np.int64)
        groups[stable_order(set_of)] = np.arange(rows) // repeats
        return groups
    return None


def _rare_sets(set_of: np.ndarray, is_rare: np.ndarray) -> np.ndarray:
    """The sets as groups, in which each row that is not rare stands alone."""
    return np.unique(np.where(is_rare, set_of, len(set_of) + np.arange(len(set_of))), return_inverse=True)[1]


def _hardly_differ(model: Model, point_of: np.ndarray, set_of: np.ndarray) -> bool:
    """Whether rows with equal features almost never differ in label, where other rows often would."""
    points = len(np.unique(point_of))
    would_differ = (len(point_of) - points) * (1 - _chance_of_same(model.outcomes))
    return 20 * (len(np.unique(set_of)) - points) + _FEWEST < would_differ


def _features_repeat(model: Model, points: np.ndarray, point_of: np.ndarray, is_rare: np.ndarray, times: float) -> bool:
    """Whether rare rows have equal features that many times as often as by chance. `points` are the distinct rows."""
    rows, at_point = int(is_rare.sum()), np.unique(point_of[is_rare], return_counts=True)[1]
    if rows == len(at_point):
        return False
    pairs = _pairs(at_point) / times
    by_chance = float(rows) ** 2
    for column, distinct, texts in zip(model.examples.matrix.T, points.T, model.encoding.categories(), strict=True):
        values = column[is_rare]
        by_chance *= _chance_of_same(values) if texts is not None else _chance_of_number(values, distinct)
        if by_chance + 3 * np.sqrt(by_chance) < pairs:
            return True
    return False


def _labels_repeat(point: np.ndarray, label: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether rows with equal features share a number label too often for chance.

    The arguments describe the sets, in order of point and label.
    """
    equal, at_one_point = _pairs(sizes), _pairs(np.bincount(point, sizes))
    if sizes.sum() - len(sizes) < _FEWEST:
        return False
    is_next = (np.diff(point) == 0) & _are_steps(np.diff(label), np.unique(label))
    anywhere = at_one_point * _chance_of_number(label, label)
    return bool(equal > 10 * max(2 * (sizes[1:] * sizes[:-1])[is_next].sum(), anywhere))


def _pairs(sizes: np.ndarray) -> float:
    """The ordered pairs within groups of these sizes."""
    return float(sizes @ (sizes - 1))


def _chance_of_same(values: np.ndarray) -> float:
    return float(np.square(np.unique(values, return_counts=True)[1] / len(values)).sum())


def _are_steps(gaps: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Which gaps are one step of the grid that these sorted, distinct values lie on, as 1 is for integers."""
    return gaps < 1.5 * np.fmin.reduce(np.diff(values), initial=np.inf)


def _chance_of_number(column: np.ndarray, distinct: np.ndarray) -> float:
    """That two rows have the same number by chance. `distinct` is the column among the distinct rows.

    Copies would make any number look likely to repeat. They add nothing to how often distinct rows share one, nor to
    how often two rows are one step apart, which is about how often they are equal.
    """
    values, counts = np.unique(column, return_counts=True)
    if len(values) <= _COMMON:
        return _chance_of_same(column)
    one_step = (counts[1:] * counts[:-1])[_are_steps(np.diff(values), values)].sum() / len(column) ** 2
    shared = _pairs(np.unique(distinct, return_counts=True)[1]) / (len(distinct) * (len(distinct) - 1))
    return float(max(one_step, shared))
