"""Writing an output again with wider types for some of its input's columns, and with the scores that it has."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from duckdb import DuckDBPyConnection

from knnsql.batch.outputs import Output
from knnsql.batch.sinks import write_batches
from knnsql.errors import Error
from knnsql.names import folded
from knnsql.store.files import objects
from knnsql.store.files.outputs import atomic_write
from knnsql.store.files.paths import prepare
from knnsql.store.files.reading import TypedFile, file_errors
from knnsql.store.files.scan import Scan, cell_at
from knnsql.store.files.union import schema_of, select_one
from knnsql.store.quoting import Sql, sql
from knnsql.store.sources import value_of


def widen(
    con: DuckDBPyConnection,
    output: Output,
    record: dict[str, Any],
    typed: TypedFile,
    batch_rows: Callable[[int], int],
    check: Callable[[], None],
) -> None:
    """The columns that change are read from the input again: cast twice, the code 7 would become '7.0'."""
    before, kinds = record["types_written"], record["kinds"]
    after = {name: output.types.get(folded(name), type_) for name, type_ in before.items()}
    changed = {name: type_ for name, type_ in after.items() if type_ != before[name]}
    with file_errors(typed.file):
        with objects.open_binary(output.path) as stream:
            stored = pq.read_metadata(stream)
        names, schema = stored.schema.to_arrow_schema().names, schema_of(con, [typed], kinds)
        if changed.keys() - schema.keys() or value_of(con, t"SELECT count(*) FROM {typed.rows}") != stored.num_rows:
            raise Error(
                f"{output.name} needs wider types, but {typed.file.name} no longer reads as the rows that were "
                "scored. Remove that output to have it scored again."
            )
        prepare(con, output.path)
        columns = (t"input.{name:id}" if name in changed else t"cells.{cell_at(i)}" for i, name in enumerate(names))
        scored = Scan(Sql("read_parquet"), len(names), (output.path,)).source
        again = select_one(con, typed, kinds, schema | changed)
        rows = con.sql(sql(t"SELECT {columns:list} FROM {scored} POSITIONAL JOIN ({again}) AS input"))
        types = dict(zip(names, map(str, rows.types), strict=True))
        with atomic_write(output.path, output.name, check) as path:
            reader = rows.to_arrow_reader(batch_rows(len(names)))

            def named(batches: list[pa.RecordBatch]) -> pa.Table:
                check()
                return pa.Table.from_batches(batches, reader.schema).rename_columns(names)

            tables = (named([batch]) for batch in reader) if stored.num_rows else iter([named([])])
            write_batches(con, tables, types, path, ".parquet", lambda: record | {"types_written": after})
