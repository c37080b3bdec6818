"""The scalar functions: knn_classify, knn_regress, knn_proba, knn_explain and knn_distance."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from knnsql.errors import Error
from knnsql.functions import arguments, own_changes
from knnsql.functions.binding import DOUBLE, MAP_KEYS, Binder, explanation_type, struct_type
from knnsql.functions.session import Session
from knnsql.functions.snapshot import Snapshot, snapshot_of
from knnsql.functions.statement import Statement
from knnsql.model import explanation, results
from knnsql.model.model import Model, check_label
from knnsql.model.predictors import Batch
from knnsql.neighbors import distances
from knnsql.neighbors.arrays import struct
from knnsql.options import Options
from knnsql.parallel import Workers
from knnsql.store.quoting import Sql, sql


class ScalarFunction(NamedTuple):
    """A function that takes features or a row, and k."""

    answer: results.Answer
    returns: str  # what `answer` gives: one of the RETURN_TYPES
    result_type: Callable[[Snapshot], Sql]  # the SQL type that this is cast to


def map_key(label_type: str) -> str:
    return label_type if label_type in MAP_KEYS else "VARCHAR"


def proba(model: Model, batch: Batch, workers: Workers) -> pa.Array:
    return struct(**{map_key(model.rows.types[model.options.label]): results.proba(model, batch, workers)})


def explain_type(snapshot: Snapshot) -> Sql:
    definition, label = snapshot.definition, snapshot.label_type
    features = {f.name: Sql(explanation.raw_type(f, snapshot.loader.types[f.name])) for f in definition.features}
    return explanation_type(label if definition.has_classes else DOUBLE, label, snapshot.id_type, struct_type(features))


def _handle(statement: Statement, function: ScalarFunction, model: Any) -> int:
    snapshot, workers = snapshot_of(statement, model), statement.workers
    call, for_classes = arguments.Call(snapshot, model is not None), function.answer in (results.classify, proba)

    def answer(names: pa.Array, given: pa.Array) -> pa.Array:
        columns, k = call.features_and_k(names, given)
        return function.answer(*snapshot.version.asked(columns, k, workers, for_classes), workers)

    return statement.handle(answer)


def bind_choice(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    """A query whose type picks the macro for a call's handle: BOOLEAN for the one that holds a subquery."""
    snapshot = snapshot_of(statement, given["model"])
    check_label(snapshot.definition)
    if (yield from snapshot.needs_own_rows()):
        if (yield from own_changes.allows_subquery(statement)):
            return Sql("SELECT true")
        yield from own_changes.check_unchanged(snapshot)
    return Sql("SELECT 0")


def bind_own_rows(statement: Statement, function: ScalarFunction, model: Any) -> Binder[Sql]:
    """The subquery for a call's handle, which first loads the examples that the caller's transaction sees."""
    loading = yield from snapshot_of(statement, model).loading_version()
    return sql(t"SELECT {statement.handle_after(loading, _handle(statement, function, model))}")


def committed_handle(statement: Statement, function: ScalarFunction, model: Any) -> str:
    _ = snapshot_of(statement, model).version  # now, on one thread, and not when DuckDB's threads are waiting
    return str(_handle(statement, function, model))


def given_type(statement: Statement, model: Any, kind: str) -> str:
    definition, seen = snapshot_of(statement, model).definition, statement.session.given_types
    if (key := (*definition.input_names, kind)) not in seen:
        if len(seen) >= 64:
            seen.clear()
        seen[key] = json.dumps(arguments.given_type(definition, statement.fields(kind)))
    return seen[key]


@functools.lru_cache
def _distance_options(metric: Any, p: Any) -> Options:
    return Options.checked({"metric": metric, "p": p})


def distance(session: Session, a: pa.Array, b: pa.Array, metric: pa.Array, p: pa.Array) -> pa.Array:
    if any(column.null_count < len(column) and len(column.unique()) > 1 for column in (metric, p)):
        raise Error("knn_distance needs the same metric and p for every row. Give them as constants.")
    options = _distance_options(metric[0].as_py(), p[0].as_py())
    return distances.between(a, b, options.metric, options.p, session.database.metric(options.metric))
