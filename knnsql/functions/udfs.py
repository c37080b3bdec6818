"""The Python functions behind the macros. They are stateless and belong to the database, not to a connection.

A UDF whose arguments are all constant runs while its statement is bound. That is how a macro learns a model's
types, and how Python writes a table function's SQL.
"""

import functools
from collections.abc import Callable
from decimal import Decimal
from importlib import resources
from string import Template
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.neighbors.arrays import combine_chunks, from_numpy, from_texts

PREFIX = "knn__"


class Udf(NamedTuple):
    function: Callable[..., pa.Array]
    returns: str
    side_effects: bool


UDFS: dict[str, Udf] = {}


def over_rows(name: str, returns: str, side_effects: bool = False) -> Callable[[Any], Any]:
    """Make knn__<name> of a function from Arrow arrays to an Arrow array."""

    def add(function: Callable[..., pa.Array]) -> Callable[..., pa.Array]:
        def call(*columns: pa.ChunkedArray) -> pa.Array:
            return function(*map(combine_chunks, columns))

        UDFS[PREFIX + name] = Udf(call, returns, side_effects)
        return function

    return add


def plain(value: pa.Scalar) -> Any:
    """A SQL constant as JSON would have it."""
    if value.is_valid and pa.types.is_struct(value.type):
        return {name: plain(item) for name, item in value.items()}
    if value.is_valid and pa.types.is_map(value.type):
        return {str(plain(pair["key"])): plain(pair["value"]) for pair in value.values}
    if value.is_valid and pa.types.is_nested(value.type):
        return [plain(item) for item in value.values]
    python = value.as_py()
    if isinstance(python, Decimal):
        return float(python)
    return python if isinstance(python, bool | int | float | None) else str(python)


def on_constants(name: str, returns: str = "VARCHAR", side_effects: bool = False) -> Callable[[Any], Any]:
    """Make knn__<name> of a function from plain values to text or, for BIGINT, a whole number."""

    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*columns: pa.Array) -> pa.Array:
            results = [function(*(plain(column[i]) for column in columns)) for i in range(len(columns[0]))]
            return from_texts(results) if returns == "VARCHAR" else from_numpy(np.array(results, np.int64))

        over_rows(name, returns, side_effects)(call)
        return function

    return add


@functools.cache
def template(name: str) -> Template:
    """A file of the macros folder. What fills its $places must be quoted already."""
    return Template((resources.files(__package__) / "macros" / f"{name}.sql").read_text("utf-8"))
