"""The one place where users' text is put into SQL."""

from collections.abc import Mapping

from knnsql.errors import Error


def identifier(*parts: str | None) -> str:
    """A quoted, dotted name. Parts that are None are left out."""
    return ".".join(_quoted(part, '"') for part in parts if part is not None)


def literal(value: object) -> str:
    """A Python value as a SQL constant: None, a boolean, a number, text, or a list or mapping of those."""
    if value is None:
        return "NULL"
    if isinstance(value, bool | int):
        return str(value)
    if isinstance(value, float):
        return f"'{value}'::DOUBLE"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    return _quoted(str(value), "'")


def call_sql(function: str, *arguments: object, **named: object) -> str:
    """A query for a table function's rows. Named arguments that are None are left out."""
    given = [f"{identifier(name)} := {literal(value)}" for name, value in named.items() if value is not None]
    return f"FROM {function}({', '.join([*map(literal, arguments), *given])})"


def _quoted(text: str, mark: str) -> str:
    if "\0" in text:
        raise Error(f"{text!r} holds a NUL character, which SQL cannot carry. Remove it.")
    return mark + text.replace(mark, mark * 2) + mark
