"""What a job reads: files, or one table, which is saved to a file so that the job can close the database."""

import os
from dataclasses import replace
from typing import Any

import duckdb

from knnsql.batch.outputs import Output
from knnsql.errors import Error, words_of
from knnsql.store.files.outputs import local_file, partial_beside, write_into
from knnsql.store.files.paths import File, expand, is_path, names_of
from knnsql.store.frames import with_readable_types
from knnsql.store.quoting import identifier, sql
from knnsql.store.sources import is_query, name_parts, query_sql


class Inputs:
    """`names` are all the paths that are read, as given and as found. `unread` are a folder's other files."""

    def __init__(self, con: duckdb.DuckDBPyConnection, given: Any) -> None:
        are_names = isinstance(given, str | os.PathLike | list | tuple)
        names = names_of(given) if are_names else []
        self.table = _table(con, names) if are_names else _frame(con, given)
        self.unread: list[str] = []
        if self.table is None:
            self.files = expand(con, names, self.unread)
            self.names = [*map(os.path.expanduser, names), *(file.name for file in self.files)]
        else:
            name = name_parts(names[0])[-1].replace(os.sep, "_") if names else "the data frame"
            name = "the query" if names and is_query(names[0]) else name
            self.files = [File(name, os.path.abspath(f"{name}.parquet"), os.getcwd(), "parquet")]
            self.names = []

    def materialize(self, outputs: list[Output]) -> list[Output]:
        """The outputs with inputs that are all files. A table's goes beside its output, where workers can see it."""
        if self.table is None:
            return outputs
        [output], table, self.table = outputs, self.table, None
        file = replace(output.inputs[0], path=partial_beside(output.path))
        try:
            with local_file(file.path, output.name) as local:
                write_into(table, local, ".parquet", None)
        except duckdb.Error as error:
            raise Error(f"Cannot read {file.name}: {words_of(error)}") from error
        return [replace(output, inputs=(file,))]


def _table(con: duckdb.DuckDBPyConnection, names: list[str]) -> duckdb.DuckDBPyRelation | None:
    """The table, view or query that a lone name stands for. A name that is none may be a file's or a folder's."""
    if len(names) != 1 or not names[0] or (is_path(names[0]) and not is_query(names[0])):
        return None
    try:
        source = query_sql(names[0]) if is_query(names[0]) else identifier(*name_parts(names[0]))
        return con.sql(sql(t"FROM {source}"))
    except (duckdb.CatalogException, duckdb.BinderException) as error:
        if os.path.exists(os.path.expanduser(names[0])) or set(names[0]) & set("?["):
            return None
        cause = str(error).splitlines()[0]
        raise Error(f"{names[0]} is no file or folder, and cannot be read as a table. {cause}") from None
    except duckdb.Error as error:
        raise Error(f"Cannot read {names[0]}: {words_of(error)}") from error


def _frame(con: duckdb.DuckDBPyConnection, frame: Any) -> duckdb.DuckDBPyRelation:
    if isinstance(frame, duckdb.DuckDBPyRelation):
        return frame
    if type(frame).__module__.startswith("pandas"):
        return con.from_df(with_readable_types(frame))
    if hasattr(frame, "__arrow_c_stream__") or type(frame).__name__ == "LazyFrame":
        return con.from_arrow(with_readable_types(frame))
    raise Error(f"The input is a {type(frame).__name__}, but it must be paths, a table's name or a data frame.")
