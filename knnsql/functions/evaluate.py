"""knn_evaluate, knn_confusion, knn_thresholds, knn_tune, knn_importance and knn_cross_predict.

Binding only writes the SQL. The work is one call at run time, and a small result comes back as JSON.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from knnsql.errors import Error
from knnsql.evaluation import DEFAULT_MAX_K
from knnsql.evaluation.method import Method
from knnsql.functions import fit
from knnsql.functions.arguments import comparable_type
from knnsql.functions.binding import KEPT, Binder, Collector, Deferred, Job, Kinds, rows_of, template
from knnsql.functions.snapshot import Snapshot, snapshot_of
from knnsql.functions.statement import Statement
from knnsql.functions.tables import check_names, prediction_sql, prediction_struct, with_columns
from knnsql.model.definition import Definition
from knnsql.model.model import Model, check_label, match_inputs
from knnsql.names import find
from knnsql.options import checked_call_k, checked_coverage, checked_k
from knnsql.store.catalog import Catalog
from knnsql.store.checksums import NUMBER, numbered
from knnsql.store.loading import arrow_type
from knnsql.store.quoting import identifier
from knnsql.store.transactions import transaction

if TYPE_CHECKING:
    from knnsql.evaluation.validation import Validation

Rows = Sequence[tuple[Any, ...]]


class Plan(NamedTuple):
    snapshot: Snapshot
    job: Job[Validation]
    judged: str  # SQL for the numbered rows that are judged


def _test_types(definition: Definition, kinds: Kinds, added: Sequence[str]) -> dict[str, str]:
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
    return types | {label: "VARCHAR" if definition.has_classes else comparable_type(kinds[label])}


def plan(statement: Statement, given: Mapping[str, Any], added: Sequence[str] = ()) -> Binder[Plan]:
    """The validation that a function's arguments ask for. With `added` columns, the judged rows are kept as KEPT."""
    snapshot = snapshot_of(statement, given.get("model"))
    definition, test = snapshot.definition, None
    check_label(definition)
    method = Method.checked(given, definition)
    if method.columns:
        snapshot = Snapshot(statement, definition, method.columns)
        spelled = dict(zip(method.columns, snapshot.loader.extra, strict=True))
        method = method._replace(
            group_by=spelled.get(method.group_by or ""), order_by=spelled.get(method.order_by or "")
        )
    if added and method.name != "test":
        check_names(snapshot.loader.present, added)
        judged, loading = snapshot.kept_rows()
    else:
        judged, loading = "", (yield from snapshot.loading())
    if method.name == "test":
        judged = numbered(
            statement.source_sql(given["test"], given.get("reading"), snapshot.wanted(definition.options.label))
        )
        row = statement.narrowed(lambda kinds: _test_types(definition, kinds, added))
        test = Collector(statement, KEPT if added else judged, row)

    def run(values: Sequence[Any]) -> Validation:
        from knnsql.evaluation.autotune import validation_of
        from knnsql.evaluation.external import TestSet

        model = loading.run(values)
        if test is None:
            return validation_of(model, method, statement.workers)
        if (rows := test.table()) is None:
            raise Error(f"The test source {given['test']!r} has no rows. Give it some labelled rows.")
        return validation_of(
            model, method, statement.workers, TestSet.of(model, rows.combine_chunks(), statement.workers)
        )

    return Plan(snapshot, Job(loading.inputs + ([test.sql] if test else []), run), judged)


def planned_validation(statement: Statement, given: Mapping[str, Any]) -> Binder[Job[tuple[Validation, Snapshot]]]:
    """For Python to run."""
    snapshot, job, _ = yield from plan(statement, given)
    return Job(job.inputs, lambda values: (job.run(values), snapshot))


def k_of(model: Model, given: Mapping[str, Any]) -> int | None:
    """The k that was asked for. With none, a model uses its own, which a training part may have chosen."""
    ks = model.ks(checked_call_k(given.get("k")))
    return None if given.get("k") is None else int(ks[0])


def evaluate_rows(validation: Validation, given: Mapping[str, Any]) -> Rows:
    from knnsql.evaluation import calibration

    return calibration.evaluated(validation, k_of(validation.model, given), checked_coverage(given.get("coverage")))[1]


