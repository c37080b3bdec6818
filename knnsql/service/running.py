"""Running a client's SQL: streamed queries, statements that act at once, and bulk ingest."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyRelation, Statement, StatementType

from knnsql.errors import Error
from knnsql.service import rules
from knnsql.service.columns import sendable
from knnsql.service.engine import Call, Engine
from knnsql.store import statements, tables
from knnsql.store.quoting import identifier

BATCH_ROWS = 65_536
BATCH_BYTES = 2 * 2**20
"""Half of the 4 MiB that a gRPC client takes in one message unless it is told otherwise."""
HELD_BYTES = 64 * 2**20

Values = list[Any] | dict[str, Any] | None

_CHANGING_ROWS = {StatementType.INSERT, StatementType.UPDATE, StatementType.DELETE, StatementType.MERGE_INTO}
_CREATE, _APPEND, _REPLACE = 1, 2, 3


def parsed(call: Call, sql: str, write: bool) -> list[Statement]:
    """The statements of a request that the rules allow."""
    script = call.cursor.extract_statements(sql)
    rules.check(script, write)
    if len(script) > 1 and any(statement.named_parameters for statement in script):
        raise Error("A request with parameters must be a single statement. Send the statements one by one.")
    return script


def stream(engine: Engine, context: Any, sql: str, parameters: pa.Table | None) -> Generator[Any, None, None]:
    """A query's schema, and then its batches as the client takes them."""
    with engine.call(context, sql) as call:
        script = parsed(call, sql, engine.settings.write)
        if not rules.is_plain_query(script):
            raise Error("This ticket is not for a query. Use the ticket that the server gave out.")
        values = next(_rows(script[0], [] if parameters is None else [parameters]), None)
        with _relation(call, script[0], values).to_arrow_reader(BATCH_ROWS) as reader:
            yield reader.schema
            for batch in reader:
                call.check()
                call.rows += len(batch)
                yield from pieces(batch)


def pieces(batch: pa.RecordBatch) -> Iterator[pa.Table]:
    """A batch in slices that each fit in a message. They are tables, or Flight would leave out an ENUM's values."""
    if len(batch) > 1 and batch.nbytes > BATCH_BYTES:
        half = len(batch) // 2
        yield from pieces(batch.slice(0, half))
        yield from pieces(batch.slice(half))
    else:
        yield pa.Table.from_batches([batch])


def execute(call: Call, script: list[Statement], parameters: Iterable[Any]) -> pa.Table:
    """Run statements to their end, count the rows that they change, and return the last one's result.

    With parameters, the one statement runs once for each row of them, all in one transaction.
    """
    call.reusable = all(
        each.type in {*_CHANGING_ROWS, StatementType.SELECT} or statements.manages(each) for each in script
    )
    if not script[0].named_parameters:
        return [_result(call, statement, None, statement is script[-1]) for statement in script][-1]
    with _transaction(call):
        results = _within_limit(_result(call, script[0], values, True) for values in _rows(script[0], parameters))
    return pa.concat_tables(results, promote_options="permissive") if results else pa.table({"Count": [0]})


def result_schema(call: Call, script: list[Statement]) -> pa.Schema:
    """The columns that a request will give, without running it. Drivers take a schema with none for an update."""
    last = script[-1]
    if not (statements.gives_rows(last) and statements.only_reads(last)):
        return pa.schema([])
    if len(script) == 1 and last.type == StatementType.SELECT and rules.is_plain_query(script):
        try:
            relation = _relation(call, last, dict.fromkeys(last.named_parameters) or None)
            return relation.limit(0).to_arrow_table().schema
        except duckdb.Error:
            if not last.named_parameters:
                raise
    return pa.schema([("result", pa.null())])


def ingest(call: Call, command: Any, rows: pa.RecordBatchReader) -> None:
    """Make, replace or add to a table, with all of a client's rows or none."""
    cursor, schema = call.cursor, command.schema or None
    if command.temporary:
        raise Error("A temporary table would last for this request only. Ingest into an ordinary table.")
    if command.catalog and [(command.catalog,)] != cursor.execute("SELECT current_database()").fetchall():
        raise Error(f"There is no catalog {command.catalog!r} to ingest into. Leave the catalog out.")
    cursor.register("knn__ingest", rows)
    with _transaction(call):
        existing = tables.stored_name(cursor, command.table, schema)
        if existing is None and command.definition.if_not_exist != _CREATE:
            raise Error(f"There is no table {command.table!r} to append to. Use the mode create or create_append.")
        if existing is not None and command.definition.if_exists == _REPLACE:
            cursor.execute(f"DROP TABLE {identifier(schema, existing)}")
        elif existing is not None and command.definition.if_exists != _APPEND:
            raise Error(f"There is already a table {existing!r}. Use the mode append or replace, or another name.")
        call.rows = tables.load(cursor, command.table, "FROM knn__ingest", True, schema)
    cursor.unregister("knn__ingest")


@contextmanager
def _transaction(call: Call) -> Iterator[None]:
    """On a failure the cursor is closed, and that rolls back."""
    reusable, call.reusable = call.reusable, False
    call.cursor.begin()
    yield
    call.check()  # A client that goes away halfway through its rows looks like one that has sent them all.
    call.cursor.commit()
    call.reusable = reusable


def _rows(statement: Statement, parameters: Iterable[Any]) -> Iterator[Values]:
    """Each row of parameters: by name if the statement names them, or else by position."""
    by_name = not all(name.isdigit() for name in statement.named_parameters)
    for batch in parameters:
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield dict(zip(batch.schema.names, row, strict=True)) if by_name else list(row)


def _relation(call: Call, statement: Statement, values: Values) -> DuckDBPyRelation:
    return sendable(call.cursor.sql(statements.bare(statement.query), params=values))


def _result(call: Call, statement: Statement, values: Values, wanted: bool) -> pa.Table:
    call.check()
    with _relation(call, statement, values).to_arrow_reader(BATCH_ROWS) as reader:
        batches = _within_limit(batch for batch in reader if wanted or not statements.gives_rows(statement))
        result = pa.Table.from_batches(batches, reader.schema)
    if statements.gives_rows(statement):
        call.rows += len(result)
    elif result.column_names == ["Count"]:
        call.rows += sum(result["Count"].to_pylist())
    return result


def _within_limit(results: Iterable[Any]) -> list[Any]:
    kept, size = [], 0
    for result in results:
        kept.append(result)
        size += result.nbytes
        if size > HELD_BYTES:
            raise Error(
                f"The request ran, but its result is over {HELD_BYTES >> 20} MiB, and only the result of a lone query "
                "is streamed. Send the query as a request of its own."
            )
    return kept
