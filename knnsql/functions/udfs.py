"""The Python functions behind the macros. They are stateless, and belong to the database and not to a connection."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa

from knnsql.errors import Error
from knnsql.functions import interrupts, scalars
from knnsql.functions.binding import RETURN_TYPES
from knnsql.functions.declarations import SCALAR_FUNCTIONS, TABLE_FUNCTIONS
from knnsql.functions.handles import lookup_handle
from knnsql.functions.hints import hints_for, with_hints
from knnsql.functions.snapshot import snapshot_of
from knnsql.functions.statement import Context, Statement
from knnsql.neighbors.arrays import combine_chunks, in_plain_layout

# A list of constants as DuckDB names it, with the casts that it added.
_CONSTANT = r"'(?:[^']|'')*'|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|NULL"
_ITEM = rf"(?:CAST\()?({_CONSTANT})(?: AS [A-Z]+(?:\(\d+,\d+\))?\))?"
_LIST = rf"TRY\(list_value\({_ITEM}(?:, {_ITEM})*\)\)"


class Udf(NamedTuple):
    function: Callable[..., Any]  # of *arguments alone, or DuckDB would take its annotations for SQL types
    returns: str
    takes_arrow: bool = False  # or else plain Python values, which costs a third as much for one row
    side_effects: bool = False  # without any, DuckDB may call one whose arguments are constant while it plans


def _plain(value: Any) -> Any:
    """A SQL constant as JSON would have it, but for an interval."""
    if isinstance(value, dict):
        return {str(_plain(name)): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, bool | int | float | timedelta | None) else str(value)


def _mixed_marks(argument: str) -> list[str]:
    """DuckDB cannot evaluate [-9999, '?'], but its name for that bound argument lists the constants."""
    if not re.fullmatch(_LIST, argument):
        raise Error("missing_values mixes numbers and text. Write them all as text, as in ['-9999', '?'].")
    items = (item for item in re.findall(_ITEM, argument) if item != "NULL")
    return [item[1:-1].replace("''", "'") if item[0] == "'" else item for item in items]


def _begin(*arguments: Any) -> str:
    session, _, *values = arguments
    owner, size = lookup_handle(session), len(Context._fields)
    owner.adopt(values[size:])
    Statement.begin(owner, Context(*values[:size]))
    return str(session)


def _bind(*values: Any) -> str:
    session, function, arguments = values
    statement, given = lookup_handle(int(session)).statement, _plain(arguments)
    kind, argument = given.pop("missing_values_type", ""), given.pop("missing_values_name", "")
    if kind.endswith("[]") and given["missing_values"] is None:
        given["missing_values"] = _mixed_marks(argument)
    interrupts.watch(statement.session, may_work_long=function in TABLE_FUNCTIONS)
    if function in TABLE_FUNCTIONS:
        statement.hints |= hints_for(given, lambda: statement.catalog().rows)
        binder = TABLE_FUNCTIONS[function].bind(statement, given)
    elif function in SCALAR_FUNCTIONS:
        binder = scalars.bind_own_rows(statement, SCALAR_FUNCTIONS[function], given["model"])
    else:
        binder = scalars.bind_choice(statement, given)
    with with_hints(statement.hints):
        return str(statement.notices.during(statement.bind, binder))


def _of_statement(function: Callable[..., str]) -> Udf:
    """A UDF of a session, its transaction and some constants, from a function of the session's statement and those."""

    def call(*values: Any) -> str:
        statement = lookup_handle(values[0]).statement
        return str(statement.notices.during(function, statement, *values[2:]))

    return Udf(call, "VARCHAR")


def _call(*values: Any) -> Any:
    return lookup_handle(values[0])(*values[1:])


def _arrays(columns: Iterable[pa.ChunkedArray]) -> Iterator[pa.Array]:
    return map(in_plain_layout, map(combine_chunks, columns))


def _per_row(*columns: pa.ChunkedArray) -> pa.Array:
    return lookup_handle(columns[0][0].as_py())(*_arrays(columns[1:]))


def _distance(*columns: pa.ChunkedArray) -> pa.Array:
    return scalars.distance(lookup_handle(columns[0][0].as_py()), *_arrays(columns[1:]))


# DuckDB holds a UDF only while the connection that made it is open, but calls it for as long as the database is.
# So these must live as long as the process.
UDFS = {
    "begin": Udf(_begin, "VARCHAR"),
    "bind": Udf(_bind, "VARCHAR"),
    "call": Udf(_call, "VARCHAR"),
    "run": Udf(_call, "VARCHAR", side_effects=True),
    "committed": _of_statement(lambda s, name, model: scalars.committed_handle(s, SCALAR_FUNCTIONS[name], model)),
    "result_type": _of_statement(
        lambda s, name, model: json.dumps(SCALAR_FUNCTIONS[name].result_type(snapshot_of(s, model)))
    ),
    "map_key": _of_statement(lambda s, model: scalars.map_key(snapshot_of(s, model).label_type)),
    "given_type": _of_statement(scalars.given_type),
    "distance": Udf(_distance, "DOUBLE", takes_arrow=True),
    **{name: Udf(_per_row, returns, takes_arrow=True) for name, returns in RETURN_TYPES.items()},
}
