"""knn_evaluate, knn_confusion, knn_thresholds, knn_tune and knn_importance.

Binding only writes the SQL. The work is one UDF call at run time, which returns its rows as JSON.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from knnsql.errors import Error
from knnsql.functions import fit
from knnsql.functions.scalars import label_type, pinned
from knnsql.functions.session import Pin, Session, known
from knnsql.functions.tables import source_sql, wanted_kind
from knnsql.functions.udfs import on_constants, over_rows, template
from knnsql.model.definition import Definition
from knnsql.model.model import Model, match_features
from knnsql.options import checked_k
from knnsql.names import find, resolve
from knnsql.neighbors.arrays import from_texts
from knnsql.store.catalog import Catalog
from knnsql.store.loading import Loader
from knnsql.store.quoting import identifier, literal
from knnsql.store.sources import column_types
from knnsql.store.transactions import transaction

if TYPE_CHECKING:
    from knnsql.evaluation.validation import Validation

_TRIAL = ["test", "train_fraction", "folds", "seed", "group_by", "model"]
# Each function's parameters, and the type of each of its columns, where None is the label's own.
FUNCTIONS: dict[str, tuple[list[str], dict[str, str | None]]] = {
    "evaluate": (["method", "k", *_TRIAL], {"metric": "VARCHAR", "label": "VARCHAR", "value": "DOUBLE"}),
    "confusion": (["method", "k", *_TRIAL], {"actual": None, "predicted": None, "count": "BIGINT"}),
    "thresholds": (
        ["positive", "method", "k", *_TRIAL],
        {
            "threshold": "DOUBLE",
            "flagged": "BIGINT",
            "precision": "DOUBLE",
            "recall": "DOUBLE",
            "false_positive_rate": "DOUBLE",
        },
    ),
    "tune": (
        ["max_k", "objective", "method", *_TRIAL],
        {"k": "BIGINT", "weights": "VARCHAR", "score": "DOUBLE", "best": "BOOLEAN"},
    ),
    "importance": (
        ["objective", "method", "k", *_TRIAL],
        {"feature": "VARCHAR", "score_without": "DOUBLE", "importance": "DOUBLE"},
    ),
}


def macros(session: int) -> str:
    return "".join(
        template("judge").substitute(
            function=function,
            session=session,
            parameters=", ".join(f"{name} := NULL" for name in parameters),
            given="{" + ", ".join(f"{literal(name)}: {name}" for name in parameters) + "}",
        )
        for function, (parameters, _) in FUNCTIONS.items()
    )


def test_rows_sql(pin: Pin, schemas: list[str], source: object) -> str:
    """A query for one list of a test source's features and labels. Only the caller may be able to see the source."""
    label = pin.definition.options.label
    return template("test_rows").substitute(
        pin=pin.number, source=source_sql(pin, schemas, source, {label: wanted_kind(label_type(pin))})
    )


@on_constants("test_type")
def _test_type(number: int, kind: str) -> str:
    """The test source's row type with the features and then the label, which for classes becomes text."""
    pin: Pin = known(number)
    options = pin.definition.options
    with pin.session.lock:
        fields = dict(pin.session.side.sqltype(kind).children)
    if (label := find(options.label, fields)) is None:
        raise Error(
            f"The test source has no column {options.label!r}, so there is nothing to check the predictions against. "
            "Add the true labels, or use knn_predict to label these rows."
        )
    types = {name: str(fields[name]) for name in match_features(pin.definition, fields, "the test source")}
    types[label] = "VARCHAR" if options.task == "classify" else str(fields[label])
    return json.dumps(f"STRUCT({', '.join(f'{identifier(name)} {kind}' for name, kind in types.items())})")


def _grouped(pin: Pin, column: object) -> Model:
    """The model with its groups for ids, so that both come from one scan."""
    if not isinstance(column, str):
        raise Error(f"group_by is {column!r}, but it must be a column's name, in quotes.")
    definition, side = pin.definition, pin.session.side
    with pin.session.lock:
        columns = column_types(side, f"FROM {identifier(*definition.table)}")
        name = resolve("column", column, columns, repr(definition.table.name))
        options = replace(definition.options, id=find(name, definition.columns) or name)
        return Loader(side, replace(definition, options=options)).load(pin.model.metric, pin.workers())


