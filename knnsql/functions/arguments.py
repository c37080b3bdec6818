"""From a scalar call's arguments to the model's features: by position, with a safety net for plain columns."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from knnsql.errors import Error, listed
from knnsql.functions.session import Pin
from knnsql.model.definition import Definition
from knnsql.model.model import match_features
from knnsql.names import find, folded
from knnsql.store.quoting import identifier

MOST = 16
# The type of an argument that was not given. No feature can have it.
ABSENT = "BIT"
SEPARATOR = "\x1f"
# How DuckDB names an argument that is not a plain column: a literal, a parameter or an expression.
_NOT_A_COLUMN = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|[#$].*|['(\[{].*|\S+\(.*|CASE .*|SUBQUERY|NULL|true|false|", re.S)
# How it names a column that a FULL JOIN merged, and a struct's field.
_WRAPPED_COLUMN = re.compile(r"COALESCE\((.+), \1\)|struct_extract\(.+, '(.+)'\)", re.S)


def given_type(definition: Definition, arguments: Any, added: list[str]) -> str:
    """The type of a call's arguments as they should reach Python. `added` are the columns that a result would add."""

    def narrowed(kind: Any) -> str:
        if not str(kind).startswith("STRUCT("):
            return "DOUBLE" if kind.id in ("null", '"null"', "uhugeint") else str(kind)
        fields = dict(kind.children)
        for name in added:
            if clash := find(name, fields):
                raise Error(
                    f"The source already has a column {clash!r}, which the result would add. "
                    f"Rename it or leave it out, as in SELECT * EXCLUDE ({identifier(clash)})."
                )
        return struct({name: fields[name] for name in match_features(definition, fields)})

    def struct(fields: dict[str, Any]) -> str:
        return f"STRUCT({', '.join(f'{identifier(name)} {narrowed(kind)}' for name, kind in fields.items())})"

    return struct({name: kind for name, kind in arguments.children if name == "f1" or str(kind) != ABSENT})


def features_and_k(pin: Pin, named_model: bool, names: str, arguments: pa.Array) -> tuple[np.ndarray, pa.Array | None]:
    """`names` has DuckDB's name for each argument. The last of several arguments is k."""
    model, columns = pin.model, arguments.flatten()
    k = columns.pop() if len(columns) > 1 else None
    fields = columns[0].type.names if len(columns) == 1 and pa.types.is_struct(columns[0].type) else None
    if fields:
        columns = columns[0].flatten()
    key = f"{named_model}{names}{fields}"
    if key not in pin.orders:
        given = [_column_name(name) for name in names.removesuffix(SEPARATOR).split(SEPARATOR)]
        k_name = "" if k is None else given.pop()
        if not fields:
            order = _by_position(pin, named_model, (given + [""] * len(columns))[: len(columns)], k_name)
        elif fields == [f"element{i + 1}" for i in range(len(fields))]:  # a tuple
            order = _by_position(pin, named_model, [""] * len(fields), k_name)
        else:
            order = [fields.index(name) for name in match_features(model.definition, fields)]
        if not _NOT_A_COLUMN.fullmatch(k_name) and folded(k_name) != "k":
            raise Error(
                f"The last argument is k, the number of neighbours, but it is the column {k_name!r}. "
                f"Add k after the features. If that column does hold k, call it k or write {k_name} + 0."
            )
        pin.orders[key] = order
    return model.encoding.matrix([columns[i] for i in pin.orders[key]]), k


def _column_name(name: str) -> str:
    while wrapped := _WRAPPED_COLUMN.fullmatch(name):
        name = wrapped[1] or wrapped[2]
    return name


def _by_position(pin: Pin, named_model: bool, given: list[str], k: str) -> list[int]:
    model, wanted = pin.definition.name, pin.definition.feature_names
    meant = [find(name, wanted) for name in given]
    if not named_model and set(meant) != set(wanted):
        for other in pin.catalog.rows.values():
            if sorted(map(folded, other.features)) == sorted(map(folded, given)):
                raise Error(
                    f"{listed(given)} are the features of model {other.name!r}, but the default model is {model!r}, "
                    f"with {listed(wanted)}. Say which you mean, as in model := {other.name!r}."
                )
    if len(given) != len(wanted):
        raise Error(
            f"Model {model!r} has {len(wanted)} feature{'s' * (len(wanted) > 1)} ({listed(wanted)}), but the call "
            f"gives {len(given)}{' and then k' if k else ''}. Give each feature and then k, or the table's alias."
        )
    if set(meant) == set(wanted):
        return [meant.index(name) for name in wanted]
    for place, (name, expected) in enumerate(zip(meant, wanted, strict=True), 1):
        if name not in (None, expected):
            raise Error(
                f"Argument {place} is the column {name!r}, but model {model!r} expects {expected!r} there. "
                f"Give the features in the order {listed(wanted)}."
            )
    return list(range(len(wanted)))
