"""knn_evaluate, knn_confusion, knn_thresholds, knn_tune, knn_importance and knn_cross_predict.

Binding only writes the SQL. The work is one call at run time, and a small result comes back as JSON.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from knnsql.errors import Error
from knnsql.functions import fit
from knnsql.functions.arguments import comparable_type
from knnsql.functions.binding import (
    KEPT,
    VARCHAR,
    Binder,
    Collector,
    Deferred,
    Kinds,
    from_result,
    rows_of,
    with_columns,
)
from knnsql.functions.judged_columns import JudgedColumns
from knnsql.functions.snapshot import Snapshot, snapshot_of
from knnsql.functions.statement import Statement
from knnsql.functions.tables import check_names, prediction_sql, prediction_struct
from knnsql.model.definition import Definition
from knnsql.model.model import Model, check_label, match_inputs
from knnsql.names import find
from knnsql.options import DEFAULT_MAX_K, checked_call_k, checked_coverage, checked_k
from knnsql.store.catalog import Catalog
from knnsql.store.checksums import NUMBER, numbered
from knnsql.store.loading import arrow_type
from knnsql.store.quoting import Sql, sql
from knnsql.store.transactions import transaction
lazy from knnsql.evaluation import scores, summaries, tuning
lazy from knnsql.evaluation.autotune import validation_of
lazy from knnsql.evaluation.cross_predict import cross_predict, cross_prediction_fields
lazy from knnsql.evaluation.external import TestSet
lazy from knnsql.evaluation.importance import default_objective, importance
lazy from knnsql.evaluation.judgement import Judgement, Segments
lazy from knnsql.evaluation.method import Method
lazy from knnsql.evaluation.rival import Rival
lazy from knnsql.evaluation.validation import Validation

type Rows = Sequence[tuple[Any, ...]]
type RowsFunction = Callable[[Validation, Mapping[str, Any]], Rows]
# The snapshot, its validation, and SQL for the numbered rows that are judged.
type Plan = tuple[Snapshot, Deferred[Validation], Sql]


def _test_types(definition: Definition, kinds: Kinds, added: Sequence[str]) -> dict[str, Sql]:
    """The test source's other columns never reach Python."""
    options = definition.options
    if (label := find(options.label, kinds)) is None:
        raise Error(
            f"The test source has no column {options.label!r}, so there is nothing to check the predictions against. "
            "Add the true labels, or use knn_predict to label these rows."
        )
    check_names(kinds, added)
    optional = [found for name in (options.id, options.row_weights) if name and (found := find(name, kinds))]
    types = {name: arrow_type(kinds[name], False) for name in optional}
    types |= {name: comparable_type(kinds[name]) for name in match_inputs(definition, kinds, "the test source")}
    return types | {label: VARCHAR if definition.has_classes else comparable_type(kinds[label])}


def plan(statement: Statement, given: Mapping[str, Any], added: Sequence[str] | None = None) -> Binder[Plan]:
    """The validation that a function's arguments ask for.

    With `added`, the names of any columns that the function adds to the judged rows, those rows are kept as KEPT.
    """
    snapshot = snapshot_of(statement, given.get("model"))
    definition, workers = snapshot.definition, statement.workers
    check_label(definition)
    method = Method.checked(given, definition)
    if method.columns:
        snapshot = Snapshot(statement, definition, method.columns)
        spelled = dict(zip(method.columns, snapshot.loader.extra, strict=True))
        method = method._replace(
            group_by=spelled.get(method.group_by or ""), order_by=spelled.get(method.order_by or "")
        )
    if added is not None and method.name != "test":
        check_names(snapshot.loader.present, added)
        judged, loading = snapshot.kept_rows()
    else:
        judged, loading = Sql(), (yield from snapshot.loading())
    if method.name != "test":
        return snapshot, loading.then(lambda model: validation_of(model, method, workers)), judged
    source = statement.source_sql(given["test"], given.get("reading"), snapshot.wanted(definition.options.label))
    row = statement.source_row(lambda kinds: _test_types(definition, kinds, added or ()))
    test = Collector(statement, numbered(source) if added is None else KEPT, row)

    def validate(*_: Any) -> Validation:
        model = loading.work()
        if (rows := test.table()) is None:
            raise Error(f"The test source {given['test']!r} has no rows. Give it some labelled rows.")
        return validation_of(model, method, workers, TestSet.of(model, rows.combine_chunks(), workers))

    return snapshot, Deferred(validate, *loading.inputs, test.sql), numbered(source)


# A validation, with the segments of `per` and the rival of `baseline`.
type Planned = tuple[Validation, Segments | None, Rival | None]


def _plan_with_columns(
    statement: Statement, given: Mapping[str, Any], columns: JudgedColumns
) -> Binder[tuple[Snapshot, Deferred[Planned]]]:
    snapshot, validating, judged = yield from plan(statement, given, () if columns.is_wanted else None)
    if columns.is_wanted:
        collected = yield from columns.collect(statement, judged, snapshot.definition.has_classes)
        # The rows are read once, so that each has the same number for the model and for these columns.
        both = sql(t"(WITH {KEPT} AS MATERIALIZED {judged} SELECT concat({[*validating.inputs, collected]:list}))")
        validating = Deferred(validating.work, both)
    return snapshot, validating.then(lambda validation: (validation, *columns.read(validation)))


def planned_validation(
    statement: Statement, given: Mapping[str, Any], columns: JudgedColumns
) -> Binder[Deferred[tuple[Snapshot, Planned]]]:
    """For Python to run."""
    snapshot, planning = yield from _plan_with_columns(statement, given, columns)
    return planning.then(lambda planned: (snapshot, planned))


