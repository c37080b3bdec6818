"""Which of a table's columns a new model uses, and as what."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error
from knnsql.model.definition import Definition, Feature, Table
from knnsql.model.model import Model
from knnsql.options import METRICS, Options, check_width
from knnsql.names import find, folded, resolve
from knnsql.store.memory import check_size
from knnsql.store.quoting import identifier
from knnsql.store.sources import NUMBERS, WHOLE_NUMBERS, column_types, from_clause

# With fewer rows than this, unique values are no sign of an identifier.
IDENTIFIER_ROWS = 20
# Unique whole numbers are "nearly consecutive" when their range is at most this times their count.
IDENTIFIER_SPREAD = 1.25
_TEXTS = {"varchar", "uuid", "blob"}
_NAMED_ID = re.compile(r"(^|_)id$|^unnamed: 0$")
_NUMBER_AS_TEXT = re.compile(r"\s*[-+]?[$€£]?\s*(\d[\d,. ]*|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£]?\s*")


def _identifiers_and_empties(con: DuckDBPyConnection, source: str, kinds: dict[str, DuckDBPyType]) -> dict[str, str]:
    """The columns to leave out, each with the reason."""

    def aggregated(names: list[str], *aggregates: str) -> dict[str, list[float]]:
        select = ", ".join(f"[{', '.join(aggregates).format(identifier(name))}]::DOUBLE[]" for name in names)
        values = con.execute(f"SELECT {select} FROM {source}").fetchall()[0] if names else []
        return dict(zip(names, values, strict=True))

    reasons = {name: "an identifier by its name" for name in kinds if _NAMED_ID.search(folded(name))}
    # A value, or a repeat, in the first rows settles most columns without a scan.
    first = con.sql(f"FROM {source} LIMIT 500").to_arrow_table(500)
    blank = [name for name in kinds if name not in reasons and first[name].null_count == len(first)]
    reasons |= {name: "empty" for name, (count,) in aggregated(blank, "count({0})").items() if not count}

    def unique_at_first(types: set[str]) -> list[str]:
        columns = {n: first[n].drop_null() for n, kind in kinds.items() if n not in reasons and kind.id in types}
        return [name for name, column in columns.items() if len(set(column.to_pylist())) == len(column)]

    spans = aggregated(unique_at_first(WHOLE_NUMBERS), "count({0})", "max({0})::DOUBLE - min({0})::DOUBLE + 1")
    suspects = unique_at_first(_TEXTS) + [n for n, (count, span) in spans.items() if span <= count * IDENTIFIER_SPREAD]
    counts = aggregated(suspects, "count({0})", "count(DISTINCT {0})")
    return reasons | {n: "an identifier: all unique" for n, (a, b) in counts.items() if IDENTIFIER_ROWS <= a == b}


def _list_length(con: DuckDBPyConnection, source: str, name: str) -> int | None:
    column = identifier(name)
    lengths = con.execute(f"SELECT len({column}) FROM {source} WHERE len({column}) > 0 LIMIT 1").fetchall()
    return lengths[0][0] if lengths else None


def check_room(con: DuckDBPyConnection, source: Table | str, kinds: dict[str, DuckDBPyType], options: Options) -> None:
    """Refuse a source that is too wide or too long, before its rows are hashed or copied."""
    others = {find(name, kinds) for name in (options.label, options.id or "id", *options.exclude)}
    named = [found for name in options.features or () if (found := find(name, kinds))]
    names = [name for name in named or kinds if name not in others and not _NAMED_ID.search(folded(name))]
    check_width(len(names))
    lists = [name for name in names if kinds[name].id in ("list", "array")]
    spread = sum(_list_length(con, from_clause(source), name) or 0 for name in lists)
    check_width(spread)
    # Any other column may yet be left out as an identifier or as empty, but a copy holds it all the same.
    plain = 0 if isinstance(source, Table) else len(names) - len(lists)
    check_size(con, source, max(spread + plain, 1))


def _feature(con: DuckDBPyConnection, source: str, name: str, kind: DuckDBPyType, options: Options) -> Feature:
    length = None
    element: Any = kind
    if kind.id in ("list", "array"):
        element, length = dict(kind.children)["child"], _list_length(con, source, name)
        if not length:
            raise Error(f"The list column {name!r} has no values, so its length is unknown. Exclude it.")
    dated = element.id == "date" or element.id.startswith("timestamp")
    measured = dated or element.id in NUMBERS | {"time", "time_ns", "interval", "null"}
    if not measured and element.id not in _TEXTS | {"boolean", "enum"}:
        raise Error(f"The column {name!r} has the type {kind}, which cannot be a feature. Exclude it, or cast it.")
    if not measured or name in options.categorical or options.metric == "hamming":
        if options.metric == "cosine" or options.metric not in METRICS:
            raise Error(
                f"The metric {options.metric!r} takes numbers only, but {name!r} is a category. "
                "Exclude that column, or choose another metric."
            )
        return Feature(name, "category", length)
    plain = length is None and options.metric != "cosine"
    scale = options.scale if options.scale != "auto" else "zscore" if plain else "none"
    return Feature(name, "date" if dated else "number", length, scale)


def define(con: DuckDBPyConnection, name: str, table: Table, options: Options) -> tuple[Definition, dict[str, str]]:
    """A definition with the table's own spelling of every column, and the columns left out with the reasons."""
    source = identifier(*table)
    kinds = column_types(con, f"FROM {source}")

    def column(wanted: str) -> str:
        return resolve("column", wanted, kinds, repr(table.name))

    label = column(options.label)
    id_column = column(options.id) if options.id else find("id", kinds.keys() - {label})
    if id_column and kinds[id_column].id in ("list", "array"):
        raise Error(f"The id {id_column!r} is a list, but it must be a single value. Name another column as id.")
    excluded = tuple(map(column, options.exclude))
    categorical = tuple(map(column, options.categorical))
    named = None if options.features is None else list(map(column, options.features))
    names = [n for n in (kinds if named is None else named) if n not in excluded and (named or n != label)]
    if label in names:
        raise Error(f"The label {label!r} cannot also be a feature. Leave it out of the features.")
    if len(set(names)) < len(names):
        raise Error(f"The feature {max(names, key=names.count)!r} is named twice. Name it once, and use significance.")
    if not names:
        raise Error(f"The model has no features. It needs a column of {table.name!r} besides the label {label!r}.")
    check_width(len(names))

    ignored: dict[str, str] = {}
    if named is None:
        weighted = map(column, options.significance) if isinstance(options.significance, dict) else ()
        asked_for = {*categorical, *weighted}
        ignored = _identifiers_and_empties(con, source, {n: kinds[n] for n in names if n not in asked_for})
        if id_column in names:
            ignored[id_column] = "the id"
        if len(ignored) == len(names):
            del ignored[max(reversed(names), key=lambda n: (ignored[n] != "empty", n != id_column))]
        names = [n for n in names if n not in ignored]

    significance = options.significance
    if isinstance(significance, dict):
        significance = {resolve("feature", key, names, f"model {name!r}"): s for key, s in significance.items()}
    options = replace(
        options,
        label=label,
        features=tuple(names),
        exclude=excluded,
        id=id_column,
        categorical=categorical,
        significance=significance,
    )
    features = tuple(_feature(con, source, n, kinds[n], options) for n in names)
    check_width(sum(feature.width for feature in features))
    return Definition(name, table, features, options), ignored


def refuse_numbers_as_text(model: Model) -> None:
    """Compared as equal or different, '41' would be as far from '42' as from '90'."""
    encoding, options = model.encoding, model.options
    for feature, place, codes in zip(encoding.features, encoding.places, encoding.codes, strict=True):
        is_text = model.types[feature.name].startswith("VARCHAR")
        if not is_text or feature.name in options.categorical or options.metric == "hamming":
            continue
        numeric = np.array([bool(_NUMBER_AS_TEXT.fullmatch(key or "")) for key in codes])
        if not numeric.any():
            continue
        sizes = np.bincount(model.labelled.matrix[:, place].ravel().astype(np.intp), minlength=len(codes))
        if 2 * sizes[numeric].sum() > sizes[[bool(key) for key in codes]].sum():
            words = [key for key, code in codes.items() if key and not numeric[code]]
            raise Error(
                f"The column {feature.name!r} is text, but mostly numbers, such as {list(codes)[numeric.argmax()]!r}"
                f"{f' (it also has {words[0]!r})' if words else ''}. If they are amounts, cast the column to a number. "
                f"If they are codes, name it in categorical."
            )
