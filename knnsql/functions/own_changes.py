"""Scalar calls in an open transaction, where the examples come through a subquery if DuckDB allows one.

It allows none under an alias that the same SELECT uses again, in a lambda, in RETURNING or in a table function's
argument. There the call gets the committed examples, but only on proof that every transaction sees the same rows.
Each part of the proof expects an exact value, so a DuckDB that reports something else gets a refusal.
"""

import re
from string.templatelib import Template

from knnsql.errors import Error
from knnsql.functions.binding import Binder
from knnsql.functions.snapshot import Snapshot
from knnsql.functions.statement import Statement
from knnsql.store.quoting import Sql, literal, sql
from knnsql.store.statements import without_parameters

TICK_BYTES = 4096
"""The undo log of one tick of the clock."""
_UNDO_BYTES = t"(SELECT memory_usage_bytes + temporary_storage_bytes FROM duckdb_memory() WHERE tag = 'TRANSACTION')"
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


def _has_no_undo_log(statement: Statement) -> bool:
    """An UPDATE or a change of schema has one while any transaction cannot see it. The ticks must explain it all."""
    seen = statement.transaction.tick
    with statement.lock, statement.shared.ticking:
        ticks = 0 if seen is None else statement.shared.ticks - seen
        return bool(statement.committed(_UNDO_BYTES) == TICK_BYTES * ticks)


def _sees_every_row(snapshot: Snapshot) -> Binder[bool]:
    """Whether no row was ever deleted, and the caller's count, which DuckDB plans as a constant, is that of all."""
    statement, count = snapshot.statement, t"SELECT count(*) FROM {snapshot.loader.source}"
    with statement.lock:
        rows = statement.committed(t"({count})")
        if not snapshot.loader.rowids_count_up():
            return False
    plan = yield (question := plan_of(count, optimize=True))
    return plan == statement.committed(question) and bool(re.search(rf'"value":{rows}\b', plan))


def check_unchanged(snapshot: Snapshot) -> Binder[None]:
    statement = snapshot.statement
    if ("unchanged", snapshot.key) in statement.cache:
        return
    _ = snapshot.version  # first, so that the proof covers any commit that it holds
    # Only once it is loaded is a table known to be in a read-only file.
    if (yield from snapshot.needs_own_rows()) and not (
        (yield from _sees_every_row(snapshot)) and _has_no_undo_log(statement)
    ):
        raise Error(
            f"This transaction may see other rows in {snapshot.definition.table.name!r} than the committed ones, and a "
            "knn function cannot read this transaction's rows where DuckDB allows no subquery: under an alias that "
            "the same SELECT uses again, in a lambda or in RETURNING. Move the call into a subquery, or run it "
            "outside a transaction."
        )
    statement.cache["unchanged", snapshot.key] = True