def trial_of(pin: Pin, given: Mapping[str, Any], test: pa.Array | None) -> "Validation":
    """The trial that a function's arguments ask for. `test` is the result of `test_rows_sql`."""
    from knnsql.evaluation.validation import Method, Test, Validation, group_numbers

    method, model = Method.checked(given), pin.model
    if given.get("group_by") is not None:
        model = _grouped(pin, given["group_by"])
        return Validation(model, pin.workers(), method, groups=group_numbers(model))
    if method.name != "test":
        return Validation(model, pin.workers(), method)
    if test is None or not len(rows := test.flatten()):
        raise Error(f"The test source {given['test']!r} has no rows. Give it some labelled rows.")
    *features, label = rows.flatten()
    return Validation(model, pin.workers(), method, Test.of(model, model.encoding.matrix(features), label))


def k_of(model: Model, given: object) -> int:
    return int(model.ks(None if given is None else checked_k("k", given))[0])


def rows_of(function: str, trial: "Validation", given: Mapping[str, Any]) -> Sequence[tuple[Any, ...]]:
    from knnsql.evaluation import DEFAULT_MAX_K, metrics, scores, tuning

    objective = scores.objective_of(trial.model.options, given.get("objective"))
    if function == "tune":
        max_k = given.get("max_k")
        return tuning.tune(trial, objective, DEFAULT_MAX_K if max_k is None else checked_k("max_k", max_k))
    k = k_of(trial.model, given.get("k"))
    if function == "importance":
        return tuning.importance(trial, objective, k)
    if function == "evaluate":
        return metrics.evaluate(trial, scores.verdicts(trial, k), k)
    metrics.need_classes(trial, f"knn_{function}")
    if function == "confusion":
        return metrics.confusion(trial, scores.verdicts(trial, k, hold=None))
    positive = metrics.positive_class(trial, given.get("positive"))
    return metrics.thresholds(scores.verdicts(trial, k, hold=positive), positive)


def rows_sql(pin: Pin, function: str, given: Mapping[str, Any], answer: str) -> str:
    """A function's result with its columns' types, from an expression for its rows as JSON."""
    # A test source may have a class that the examples' ENUM lacks.
    label = "VARCHAR" if given.get("test") is not None and label_type(pin).startswith("ENUM") else label_type(pin)
    columns = (
        f"CAST(cells[{place}] AS {kind or label}) AS {identifier(name)}"
        for place, (name, kind) in enumerate(FUNCTIONS[function][1].items(), 1)
    )
    return template("judged").substitute(answer=answer, columns=", ".join(columns))


def adopt(session: Session, database: str, definition: Definition, k: int, weights: str) -> None:
    """Store a tuned k and weighting, unless the model is no longer the one that was tuned."""
    with fit.writing(session, database):
        catalog = Catalog(session.side, database)
        if catalog.definition(definition.name) != definition:
            raise Error(
                f"Model {definition.name!r} was changed while it was tuned, so it is left as it is. Tune again."
            )
        with transaction(session.side):
            catalog.save(replace(definition, options=replace(definition.options, k=k, weights=weights)))


@on_constants("judge_sql")
def _judge_sql(session: int, txid: int, database: str, schemas: list[str], function: str, given: Any) -> str:
    pin = pinned(session, txid, database, given["model"])
    test = "NULL" if given["test"] is None else f"({test_rows_sql(pin, schemas, given['test'])})"
    return rows_sql(pin, function, given, f"knn__judge({pin.number}, {literal(json.dumps([function, given]))}, {test})")


@over_rows("judge", "VARCHAR", side_effects=True)
def _judge(number: pa.Array, request: pa.Array, test: pa.Array) -> pa.Array:
    function, given = json.loads(request[0].as_py())
    trial = trial_of(known(number[0].as_py()), given, test if test[0].is_valid else None)
    return from_texts([json.dumps(rows_of(function, trial, given))])
