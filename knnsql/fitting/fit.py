"""Fit: settle a definition, check it against its examples and store it, all in one transaction."""

from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from string.templatelib import Template
from typing import Any, NamedTuple

from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.fitting import defaults, features, time_order
from knnsql.model.definition import Table
from knnsql.model.model import Model
from knnsql.names import find, folded
from knnsql.options import Options
from knnsql.parallel import Workers
from knnsql.search.space import MetricFunction
from knnsql.store import checksums, sources
from knnsql.store.catalog import Catalog
from knnsql.store.loading import Loader
from knnsql.store.quoting import Sql, identifier, sql
from knnsql.store.transactions import transaction
lazy from knnsql.evaluation.autotune import chosen_at_fit

# How the comment starts by which fit knows a table that it made, and so may replace.
COPY_MARK = "Examples copied by knnsql"
# The hash in that comment's checksum, in the copies that came with format 1.
_FORMAT_1_HASH = t"hash(*COLUMNS(*))"
# The comment of a frozen model's table, which fit never replaces.
FROZEN_MARK = "Examples frozen by knnsql"
COMMIT_FIRST = "COMMIT first. In SQL, this error has aborted the open transaction: ROLLBACK, and redo its changes."


class Followed(NamedTuple):
    """A table to follow. If the caller may see other rows under its name, the checksum of those."""

    table: Table
    checksum: str | None = None


class Copied(NamedTuple):
    """A query whose rows are copied, and those of its columns that a data frame holds as categories."""

    query: Sql
    categories: Collection[str] = ()


class Request(NamedTuple):
    database: str
    name: str
    given: Mapping[str, Any]  # the options as the user gave them
    replace: bool
    in_transaction: bool = False
    keeps_order: bool = True  # DuckDB's preserve_insertion_order
    progress: Callable[[float], None] = lambda share: None

    def options(self) -> Options:
        checked_name(self.name)
        options = Options.checked(self.given)
        if not options.label:
            if options.features is None:
                raise Error(
                    "A model needs a label, the column to predict, as in label := 'overdue'. "
                    "For one that only finds neighbours, name its features."
                )
            defaults.check_without_label(self.given)
        return options


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise Error(f"The model's name is {name!r}, but it must be some text, such as 'risk'.")
    return name


def refuse_in_transaction(change: str) -> Error:
    return Error(f"{change} commits at once, so a ROLLBACK could not bring back what it removes. {COMMIT_FIRST}")


def fit(
    con: DuckDBPyConnection,
    request: Request,
    source: Followed | Copied,
    function: MetricFunction | None,
    workers: Workers,
) -> tuple[Model, dict[str, Any]]:
    """Returns the model and what was found. `function` is that of a registered metric."""
    options = request.options()
    with transaction(con):
        catalog = Catalog(con, request.database, create=True)
        catalog.check_not_frozen(request.name)
        if (taken := find(request.name, catalog.rows)) is not None and not request.replace:
            raise Error(f"There is already a model {taken!r}. Add replace := true (--replace), or choose another name.")
        if taken is not None and request.in_transaction:
            raise refuse_in_transaction(f"Replacing the model {taken!r}")
        if isinstance(source, Followed):
            refuse_unseen(con, source)
        table = source.table if isinstance(source, Followed) else _copy(catalog, request, source.query, options)
        kinds, is_table = sources.columns_of(con, identifier(*table)), sources.is_base_table(con, table)
        columns = features.Columns(con, identifier(*table), kinds, has_rowids=is_table and isinstance(source, Followed))
        declared = source.categories if isinstance(source, Copied) else ()
        definition, ignored = features.define(
            columns, request.name, table, request.given, bool(function), None, declared
        )
        rows = Loader(con, definition, present=kinds).load(workers, request.keeps_order, is_table)
        model = defaults.first_model(definition, rows, function, workers)
        time_order.check(model)
        if request.given.get("k") is not None and options.k != "auto":
            model.ks()
        if options.label:
            model = defaults.with_task(model, workers)
        if "auto" in (options.k, options.significance) or (options.metric == "learned" and not function):
            model = chosen_at_fit(model, request.given, workers, request.progress)
        workers.check()
        catalog.save(model.definition, datetime.now(UTC).replace(tzinfo=None, microsecond=0))
    return model, _findings(model, ignored)


