"""The table functions that add columns to a source's rows: knn_predict, knn_neighbors and knn_outliers."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.errors import Error
from knnsql.functions.arguments import comparable_type
from knnsql.functions.binding import (
    ANSWER,
    RETURN_TYPES,
    Binder,
    Deferred,
    Job,
    Kinds,
    carrier,
    positions,
    rows_of,
    template,
)
from knnsql.functions.snapshot import Snapshot, snapshot_of
from knnsql.functions.statement import Statement
from knnsql.model import results
from knnsql.model.conformal import Calibration
from knnsql.model.definition import Definition
from knnsql.model.model import Model, check_label, match_inputs
from knnsql.model.predictors import Batch
from knnsql.names import find
from knnsql.neighbors.arrays import from_numpy, struct
from knnsql.options import checked_call_k, checked_coverage, checked_k, flag
from knnsql.store.checksums import NUMBER
from knnsql.store.loading import arrow_type
from knnsql.store.quoting import identifier

OUTLIERS_K = 20
MOST_CARRYING_K = 100


def check_names(source: Collection[str], added: Collection[str]) -> None:
    for name in added:
        if clash := find(name, source):
            raise Error(
                f"The source already has a column {clash!r}, which the result would add. "
                f"Rename it or leave it out, as in SELECT * EXCLUDE ({identifier(clash)})."
            )


def with_columns(source: str, answer: str, columns: Mapping[str, str], is_kept: bool = False) -> str:
    """The source's rows, followed by columns that are made from each row's answer. A kept source is numbered."""
    added = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in columns.items())
    return template("kept_rows" if is_kept else "rows").substitute(source=source, answer=answer, columns=added)


def inputs_of(definition: Definition, rows: pa.Array) -> list[pa.Array]:
    """From a struct for each row, a column for each of a model's inputs."""
    return [rows.field(name) for name in match_inputs(definition, rows.type.names)]


def batch_of(model: Model, k: Any, rows: pa.Array, exclude_self: bool, numbers: pa.Array | None = None) -> Batch:
    """`rows` is a struct with the model's inputs. To exclude itself, a row has its id there, or else its number."""
    batch = Batch(model.encode(inputs_of(model.definition, rows)), model.ks(k) if not isinstance(k, np.ndarray) else k)
    if not exclude_self:
        return batch
    if model.options.id and (name := find(model.options.id, rows.type.names)):
        return batch._replace(excluded=model.ids.find(rows.field(name)), groups=model.ids.groups)
    if numbers is None:
        raise no_id(model.options.id)
    return batch._replace(excluded=model.example_at(positions(numbers)))


def no_id(id_column: str | None) -> Error:
    lack = f"the source has no column {id_column!r}" if id_column else "the examples have no id column"
    return Error(
        f"exclude_self tells a row from its duplicates by its id, but {lack}. Give both sides one and name it with "
        "id := '…', or make the examples' own table the source."
    )


class _Queries(NamedTuple):
    """A source whose rows are put to a model."""

    source: str
    arguments: list[str]  # the row, and perhaps its number
    loading: Job[Any]  # of a Model or, where a function can take one, any Version
    exclude_self: bool

    def batch(self, model: Model, k: Any, rows: pa.Array, numbers: pa.Array | None = None) -> Batch:
        return batch_of(model, k, rows, self.exclude_self, numbers)

    def sql(self, answer: str, columns: Mapping[str, str]) -> str:
        return with_columns(self.source, answer, columns, is_kept=len(self.arguments) > 1)


def _queries(
    snapshot: Snapshot, given: Mapping[str, Any], added: Collection[str], whole: bool = True
) -> Binder[_Queries]:
    statement, definition = snapshot.statement, snapshot.definition
    exclude_self = flag("exclude_self", given.get("exclude_self") or False)
    id_column = definition.options.id if exclude_self else None
    source = statement.source_sql(given["source"], given["reading"], snapshot.wanted(id_column))

    def choose(kinds: Kinds) -> dict[str, str]:
        check_names(kinds, added)
        types = {name: comparable_type(kinds[name]) for name in match_inputs(definition, kinds, "the source")}
        if id_column and not (found := find(id_column, kinds)):
            raise no_id(id_column)
        return {found: arrow_type(kinds[found], False)} | types if id_column and found else types

    if not exclude_self or id_column:
        loading = yield from snapshot.loading() if whole or exclude_self else snapshot.loading_version()
        return _Queries(source, [statement.narrowed(choose)], loading, exclude_self)
    if statement.table_named(given["source"]) != definition.table and source != snapshot.loader.source:
        raise no_id(None)
    source, of_kept = snapshot.kept_rows()
    return _Queries(source, [statement.narrowed(choose), NUMBER], of_kept, exclude_self)


def prediction_sql(snapshot: Snapshot, fields: Collection[str]) -> dict[str, str]:
    """The SQL for each field of an answer, with labels in their own type."""
    label = snapshot.label_type
    types = {"prediction": label, "plausible": f"{label}[]"} if snapshot.definition.has_classes else {}
    return {name: f"CAST({ANSWER}.{name} AS {types[name]})" if name in types else f"{ANSWER}.{name}" for name in fields}


