"""Every SQL function, declared once. Its macro comes from here, and so does the check of the manual's reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

from knnsql.functions import clusters, drift, evaluate, fit, impute, join, scalars, tables
from knnsql.functions.binding import DOUBLE, Binder
from knnsql.functions.scalars import ScalarFunction
from knnsql.functions.statement import Statement
from knnsql.model import explanation, results
from knnsql.options import CLUSTER_NAMES, IMPUTE_NAMES, NAMES, SEARCH_NAMES
from knnsql.store.quoting import Sql, sql


class TableFunction(NamedTuple):
    """`bind` is given each parameter's constant value, or None, and returns the function's SQL."""

    bind: Callable[[Statement, dict[str, Any]], Binder[Sql]]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()  # a call may give these by position too, so new ones go last


SCALAR_FUNCTIONS = {
    "classify": ScalarFunction(results.classify, "text", lambda snapshot: snapshot.label_type),
    "regress": ScalarFunction(results.regress, "double", lambda snapshot: DOUBLE),
    "proba": ScalarFunction(scalars.proba, "probabilities", lambda s: sql(t"MAP({s.label_type}, DOUBLE)")),
    "explain": ScalarFunction(explanation.explain, "explanation", scalars.explain_type),
}

_VALIDATION = ("test", "train_fraction", "folds", "seed", "group_by", "model", "order_by", "reading")
# Options that are newer than the parameters which follow the other options.
_NEWER = ("text", "sets", "order_by", "horizon")


def _in_order(*names: str) -> tuple[str, ...]:
    """Each name once, and the newer ones last."""
    return tuple(sorted(dict.fromkeys(names), key=_NEWER.__contains__))


TABLE_FUNCTIONS = {
    "fit": TableFunction(fit.bind_fit, ("name", "source"), _in_order(*NAMES, "replace", "reading")),
    "freeze": TableFunction(fit.bind_freeze, ("name", "new_name")),
    "use": TableFunction(fit.bind_use, ("name",)),
    "drop": TableFunction(fit.bind_drop, ("name",)),
    "predict": TableFunction(tables.bind_predict, ("source",), ("k", "model", "exclude_self", "coverage", "reading")),
    "neighbors": TableFunction(
        tables.bind_neighbors, ("source",), ("k", "with_ties", "model", "exclude_self", "reading")
    ),
    "outliers": TableFunction(tables.bind_outliers, (), ("source", "k", "model", "reading")),
    "join": TableFunction(
        join.bind_join,
        ("source", "examples"),
        _in_order(
            "features", "k", "with_ties", *SEARCH_NAMES, "exclude_self", "reading", "examples_reading", "one_to_one"
        ),
    ),
    "clusters": TableFunction(
        clusters.bind_clusters, ("source",), _in_order("within", "min_rows", *CLUSTER_NAMES, "reading")
    ),
    "impute": TableFunction(impute.bind_impute, ("source",), (*IMPUTE_NAMES, "reading")),
    "drift": TableFunction(drift.bind_drift, ("source",), ("model", "reading")),
    "evaluate": TableFunction(evaluate.bind_evaluate, (), ("method", "k", *_VALIDATION, "coverage", "per", "baseline")),
    "cross_predict": TableFunction(evaluate.bind_cross_predict, (), ("method", "k", *_VALIDATION, "coverage")),
    "confusion": TableFunction(evaluate.CONFUSION.bind, (), ("method", "k", *_VALIDATION)),
    "thresholds": TableFunction(evaluate.THRESHOLDS.bind, (), ("positive", "method", "k", *_VALIDATION)),
    "tune": TableFunction(evaluate.TUNE.bind, (), ("max_k", "objective", "method", *_VALIDATION)),
    "importance": TableFunction(evaluate.IMPORTANCE.bind, (), ("objective", "method", "k", *_VALIDATION)),
}