def refuse_unseen(con: DuckDBPyConnection, source: Followed) -> None:
    if source.checksum is None:
        return
    committed = _checksum(con, source.table)
    # A view of random() or now() never has the same checksum twice, so its checksum shows nothing.
    if committed != source.checksum and (
        sources.is_base_table(con, source.table) or not _is_volatile(con, source.table, committed)
    ):
        raise Error(
            f"{source.table.name!r} is not as this connection sees it: it has uncommitted changes, or changed "
            f"meanwhile. {COMMIT_FIRST} If a temp table has the same name, write 'temp.' before it to mean that one; "
            "if a WITH clause has, rename it."
        )


def _checksum(con: DuckDBPyConnection, table: Table, *row_hash: Template) -> str:
    return sources.value_of(con, t"SELECT {checksums.of_all_columns(identifier(*table), *row_hash)}")


def _is_volatile(con: DuckDBPyConnection, table: Table, checksum: str) -> bool:
    with con.cursor() as other:
        return any(_checksum(other, table) != checksum for _ in range(3))


def _copy_mark(con: DuckDBPyConnection, table: Table, *row_hash: Template) -> str:
    """It changes with the rows, so that fit never replaces a copy that has been added to or corrected."""
    return f"{COPY_MARK}, checksum {_checksum(con, table, *row_hash)}"


def copy_table(database: str, model: str) -> Table:
    return Table(database, "main", f"{model}_examples")


def _copy(catalog: Catalog, request: Request, query: Sql, options: Options) -> Table:
    con, table = catalog.con, copy_table(request.database, request.name)
    if sources.exists(con, table):
        _check_replaceable(catalog, request, table)
    columns = features.Columns(con, sql(t"({query})"), sources.column_types(con, query))
    features.check_room(columns, options, is_copied=True)
    con.execute(sql(t"CREATE OR REPLACE TABLE {table:id} AS {query}"))
    con.execute(sql(t"COMMENT ON TABLE {table:id} IS {_copy_mark(con, table)}"))
    return table


def _check_replaceable(catalog: Catalog, request: Request, table: Table) -> None:
    comment = sources.comment_of(catalog.con, table) or ""
    others = [
        row.name
        for row in catalog.rows.values()
        if (row.table_catalog, row.table_schema, folded(row.table_name)) == (None, "main", folded(table.name))
        and folded(row.name) != folded(request.name)
    ]
    if comment == FROZEN_MARK:
        cause = "it holds frozen examples"
    elif not comment.startswith(COPY_MARK):
        cause = "knnsql did not make it"
    elif others:
        cause = f"model {others[0]!r} uses it"
    elif comment != _copy_mark(catalog.con, table) and comment != _copy_mark(catalog.con, table, _FORMAT_1_HASH):
        cause = "its rows have changed since they were copied, which would be lost"
    elif not request.replace:
        cause = "replace := true (--replace) is not given"
    elif request.in_transaction:
        raise refuse_in_transaction(f"Replacing the table {table.name!r}")
    else:
        return
    raise Error(
        f"The examples would be copied to {table.name!r}, but that table exists and {cause}. "
        f"Give {table.name!r} as the source, or choose another name for the model, or drop that table yourself."
    )


def _findings(model: Model, ignored: Mapping[str, str]) -> dict[str, Any]:
    definition, options = model.definition, model.options
    scales = model.metric.scaler.scales_in_use()
    return {
        "model": definition.name,
        "task": options.task if options.label else "search",
        "label": options.label or None,
        "features": definition.feature_names,
        "examples_used": len(model.examples),
        "examples_left_out": len(model.rows) - len(model.examples),
        "k": None if options.k == "all" else options.k,
        "weights": options.weights,
        "scale": ", ".join(scales) or "none",
        "significance": options.significance,
        "categories": [feature.name for feature in definition.features if feature.kind == "category"],
        "ignored_columns": [f"{name} ({reason})" for name, reason in ignored.items()],
        "examples_table": definition.table.name,
        "metric": options.metric,
        "id": options.id or "the row number",
    }


# The SQL type of each finding.
FINDINGS = {
    **dict.fromkeys(["model", "task", "label"], "VARCHAR"),
    "features": "VARCHAR[]",
    **dict.fromkeys(["examples_used", "examples_left_out", "k"], "BIGINT"),
    **dict.fromkeys(["weights", "scale"], "VARCHAR"),
    "significance": "MAP(VARCHAR, DOUBLE)",
    **dict.fromkeys(["categories", "ignored_columns"], "VARCHAR[]"),
    **dict.fromkeys(["examples_table", "metric", "id"], "VARCHAR"),
    "warnings": "VARCHAR[]",
}
