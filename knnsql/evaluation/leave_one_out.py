"""Voters for rows whose labels are held out: rows that are not examples, or examples without themselves."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knnsql.model.model import Model
from knnsql.model.predictors import Batch, Predictor
from knnsql.model.vote import Voters
from knnsql.neighbors.arrays import distinct_rows, starts_of
from knnsql.neighbors.entries import Groups
from knnsql.parallel import Workers


class HeldOut(NamedTuple):
    """Some held-out rows, each with at least one voter."""

    predictor: Predictor
    voters: Voters
    k: int  # the voters serve any k up to this one
    rows: np.ndarray
    times: np.ndarray  # how many rows each stands for, as a sample or as a duplicate


class Request(NamedTuple):
    """What is wanted of each block of held-out rows."""

    use: Callable[[HeldOut], object]
    k: int
    workers: Workers
    next_group: bool = False
    reach: int = 0


def predict_held_out(model: Model, batch: Batch, rows: np.ndarray, times: np.ndarray, request: Request) -> list:
    """The batch holds these rows. One that lacks a number or an eligible example is in no block."""
    predictor, batch = model.predictor(request.workers), batch._replace(reach=request.reach)

    def use(some: np.ndarray, voters: Voters) -> list:
        if model.definition.has_conditions and not (answered := voters.examples() > 0).all():
            kept = np.flatnonzero(voters.per_entry(answered))
            some, voters = some[answered], voters.take(kept, starts_of(np.diff(voters.offsets)[answered]))
        return [request.use(HeldOut(predictor, voters, request.k, rows[some], times[some]))] if len(some) else []

    return [*results for results in predictor.map(use, batch, request.workers, request.next_group)]


def representatives(model: Model, rows: np.ndarray, groups: Groups, workers: Workers) -> tuple[np.ndarray, np.ndarray]:
    """One of each set of examples that must fare alike when left out, and each row's index among those."""
    points = model.index(workers).points
    if points.counts is None or model.options.ties == "first":
        return rows, np.arange(len(rows))
    traits = (points.point_of, model.outcomes, groups.group_of, model.examples.weights)
    kinds, kind_of = distinct_rows(np.stack([trait[rows] for trait in traits if trait is not None], axis=1))
    chosen = np.empty(len(kinds), rows.dtype)
    chosen[kind_of] = rows
    return chosen, kind_of


def leave_one_out(model: Model, rows: np.ndarray, times: np.ndarray, groups: Groups, request: Request) -> list:
    """Predict examples from the other examples, or from those of other groups, under the whole table's scaling."""
    rows, kind_of = representatives(model, rows, groups, request.workers)
    times, matrix, ks = np.bincount(kind_of, times), model.examples.matrix, np.array([request.k])
    group = rows if groups.group_of is None else groups.group_of[rows]
    has_others = groups.sizes(group) < len(matrix)
    rows, times, group = rows[has_others], times[has_others], group[has_others]
    return predict_held_out(model, Batch(matrix.take(rows, axis=0), ks, group, groups), rows, times, request)