def prediction_struct(model: Model, columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    return results.with_labels(columns, model.labels.texts) if model.has_classes else columns


def bind_predict(statement: Statement, given: dict[str, Any]) -> Binder[str]:
    snapshot, workers = snapshot_of(statement, given["model"]), statement.workers
    definition, k, coverage = snapshot.definition, checked_call_k(given["k"]), checked_coverage(given["coverage"])
    check_label(definition)
    fields = results.prediction_fields(definition, coverage is not None)
    queries = yield from _queries(snapshot, given, fields, whole=coverage is not None)

    def prepare(values: Any) -> tuple[Any, Calibration | None]:
        version = queries.loading.run(values)
        ks = version.ks(k)
        if coverage is None:
            return version, None
        from knnsql.evaluation.calibration import calibrate

        return version, calibrate(version, None if k is None else int(ks[0]), coverage, workers)

    def answer(rows: pa.Array, *numbers: pa.Array) -> pa.Array:
        version, calibration = prepared.value
        if queries.exclude_self:
            model, batch = version, queries.batch(version, k, rows, *numbers)
        else:
            model, batch = version.asked(inputs_of(definition, rows), k, workers)
        return struct(**prediction_struct(model, results.predict(model, batch, workers, calibration)))

    prepared = Deferred(Job(queries.loading.inputs, prepare))
    call = statement.per_row("class" if definition.has_classes else "value", answer, *queries.arguments, after=prepared)
    return queries.sql(call, prediction_sql(snapshot, fields))


def neighbor_sql(listed: str) -> tuple[str, dict[str, str], str]:
    """From SQL for a list of neighbours: the answer, its first columns, and SQL for the example.

    A row with no neighbour keeps one row of NULLs.
    """
    return (
        f"unnest(coalesce({listed}, [NULL]))",
        {name: f"{ANSWER}.{name}" for name in ("rank", "distance")},
        f"{ANSWER}.example",
    )


def bind_neighbors(statement: Statement, given: dict[str, Any]) -> Binder[str]:
    snapshot, with_ties = snapshot_of(statement, given["model"]), flag("with_ties", given["with_ties"] or False)
    options, kinds, k = snapshot.definition.options, snapshot.loader.kinds, checked_call_k(given["k"])
    added = ["rank", "distance", "neighbor_id", *["neighbor_label"] * bool(options.label)]
    queries = yield from _queries(snapshot, given, added)
    loaded = Deferred(queries.loading)
    types = {"id": kinds[options.id] if options.id else statement.side.sqltype("BIGINT")}
    types |= {"label": kinds[options.label]} if options.label else {}
    values = {"id": lambda: loaded.value.example_ids, "label": lambda: loaded.value.example_labels}
    # Short lists carry these with them. Otherwise they are looked up later, at the cost of a call for 2,048 neighbours.
    is_short = not with_ties and str(k or options.k).isdigit() and int(k or options.k) <= MOST_CARRYING_K
    returns = "_".join(["neighbors", *map(carrier, types.values())])
    carries = is_short and returns in RETURN_TYPES

    def answer(*arguments: pa.Array) -> pa.Array:
        batch, carried = queries.batch(loaded.value, k, *arguments), {n: values[n]() for n in types if carries}
        return results.neighbors(loaded.value, batch, statement.workers, with_ties, carried)

    listed = statement.per_row(returns if carries else "neighbors", answer, *queries.arguments, after=loaded)
    call, columns, example = neighbor_sql(listed)
    for name, kind in types.items():
        own = f"CAST({ANSWER}.{name} AS {kind})"
        columns[f"neighbor_{name}"] = own if carries else statement.taken(kind, values[name], example)
    return queries.sql(call, columns)


def bind_outliers(statement: Statement, given: dict[str, Any]) -> Binder[str]:
    from knnsql.unsupervised.outliers import OutlierFactor, Scores

    snapshot, workers = snapshot_of(statement, given["model"]), statement.workers
    k = OUTLIERS_K if given["k"] is None else checked_k("k", given["k"])
    columns = {name: f"{ANSWER}.{name}" for name in Scores._fields}

    def factor_of(model: Model) -> OutlierFactor:
        if k >= len(model.examples) and not model.definition.has_conditions and (given["k"] or len(model.examples) < 2):
            raise Error(
                f"k is {k:,}, but each example of model {model.definition.name!r} has only "
                f"{len(model.examples) - 1:,} others. Choose a smaller k, or add examples."
            )
        radius = np.inf if model.options.within is None else model.options.within
        return model.once(
            ("outliers", k), lambda: OutlierFactor(model.index(workers), model.examples.matrix, k, radius, workers)
        )

    def arrow(scores: Scores) -> dict[str, pa.Array]:
        return {name: from_numpy(values, ~np.isnan(values)) for name, values in scores._asdict().items()}

    if given["source"] is not None:
        queries = yield from _queries(snapshot, given, columns)
        ready = Deferred(
            Job(queries.loading.inputs, lambda values: (model := queries.loading.run(values), factor_of(model)))
        )

        def answer(rows: pa.Array) -> pa.Array:
            model, factor = ready.value
            return struct(**arrow(factor.of(model.encode(inputs_of(model.definition, rows)), workers)))

        return queries.sql(statement.per_row("outlier", answer, *queries.arguments, after=ready), columns)

    def of_table(values: Any) -> dict[str, pa.Array]:
        """A row that is no example, for lack of a label, is judged by all the examples."""
        model = loading.run(values)
        factor, example = factor_of(model), model.example_at(np.arange(len(model.rows)))
        scores = np.array(factor.of_examples)[:, example]
        scores[:, example < 0] = factor.of(model.rows.matrix[example < 0], workers)
        return arrow(Scores(*scores))

    check_names(snapshot.loader.present, columns)
    source, loading = snapshot.kept_rows()
    scored = Deferred(Job(loading.inputs, of_table))
    return with_columns(
        source, statement.per_row("outlier", rows_of(lambda: scored.value), NUMBER, after=scored), columns, True
    )
