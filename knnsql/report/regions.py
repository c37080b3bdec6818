"""The decision map's data: what a model answers over a grid of two features, when it ignores all others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knnsql.evaluation import splits
from knnsql.evaluation.leave_one_out import Block, strangers
from knnsql.model.explanation import ignoring, raw_type
from knnsql.model.model import Model
from knnsql.parallel import Workers

STEPS, MOST_CATEGORIES, MOST_DOTS, MOST_VOTERS = 120, 12, 500, 1 << 25


class Axis(NamedTuple):
    name: str
    values: np.ndarray  # of the grid, as the model's matrix holds them
    edges: np.ndarray  # of the grid's cells, as drawn
    dots: np.ndarray  # the sampled examples, as drawn; NaN for one that is off the map
    categories: list[str] | None
    is_date: bool


class Regions(NamedTuple):
    x: Axis
    y: Axis
    answers: np.ndarray  # by y and then x: a class code or a value, or NaN
    outcomes: np.ndarray  # of the dots


def _axis(model: Model, name: str, sampled: np.ndarray, steps: int) -> Axis:
    j = model.definition.feature_names.index(name)
    feature, column = model.definition.features[j], model.examples.matrix[:, model.encoding.places[j].start]
    dots, shake = column[sampled], np.random.default_rng(j).uniform(-0.3, 0.3, len(sampled))
    if feature.kind == "category":
        sizes, keys = np.bincount(column.astype(np.intp)), list(model.encoding.codes[j])
        common = np.argsort(-sizes, kind="stable")[: min(MOST_CATEGORIES, np.count_nonzero(sizes))]
        codes = sorted(common.tolist(), key=lambda code: (len(key) if (key := keys[code] or "").isdigit() else 0, key))
        place = np.full(len(sizes), np.nan)
        place[codes] = np.arange(len(codes))
        dots = place[dots.astype(np.intp)] + shake
        names = ["(missing)" if keys[code] is None else str(keys[code]) for code in codes]
        return Axis(name, np.array(codes, float), np.arange(len(codes) + 1) - 0.5, dots, names, False)
    present = column[np.isfinite(column)]
    low, high = np.quantile(present, [0.005, 0.995])  # so that one far value does not squash the map
    low, high = (low, high) if low < high else (present.min(), present.max())
    margin = (high - low) / 20 or abs(low) / 20 or 1
    if 1 < len(levels := np.unique(present)) <= MOST_CATEGORIES:  # dots would hide each other
        step = np.diff(levels).min()
        dots, margin = dots + step * shake, max(margin, step / 2)
    edges = np.linspace(low - margin, high + margin, steps + 1)
    is_date = raw_type(feature, model.types[name]) in ("DATE", "TIMESTAMP")
    return Axis(name, (edges[1:] + edges[:-1]) / 2, edges, dots, None, is_date)


def regions(model: Model, ranked: Sequence[str], k: int, workers: Workers) -> Regions | None:
    """Over the first two of the ranked features that are not lists, or None if there are not two."""
    single = {feature.name for feature in model.definition.features if not feature.length}
    pair = [name for name in ranked if name in single][:2]
    if len(pair) < 2 or (flat := ignoring(model, set(ranked) - set(pair), k, workers)) is None:
        return None
    outcome = splits.outcomes(model)
    sampled, _ = splits.sample(outcome, MOST_DOTS)
    steps = max(12, min(STEPS, int((MOST_VOTERS / k) ** 0.5)))
    x, y = (_axis(model, name, sampled, steps) for name in pair)
    grid = np.meshgrid(x.values, y.values)
    places = [model.encoding.places[model.definition.feature_names.index(name)].start for name in pair]
    answers, ks = np.full(grid[0].shape, np.nan), np.array([k])
    rows = np.zeros((len(x.values), model.examples.matrix.shape[1]))
    for line, across, down in zip(answers, *grid, strict=True):

        def answer(block: Block, line: np.ndarray = line) -> None:
            line[block.rows] = block.predictor.tally(model.options.task, block.voters, ks).prediction

        rows[:, places[0]], rows[:, places[1]] = across, down
        strangers(flat.predictor, rows, np.arange(len(rows)), np.ones(len(rows)), k, answer, workers)
    return Regions(x, y, answers, outcome[sampled])
