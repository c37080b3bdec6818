"""knn_drift: the source's rows stream through a UDF that counts them, and the small result comes back as JSON."""

import threading
from typing import Any

import pyarrow as pa

from knnsql.functions.arguments import comparable_type
from knnsql.functions.binding import SOURCE, Binder, Deferred, Kinds, from_result
from knnsql.functions.snapshot import snapshot_of
from knnsql.functions.statement import Statement
from knnsql.functions.tables import inputs_of
from knnsql.model.model import match_inputs
from knnsql.store.checksums import NUMBER, numbered
from knnsql.store.quoting import Sql, sql
lazy from knnsql.evaluation.drift import DriftCounts, Reference, empty_table

_ROWS = '[{"feature": "VARCHAR", "psi": "DOUBLE", "missing": "DOUBLE", "unseen": "DOUBLE", "drifted": "BOOLEAN"}]'


def bind_drift(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    snapshot, workers = snapshot_of(statement, given["model"]), statement.workers
    definition, source = snapshot.definition, statement.source_sql(given["source"], given["reading"], snapshot.wanted())
    ready = (yield from snapshot.loading()).then(lambda model: Reference.of(model, model.ks()[0], workers))
    total, lock = DriftCounts(), threading.Lock()

    def choose(kinds: Kinds) -> dict[str, Sql]:
        return {name: comparable_type(kinds[name]) for name in match_inputs(definition, kinds, "the source")}

    def add(numbers: pa.Array, rows: pa.Array) -> pa.Array:
        nonlocal total
        reference, columns = ready.result(), inputs_of(definition, rows)
        # The table itself tells of gaps and unseen values, so they get no warning.
        matrix = reference.model.encoding.transform(columns, warns=False)
        counts = reference.count(columns, matrix, workers)
        with lock:
            total += counts
        return numbers

    def table(*_: Any) -> list[dict[str, Any]]:
        return ready.result().table(total) if total.rows else empty_table(definition)

    # With its number, a row is never a constant, which DuckDB would hand over only once.
    added = statement.per_row("integer", add, NUMBER, statement.source_row(choose), after=ready)
    counted = Deferred(table, sql(t"(SELECT count({added}) FROM {numbered(source)} AS {SOURCE})"))
    rows = t'SELECT unnest(from_json(result, {_ROWS}), recursive := true) FROM "knn done"'
    return from_result(statement.json_result(counted), rows)
