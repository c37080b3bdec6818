"""The one row that NAME=VALUE pairs stand for: typed in full, or picked from a table or file."""

import re
from collections.abc import Collection
lazy from string.templatelib import Template

from typer import BadParameter
lazy from duckdb import DuckDBPyConnection

from knnsql.errors import Error, listed
lazy from knnsql.functions.snapshot import Snapshot
lazy from knnsql.model.explanation import raw_type
lazy from knnsql.model.model import match_inputs
lazy from knnsql.names import find, resolve
lazy from knnsql.store.quoting import Sql, joined, sql
lazy from knnsql.store.sources import INTEGERS, column_types


def _values(pairs: list[str], kind: str, names: Collection[str], where: str) -> dict[str, str]:
    """The text given for each name. Both a name and a value may hold an equals sign."""
    given = {}
    for pair in pairs:
        if "=" not in pair:
            raise BadParameter(f"{pair!r} has no value. Write each {kind} as in age=42.", param_hint="NAME=VALUE")
        cuts = [at for at, letter in enumerate(pair) if letter == "="]
        cut = next((at for at in cuts if find(pair[:at], names)), cuts[0])
        name = resolve(kind, pair[:cut], names, where)
        if name in given:
            raise Error(f"{name!r} is given twice. Give each {kind} once.")
        given[name] = pair[cut + 1 :]
    return given


def typed_sql(con: DuckDBPyConnection, snapshot: Snapshot, pairs: list[str]) -> Sql:
    """A query for the row that has these features. An empty value is a missing one."""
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
        kind = Sql(raw_type(feature, own) if rounds or own.startswith("ENUM") else own)
        if text and con.execute(sql(t"SELECT TRY_CAST({text} AS {kind}) IS NULL")).fetchall()[0][0]:
            wanted = f"a list of {feature.length}, as in [1, 2]" if feature.length else feature.described
            wanted = f"a value of type {own}" if wanted == "a category" else wanted
            raise Error(f"{feature.name!r} is {text!r}, but it must be {wanted}. Correct it, or leave it empty.")
        fields.append(t"CAST({text or None} AS {kind}) AS {feature.name:id}")
    return sql(t"SELECT {fields:list}")


def _has_value(name: str, kind: str, text: str) -> Template:
    if not text:
        return t"{name:id} IS NULL"
    equal = t"{name:id} = TRY(cast_to_type({text}, {name:id}))"
    rounds = kind in INTEGERS or kind == "decimal"  # 8.4 must not pick the row of 8
    return t"{equal} AND {name:id}::DOUBLE = TRY_CAST({text} AS DOUBLE)" if rounds else equal


def picked_sql(con: DuckDBPyConnection, snapshot: Snapshot, source: str, pairs: list[str]) -> Sql:
    """A query for the features of the source's only row that has these values."""
    definition, table = snapshot.definition, snapshot.statement.source_sql(source, None, snapshot.wanted())
    kinds = column_types(con, sql(t"FROM {table}"))
    given = _values(pairs, "column", kinds, repr(source))
    conditions = [_has_value(name, kinds[name].id, text) for name, text in given.items()]
    rows = t"FROM {table} WHERE {joined(conditions or [True], ' AND ')}"
    [(count,)] = con.execute(sql(t"SELECT count(*) {rows}")).fetchall()
    if count != 1:
        which = f" with {' and '.join(pairs)}" if pairs else ""
        way_out = "Add NAME=VALUE pairs that tell them apart, such as an id" if count else "Check the values"
        raise Error(f"{source!r} has {count or 'no'} rows{which}, but exactly one is needed. {way_out}.")
    columns = dict.fromkeys(zip(match_inputs(definition, kinds, repr(source)), definition.input_names, strict=True))
    return sql(t"SELECT {joined(t'{own:id} AS {name:id}' for own, name in columns)} {rows}")
