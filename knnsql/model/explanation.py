"""Why a row got its answer: the tally, and the nearest voters with their raw values and each feature's part."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.errors import Error
from knnsql.model import results, vote
from knnsql.model.model import Model
from knnsql.model.predictors import Batch
from knnsql.model.results import REAL, TEXT
from knnsql.model.vote import Tally, Voters
from knnsql.neighbors.arrays import flags, from_numpy, from_texts, lists, starts_of, struct, view
from knnsql.neighbors.columns import DAY
from knnsql.neighbors.encoding import CHUNK_VALUES
from knnsql.neighbors.features import Feature
from knnsql.neighbors.index import Block
from knnsql.parallel import Workers
from knnsql.search.neighbors import TIE

MOST_VOTERS = 100

_VOTER = pa.struct({"example": pa.int32(), "rank": pa.int64(), "distance": REAL, "vote": REAL})
_VOTED = pa.struct({"prediction": TEXT, "votes": pa.map_(TEXT, REAL), "count": pa.int64(), "voters": pa.list_(_VOTER)})


def ignoring(model: Model, names: Collection[str], least: int, workers: Workers) -> Model | None:
    """The model with some features switched off. None if cosine then has fewer than `least` vectors that are not 0."""
    significance = {**(model.options.significance or {}), **dict.fromkeys(names, 0.0)}
    try:
        other = model.with_options(workers, significance=significance)
    except Error:
        return None
    if model.has_classes and other.examples is not model.examples and other.labels.classes != model.labels.classes:
        return None  # leaving out zero vectors has lost a class, and so changed the codes
    return other if len(other.examples) >= min(least, len(model.examples)) else None


class Move(NamedTuple):
    """A row's answer when one feature is ignored and, for classes, the probability then of the class in question."""

    feature: str
    prediction: Any
    probability: float | None


class Cutoff(NamedTuple):
    """A decision that flags a row when one class has at least this probability."""

    positive: str
    threshold: float
    otherwise: str

    @classmethod
    def of(cls, model: Model, positive: object, threshold: float) -> Cutoff:
        if not model.has_classes:
            raise Error(
                f"--threshold is for classes, but model {model.definition.name!r} does regression. Leave it out."
            )
        others = model.labels.texts.to_pylist()
        label = others.pop(model.labels.code_of(positive))
        return cls(label, threshold, others[0] if len(others) == 1 else f"not {label}")

    def flags(self, probability: float | None) -> bool | None:
        return None if probability is None else probability >= self.threshold - TIE

    def answer(self, probability: float | None) -> str | None:
        return None if probability is None else self.positive if self.flags(probability) else self.otherwise


class Account(NamedTuple):
    """All that can be said of one row's answer."""

    found: dict[str, Any]  # as `explain` gives it
    cutoff: Cutoff | None  # the one that was asked for, or else the model's own
    watched: str  # the cutoff's class, or else the answer
    probability: float | None  # of that class
    without: list[Move]

    @classmethod
    def of(
        cls,
        model: Model,
        row: Batch,
        positive: object,
        threshold: float | None,
        workers: Workers,
        advance: Callable[[], None],
    ) -> Account:
        if threshold is None:
            positive, threshold = model.options.positive, model.options.threshold
        cutoff = None if threshold is None else Cutoff.of(model, positive, threshold)
        if (found := explain(model, row, workers)[0].as_py()) is None:
            cause = "a missing number" + ", or is a zero vector" * (model.options.metric == "cosine")
            cause += ", or no eligible example" * model.definition.has_conditions
            raise Error(f"This row has {cause}, so it gets no answer. Give every number, or fit with --missing impute.")
        watched, moves = cutoff.positive if cutoff else found["prediction"], []

        def answered_by(other: Model | None) -> tuple[Any, float | None]:
            if other is None or not model.has_classes:
                return other and results.regress(other, row, workers)[0].as_py(), None
            prediction, shares = (ask(other, row, workers)[0].as_py() for ask in (results.classify, results.proba))
            return prediction, None if shares is None else dict(shares).get(watched, 0.0)

        for name in model.definition.feature_names:
            moves.append(Move(name, *answered_by(ignoring(model, [name], int(row.ks[0]), workers))))
            advance()
        return cls(found, cutoff, watched, answered_by(model)[1], moves)


def _voted(model: Model, examples: np.ndarray, voters: Voters, tally: Tally, rules: vote.Rules) -> pa.Array:
    queries = len(voters.offsets) - 1
    query, power = (
        voters.per_entry(np.arange(queries)),
        {vote.DISTANCE: 1, vote.INVERSE_SQUARE: 2}.get(rules.weights, 0),
    )
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        unit = np.where(tally.nearest > 0, tally.nearest, 1.0)[query] ** power
        votes = np.where(tally.votes > 0, tally.votes / unit, 0.0)
    leads = (np.diff(voters.distance, prepend=-1.0) != 0) | (np.diff(query, prepend=-1) != 0)
    position = np.arange(len(query)) - voters.offsets[query]
    rank = np.maximum.accumulate(np.arange(len(query)) * leads) - voters.offsets[query] + 1
    shown = np.flatnonzero((tally.votes > 0) & (position < MOST_VOTERS))
    columns = [from_numpy(column[shown]) for column in (examples, rank, voters.distance, votes)]
    listed = lists(np.searchsorted(shown, voters.offsets), pa.StructArray.from_arrays(columns, _VOTER.names))
    prediction, totals = vote.voted(tally, tally.prediction), pa.nulls(queries, _VOTED.field("votes").type)
    if model.has_classes:
        _, first, pair_of = np.unique(query * len(model.labels.classes) + voters.outcome, True, True)
        by_class = np.zeros(len(query))
        by_class[first] = np.bincount(pair_of, votes)
        prediction = model.labels.texts.take(prediction)
        totals = results.probability_map(model.labels, voters, tally._replace(parts=by_class))
    columns = [prediction.cast(TEXT), totals, from_numpy(tally.voter_count), listed]
    return pa.StructArray.from_arrays(columns, _VOTED.names, mask=from_numpy(tally.voter_count == 0))


