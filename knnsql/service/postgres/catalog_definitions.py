"""The views and macros of catalog.sql, by name."""

import re
from functools import cache
from importlib.resources import files

from knnsql.service.postgres import settings, types
from knnsql.store.quoting import Sql, joined, sql

_SCRIPT = files(__package__).joinpath("catalog.sql").read_text("utf-8")
_TYPES = [*types.TYPES, types.PgType("name", 19, 1003, 64, "name")]  # JDBC reads the longest name from this one.
_TYPE_ROWS = joined(t"({[*one[:4], one.duckdb_ids.split(',')]:list})" for one in _TYPES)
_SETTING_ROWS = joined(t"({pair:list})" for pair in settings.FIXED.items())

# The relations that have no rows, with their columns.
EMPTY = {
    name: [column.split() for column in columns.split(", ")]
    for name, columns in re.findall(r"(?m)^CREATE TABLE (\w+) \((.*)\);$", _SCRIPT)
}
# Each relation's query, after those that it reads.
VIEWS: dict[str, str] = {
    "pg__types": sql(t"FROM (VALUES {_TYPE_ROWS}) types(name, oid, array_oid, size, ids)"),
    "pg__settings": sql(t"FROM (VALUES {_SETTING_ROWS}) settings(name, setting)"),
    **dict(re.findall(r"(?ms)^CREATE VIEW (\w+) AS\s(.*?);$", _SCRIPT)),
    **{
        name: sql(t"SELECT {[t'NULL::{Sql(kind)} AS {column:id}' for column, kind in columns]:list} WHERE false")
        for name, columns in EMPTY.items()
    },
}
MACROS = {
    name: (re.findall(r"\w+", parameters), body)
    for name, parameters, body in re.findall(r"(?ms)^CREATE MACRO (\w+)\((.*?)\) AS\s(.*?);$", _SCRIPT)
}
_CALL = re.compile(rf"\b({'|'.join(MACROS)})\(([^()]*)\)")
_PARAMETER = re.compile(r"(?<![\w'])[xy](?![\w'])")  # Every macro's are x and y.


def call(name: str, arguments: list[str]) -> str:
    """A macro's body with the SQL of its arguments in place."""
    parameters, body = MACROS[name]
    given = dict(zip(parameters, [*arguments, *["NULL"] * len(parameters)], strict=False))
    return "(" + _PARAMETER.sub(lambda word: f"({given[word[0]]})", _expanded(body)) + ")"


def needed(names: set[str]) -> dict[str, str]:
    """These views and those that they read, in an order in which they can be defined."""
    names = set(names)
    for name in reversed(VIEWS):
        if name in names:
            names |= read_by(VIEWS[name])
    return {name: _expanded(body) for name, body in VIEWS.items() if name in names}


def read_by(body: str) -> set[str]:
    """The views that one of the file's definitions reads."""
    return set(re.findall(r"(?:FROM|JOIN) (pg_\w+)", _expanded(body)))


@cache
def _expanded(body: str) -> str:
    """One of the file's definitions without calls of its macros. No argument there has parentheses or commas."""
    return _CALL.sub(lambda found: call(found[1], found[2].split(", ")), body)
