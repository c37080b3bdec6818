"""Scalar calls in an open transaction, where the examples come through a subquery if DuckDB allows one.

It allows none under an alias that the same SELECT uses again, in a lambda, in RETURNING or in a table function's
argument. There the call gets the committed examples, but only if nothing shows that the transaction sees others.

Two changes do not show, if they leave the columns and the number of rows as they were, and the call then has the latest
committed examples: another connection's commit between BEGIN and the first such call, other than an UPDATE; and two
tables that exchange their names with each other.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from string.templatelib import Template
from typing import Any

import duckdb

from knnsql.errors import Error
from knnsql.functions.binding import Binder
from knnsql.functions.snapshot import Snapshot
from knnsql.functions.statement import Statement
from knnsql.model.definition import Table
from knnsql.store.quoting import Sql, identifier, literal, sql
from knnsql.store.statements import without_parameters
from knnsql.store.transactions import transaction

# An UPDATE that some transaction cannot see keeps at least one block of this size, for the old values.
UNDO_BLOCK = 1 << 18
# So does each tick of the clock since the transaction began, but a small one.
TICK_BLOCK = 1 << 12
_REFUSAL = re.compile(r'{"error":true.*(subquer|has side effects|cannot be volatile)', re.IGNORECASE)


def plan_of(query: Sql | Template, optimize: bool = False) -> Sql:
    """SQL for a query's plan, or its error, as JSON."""
    return sql(t"json_serialize_plan({literal(sql(t'{query}'))}, optimize := {optimize})::VARCHAR")


def allows_subquery(statement: Statement) -> Binder[bool]:
    """The caller plans the whole statement once more, with the subquery, to see whether it is refused."""
    if "allows subquery" not in statement.cache:
        statement.cache["allows subquery"] = True  # for the calls in the trial
        plan = yield t"left({plan_of(without_parameters(statement.context.text or ''))}, 1000)"
        statement.cache["allows subquery"] = not _REFUSAL.match(plan)
    return bool(statement.cache["allows subquery"])


def _scanned_tables(plan: Any) -> Iterator[Table]:
    if isinstance(plan, dict) and plan.get("qname") == {"path": ["seq_scan"]}:
        yield Table(*(plan["function_data"][part] for part in ("catalog", "schema", "table")))
    for child in plan.values() if isinstance(plan, dict) else plan if isinstance(plan, list) else ():
        yield from _scanned_tables(child)


def _is_being_altered(statement: Statement, table: Sql) -> bool:
    """No plan shows an uncommitted ALTER … USING, but even an INSERT of no rows conflicts with it."""
    # A table that takes no INSERT, as in a read-only file, takes no such ALTER either.
    with statement.lock, contextlib.suppress(duckdb.InvalidInputException, duckdb.BinderException):
        try:
            with transaction(statement.side, "ROLLBACK"):
                statement.side.execute(sql(t"INSERT INTO {table} FROM {table} LIMIT 0"))
        except duckdb.TransactionException:
            return True
    return False


def _lookalikes(statement: Statement, table: Table) -> list[Table]:
    """The schema's other tables that have the same columns. One that was renamed to take its place has its plans."""
    query = t"""SELECT table_name, list(column_name ORDER BY column_index ASC) FROM duckdb_columns()
        WHERE database_name = {table.catalog} AND schema_name = {table.schema} GROUP BY table_name"""
    with statement.lock:
        columns = dict(statement.side.execute(sql(query)).fetchall())
    own = columns.pop(table.name, None)
    others = (table._replace(name=name) for name in columns if columns[name] == own)
    return [other for other in others if other not in statement.transaction.copies]


def check_unchanged(snapshot: Snapshot) -> Binder[None]:
    statement = snapshot.statement
    if ("unchanged", snapshot.key) in statement.cache:
        return
    committed = statement.committed
    fingerprint = snapshot.version.rows.fingerprint  # first, so that a commit from now on cannot get into it unnoticed
    plan = committed(question := plan_of(t"FROM {snapshot.loader.source}"))
    is_same = (yield question) == plan
    if statement.transaction.kind == "open":
        is_same = is_same and statement.transaction.fingerprints.setdefault(snapshot.key, fingerprint) == fingerprint
    seen = statement.transaction.tick
    least = UNDO_BLOCK + TICK_BLOCK * (0 if seen is None else statement.shared.ticks - seen)
    for scanned in set(_scanned_tables(json.loads(plan))):
        table = identifier(*scanned)
        if others := _lookalikes(statement, scanned):
            plans = [plan_of(t"FROM {other:id}") for other in others]
            is_same = is_same and (yield t"[{plans:list}]") == committed(t"[{plans:list}]")
        # DuckDB plans a count as a constant, unless rows are being deleted.
        count = committed(question := plan_of(t"SELECT count(*) FROM {table}", optimize=True))
        is_same = is_same and (yield question) == count and "LOGICAL_GET" not in count
        is_same = is_same and not committed(
            t"(SELECT memory_usage_bytes >= {least} FROM duckdb_memory() WHERE tag = 'TRANSACTION') "
            t"AND (SELECT bool_or(has_updates) FROM pragma_storage_info({literal(table)}))"
        )
        is_same = is_same and not _is_being_altered(statement, table)
    if not is_same:
        raise Error(
            f"{snapshot.definition.table.name!r} has changes that this transaction and others see differently, and a "
            "knn function cannot read this transaction's rows where DuckDB allows no subquery: under an alias that "
            "the same SELECT uses again, in a lambda or in RETURNING. Move the call into a subquery, or COMMIT first."
        )
    statement.cache["unchanged", snapshot.key] = True
