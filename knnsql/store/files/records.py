"""Parquet and JSON files, whose values come with types."""

import codecs
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.store.files.cells import Cells, Row, open_text
from knnsql.store.files.documents import open_document
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import File, split_extension, sql_paths
from knnsql.store.files.scan import Scan, temporary_copy
from knnsql.store.quoting import identifier, literal

# The path to a value in a JSON record: its key, and then more keys, with None for the items of a list.
KeyPath = tuple[str | None, ...]

_EXACT_UP_TO = 2**53  # DOUBLE holds every integer below this.
_JSON_OWN_TYPES = ("boolean", "bigint", "ubigint", "hugeint", "double")


def open_parquet(con: DuckDBPyConnection, file: File, options: ReadOptions) -> Cells:
    relation = con.sql(f"FROM read_parquet({sql_paths([file.path])}, hive_partitioning = false)")
    return Cells(file, relation.columns, [str(type_) for type_ in relation.types], Scan("read_parquet", (file.path,)))


def open_json(con: DuckDBPyConnection, file: File, options: ReadOptions) -> Cells:
    """An array of objects, or objects one after another. Strings are typed as the cells of a CSV file are."""
    with open_text(file, options) as text:
        start = text.read(4096)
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

    whole = Scan("read_json", (file.path,))
    if not options.is_utf8:
        with open_text(file, options) as text:
            whole = temporary_copy("read_json", lambda copy: shutil.copyfileobj(text, codecs.getwriter("utf-8")(copy)))
    arguments = (
        f", format = '{'array' if opening == '[{' else 'auto'}', records = true, case_insensitive_keys = true, "
        f"compression = {literal(file.compression if file.compression and options.is_utf8 else 'none')}"
    )
    every_key = "sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0"
    found = con.sql(f"FROM read_json({sql_paths(whole.paths)}, hive_partitioning = false, {every_key}{arguments})")
    guessed = dict(zip(found.columns, found.types, strict=True))

    def scan_of(names: Collection[Any], as_text: Collection[KeyPath]) -> Scan:
        columns = {name: _without_guesses(guessed[name], (name,), as_text) for name in names}
        return replace(whole, arguments=f"{arguments}, columns = {literal(columns)}")

    changed = _beyond_double(con, [path for name in guessed for path in _doubles(guessed[name], (name,))], scan_of)
    types = [_without_guesses(type_, (name,), changed) for name, type_ in guessed.items()]
    scan = scan_of(guessed, changed)

    def rows() -> Iterator[Row]:
        result = con.sql(f"SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM {scan.sql(len(types))}")
        return enumerate((list(row.values()) for batch in result.to_arrow_reader(2048) for row in batch.to_pylist()), 1)

    largest_last = sorted(changed.items(), key=lambda item: abs(float(item[1])))
    return Cells(
        file,
        found.columns,
        [None if type_ == "VARCHAR" else type_ for type_ in types],
        scan,
        rows,
        "record",
        beyond_double={found.columns.index(str(path[0])): number for path, number in largest_last},
    )


def _last_character(file: File, options: ReadOptions) -> str:
    last = ""
    with open_text(file, options) as text:
        while chunk := text.read(1 << 20):
            last = chunk.rstrip()[-1:] or last
    return last


def _doubles(type_: Any, path: KeyPath) -> list[KeyPath]:
    """The paths to the values that DuckDB takes for DOUBLE, at any depth."""
    if type_.id in ("list", "struct"):
        steps = [(None if type_.id == "list" else name, child) for name, child in type_.children]
        return [found for step, child in steps for found in _doubles(child, (*path, step))]
    return [path] if type_.id == "double" else []


def _beyond_double(
    con: DuckDBPyConnection, paths: list[KeyPath], scan_of: Callable[[Collection[Any], Collection[KeyPath]], Scan]
) -> dict[KeyPath, str]:
    """The paths that lead to a number beyond any DOUBLE, or else to an integer that it would round, with the number."""

    def search(condition: str, among: list[KeyPath], as_text: list[KeyPath]) -> dict[KeyPath, str]:
        if not among:
            return {}
        position = {name: i for i, name in enumerate(dict.fromkeys(path[0] for path in among))}
        values = ", ".join(f"max({_find(f'c{position[path[0]]}', path[1:], condition)})" for path in among)
        [row] = con.sql(f"SELECT {values} FROM {scan_of(position, as_text).sql(len(position))}").fetchall()
        return {path: value for path, value in zip(among, row, strict=True) if value is not None}

    # Most files hold no large number, and are not read as text.
    large = list(search(f"abs({{0}}) >= {_EXACT_UP_TO} AND NOT isnan({{0}})", paths, []))
    rounded = search(f"regexp_full_match({{0}}, '-?[0-9]+') AND abs({{0}}::DOUBLE) >= {_EXACT_UP_TO}", large, large)
    return rounded | search("regexp_matches({0}, '[0-9]') AND isinf({0}::DOUBLE)", large, large)


def _find(value: str, path: KeyPath, condition: str) -> str:
    """SQL for a value at the end of a path that meets a condition, in which {0} stands for it."""
    if not path:
        return f"CASE WHEN {condition.format(value)} THEN {value} END"
    if path[0] is None:
        item = f"item{len(path)}"
        return f"list_max(list_transform({value}, lambda {item}: {_find(item, path[1:], condition)}))"
    return _find(f"({value})[{literal(path[0])}]", path[1:], condition)


def _without_guesses(type_: Any, path: KeyPath, as_text: Collection[KeyPath]) -> str:
    """DuckDB takes the string "01-02-03" for a date in the year 1. Here every string is text, at any depth."""
    if type_.id == "list":
        return _without_guesses(type_.children[0][1], (*path, None), as_text) + "[]"
    if type_.id == "struct" and type_.children:
        fields = (
            f"{identifier(key)} {_without_guesses(child, (*path, key), as_text)}" for key, child in type_.children
        )
        return f"STRUCT({', '.join(fields)})"
    return str(type_) if type_.id in _JSON_OWN_TYPES and path not in as_text else "VARCHAR"
