"""The data of the learned curves: each main feature's effect over its values, in raw units."""

from typing import NamedTuple

import numpy as np

from knnsql.learned.effects import Effects
from knnsql.model.explanation import raw_type
from knnsql.model.model import Model
from knnsql.neighbors.columns import DAY

MOST_CATEGORIES = 8
# Values this rare or this far out are not drawn, so that one of them does not squash every curve.
TAIL = 0.005


class Panel(NamedTuple):
    name: str
    weight: float
    values: np.ndarray  # as drawn; a category's are its places in `categories`
    effects: np.ndarray  # (subjects, values)
    categories: list[str] | None = None
    others: int = 0  # categories that are not shown
    is_date: bool = False
    gap: np.ndarray | None = None  # the effects of a missing number, if it has its own


def _of_category(model: Model, effects: Effects, name: str, j: int) -> Panel:
    """The commonest values, in order of their effect."""
    texts = model.encoding.categories()[j] or []
    sizes = np.bincount(model.examples.matrix[:, j].astype(np.intp))
    common = np.count_nonzero(sizes >= min(TAIL * sizes.sum(), sizes.max() / 2))
    codes = np.argsort(-sizes, kind="stable")[: min(MOST_CATEGORIES, common)]
    codes = codes[np.argsort(-effects.at(j, codes)[0], kind="stable")]
    names = ["(missing)" if texts[code] is None else str(texts[code]) for code in codes]
    others = int(np.count_nonzero(sizes)) - len(codes)
    return Panel(name, effects.weights[name], np.arange(len(codes)), effects.at(j, codes), names, others)


def panels(model: Model, effects: Effects) -> list[Panel]:
    """A list has a curve for each element, so it gets no panel."""
    found = []
    features = dict(zip(model.definition.feature_names, model.definition.features, strict=True))
    for name in effects.main:
        feature, j = features[name], effects.columns(name).start
        if feature.length:
            continue
        if feature.kind == "category":
            found.append(_of_category(model, effects, name, j))
            continue
        knots, column = effects.curve(j).knots, model.examples.matrix[:, j]
        present = column[np.isfinite(column)]
        low, high = np.quantile(present if len(present) else knots, [TAIL, 1 - TAIL], method="nearest")
        values = np.unique(knots.clip(low, high)) if low < high else knots
        gap = effects.at(j, np.array([np.nan]))[:, 0] if feature.missing == "flag" else None
        is_date = raw_type(feature, model.rows.types[name]) in ("DATE", "TIMESTAMP")
        drawn = values / DAY if feature.kind == "date" and not is_date else values
        found.append(Panel(name, effects.weights[name], drawn, effects.at(j, values), is_date=is_date, gap=gap))
    return found
