"""From a scalar call's arguments to the model's features: by position, with a safety net for plain columns."""

import re
from typing import Any

import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error, counted, listed
from knnsql.functions.binding import DOUBLE, Kinds, struct_type
from knnsql.functions.snapshot import Snapshot
from knnsql.model.definition import Definition
from knnsql.model.model import match_inputs
from knnsql.names import find, folded
from knnsql.neighbors.arrays import fields_of
from knnsql.store.loading import arrow_type
from knnsql.store.quoting import Sql

MOST = 16
# The type of an argument that was not given. No feature can have it.
ABSENT = Sql("BIT")
SEPARATOR = "\x1f"
# How DuckDB names an argument that is not a plain column: a literal, a parameter or an expression.
_NOT_A_COLUMN = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|[#$].*|['(\[{].*|\S+\(.*|CASE .*|SUBQUERY|NULL|true|false|", re.S)
# How it names a column that a FULL JOIN merged, and a struct's field.
_WRAPPED_COLUMN = re.compile(r"COALESCE\((.+), \1\)|struct_extract\(.+, '(.+)'\)", re.S)


def comparable_type(kind: DuckDBPyType) -> Sql:
    """The SQL type in which a query's value goes to Arrow."""
    return DOUBLE if kind.id in ("null", '"null"', "uhugeint") else arrow_type(kind, True)


def given_type(definition: Definition, arguments: Kinds) -> Sql:
    """The type of a call's arguments as they should reach Python. Of a row, only the model's columns do."""

    def type_for(kind: Any) -> Sql:
        if not str(kind).startswith("STRUCT("):
            return comparable_type(kind)
        fields = dict(kind.children)
        return struct_type({name: type_for(fields[name]) for name in match_inputs(definition, fields)})

    return struct_type({n: type_for(kind) for n, kind in arguments.items() if n == "f1" or str(kind) != ABSENT})


class Call:
    """One call of a scalar function. It works out the order of its arguments from its first batch."""

    def __init__(self, snapshot: Snapshot, names_model: bool) -> None:
        self.snapshot, self.names_model = snapshot, names_model
        self.orders: dict[tuple[Any, ...], list[int]] = {}

    def features_and_k(self, names: pa.Array, arguments: pa.Array) -> tuple[list[pa.Array], pa.Array | None]:
        """`names` has DuckDB's name for each argument. The last of several is k."""
        columns = fields_of(arguments)
        k = columns.pop() if len(columns) > 1 else None
        fields = columns[0].type.names if len(columns) == 1 and isinstance(columns[0], pa.StructArray) else None
        if fields:
            columns = fields_of(columns[0])
        # DuckDB may evaluate equal expressions once, so calls with different arguments can share a handle.
        if (key := (names[0].as_py(), len(columns), *(fields or ()))) not in self.orders:
            self.orders[key] = self._order(names[0].as_py(), fields, len(columns), k is not None)
        return [columns[i] for i in self.orders[key]], k

    def _order(self, names: str, fields: list[str] | None, count: int, has_k: bool) -> list[int]:
        given = [_column_name(name) for name in names.removesuffix(SEPARATOR).split(SEPARATOR)]
        definition, k_name = self.snapshot.definition, given.pop() if has_k else ""
        if fields and fields != [f"element{i + 1}" for i in range(count)]:
            order = [fields.index(name) for name in match_inputs(definition, fields)]
        elif others := [name for name in definition.input_names if name not in definition.feature_names]:
            raise Error(
                f"Model {definition.name!r} also needs {listed(others)}, to tell which examples are eligible. "
                "Give a row that has them: the table's alias, or a struct."
            )
        else:
            order = self._by_position([""] * count if fields else (given + [""] * count)[:count], k_name)
            if definition.conditions:
                order = [order[definition.feature_names.index(name)] for name in definition.input_names]
        if not _NOT_A_COLUMN.fullmatch(k_name) and folded(k_name) != "k":
            raise Error(
                f"The last argument is k, the number of neighbours, but it is the column {k_name!r}. "
                f"Add k after the features. If that column does hold k, call it k or write {k_name} + 0."
            )
        return order

    def _by_position(self, given: list[str], k: str) -> list[int]:
        model, wanted = self.snapshot.definition.name, self.snapshot.definition.feature_names
        meant = [find(name, wanted) for name in given]
        if not self.names_model and set(meant) != set(wanted):
            for other in self.snapshot.statement.catalog().rows.values():
                if sorted(map(folded, other.features)) == sorted(map(folded, given)):
                    raise Error(
                        f"{listed(given)} are the features of model {other.name!r}, but the default model is "
                        f"{model!r}, with {listed(wanted)}. Say which you mean, as in model := {other.name!r}."
                    )
        if len(given) != len(wanted):
            raise Error(
                f"Model {model!r} has {counted(len(wanted), 'feature')} ({listed(wanted)}), but the call "
                f"gives {len(given)}{' and then k' if k else ''}. Give each feature and then k, or the table's alias."
            )
        if set(meant) == set(wanted):
            return [meant.index(name) for name in wanted]
        for position, (name, expected) in enumerate(zip(meant, wanted, strict=True), 1):
            if name not in (None, expected):
                raise Error(
                    f"Argument {position} is the column {name!r}, but model {model!r} expects {expected!r} there. "
                    f"Give the features in the order {listed(wanted)}."
                )
        return list(range(len(wanted)))


def _column_name(name: str) -> str:
    while wrapped := _WRAPPED_COLUMN.fullmatch(name):
        name = wrapped[1] or wrapped[2]
    return name
