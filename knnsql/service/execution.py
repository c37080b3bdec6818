"""Running a client's SQL: queries that stream, and statements that run to their end."""

import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyRelation, Statement, StatementType

from knnsql.service import permissions
from knnsql.service.calls import Call, buffered
from knnsql.service.conversion import parameter_values, sendable
from knnsql.store import statements

BATCH_ROWS = 65_536
_SEND_ALONE = "Send the query as a request of its own."

type Values = list[Any] | dict[str, Any] | None

_CHANGING_ROWS = {StatementType.INSERT, StatementType.UPDATE, StatementType.DELETE, StatementType.MERGE_INTO}


def parse(call: Call, sql: str) -> list[Statement]:
    """The statements of a request, if the client may send them."""
    script = call.cursor.extract_statements(sql)
    permissions.check(script, call.config.write, call.lease.is_transaction)
    return script


def stream(call: Call, query: Statement, parameters: Iterable[pa.RecordBatch]) -> Generator[Any]:
    """A query's schema, and then its batches as the client takes them."""
    values = next(_rows(call, query, parameters), None)
    return call.stream(_relation(call, query.query, values).to_arrow_reader(BATCH_ROWS))


def execute(call: Call, script: list[Statement], parameters: Iterable[pa.RecordBatch]) -> pa.Table:
    """Run statements to their end, count the rows that they change, and return the last one's result.

    With parameters, the one statement runs once for each row of them, atomically.
    """
    call.writes = True
    call.lease.reusable &= all(
        each.type in {*_CHANGING_ROWS, StatementType.SELECT} or statements.manages(each) for each in script
    )
    if not script[0].named_parameters:
        with call.atomic() if call.lease.is_transaction else nullcontext():
            return [_result(call, statement, None, statement is script[-1]) for statement in script][-1]
    with call.atomic():
        rows = _rows(call, script[0], parameters)
        results = buffered((_result(call, script[0], values, True) for values in rows), _SEND_ALONE)
    return pa.concat_tables(results, promote_options="permissive") if results else pa.table({"Count": [0]})


def result_schema(call: Call, script: list[Statement], strict: bool) -> pa.Schema:
    """The columns that a request will give, without running it. Unless `strict`, an error is left for the run.

    Drivers take a schema with no columns for an update, so unknown columns are described as one of type null.
    """
    last = script[-1]
    if not statements.gives_rows(last):
        return pa.schema([])
    is_query = statements.is_plain_query(script) and last.type == StatementType.SELECT
    query, is_call = re.subn(r"(?i)^\s*CALL\b", "FROM", last.query)
    if is_query or (is_call and len(script) == 1):
        try:
            return _relation(call, query, dict.fromkeys(last.named_parameters) or None).limit(0).to_arrow_table().schema
        except duckdb.Error:
            if strict:
                raise
    return pa.schema([("result", pa.null())])


def _rows(call: Call, statement: Statement, parameters: Iterable[pa.RecordBatch]) -> Iterator[Values]:
    """Each row of parameters: by name if the statement names them, or else by position."""
    by_name = not all(name.isdigit() for name in statement.named_parameters)
    for batch in parameters:
        for row in zip(*(parameter_values(call.cursor, column) for column in batch.columns), strict=True):
            yield dict(zip(batch.schema.names, row, strict=True)) if by_name else list(row)


def _relation(call: Call, sql: str, values: Values) -> DuckDBPyRelation:
    return sendable(call.cursor.sql(statements.bare(sql), params=values))


def _result(call: Call, statement: Statement, values: Values, wanted: bool) -> pa.Table:
    call.check()
    with _relation(call, statement.query, values).to_arrow_reader(BATCH_ROWS) as reader:
        batches = buffered((batch for batch in reader if wanted or not statements.gives_rows(statement)), _SEND_ALONE)
        result = pa.Table.from_batches(batches, reader.schema)
    if statements.gives_rows(statement):
        call.rows += len(result)
    elif result.column_names == ["Count"]:
        call.rows += sum(result["Count"].to_pylist())
    return result
