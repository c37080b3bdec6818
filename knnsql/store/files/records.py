"""Parquet and JSON files, whose values come with types."""

import shutil
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

from knnsql.errors import Error
from knnsql.store.files.cells import Cells, Row, Scan, is_utf8, scratch_file, text_of
from knnsql.store.files.digits import EXACT_UP_TO
from knnsql.store.files.documents import open_document
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import File, exact, split_extension
from knnsql.store.quoting import identifier, literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# The way to a value in a JSON record: its key, and then more keys, with None for the items of a list.
Way = tuple[str | None, ...]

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
    guessed = dict(zip(found.columns, found.types, strict=True))

    def scan_of(names: Collection[Any], as_text: Collection[Way]) -> Scan:
        columns = {name: _without_guesses(guessed[name], (name,), as_text) for name in names}
        return Scan("read_json", (path,), f"{arguments}, columns = {literal(columns)}")

    changed = _beyond_double(con, [way for name in guessed for way in _doubles(guessed[name], (name,))], scan_of)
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
        beyond_double={found.columns.index(str(way[0])): number for way, number in largest_last},
    )


def _last_character(file: File, options: ReadOptions) -> str:
    last = ""
    with text_of(file, options) as text:
        while chunk := text.read(1 << 20):
            last = chunk.rstrip()[-1:] or last
    return last


def _doubles(type_: Any, way: Way) -> list[Way]:
    """The ways to the values that DuckDB takes for DOUBLE, at any depth."""
    if type_.id in ("list", "struct"):
        steps = [(None if type_.id == "list" else name, child) for name, child in type_.children]
        return [found for step, child in steps for found in _doubles(child, (*way, step))]
    return [way] if type_.id == "double" else []


def _beyond_double(
    con: "DuckDBPyConnection", ways: list[Way], scan_of: Callable[[Collection[Any], Collection[Way]], Scan]
) -> dict[Way, str]:
    """The ways that lead to a number beyond any DOUBLE, or else to a whole one that it would round, with the number."""

    def meeting(condition: str, among: list[Way], as_text: list[Way]) -> dict[Way, str]:
        if not among:
            return {}
        position = {name: i for i, name in enumerate(dict.fromkeys(way[0] for way in among))}
        values = ", ".join(f"max({_met(f'c{position[way[0]]}', way[1:], condition)})" for way in among)
        [row] = con.sql(f"SELECT {values} FROM {scan_of(position, as_text).sql(len(position))}").fetchall()
        return {way: value for way, value in zip(among, row, strict=True) if value is not None}

    # Most files hold no large number, and are not read as text.
    large = list(meeting(f"abs({{0}}) >= {EXACT_UP_TO} AND NOT isnan({{0}})", ways, []))
    rounded = meeting(f"regexp_full_match({{0}}, '-?[0-9]+') AND abs({{0}}::DOUBLE) >= {EXACT_UP_TO}", large, large)
    return rounded | meeting("regexp_matches({0}, '[0-9]') AND isinf({0}::DOUBLE)", large, large)


def _met(value: str, way: Way, condition: str) -> str:
    """SQL for a value at the end of a way that meets a condition, in which {0} stands for it."""
    if not way:
        return f"CASE WHEN {condition.format(value)} THEN {value} END"
    if way[0] is None:
        item = f"item{len(way)}"
        return f"list_max(list_transform({value}, lambda {item}: {_met(item, way[1:], condition)}))"
    return _met(f"({value})[{literal(way[0])}]", way[1:], condition)


def _without_guesses(type_: Any, way: Way, as_text: Collection[Way]) -> str:
    """DuckDB takes the string "01-02-03" for a date in the year 1. Here every string is text, at any depth."""
    if type_.id == "list":
        return _without_guesses(type_.children[0][1], (*way, None), as_text) + "[]"
    if type_.id == "struct" and type_.children:
        fields = (f"{identifier(key)} {_without_guesses(child, (*way, key), as_text)}" for key, child in type_.children)
        return f"STRUCT({', '.join(fields)})"
    return str(type_) if type_.id in _JSON_OWN_TYPES and way not in as_text else "VARCHAR"
