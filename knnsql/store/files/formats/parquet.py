"""Parquet files, whose columns come with types."""

from dataclasses import replace

from duckdb import DuckDBPyConnection

from knnsql.store.files.cells import Cells
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import File
from knnsql.store.files.scan import Scan
from knnsql.store.quoting import Sql, sql


def open_parquet(con: DuckDBPyConnection, file: File, options: ReadOptions) -> Cells:
    scan = Scan(Sql("read_parquet"), 0, (file.path,))
    found = con.sql(sql(t"FROM {scan.named}"))
    return Cells(file, found.columns, list(map(str, found.types)), replace(scan, width=len(found.columns)))
