"""Warnings about data that makes a trial's figures mislead."""

import logging
from collections.abc import Sequence

import numpy as np

from knnsql.errors import listed, unknown
from knnsql.evaluation.splits import outcomes
from knnsql.model.model import Model
from knnsql.neighbors.encoding import UNSEEN

# Of more unseen classes than this, or features with unseen categories, the rest are only named.
MOST_DETAILED = 3

log = logging.getLogger("knnsql")


def unseen_classes(known: Sequence[str], unseen: Sequence[str], outcome: np.ndarray) -> None:
    """`outcome` has each test row's place among the known classes and then the unseen ones."""
    sizes = np.bincount(outcome[outcome >= len(known)] - len(known))
    order = np.argsort(-sizes, kind="stable")
    for code in order[:MOST_DETAILED]:
        log.warning(
            "A class that no example has counts as wrong in %s of %s test rows. %s",
            f"{sizes[code]:,}",
            f"{len(outcome):,}",
            unknown("class", unseen[code], known, "the examples"),
        )
    if len(rest := order[MOST_DETAILED:]):
        names = listed(unseen[code] for code in rest)
        log.warning("The same goes for %s, in %s of the test rows.", names, f"{sizes[rest].sum():,}")


def unseen_categories(model: Model, matrix: np.ndarray) -> None:
    """`matrix` holds the test rows. The features with the most such rows come first."""
    encoding = model.encoding
    found = [
        (rows, feature.name, codes)
        for feature, place, codes in zip(encoding.features, encoding.places, encoding.codes, strict=True)
        if feature.kind == "category" and (rows := int((matrix[:, place] == UNSEEN).any(axis=1).sum()))
    ]
    found.sort(key=lambda one: -one[0])
    for rows, name, codes in found[:MOST_DETAILED]:
        log.warning(
            "%r has a category that no example has in %s of %s test rows. "
            "Check its spelling, and how a missing value is written: the examples have %s.",
            name,
            f"{rows:,}",
            f"{len(matrix):,}",
            listed(("NULL" if code is None else code for code in codes), 5),
        )
    if rest := found[MOST_DETAILED:]:
        log.warning("The same goes for %s.", listed(name for _, name, _ in rest))


def copies(model: Model) -> None:
    """Warn when most examples have a twin with their label, in a way that mere repetition would hardly give."""
    point_of = model.predictor.places.point_of
    if point_of is None:
        return
    _, label, label_sizes = np.unique(outcomes(model), return_inverse=True, return_counts=True)
    _, sizes = np.unique(point_of.astype(np.int64) * len(label_sizes) + label, return_counts=True)
    rows, points, twinned = len(label), int(point_of.max()) + 1, int(sizes[sizes > 1].sum())
    # The whole table was repeated: by chance, each set of equal rows is a multiple of n in size once in n times.
    repeated = len(sizes) * np.log10(np.gcd.reduce(sizes)) > 3
    # Part of it was: twins come in small sets, and hardly ever differ in label where strangers often would.
    one_label = np.empty(points, label.dtype)
    one_label[point_of] = label
    by_chance = (rows - points) * (1 - np.square(label_sizes / rows).sum())
    too_alike = rows <= 10 * points and 20 * np.count_nonzero(label != one_label[point_of]) + 7 < by_chance
    if 2 * twinned > rows and (repeated or too_alike):
        log.warning(
            "%s of %s examples have an exact twin with the same label, and being judged by a copy flatters a small k. "
            "Remove the copies, or keep them together with group_by (--group-by COLUMN).",
            f"{twinned:,}",
            f"{rows:,}",
        )
