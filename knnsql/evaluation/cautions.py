"""A warning about examples whose duplicates make a validation's scores mislead."""

import numpy as np

from knnsql.evaluation.validation import Validation
from knnsql.notices import warn


def warn_of_copies(validation: Validation) -> None:
    """Warn when most examples have a duplicate with their label, in a way that mere repetition would hardly give."""
    model = validation.model
    points = model.index(validation.workers).points
    if validation.test or validation.method.group_by or points.counts is None or points.point_of is None:
        return
    point_of, rows, distinct = points.point_of, len(points.point_of), len(points.counts)
    _, label, label_sizes = np.unique(model.outcomes, return_inverse=True, return_counts=True)
    _, sizes = np.unique(point_of.astype(np.int64) * len(label_sizes) + label, return_counts=True)
    copied = int(sizes[sizes > 1].sum())
    # The whole table was repeated: by chance, each set of equal rows is a multiple of n in size once in n times.
    repeated = len(sizes) * np.log10(np.gcd.reduce(sizes)) > 3
    # Part of it was: duplicates come in small sets, and hardly ever differ in label where other rows often would.
    one_label = np.empty(distinct, label.dtype)
    one_label[point_of] = label
    by_chance = (rows - distinct) * (1 - np.square(label_sizes / rows).sum())
    too_alike = rows <= 10 * distinct and 20 * np.count_nonzero(label != one_label[point_of]) + 7 < by_chance
    if 2 * copied > rows and (repeated or too_alike):
        warn(
            f"{copied:,} of {rows:,} examples have an exact twin with the same label, and being judged by a copy "
            "flatters a small k. Remove the copies, or keep them together with group_by (--group-by COLUMN).",
            topic="copies",
        )