def confusion_rows(validation: Validation, given: Mapping[str, Any]) -> Rows:
    from knnsql.evaluation import scores, summaries

    summaries.need_classes(validation, "knn_confusion")
    return summaries.confusion(validation, scores.predictions(validation, k_of(validation.model, given), hold=None))


def threshold_rows(validation: Validation, given: Mapping[str, Any]) -> Rows:
    from knnsql.evaluation import scores, summaries

    summaries.need_classes(validation, "knn_thresholds")
    positive = summaries.positive_class(validation, given.get("positive"))
    return summaries.thresholds(scores.predictions(validation, k_of(validation.model, given), positive), positive)


def tune_rows(validation: Validation, given: Mapping[str, Any]) -> Any:
    from knnsql.evaluation import cautions, scores, tuning

    objective = scores.objective_of(validation.model.options, given.get("objective"))
    max_k = DEFAULT_MAX_K if given.get("max_k") is None else checked_k("max_k", given["max_k"])
    candidates = tuning.tune(validation, objective, max_k)
    cautions.warn_of_copies(validation)
    return candidates


def importance_rows(validation: Validation, given: Mapping[str, Any]) -> Rows:
    from knnsql.evaluation.importance import default_objective, importance

    objective = default_objective(validation.model.options, given.get("objective"))
    return importance(validation, objective, k_of(validation.model, given))


class Scoring(NamedTuple):
    """A function whose rows come from a validation."""

    rows: Callable[[Validation, Mapping[str, Any]], Rows]
    columns: Mapping[str, str | None]  # the SQL type of each, where None is the label's own

    def sql(self, snapshot: Snapshot, given: Mapping[str, Any], rows: str) -> str:
        """The result with its columns' types, from SQL for its rows as JSON."""
        label = snapshot.label_type
        if given.get("test") is not None and label.startswith("ENUM"):  # the source may have a class that it lacks
            label = "VARCHAR"
        columns = (
            f"CAST(cells[{number}] AS {kind or label}) AS {identifier(name)}"
            for number, (name, kind) in enumerate(self.columns.items(), 1)
        )
        return template("json_rows").substitute(rows=rows, columns=", ".join(columns))

    def bind(self, statement: Statement, given: dict[str, Any]) -> Binder[str]:
        snapshot, job, _ = yield from plan(statement, given)
        return self.sql(
            snapshot,
            given,
            statement.once(Job(job.inputs, lambda values: json.dumps(self.rows(job.run(values), given)))),
        )


def _doubles(*names: str) -> dict[str, str | None]:
    return dict.fromkeys(names, "DOUBLE")


EVALUATE = Scoring(evaluate_rows, {"metric": "VARCHAR", "label": "VARCHAR", "value": "DOUBLE"})
CONFUSION = Scoring(confusion_rows, {"actual": None, "predicted": None, "count": "BIGINT"})
THRESHOLDS = Scoring(
    threshold_rows,
    {"threshold": "DOUBLE", "flagged": "BIGINT", **_doubles("precision", "recall", "false_positive_rate")},
)
TUNE = Scoring(tune_rows, {"k": "BIGINT", "weights": "VARCHAR", "score": "DOUBLE", "best": "BOOLEAN"})
IMPORTANCE = Scoring(
    importance_rows, {"feature": "VARCHAR", **_doubles("score_without", "importance", "standard_error")}
)


def bind_cross_predict(statement: Statement, given: dict[str, Any]) -> Binder[str]:
    from knnsql.evaluation.cross_predict import cross_predict, cross_prediction_fields

    definition, coverage = snapshot_of(statement, given["model"]).definition, checked_coverage(given["coverage"])
    fields = list(cross_prediction_fields(definition, coverage is not None))
    snapshot, job, judged = yield from plan(statement, given, fields)

    def run(values: Sequence[Any]) -> Any:
        validation = job.run(values)
        return prediction_struct(validation.model, cross_predict(validation, k_of(validation.model, given), coverage))

    predicted, returns = Deferred(Job(job.inputs, run)), "class" if definition.has_classes else "value"
    call = statement.per_row(returns, rows_of(lambda: predicted.value), NUMBER, after=predicted)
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
            catalog.save(replace(definition.with_options(k=k, weights=weights), chosen=chosen))