def k_of(model: Model, given: Mapping[str, Any]) -> int | None:
    """The k that was asked for. With none, a model uses its own, which a training part may have chosen."""
    ks = model.ks(checked_call_k(given.get("k")))
    return None if given.get("k") is None else int(ks[0])


def confusion_rows(validation: Validation, given: Mapping[str, Any]) -> Rows:
    summaries.need_classes(validation, "knn_confusion")
    return summaries.confusion(validation, scores.predictions(validation, k_of(validation.model, given), hold=None))


def threshold_rows(validation: Validation, given: Mapping[str, Any]) -> Rows:
    summaries.need_classes(validation, "knn_thresholds")
    positive = summaries.positive_class(validation, given.get("positive"))
    return summaries.thresholds(scores.predictions(validation, k_of(validation.model, given), positive), positive)


def tune_rows(validation: Validation, given: Mapping[str, Any]) -> Any:
    objective = scores.objective_of(validation.model.options, given.get("objective"))
    max_k = DEFAULT_MAX_K if given.get("max_k") is None else checked_k("max_k", given["max_k"])
    return tuning.tune(validation, objective, max_k)


def importance_rows(validation: Validation, given: Mapping[str, Any]) -> Rows:
    objective = default_objective(validation.model.options, given.get("objective"))
    return importance(validation, objective, k_of(validation.model, given))


def typed_rows(columns: Mapping[str, str], rows: Sql) -> Sql:
    """A result whose columns have these SQL types, from SQL for its rows as JSON."""
    typed = (
        t"CAST(cells[{number}] AS {Sql(kind)}) AS {name:id}" for number, (name, kind) in enumerate(columns.items(), 1)
    )
    cells = t"""SELECT unnest(from_json(result, '[["VARCHAR"]]')) AS cells FROM "knn done" """
    return from_result(rows, t"SELECT {typed:list} FROM ({cells})")


def evaluate_columns(columns: JudgedColumns) -> dict[str, str]:
    segment: dict[str, str] = {"segment": columns.segment_type} if columns.segment_type else {}
    return segment | {"metric": "VARCHAR", "label": "VARCHAR", "value": "DOUBLE"}


def bind_evaluate(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    columns, coverage = JudgedColumns(given), checked_coverage(given["coverage"])
    _, planning = yield from _plan_with_columns(statement, given, columns)

    def rows(planned: Planned) -> Rows:
        validation, segments, rival = planned
        return Judgement.of(validation, k_of(validation.model, given), coverage, rival).table(segments)

    return typed_rows(evaluate_columns(columns), statement.json_result(planning.then(rows)))


class Scoring(NamedTuple):
    """A function whose rows come from a validation."""

    rows: RowsFunction
    columns: Mapping[str, str | None]  # the SQL type of each, where None is the label's own

    def sql(self, snapshot: Snapshot, given: Mapping[str, Any], rows: Sql) -> Sql:
        """The result with its columns' types, from SQL for its rows as JSON."""
        label = snapshot.label_type
        if given.get("test") is not None and label.startswith("ENUM"):  # the source may have a class that it lacks
            label = VARCHAR
        return typed_rows({name: kind or label for name, kind in self.columns.items()}, rows)

    def bind(self, statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
        snapshot, validating, _ = yield from plan(statement, given)
        rows = validating.then(lambda validation: self.rows(validation, given))
        return self.sql(snapshot, given, statement.json_result(rows))


def _doubles(*names: str) -> dict[str, str | None]:
    return dict.fromkeys(names, "DOUBLE")


CONFUSION = Scoring(confusion_rows, {"actual": None, "predicted": None, "count": "BIGINT"})
THRESHOLDS = Scoring(
    threshold_rows,
    {"threshold": "DOUBLE", "flagged": "BIGINT", **_doubles("precision", "recall", "false_positive_rate")},
)
TUNE = Scoring(tune_rows, {"k": "BIGINT", "weights": "VARCHAR", "score": "DOUBLE", "best": "BOOLEAN"})
IMPORTANCE = Scoring(
    importance_rows, {"feature": "VARCHAR", **_doubles("score_without", "importance", "standard_error")}
)


def bind_cross_predict(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    definition, coverage = snapshot_of(statement, given["model"]).definition, checked_coverage(given["coverage"])
    fields = list(cross_prediction_fields(definition, coverage is not None))
    snapshot, validating, judged = yield from plan(statement, given, fields)

    def predict(validation: Validation) -> dict[str, pa.Array]:
        return prediction_struct(validation.model, cross_predict(validation, k_of(validation.model, given), coverage))

    predicted, returns = validating.then(predict), "class" if definition.has_classes else "value"
    call = statement.per_row(returns, rows_of(predicted), NUMBER, after=predicted)
    return with_columns(judged, call, prediction_sql(snapshot, fields), is_kept=True)


def adopt(statement: Statement, definition: Definition, k: int, weights: str) -> None:
    """Store a tuned k and weighting, unless the model is no longer the one that was tuned."""
    with fit.writing(statement):
        catalog = Catalog(statement.side, statement.database)
        if catalog.definition(definition.name) != definition:
            raise Error(
                f"Model {definition.name!r} was changed while it was tuned, so it is left as it is. Tune again."
            )
        chosen = tuple(dict.fromkeys([*definition.chosen, "k", "weights"]))
        with transaction(statement.side):
            tuned = replace(definition.with_options(k=k, weights=weights), chosen=chosen)
            catalog.save(tuned, catalog.row(definition.name).fitted_at)
