"""Why a row got its answer: the tally, and the nearest voters with their raw values and each feature's part."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.errors import Error
from knnsql.model import results
from knnsql.model.ballots import Voters
from knnsql.model.definition import Feature
from knnsql.model.model import Model
from knnsql.model.results import REAL, TEXT
from knnsql.neighbors.arrays import flags, from_numpy, from_texts, lists, struct, view
from knnsql.neighbors.columns import DAY
from knnsql.neighbors.encoding import CHUNK_VALUES
from knnsql.parallel import Interrupted, Workers
from knnsql.search.space import FAR, inverse_lengths

MOST_VOTERS = 100

_VOTER = pa.struct({"example": pa.int32(), "rank": pa.int64(), "distance": REAL, "vote": REAL})
_VOTED = pa.struct({"prediction": TEXT, "votes": pa.map_(TEXT, REAL), "count": pa.int64(), "voters": pa.list_(_VOTER)})


def ignoring(model: Model, names: Collection[str], least: int, workers: Workers) -> Model | None:
    """The model with some features switched off. None if cosine then has fewer than `least` vectors that are not 0."""
    significance = {**(model.options.significance or {}), **dict.fromkeys(names, 0.0)}
    try:
        other = model.with_options(replace(model.options, significance=significance), workers)
    except Interrupted:
        raise
    except Error:
        return None
    if other.examples is not model.examples and model.options.task == "classify":
        # Leaving out zero vectors may lose a class, and so change the codes.
        least = least if other.examples.classes == model.examples.classes else len(other.examples) + 1
    return other if len(other.examples) >= min(least, len(model.examples)) else None


class Move(NamedTuple):
    """A row's answer when one feature is ignored and, for classes, the probability then of the answer that it had."""

    feature: str
    prediction: Any
    probability: float | None


def without(model: Model, name: str, row: np.ndarray, k: int, answer: str, workers: Workers) -> Move:
    other, ks = ignoring(model, [name], k, workers), np.array([k])
    if other is None:
        return Move(name, None, None)
    if model.options.task == "regress":
        return Move(name, results.regress(other, row, ks, workers)[0].as_py(), None)
    prediction, shares = (ask(other, row, ks, workers)[0].as_py() for ask in (results.classify, results.proba))
    return Move(name, prediction, None if shares is None else dict(shares).get(answer, 0.0))


def _voted(model: Model, voters: Voters, ks: np.ndarray) -> pa.Array:
    predictor, examples, task = model.predictor, model.examples, model.options.task
    voters = voters._replace(outcome=(examples.codes if task == "classify" else examples.values).take(voters.entry))
    tally, queries = predictor.tally(task, voters, ks), len(voters.offsets) - 1
    query = np.repeat(np.arange(queries), np.diff(voters.offsets))
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        unit = np.where(tally.nearest > 0, tally.nearest, 1.0)[query] ** predictor.rules.power
        votes = np.where(tally.votes > 0, tally.votes / unit, 0.0)
    leads = (np.diff(voters.distance, prepend=-1.0) != 0) | (np.diff(query, prepend=-1) != 0)
    place = np.arange(len(query)) - voters.offsets[query]
    rank = np.maximum.accumulate(np.arange(len(query)) * leads) - voters.offsets[query] + 1
    shown = np.flatnonzero((tally.votes > 0) & (place < MOST_VOTERS))
    columns = (from_numpy(column[shown]) for column in (voters.entry, rank, voters.distance, votes))
    listed = lists(np.searchsorted(shown, voters.offsets), pa.StructArray.from_arrays(list(columns), _VOTER.names))
    prediction, totals = from_numpy(tally.prediction), pa.nulls(queries, _VOTED.field("votes").type)
    if task == "classify":
        _, first, pair_of = np.unique(query * len(examples.classes) + voters.outcome, True, True)
        by_class = np.zeros(len(query))
        by_class[first] = np.bincount(pair_of, votes)
        prediction = examples.class_texts.take(prediction)
        totals = results.probability_map(model, voters, tally._replace(parts=by_class))
    count = from_numpy(np.bincount(query[tally.votes > 0], minlength=queries))
    return struct(prediction=prediction.cast(TEXT), votes=totals, count=count, voters=listed)


