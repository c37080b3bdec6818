"""The decision map's data: what a model answers over a grid of two features, when it ignores all others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knnsql.evaluation import splits
from knnsql.model.explanation import ignoring, raw_type
from knnsql.model.model import Model
from knnsql.model.predictors import Batch
from knnsql.model.vote import Voters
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
    feature, column = model.definition.features[j], model.examples.matrix[:, model.encoding.slices[j].start]
    dots, shake = column[sampled], np.random.default_rng(j).uniform(-0.3, 0.3, len(sampled))
    if feature.kind == "category":
        sizes, keys = np.bincount(column.astype(np.intp)), list(model.encoding.vocabularies[j].codes)
        common = np.argsort(-sizes, kind="stable")[: min(MOST_CATEGORIES, np.count_nonzero(sizes))]
        codes = sorted(common.tolist(), key=lambda code: (len(key) if (key := keys[code] or "").isdigit() else 0, key))
        position = np.full(len(sizes), np.nan)
        position[codes] = np.arange(len(codes))
        dots = position[dots.astype(np.intp)] + shake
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
    is_date = raw_type(feature, model.rows.types[name]) in ("DATE", "TIMESTAMP")
    return Axis(name, (edges[1:] + edges[:-1]) / 2, edges, dots, None, is_date)


def regions(model: Model, ranked: Sequence[str], k: int, workers: Workers) -> Regions | None:
    """Over the first two ranked features that fit an axis. None if there are not two, or there are conditions."""
    single = {feature.name for feature in model.definition.features if not feature.length and not feature.has_terms}
    pair = [name for name in ranked if name in single][:2]
    if (
        len(pair) < 2
        or model.definition.has_conditions
        or (flat := ignoring(model, set(ranked) - set(pair), k, workers)) is None
    ):
        return None
    outcome = model.outcomes
    sampled, _ = splits.sample(outcome, MOST_DOTS)
    steps = max(12, min(STEPS, int((MOST_VOTERS / max(k, 8 * model.examples.matrix.shape[1])) ** 0.5)))
    x, y = (_axis(model, name, sampled, steps) for name in pair)
    grid = np.meshgrid(x.values, y.values)
    columns = [model.encoding.slices[model.definition.feature_names.index(name)].start for name in pair]
    rows, answers = np.zeros((grid[0].size, model.examples.matrix.shape[1])), np.full(grid[0].size, np.nan)
    rows[:, columns[0]], rows[:, columns[1]] = grid[0].ravel(), grid[1].ravel()
    predictor, ks = flat.predictor(workers), np.array([k])

    def answer(some: np.ndarray, voters: Voters) -> None:
        answers[some] = predictor.tally(voters, ks).prediction

    predictor.map(answer, Batch(rows, ks), workers)
    return Regions(x, y, answers.reshape(grid[0].shape), outcome[sampled])
