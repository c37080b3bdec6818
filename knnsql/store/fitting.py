"""Fit: settle a definition, check it against its examples and store it, all in one transaction."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.model.definition import Table
from knnsql.model.model import Model
from knnsql.options import OBJECTIVES, Options
from knnsql.names import find, folded
from knnsql.neighbors.columns import is_number
from knnsql.parallel import Interrupted, Workers
from knnsql.search.space import Metric
from knnsql.store import features, sources
from knnsql.store.catalog import Catalog
from knnsql.store.checksums import checksum_query
from knnsql.store.loading import Loader
from knnsql.store.quoting import identifier, literal
from knnsql.store.transactions import transaction

# A number label with more distinct values than this is taken for an amount.
MOST_CLASSES = 20
# How the comment starts by which fit knows a table that it made, and so may replace.
COPY_MARK = "Examples copied by knnsql"
COMMIT_FIRST = (
    "COMMIT changes before you fit. In SQL, this error has aborted any open transaction: ROLLBACK and redo them first."
)


class Followed(NamedTuple):
    """A table to follow, and the checksum of it that the caller's own transaction sees."""

    table: Table
    is_view: bool
    checksum: str


class Request(NamedTuple):
    database: str
    name: str
    given: Mapping[str, Any]  # the options as the user gave them
    replace: bool

    def options(self) -> Options:
        if not isinstance(self.name, str) or not self.name.strip():
            raise Error(f"The model's name is {self.name!r}, but it must be some text, such as 'risk'.")
        return Options.checked(self.given)


def fit(
    con: DuckDBPyConnection,
    request: Request,
    source: Followed | str,
    metric_named: Callable[[str], Metric | None],
    workers: Workers,
) -> tuple[Model, dict[str, Any]]:
    """Returns the model and what was found. A source that is text is a query, whose rows are copied."""
    options = request.options()
    metric = metric_named(options.metric)
    with transaction(con):
        catalog = Catalog(con, request.database, create=True)
        if (taken := find(request.name, catalog.rows)) is not None and not request.replace:
            raise Error(f"There is already a model {taken!r}. Add replace := true (--replace), or choose another name.")
        table = source.table if isinstance(source, Followed) else _table_for_copy(catalog, request)
        if isinstance(source, str):
            features.check_room(con, source, sources.column_types(con, source), options)
            con.execute(f"CREATE OR REPLACE TABLE {identifier(*table)} AS {source}")
            con.execute(f"COMMENT ON TABLE {identifier(*table)} IS {literal(_copy_mark(con, table))}")
        try:
            definition, ignored = features.define(con, request.name, table, options)
            loader = Loader(con, definition)
            model = loader.load(metric, workers)
        except Interrupted:
            raise
        except Error:
            _refuse_uncommitted(con, source)  # the likelier cause of a missing column or of no rows
            raise
        _refuse_uncommitted(con, source, loader.checksum)
        features.refuse_numbers_as_text(model)
        model = _settled(model, request.given, workers)
        catalog.save(model.definition)
    return model, _findings(model, ignored)


def _refuse_uncommitted(con: DuckDBPyConnection, source: Followed | str, loaded: str | None = None) -> None:
    if not isinstance(source, Followed) or source.checksum == loaded:
        return
    name = identifier(*source.table)
    query = checksum_query(name, source.is_view, sources.column_types(con, f"FROM {name}"))
    committed = con.execute(query).fetchall()[0][0]
    # A view of random() or now() never has the same checksum twice, so its checksum shows nothing.
    if committed != source.checksum and not (source.is_view and _is_volatile(con, query, committed)):
        raise Error(
            f"{source.table.name!r} is not as this connection sees it: it has uncommitted changes, or changed "
            f"meanwhile. {COMMIT_FIRST} If a temp table has the same name, write 'temp.' before it to mean that one; "
            "if a WITH clause has, rename it."
        )


def _is_volatile(con: DuckDBPyConnection, query: str, checksum: str) -> bool:
    with con.cursor() as other:
        return any(other.execute(query).fetchall()[0][0] != checksum for _ in range(3))