def _parts(model: Model, queries: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """Each feature's share of the sum inside each distance, or of the largest term under chebyshev.

    The result has a row for each feature.
    """
    geometry = model.predictor.geometry
    x, a = (geometry.imputed(matrix).astype(np.float64, copy=False) for matrix in (queries, examples))
    with np.errstate(over="ignore"):
        if geometry.cosine:
            x, a = (np.clip((matrix - geometry.origin) * geometry.weights, -FAR, FAR) for matrix in (x, a))
            x, a = x * inverse_lengths(x)[:, None], a * inverse_lengths(a)[:, None]
        gaps = np.abs((x - a).T, order="C")  # NumPy works along long rows far faster than along short ones
        if not geometry.cosine:
            gaps[geometry.categories] = gaps[geometry.categories] > 0
            gaps = np.minimum(gaps * geometry.weights[:, None], FAR)
    widest = gaps.max(axis=0)
    terms = (gaps / np.where(widest > 0, widest, 1)) ** geometry.power
    if len(terms) > len(places := model.encoding.places):
        terms = np.array([terms[place].sum(axis=0) for place in places])
    return terms / np.maximum(terms.sum(axis=0), 1)


def raw_type(feature: Feature, sql_type: str) -> str:
    """The SQL type of a feature's raw values. A time of day or an interval is a number of days."""
    kind = "VARCHAR" if feature.kind == "category" else "DOUBLE"
    if feature.kind == "date" and sql_type.startswith(("DATE", "TIMESTAMP")):
        kind = "DATE" if sql_type.startswith("DATE") else "TIMESTAMP"
    return kind + "[]" * bool(feature.length)


def _categories(codes: Iterable[str | None], values: np.ndarray) -> pa.Array:
    """Codes as their text. A missing category is NULL, and so is an unseen one."""
    known, coded = [*codes, None], from_numpy(values.astype(np.int32)).dictionary_encode()
    texts = [known[code] for code in view(coded.dictionary).tolist()]
    places, present = view(coded.indices), np.array([text is not None for text in texts], bool)
    return from_texts([text or "" for text in texts]).take(from_numpy(places, present[places]))


def raw_values(model: Model, matrix: np.ndarray) -> pa.Array:
    """Rows of a matrix as a struct of their features' values, each of its `raw_type`."""
    columns, encoding = [], model.encoding
    for feature, place, codes in zip(encoding.features, encoding.places, encoding.codes, strict=True):
        kind, values = raw_type(feature, model.types[feature.name]).rstrip("[]"), matrix[:, place].ravel()
        present = np.isfinite(values)
        values = np.where(present, values, 0).astype(np.float64, copy=False)
        if kind == "VARCHAR":
            column = _categories(codes, values)
        elif kind == "DATE":
            column = from_numpy((values // DAY).astype(np.int32), present).view(pa.date32())
        elif kind == "TIMESTAMP":
            column = from_numpy(values.astype(np.int64), present).view(pa.timestamp("us"))
        else:
            column = from_numpy(values / DAY if feature.kind == "date" else values, present)
        columns.append(lists(np.arange(len(matrix) + 1) * feature.length, column) if feature.length else column)
    return pa.StructArray.from_arrays(columns, model.definition.feature_names)


def explain(model: Model, matrix: np.ndarray, ks: np.ndarray, workers: Workers) -> pa.Array:
    """A struct of `prediction`, `votes`, `voter_count` and `voters`. A voter's `features` and `parts` are structs."""
    voted = model.predictor.answer(matrix, ks, "tied", lambda *block: _voted(model, *block), _VOTED, workers)
    prediction, votes, count, listed = voted.flatten()
    answered = flags(voted.is_valid())
    if model.options.task == "regress" and model.predictor.places.point_of is not None:
        prediction = results.regress(model, matrix, ks, workers).cast(TEXT)  # pooled twins round differently
    sizes = np.where(answered, view(listed.value_lengths()), 0)
    example, rank, distance, vote = listed.flatten().flatten()
    rows, query, names = view(example), np.repeat(np.arange(len(matrix)), sizes), model.definition.feature_names

    raw, parts = model.examples.matrix.take(rows, axis=0), pa.nulls(len(rows), pa.map_(TEXT, REAL))
    if len(rows) and not model.metric:
        step = max(1, CHUNK_VALUES // matrix.shape[1])
        shares = workers.map(
            lambda at: _parts(model, matrix.take(query[at : at + step], axis=0), raw[at : at + step]),
            range(0, len(rows), step),
        )
        parts = pa.StructArray.from_arrays([from_numpy(part) for part in np.hstack(shares)], names)
    voters = struct(
        rank=rank,
        id=model.ids_of(rows).cast(TEXT),
        label=model.label_texts(rows),
        distance=distance,
        vote=vote,
        features=raw_values(model, raw),
        parts=parts,
    )
    columns = [prediction, votes, count, lists(np.concatenate([[0], np.cumsum(sizes)]), voters)]
    return pa.StructArray.from_arrays(
        columns, ["prediction", "votes", "voter_count", "voters"], mask=from_numpy(~answered)
    )
