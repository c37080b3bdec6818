"""Writing a stream of scored batches to a file."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from duckdb import DuckDBPyConnection

from knnsql.batch.records import KEY
from knnsql.store.files.outputs import write_into
from knnsql.store.quoting import Sql, joined

_GROUP_BYTES = 1 << 22
# Arrow's Parquet writer is the faster, but would refuse these types or write them as others.
_NOT_IN_ARROW = r"\b(UUID|JSON|INTERVAL|UNION|GEOMETRY|TIME WITH TIME ZONE)\b"


def write_batches(
    con: DuckDBPyConnection,
    batches: Iterator[pa.Table],
    types: Mapping[str, str | None],
    path: str,
    extension: str,
    record: Callable[[], Any],
) -> None:
    """`types` are columns' SQL types. `record` is called after the last batch, unless DuckDB has to write the file."""
    first = next(batches)
    batches, names = chain([first], batches), first.schema.names
    rare = {name: Sql(type_) for name in names if (type_ := types.get(name)) and re.search(_NOT_IN_ARROW, type_)}
    if extension == ".parquet" and not rare:
        _write_parquet(batches, first.schema, path, record)
        return
    stream = _Stream(first.schema, batches)
    columns = (
        t"#{i}::{rare[name]} AS {name:id}" if name in rare else t"#{i} AS {name:id}" for i, name in enumerate(names, 1)
    )
    with con.cursor() as cursor:
        rows = cursor.from_arrow(stream).project(str(joined(columns)))  # It would take an Sql for a column's name.
        write_into(rows, path, extension, {KEY: json.dumps(record())})
    if stream.failure:
        raise stream.failure


def _row_groups(batches: Iterator[pa.Table]) -> Iterator[list[pa.Table]]:
    """The batches of many small inputs go together, since tiny row groups make a file slow to read."""
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += batch.nbytes
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _write_parquet(batches: Iterator[pa.Table], schema: pa.Schema, path: str, record: Callable[[], Any]) -> None:
    # Looking for repeats among measurements costs more than the rest of writing them, and seldom finds any.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(path, schema, use_dictionary=repeating, store_schema=False) as writer:
        for group in _row_groups(batches):
            writer.write_table(pa.concat_tables(group))
        writer.add_key_value_metadata({KEY: json.dumps(record())})


class _Stream:
    """Batches that DuckDB pulls. Handed a reader itself, it would import pandas; and it would rewrap an error."""

    def __init__(self, schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
        self.schema, self.tables = schema, tables
        self.failure: BaseException | None = None

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches()).__arrow_c_stream__(requested_schema)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            for table in self.tables:
                yield from table.to_batches()
        except (Exception, KeyboardInterrupt) as error:
            self.failure = error
