"""The one place where values and names are put into SQL. Whatever is not marked as SQL already is quoted."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from string.templatelib import Template
from typing import Any

lazy from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error


class Sql(str):
    """Text that is SQL already, which `sql` inserts as it is. Adding to it or slicing it gives plain text again."""


def sql(template: Template) -> Sql:
    """The SQL of a t-string, as in `sql(t"FROM {table:id} WHERE name = {name}")`.

    `{value}` becomes a constant, unless it is an `Sql`, a t-string or a DuckDB type, which are SQL already.
    `{name:id}` becomes a quoted name, with dots between the parts of a tuple.
    `{values:list}` and `{names:ids}` are several of those, with commas between.
    """
    return Sql("".join(part if isinstance(part, str) else _FORMATS[part.format_spec](part.value) for part in template))


def joined(parts: Iterable[object], separator: str = ", ") -> Sql:
    """Each part as `sql` would insert it, with a separator such as `" AND "` between."""
    return Sql(separator.join(map(_inserted, parts)))


def identifier(*parts: str | None) -> Sql:
    """A quoted, dotted name. Parts that are None are left out."""
    return Sql(".".join(_quoted(part, '"') for part in parts if part is not None))


def literal(value: object) -> Sql:
    """A Python value as a SQL constant: None, a boolean, a number, text, or a list or mapping of those.

    An `Sql` is text here too, for a function that takes a query as its argument.
    """
    if value is None:
        return Sql("NULL")
    if isinstance(value, Integral):
        return Sql(value)
    if isinstance(value, float):
        return Sql(f"'{value}'::DOUBLE")
    if isinstance(value, list | tuple):
        return sql(t"[{map(literal, value):list}]")
    if isinstance(value, Mapping):
        return struct_of({key: literal(item) for key, item in value.items()})
    return Sql(_quoted(str(value), "'"))


def struct_of(fields: Mapping[str, object]) -> Sql:
    """A struct with these fields, each as `sql` would insert it."""
    return Sql("{" + joined(t"{literal(name)}: {value}" for name, value in fields.items()) + "}")


def call_sql(function: str, *arguments: object, **named: object) -> Sql:
    """A query for a table function's rows. Named arguments that are None are left out."""
    given = [t"{name:id} := {literal(value)}" for name, value in named.items() if value is not None]
    return sql(t"FROM {Sql(function)}({[*map(literal, arguments), *given]:list})")


def _inserted(value: object) -> Sql:
    if isinstance(value, Template):
        return sql(value)
    return Sql(value) if isinstance(value, Sql | DuckDBPyType) else literal(value)


def _name(name: str | tuple[str | None, ...]) -> Sql:
    return identifier(*name) if isinstance(name, tuple) else identifier(name)


def _quoted(text: str, mark: str) -> str:
    if "\0" in text:
        raise Error(f"{text!r} holds a NUL character, which SQL cannot carry. Remove it.")
    return mark + text.replace(mark, mark * 2) + mark


_FORMATS: Mapping[str, Callable[[Any], Sql]] = {
    "": _inserted,
    "id": _name,
    "list": joined,
    "ids": lambda names: joined(map(_name, names)),
}
