"""knn_fit, knn_freeze, knn_use and knn_drop. Each commits at once, on the side cursor."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from string.templatelib import Template
from typing import Any

import duckdb
import pyarrow as pa

from knnsql.errors import Error
from knnsql.fitting import features, freeze
from knnsql.fitting import fit as fitting
from knnsql.fitting.fit import Copied, Followed, Request
from knnsql.functions.binding import Binder, Collector, ColumnsOf, Deferred, Kinds, from_result, struct_type
from knnsql.functions.own_changes import plan_of
from knnsql.functions.statement import Statement
from knnsql.model.definition import Table
from knnsql.names import find
from knnsql.options import NAMES, flag
from knnsql.store import checksums, files, frames, memory, sources
from knnsql.store.catalog import Catalog
from knnsql.store.quoting import Sql, identifier, joined, sql, struct_of
from knnsql.store.sources import is_query, query_sql
from knnsql.store.transactions import transaction

type Findings = dict[str, Any]


@contextlib.contextmanager
def writing(statement: Statement) -> Iterator[None]:
    """One change to the models at a time, so that two never conflict."""
    with statement.lock, statement.shared.writing:
        try:
            yield
        except duckdb.InterruptException:
            raise
        except duckdb.Error as error:
            if statement.committed(
                t"(SELECT readonly FROM duckdb_databases() WHERE database_name = {statement.database})"
            ):
                raise Error(
                    f"The database {statement.database!r} is read-only, so its models cannot change. "
                    "Open it for writing."
                ) from None
            raise Error(f"{error}\nNothing was changed.") from error
        except MemoryError:
            raise Error("The examples do not fit in memory. Fit on a view with fewer rows or features.") from None
        statement.transaction.catalogs.clear()  # a transaction sees its own fit, use or drop


def _fit(statement: Statement, request: Request, source: Followed | Copied) -> Findings:
    function = statement.shared.metric(request.options().metric)
    with writing(statement):
        model, found = fitting.fit(statement.side, request, source, function, statement.workers)
        statement.shared.keep(request.database, request.name, model)
    if isinstance(source, Copied):
        statement.transaction.copies.add(model.definition.table)
    return found | {"warnings": statement.notices.messages}


def _fit_rows(
    statement: Statement,
    request: Request,
    rows: object,
    select: Sql | Template = t"*",
    categories: Collection[str] = (),
) -> Findings:
    with statement.registered(rows) as name:
        return _fit(statement, request, Copied(sql(t"SELECT {select} FROM {name}"), categories))


def _fit_files(statement: Statement, request: Request, paths: Any, reading: files.ReadOptions) -> Findings:
    """Fit on a copy of files, in which ids, codes and classes keep their spellings."""
    options = request.options()
    codes = {options.id: "id"} if options.id else {}
    codes |= dict.fromkeys(filter(None, [options.label, options.before, options.order_by]), "any")
    codes |= dict.fromkeys(options.features or (), "any")
    codes |= dict.fromkeys(options.categorical + options.text + options.same, "category")
    if options.task == "classify":
        codes[options.label] = "class"
    with statement.lock:
        return _fit(statement, request, Copied(files.select(statement.side, paths, reading, codes, others=None)))


def _binds(name: Sql) -> Template:
    """SQL for whether the caller has such a table."""
    return t"""NOT starts_with({plan_of(t"DESCRIBE {name}")}, '{{"error":true,"error_type":"catalog"')"""


def _may_be_clause(statement: Statement, name: str) -> bool:
    """Whether the statement may have a WITH clause of this name."""
    name = re.escape(name).replace('"', '"+')
    return bool(re.search(rf"""(?is)\bwith\b.*{name}["']?\s*(\(|as\b|using\b|--|/\*)""", statement.context.text or ""))


def _check_view(statement: Statement, request: Request, view: Table) -> None:
    try:
        kinds = sources.columns_of(statement.side, identifier(*view))
    except duckdb.CatalogException as error:
        raise Error(
            f"A model cannot follow the view {view.name!r}: {str(error).splitlines()[0]} A view of examples may "
            "use no temp table, data frame or knn function. Store its rows with CREATE TABLE, and fit on that."
        ) from None
    features.check_room(features.Columns(statement.side, identifier(*view), kinds), request.options(), is_copied=False)


def _following(
    statement: Statement, request: Request, source: str, table: Table, may_differ: bool
) -> Binder[Deferred[Findings]]:
    with statement.lock:
        if not sources.is_base_table(statement.side, table):
            _check_view(statement, request, table)
    parts = [source] if table.name == source else sources.name_parts(source)
    # Comparing checksums fails under another connection's writes, so it is done only where it can tell something.
    if len(parts) == 1 and not may_differ:
        plans_differ = t"{plan_of(t'FROM {parts[0]:id}')} <> {plan_of(t'FROM {table:id}')}"
        may_differ = _may_be_clause(statement, parts[0]) or (yield plans_differ)
    checksum = [checksums.of_all_columns(identifier(*parts))] if may_differ else []
    return Deferred(lambda seen=None: _fit(statement, request, Followed(table, seen)), *checksum)


