"""Running a client's SQL: queries that stream, and statements that run to their end."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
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
# Casts a result to the types that a protocol can send.
type Convert = Callable[[DuckDBPyRelation], DuckDBPyRelation]

_CHANGING_ROWS = {StatementType.INSERT, StatementType.UPDATE, StatementType.DELETE, StatementType.MERGE_INTO}


def parse(call: Call, sql: str) -> list[Statement]:
    """The statements of a request, if the client may send them."""
    script = call.cursor.extract_statements(sql)
    permissions.check(script, call.config.write, call.lease.is_transaction)
    call.lease.reusable &= "setseed" not in sql.lower()  # A seed would fix the next client's random numbers.
    return script


def stream(call: Call, query: Statement, values: Values, convert: Convert = sendable) -> Generator[Any]:
    """A query's schema, and then its batches as the client takes them."""
    return call.stream(convert(_relation(call, query.query, values)).to_arrow_reader(BATCH_ROWS))


def execute(call: Call, script: list[Statement], rows: Iterable[Values], convert: Convert = sendable) -> pa.Table:
    """Run statements to their end, count the rows that they change, and return the last one's result.

    With parameters, the one statement runs once for each row of them, atomically.
    """
    call.writes = True
    call.lease.reusable &= all(
        each.type in {*_CHANGING_ROWS, StatementType.SELECT} or statements.manages(each) for each in script
    )
    rows = iter(rows if script[0].named_parameters else [None])
    if len(first := list(islice(rows, 2))) == 1:
        with call.atomic() if call.lease.is_transaction else nullcontext():
            return [_result(call, statement, first[0], statement is script[-1], convert) for statement in script][-1]
    rows = chain(first, rows)
    with call.atomic():
        results = buffered((_result(call, script[0], values, True, convert) for values in rows), _SEND_ALONE)
    return pa.concat_tables(results, promote_options="permissive") if results else pa.table({"Count": [0]})


def unrun[Described](
    call: Call, script: list[Statement], values: Values, strict: bool, describe: Callable[[DuckDBPyRelation], Described]
) -> Described | None:
    """Describe a request's result, if it can be bound unrun. Unless `strict`, an error is left for the run."""
    query, is_call = re.subn(r"(?i)^\s*CALL\b", "FROM", script[0].query)
    if len(script) == 1 and (is_call or statements.is_plain_query(script) and script[0].type == StatementType.SELECT):
        try:
            return describe(_relation(call, query, values))
        except duckdb.Error:
            if strict:
                raise
    return None


def parameter_rows(call: Call, statement: Statement, parameters: Iterable[pa.RecordBatch]) -> Iterator[Values]:
    """Each row of parameters: by name if the statement names them, or else by position."""
    by_name = not all(name.isdigit() for name in statement.named_parameters)
    for batch in parameters:
        for row in zip(*(parameter_values(call.cursor, column) for column in batch.columns), strict=True):
            yield dict(zip(batch.schema.names, row, strict=True)) if by_name else list(row)


def _relation(call: Call, sql: str, values: Values) -> DuckDBPyRelation:
    return call.cursor.sql(statements.bare(sql), params=values)


def _result(call: Call, statement: Statement, values: Values, wanted: bool, convert: Convert) -> pa.Table:
    call.check()
    with convert(_relation(call, statement.query, values)).to_arrow_reader(BATCH_ROWS) as reader:
        batches = buffered((batch for batch in reader if wanted or not statements.gives_rows(statement)), _SEND_ALONE)
        result = pa.Table.from_batches(batches, reader.schema)
    if statements.gives_rows(statement):
        call.rows += len(result)
    elif result.column_names == ["Count"]:
        call.rows += sum(result["Count"].to_pylist())
    return result
