"""Scalar calls in an open transaction, where the examples come through a subquery if DuckDB allows one.

It allows none under an alias that the same SELECT list uses again, in a lambda, in RETURNING or in a table function's
argument. There the call gets the committed examples, but only if nothing shows that the transaction sees others.
"""

import json
from collections.abc import Iterator
from typing import Any

from knnsql.errors import Error
from knnsql.functions.binding import Binder
from knnsql.functions.snapshot import Snapshot
from knnsql.functions.statement import Statement
from knnsql.store.quoting import identifier, literal

# An UPDATE that some transaction cannot see keeps at least one block of this size, for the old values.
UNDO_BLOCK = 1 << 18


def _plan(query: str, optimize: bool = False) -> str:
    return f"json_serialize_plan({literal(query)}, optimize := {optimize})::VARCHAR"


def allows_subquery(statement: Statement) -> Binder[bool]:
    """The caller plans the whole statement once more, with the subquery, to see whether it is refused."""
    if "allows subquery" not in statement.cache:
        statement.cache["allows subquery"] = True  # for the calls in the trial
        plan = yield f"left({_plan(statement.context.text or '')}, 1000)"
        statement.cache["allows subquery"] = not (plan.startswith('{"error":true') and "subquer" in plan.lower())
    return bool(statement.cache["allows subquery"])


def _scanned_tables(plan: Any) -> Iterator[str]:
    if isinstance(plan, dict) and plan.get("name") == "seq_scan":
        yield identifier(*(plan["function_data"][part] for part in ("catalog", "schema", "table")))
    for child in plan.values() if isinstance(plan, dict) else plan if isinstance(plan, list) else ():
        yield from _scanned_tables(child)


def check_unchanged(snapshot: Snapshot) -> Binder[None]:
    statement = snapshot.statement
    if ("unchanged", snapshot.key) in statement.cache:
        return

    def committed(expression: str) -> Any:
        with statement.lock:
            return statement.side.execute(f"SELECT {expression}").fetchall()[0][0]

    _ = snapshot.version  # first, so that a commit from now on cannot get into it unnoticed
    plan = committed(question := _plan(f"FROM {snapshot.loader.source}"))
    is_same = (yield question) == plan
    for table in set(_scanned_tables(json.loads(plan))):
        # DuckDB plans a count as a constant, unless rows are being deleted.
        count = committed(question := _plan(f"SELECT count(*) FROM {table}", optimize=True))
        is_same = is_same and (yield question) == count and "LOGICAL_GET" not in count
        is_same = is_same and not committed(
            f"(SELECT memory_usage_bytes >= {UNDO_BLOCK} FROM duckdb_memory() WHERE tag = 'TRANSACTION') "
            f"AND (SELECT bool_or(has_updates) FROM pragma_storage_info({literal(table)}))"
        )
    if not is_same:
        raise Error(
            f"{snapshot.definition.table.name!r} has changes that this transaction and others see differently, and a "
            "knn function cannot read this transaction's rows where DuckDB allows no subquery: under an alias that "
            "the same SELECT uses again, in a lambda or in RETURNING. Move the call into a subquery, or COMMIT first."
        )
    statement.cache["unchanged", snapshot.key] = True
