"""Bulk ingest: a client's record batches go into a table."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from knnsql.errors import Error
from knnsql.service.calls import Call
from knnsql.service.flight.ipc import read_upload
from knnsql.service.permissions import needs_write
from knnsql.service.status import StatusError
from knnsql.store import tables
from knnsql.store.quoting import sql

_CREATE, _APPEND, _REPLACE = 1, 2, 3


def ingest(call: Call, command: Any, upload: Iterable[Any]) -> None:
    """Make, replace or add to a table, with all of a client's rows or none."""
    if not call.config.write:
        raise needs_write("to ingest rows")
    call.writes = True
    rows, cursor, schema = read_upload(upload), call.cursor, command.schema or None
    if command.temporary:
        raise Error("A temporary table would last for this request only. Ingest into an ordinary table.")
    if command.catalog and [(command.catalog,)] != cursor.execute("SELECT current_database()").fetchall():
        raise StatusError(
            "NOT_FOUND", f"There is no catalog {command.catalog!r} to ingest into. Leave the catalog out."
        )
    with call.atomic():
        cursor.register("knn__ingest", pa.RecordBatchReader.from_batches(rows.schema, _received(call, rows)))
        existing = tables.stored_name(cursor, command.table, schema)
        if existing is None and command.definition.if_not_exist != _CREATE:
            problem = f"There is no table {command.table!r} to append to."
            raise StatusError("NOT_FOUND", f"{problem} Use the mode create or create_append.")
        if existing is not None and command.definition.if_exists == _REPLACE:
            cursor.execute(sql(t"DROP TABLE {(schema, existing):id}"))
        elif existing is not None and command.definition.if_exists != _APPEND:
            problem = f"There is already a table {existing!r}."
            raise StatusError("ALREADY_EXISTS", f"{problem} Use the mode append or replace, or another name.")
        call.rows = tables.load(cursor, command.table, sql(t"FROM knn__ingest"), True, schema)
        cursor.unregister("knn__ingest")


def _received(call: Call, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Batches for DuckDB to scan. An error in them is recorded, as DuckDB would turn it into a traceback's text."""
    try:
        yield from batches
    except Exception as error:
        call.stopped = call.failure(error)
        raise
