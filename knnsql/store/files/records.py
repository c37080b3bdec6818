"""Parquet and JSON files, whose values come with types."""

import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from knnsql.errors import Error
from knnsql.store.files.cells import Cells, Row, Scan, is_utf8, scratch_file, text_of
from knnsql.store.files.documents import open_document
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import File, exact, split_extension
from knnsql.store.quoting import identifier, literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_JSON_OWN_TYPES = ("boolean", "bigint", "ubigint", "hugeint", "double")


def open_parquet(con: "DuckDBPyConnection", file: File, options: ReadOptions) -> Cells:
    relation = con.sql(f"FROM read_parquet({exact([file.path])}, hive_partitioning = false)")
    return Cells(file, relation.columns, [str(type_) for type_ in relation.types], Scan("read_parquet", (file.path,)))


def open_json(con: "DuckDBPyConnection", file: File, options: ReadOptions) -> Cells:
    """An array of objects, or objects one after another. Strings are typed as the cells of a CSV file are."""
    path, compression = file.path, file.compression
    with text_of(file, options) as text:
        start = text.read(4096)
        if not is_utf8(options):
            path, compression = scratch_file(), None
            with open(path, "w", encoding="utf-8", newline="") as copy:
                copy.write(start)
                shutil.copyfileobj(text, copy)
    opening = "".join(start.split())[:2]
    if opening in ("", "[]"):
        raise Error(f"{file.name} is empty. It needs at least one JSON object.")
    if not opening.startswith(("{", "[{")):
        raise Error(
            f"{file.name} starts with {start.strip()[:20]!r}, but it must hold a JSON array of objects, or one object "
            "a line. Remove what comes before them or, if the text is not UTF-8, give --encoding."
        )

    if opening == "[{" and _last_character(file, options) != "]":
        raise Error(f"{file.name} opens a JSON array but does not end with ]. It may be cut short.")

    is_document = opening[0] == "{" and split_extension(file.name)[1] == ".json"
    if is_document and (table := open_document(con, file, options)):
        return table

    arguments = (
        f", format = '{'array' if opening == '[{' else 'auto'}', records = true, case_insensitive_keys = true, "
        f"compression = {literal(compression or 'none')}"
    )
    every_key = "sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0"
    found = con.sql(f"FROM read_json({exact([path])}, hive_partitioning = false, {every_key}{arguments})")
    types = [_without_guesses(type_) for type_ in found.types]
    columns = dict(zip(found.columns, types, strict=True))
    columns |= dict.fromkeys(_with_long_integers(con, path, arguments, columns), "VARCHAR")
    types = list(columns.values())
    scan = Scan("read_json", (path,), f"{arguments}, columns = {literal(columns)}")

    def rows() -> Iterator[Row]:
        result = con.sql(f"SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM {scan.sql(len(types))}")
        return enumerate((list(row.values()) for batch in result.to_arrow_reader(2048) for row in batch.to_pylist()), 1)

    return Cells(file, found.columns, [None if type_ == "VARCHAR" else type_ for type_ in types], scan, rows, "record")


def _last_character(file: File, options: ReadOptions) -> str:
    last = ""
    with text_of(file, options) as text:
        while chunk := text.read(1 << 20):
            last = chunk.rstrip()[-1:] or last
    return last


def _with_long_integers(con: "DuckDBPyConnection", path: str, arguments: str, columns: dict[str, str]) -> list[str]:
    """The columns in which DuckDB would round an integer beyond 64 bits."""
    texts = {name: "VARCHAR" for name, type_ in columns.items() if type_ == "DOUBLE"}
    if not texts:
        return []
    source = Scan("read_json", (path,), f"{arguments}, columns = {literal(texts)}").sql(len(texts))
    [found] = con.sql(f"SELECT bool_or(regexp_full_match(COLUMNS(*), '-?[0-9]{{19,}}')) FROM {source}").fetchall()
    return [name for name, is_long in zip(texts, found, strict=True) if is_long]


def _without_guesses(type_: Any) -> str:
    """DuckDB takes the string "01-02-03" for a date in the year 1. Here every string is text, at any depth."""
    if type_.id == "list":
        return _without_guesses(type_.children[0][1]) + "[]"
    if type_.id == "struct" and type_.children:
        return f"STRUCT({', '.join(f'{identifier(name)} {_without_guesses(child)}' for name, child in type_.children)})"
    return str(type_) if type_.id in _JSON_OWN_TYPES else "VARCHAR"