def _copy_mark(con: DuckDBPyConnection, table: Table) -> str:
    """It changes with the rows, so that fit never replaces a copy that has been added to or corrected."""
    return f"{COPY_MARK}, checksum {con.execute(checksum_query(identifier(*table), True, {})).fetchall()[0][0]}"


def _table_for_copy(catalog: Catalog, request: Request) -> Table:
    con, table = catalog.con, Table(request.database, "main", f"{request.name}_examples")
    if not sources.exists(con, table):
        return table
    comment = sources.comment_of(con, table) or ""
    others = [
        row.name
        for row in catalog.rows.values()
        if (row.table_catalog, row.table_schema, folded(row.table_name)) == (None, "main", folded(table.name))
        and folded(row.name) != folded(request.name)
    ]
    if not comment.startswith(COPY_MARK):
        cause = "knnsql did not make it"
    elif others:
        cause = f"model {others[0]!r} uses it"
    elif comment != _copy_mark(con, table):
        cause = "its rows have changed since they were copied, which would be lost"
    elif not request.replace:
        cause = "replace := true (--replace) is not given"
    else:
        return table
    raise Error(
        f"The examples would be copied to {table.name!r}, but that table exists and {cause}. "
        f"Give {table.name!r} as the source, or choose another name for the model, or drop that table yourself."
    )


def _task(model: Model) -> str:
    if model.options.task != "auto":
        return model.options.task
    if not is_number(model.examples.label.type):
        return "classify"
    if len(model.examples.label[:1000].unique()) > MOST_CLASSES or len(model.examples.classes) > MOST_CLASSES:
        return "regress"
    return "regress" if any(label % 1 for label in model.examples.classes.to_pylist()) else "classify"


def _settled(model: Model, given: Mapping[str, Any], workers: Workers) -> Model:
    """The model with no `auto` left, once its options are seen to suit its examples."""
    options = replace(model.options, task=_task(model))
    if options.task == "regress":
        _ = model.examples.values
        if options.class_weights is not None:
            raise Error(
                f"class_weights is for classes, but the task for {options.label!r} is regression. "
                "Leave it out, or add task := 'classify'."
            )
    if options.objective not in (None, *OBJECTIVES[options.task]):
        raise Error(
            f"The objective {options.objective!r} does not suit the task {options.task!r}. "
            f"Choose from {', '.join(OBJECTIVES[options.task])}."
        )
    for label in options.class_weights if isinstance(options.class_weights, dict) else ():
        model.examples.code_of(label)
    if given.get("k") is not None and options.k != "auto":
        model.ks()
    model = model.with_options(options, workers)
    if "auto" in (options.k, options.significance):
        from knnsql.evaluation.autotune import settled

        model = settled(model, workers, choose_weights=given.get("weights") is None)
    return model


def _findings(model: Model, ignored: Mapping[str, str]) -> dict[str, Any]:
    definition, options = model.definition, model.options
    scales = dict.fromkeys(feature.scale for feature in definition.features if feature.kind != "category")
    return {
        "model": definition.name,
        "task": options.task,
        "label": options.label,
        "features": definition.feature_names,
        "examples_used": len(model.examples),
        "examples_left_out": model.table_size - len(model.examples),
        "k": options.k,
        "weights": options.weights,
        "scale": ", ".join(scales) or "none",
        "significance": options.significance,
        "categories": [feature.name for feature in definition.features if feature.kind == "category"],
        "ignored_columns": [f"{name} ({reason})" for name, reason in ignored.items()],
        "examples_table": definition.table.name,
    }


# The SQL type of each finding.
FINDINGS = {
    **dict.fromkeys(["model", "task", "label"], "VARCHAR"),
    "features": "VARCHAR[]",
    **dict.fromkeys(["examples_used", "examples_left_out", "k"], "BIGINT"),
    **dict.fromkeys(["weights", "scale"], "VARCHAR"),
    "significance": "MAP(VARCHAR, DOUBLE)",
    **dict.fromkeys(["categories", "ignored_columns"], "VARCHAR[]"),
    "examples_table": "VARCHAR",
}
