"""The one row that NAME=VALUE pairs stand for: typed in full, or picked from a table or file."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

import typer

from knnsql.errors import Error, listed
from knnsql.store.quoting import identifier, literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from knnsql.functions.snapshot import Snapshot


def _values(pairs: list[str], kind: str, names: Collection[str], where: str) -> dict[str, str]:
    """The text given for each name. Both a name and a value may hold an equals sign."""
    from knnsql.names import find, resolve

    given = {}
    for pair in pairs:
        if "=" not in pair:
            raise typer.BadParameter(f"{pair!r} has no value. Write each {kind} as in age=42.", param_hint="NAME=VALUE")
        cuts = [at for at, letter in enumerate(pair) if letter == "="]
        cut = next((at for at in cuts if find(pair[:at], names)), cuts[0])
        name = resolve(kind, pair[:cut], names, where)
        if name in given:
            raise Error(f"{name!r} is given twice. Give each {kind} once.")
        given[name] = pair[cut + 1 :]
    return given


def typed_sql(con: DuckDBPyConnection, snapshot: Snapshot, pairs: list[str]) -> str:
    """A query for the row that has these features. An empty value is a missing one."""
    from knnsql.model.explanation import raw_type

    definition = snapshot.definition
    given = _values(pairs, "feature", definition.input_names, f"model {definition.name!r}")
    if absent := [name for name in definition.input_names if name not in given]:
        raise Error(
            f"Model {definition.name!r} also needs {listed(absent)}. "
            f"Add {absent[0]}=VALUE, or {absent[0]}= for a value that is missing."
        )
    fields = []
    for feature in {feature.name: feature for feature in definition.inputs}.values():
        own, text = snapshot.loader.types[feature.name], given[feature.name]
        # A number is not bent to the column's type, and a category need not be one that its ENUM has.
        rounds = re.match(r"\w*INT(EGER)?\b|DECIMAL", own) and (feature.kind != "category" or "." in text)
        kind = raw_type(feature, own) if rounds or own.startswith("ENUM") else own
        value = f"CAST({literal(text or None)} AS {kind})"
        if text and con.execute(f"SELECT TRY_{value} IS NULL").fetchall()[0][0]:
            wanted = f"a list of {feature.length}, as in [1, 2]" if feature.length else f"a {feature.kind}"
            wanted = f"a value of type {own}" if wanted == "a category" else wanted
            raise Error(f"{feature.name!r} is {text!r}, but it must be {wanted}. Correct it, or leave it empty.")
        fields.append(f"{value} AS {identifier(feature.name)}")
    return f"SELECT {', '.join(fields)}"


def _has_value(name: str, kind: str, text: str) -> str:
    from knnsql.store.sources import INTEGERS

    column, value = identifier(name), literal(text)
    if not text:
        return f"{column} IS NULL"
    equal = f"{column} = TRY(cast_to_type({value}, {column}))"
    rounds = kind in INTEGERS or kind == "decimal"  # 8.4 must not pick the row of 8
    return f"{equal} AND {column}::DOUBLE = TRY_CAST({value} AS DOUBLE)" if rounds else equal


def picked_sql(con: DuckDBPyConnection, snapshot: Snapshot, source: str, pairs: list[str]) -> str:
    """A query for the features of the source's only row that has these values."""
    from knnsql.model.model import match_inputs
    from knnsql.store.sources import column_types

    definition, rows = snapshot.definition, f"FROM {snapshot.statement.source_sql(source, None, snapshot.wanted())}"
    kinds = column_types(con, rows)
    given = _values(pairs, "column", kinds, repr(source))
    rows += " WHERE " + (" AND ".join(_has_value(name, kinds[name].id, text) for name, text in given.items()) or "true")
    [(count,)] = con.execute(f"SELECT count(*) {rows}").fetchall()
    if count != 1:
        which = f" with {' and '.join(pairs)}" * bool(pairs)
        way_out = "Add NAME=VALUE pairs that tell them apart, such as an id" if count else "Check the values"
        raise Error(f"{source!r} has {count or 'no'} rows{which}, but exactly one is needed. {way_out}.")
    columns = dict.fromkeys(zip(match_inputs(definition, kinds, repr(source)), definition.input_names, strict=True))
    return f"SELECT {', '.join(f'{identifier(own)} AS {identifier(name)}' for own, name in columns)} {rows}"
