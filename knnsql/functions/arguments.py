"""From a scalar call's arguments to the model's features: by position, with a safety net for plain columns."""

import enum
import re

import numpy as np
import pyarrow as pa

from knnsql.errors import Error, listed
from knnsql.functions.session import Pin
from knnsql.model.model import match_features
from knnsql.model.names import find, folded

SEPARATOR = "\x1f"
# How DuckDB names an argument that is not a plain column: a literal, a parameter or an expression.
_NOT_A_COLUMN = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|[#$].*|['(\[{].*|\S+\(.*|CASE .*|SUBQUERY|NULL|true|false|", re.S)


class Choice(enum.IntEnum):
    """How a call chose its model."""

    DEFAULT, NAMED, NULL = range(3)

    @classmethod
    def of(cls, model: str | None) -> "Choice":
        return cls.NULL if model is None else cls.NAMED if model else cls.DEFAULT


def features(pin: Pin, choice: int, names: str, arguments: pa.StructArray) -> np.ndarray:
    """The matrix for a call, with no columns if its k is a bare NULL.

    `names` has DuckDB's name for each argument and then for k, which may be empty.
    """
    model, columns = pin.model, arguments.flatten()
    is_row = len(columns) == 1 and pa.types.is_struct(columns[0].type)
    if is_row:
        fields, columns = columns[0].type.names, columns[0].flatten()
    elif choice == Choice.NULL and len(columns) + 1 == len(model.definition.features):
        # DuckDB takes a bare NULL in k's place for the model's name, and the last feature for k.
        return np.empty((len(arguments), 0))
    named_model, key = choice == Choice.NAMED, f"{choice}{names}{fields if is_row else ''}"
    if key not in pin.orders:
        *given, k = names.split(SEPARATOR)
        if not is_row:
            order = _by_position(pin, named_model, given, k)
        elif fields == [f"element{i + 1}" for i in range(len(fields))]:  # a tuple
            order = _by_position(pin, named_model, [""] * len(fields), k)
        else:
            order = [fields.index(name) for name in match_features(model.definition, fields)]
        _check_k(k)
        pin.orders[key] = order
    return model.encoding.matrix([columns[i] for i in pin.orders[key]])


def _check_k(name: str) -> None:
    while cast := re.fullmatch(r"CAST\((.*) AS \w+\)", name, re.S):
        name = cast[1]
    if not _NOT_A_COLUMN.fullmatch(name) and folded(name.strip('"')) != "k":
        raise Error(
            f"The last argument is k, the number of neighbours, but it is the column {name!r}. "
            f"Add k after the features. If that column does hold k, call it k or write {name} + 0."
        )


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