def raw_type(feature: Feature, sql_type: str) -> str:
    """The SQL type of a feature's raw values. A time of day or an interval is a number of days."""
    if feature.kind in ("set", "sparse"):
        return sql_type
    kind = "VARCHAR" if feature.is_coded else "DOUBLE"
    if feature.kind == "date" and sql_type.startswith(("DATE", "TIMESTAMP")):
        kind = "DATE" if sql_type.startswith("DATE") else "TIMESTAMP"
    return f"{kind}[]" if feature.length else kind


def _categories(keys: Iterable[str | None], values: np.ndarray) -> pa.Array:
    """Codes as their text. A missing category is NULL, and so is an unseen one."""
    known, coded = [*keys, None], from_numpy(values.astype(np.int32)).dictionary_encode()
    texts = [known[code] for code in view(coded.dictionary).tolist()]
    index, present = view(coded.indices), np.array([text is not None for text in texts], bool)
    return from_texts([text or "" for text in texts]).take(from_numpy(index, present[index]))


def raw_values(model: Model, matrix: np.ndarray, written: Callable[[str], pa.Array]) -> pa.Array:
    """Rows of a matrix as a struct of their features' values, each of its `raw_type`.

    Terms do not say how a value was spelled, so `written` gives those rows' column for a feature that has them.
    """
    columns, encoding = [], model.encoding
    for feature, at, vocabulary in zip(model.definition.features, encoding.slices, encoding.vocabularies, strict=False):
        if feature.has_terms:
            columns.append(written(feature.name).cast(TEXT) if feature.kind == "text" else written(feature.name))
            continue
        kind, values = raw_type(feature, model.rows.types[feature.name]).rstrip("[]"), matrix[:, at].ravel()
        present = np.isfinite(values)
        values = np.where(present, values, 0).astype(np.float64, copy=False)
        if kind == "VARCHAR":
            column = _categories(vocabulary.codes, values)
        elif kind == "DATE":
            column = from_numpy((values // DAY).astype(np.int32), present).view(pa.date32())
        elif kind == "TIMESTAMP":
            column = from_numpy(values.astype(np.int64), present).view(pa.timestamp("us"))
        else:
            column = from_numpy(values / DAY if feature.kind == "date" else values, present)
        columns.append(lists(np.arange(len(matrix) + 1) * feature.length, column) if feature.length else column)
    return pa.StructArray.from_arrays(columns, model.definition.feature_names)


def _parts(model: Model, queries: np.ndarray, query: np.ndarray, raw: np.ndarray, workers: Workers) -> pa.Array:
    """Each feature's share of each distance, for the pairs of queries[query] and raw."""
    step, width = max(1, CHUNK_VALUES // raw.shape[1]), model.metric.distance.width
    shares: list[Any] = workers.map(
        lambda at: model.metric.parts(queries[query[at : at + step], :width], raw[at : at + step, :width]),
        range(0, len(raw), step),
    )
    if not shares or shares[0] is None:
        return pa.nulls(len(raw), pa.map_(TEXT, REAL))
    return pa.StructArray.from_arrays([from_numpy(part) for part in np.hstack(shares)], model.definition.feature_names)


def explain(model: Model, batch: Batch, workers: Workers) -> pa.Array:
    """A struct of `prediction`, `votes`, `voter_count` and `voters`. A voter's `features` and `parts` are structs."""
    predictor = model.predictor(workers, by_example=True)
    index, query = predictor.index, predictor.query(batch)

    def use(block: Block) -> pa.Array:
        voters = predictor.voters(block, query)
        return _voted(
            model, block.listing.entry, voters, predictor.tally(voters, batch.ks_of(block.rows)), predictor.rules
        )

    voted = index.answer(use, _VOTED, query, predictor.entries, workers, merges_rows=len(batch.ks) == 1)
    (prediction, votes, count, listed), answered = voted.flatten(), flags(voted.is_valid())
    if not model.has_classes and (index.points.counts is not None or index.farthest.distance < np.inf):
        prediction = results.regress(model, batch, workers).cast(TEXT)  # pools round differently
    sizes = np.where(answered, view(listed.value_lengths()), 0)
    example, rank, distance, votes_given = listed.flatten().flatten()
    raw = model.examples.matrix.take(view(example), axis=0)
    voters = struct(
        rank=rank,
        id=model.example_ids.take(example).cast(TEXT),
        label=model.example_labels.take(example).cast(TEXT),
        distance=distance,
        vote=votes_given,
        features=raw_values(model, raw, lambda name: model.column(name).take(example)),
        parts=_parts(model, batch.matrix, np.repeat(np.arange(len(sizes)), sizes), raw, workers),
    )
    columns, names = [prediction, votes, count, lists(starts_of(sizes), voters)], ["prediction", "votes", "voter_count"]
    return pa.StructArray.from_arrays(columns, [*names, "voters"], mask=from_numpy(~answered))