def _copying(statement: Statement, request: Request, source: str, in_transaction: bool) -> Binder[Deferred[Findings]]:
    """A query, a temp table, a data frame or a WITH clause: only the caller sees its rows."""
    parts = sources.name_parts(source)
    rows = query_sql(source) if is_query(source) else identifier(*parts)
    if in_transaction and not is_query(source) and parts[0].lower() != "temp":
        stored = identifier(*parts) if len(parts) > 1 else identifier(statement.database, *parts)
        if (yield _binds(stored)) and not (yield _binds(identifier("temp", "main", parts[-1]))):
            raise Error(f"The table {source!r} is not committed. {fitting.COMMIT_FIRST}")
    kinds: Kinds = yield ColumnsOf(rows)
    if lossy := re.search(r" (BIT|BIGNUM|UHUGEINT|TIME WITH TIME ZONE)(\[\d*\])*[,)]", struct_type(kinds)):
        raise Error(
            f"{source!r} has a {lossy[1]} column, which cannot be copied whole. Cast it, or fit on a stored table."
        )
    row = struct_of({name: identifier(name) for name in kinds})
    likely = features.likely_features(kinds, request.options())
    numbered, width = checksums.numbered(rows), max(len(likely), 1)

    def has_room(count: int) -> str:
        memory.check_count(lambda _: count, width)
        return "true"

    # Counting is far quicker than collecting. But a name may stand for an Arrow stream, which can be read only once,
    # and the size of lists shows only as they are collected.
    if (is_query(source) or _may_be_clause(statement, parts[0])) and not any(map(sources.is_list, kinds.values())):
        count = t"SELECT count(*) FROM (SELECT 1 FROM {rows} LIMIT {memory.most_rows(width) + 1})"
        numbered = sql(t"(FROM {numbered} WHERE (SELECT knn__call({statement.handle(has_room)}, ({count}))::BOOLEAN))")
    # Arrow has no ENUM or HUGEINT, so the rows get their SQL types back.
    select = joined(t"{name:id}::{kind} AS {name:id}" for name, kind in kinds.items())
    no_rows = pa.table({name: pa.nulls(0) for name in kinds})
    spread = [name for name in likely if not find(name, request.options().sets)]
    return Collector(statement, numbered, row, spread).then(
        lambda table: _fit_rows(statement, request, table or no_rows, select)
    )


def plan(
    statement: Statement, name: Any, source: Any, given: dict[str, Any], replace: Any, reading: Any
) -> Binder[Deferred[Findings]]:
    """The source is text, a path, or a data frame that DuckDB can read."""
    kind, reading = (yield from statement.transaction_kind()), statement.reading(reading)
    request = Request(
        statement.database,
        name,
        given,
        flag("replace", replace),
        kind == "open",
        statement.context.keeps_order,
        statement.session.progress,
    )
    request.options()
    if hasattr(source, "__fspath__"):
        return Deferred(lambda: _fit_files(statement, request, source, reading))
    if not isinstance(source, str):
        return Deferred(lambda: _fit_rows(statement, request, source, categories=frames.declared_categories(source)))
    if table := statement.table_named(source):
        may_differ = kind != "automatic" and table not in statement.transaction.copies
        return (yield from _following(statement, request, source, table, may_differ))
    if files.is_path(source) and not is_query(source):
        return Deferred(lambda: _fit_files(statement, request, source, reading))
    return (yield from _copying(statement, request, source, kind != "automatic"))


def _one_row(statement: Statement, row: Deferred[dict[str, Any]], types: Mapping[str, str]) -> Sql:
    return from_result(
        statement.json_result(row), t'SELECT unnest(from_json(result, {json.dumps(types)})) FROM "knn done"'
    )


def bind_fit(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    options, source = {name: given[name] for name in NAMES}, sources.check_text(given["source"])
    found = yield from plan(statement, given["name"], source, options, given["replace"] or False, given["reading"])
    return _one_row(statement, found, fitting.FINDINGS)


def bind_freeze(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    name, new_name = fitting.checked_name(given["name"]), fitting.checked_name(given["new_name"])
    checksum = []
    if (yield from statement.transaction_kind()) != "automatic":
        table = statement.catalog().definition(name).table
        checksum = [] if table in statement.transaction.copies else [checksums.of_all_columns(identifier(*table))]

    def run(seen: str | None = None) -> Findings:
        side, database, ordered = statement.side, statement.database, statement.context.keeps_order
        with writing(statement):
            result = freeze.freeze(side, database, name, new_name, seen, ordered, statement.workers)
        statement.transaction.copies.add(fitting.copy_table(database, new_name))
        return result

    return _one_row(statement, Deferred(run, *checksum), freeze.RESULT)


def _changing(statement: Statement, name: object, column: str, change: Callable[[Catalog, str], str]) -> Sql:
    """SQL that changes one model, and returns its name in this column."""
    checked = fitting.checked_name(name)

    def run() -> dict[str, str]:
        with writing(statement):
            catalog = Catalog(statement.side, statement.database)
            with transaction(statement.side):
                return {column: change(catalog, checked)}

    return _one_row(statement, Deferred(run), {column: "VARCHAR"})


def bind_use(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    yield from ()
    return _changing(statement, given["name"], "default_model", Catalog.use)


def bind_drop(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    def drop(catalog: Catalog, name: str) -> str:
        if statement.transaction.kind == "open":
            raise fitting.refuse_in_transaction(f"Dropping the model {catalog.row(name).name!r}")
        statement.shared.keep(statement.database, name, None)
        return catalog.drop(name)

    yield from statement.transaction_kind()
    return _changing(statement, given["name"], "dropped", drop)
