"""The scalar functions: knn_classify, knn_regress, knn_proba and knn_distance."""

import json

import pyarrow as pa

from knnsql.errors import Error
from knnsql.functions import arguments
from knnsql.functions.session import Pin, known
from knnsql.functions.udfs import on_constants, over_rows, plain, template
from knnsql.model import results
from knnsql.options import Options
from knnsql.neighbors import distances
from knnsql.neighbors.arrays import struct
from knnsql.store.quoting import identifier, literal

# For each function that takes features or a row: the SQL type of its result, given the model.
RESULT_TYPES = {
    "classify": lambda pin: label_type(pin),
    "regress": lambda pin: "DOUBLE",
    "proba": lambda pin: f"MAP({label_type(pin)}, DOUBLE)",
}
# Casting a map is slow, so knn__proba has a field for each usual type of label, and fills only the one that fits.
MAP_KEYS = ("VARCHAR", "BIGINT", "INTEGER", "BOOLEAN")


def _map_key(label: str) -> str:
    return label if label in MAP_KEYS else "VARCHAR"


def label_type(pin: Pin) -> str:
    return pin.loader.types[pin.definition.options.label]


def id_type(pin: Pin) -> str:
    return pin.loader.types.get(pin.definition.options.id or "", "BIGINT")


def pinned(session: int, transaction: int, database: str, model: object) -> Pin:
    if not isinstance(model, str | None):
        raise Error(
            f"model is {model!r}, but it must be a model's name, in quotes. "
            f"For more than {arguments.MOST} features, give the table's alias instead of its columns."
        )
    pin: Pin = known(session).pin(transaction, database, model)
    return pin


@on_constants("settings", "BIGINT")
def _settings(session: int, transaction: int, *values: object) -> int:
    known(session).adopt(values)
    return transaction


@on_constants("pin", "BIGINT")
def _pin(session: int, transaction: int, database: str, model: str | None) -> int:
    """The pin's number, and in the lowest bit whether the call named the model."""
    pin = pinned(session, transaction, database, model)
    _ = pin.model  # now, on one thread, and not when DuckDB's threads are waiting
    return 2 * pin.number + (model is not None)


@on_constants("result_type")
def _result_type(session: int, transaction: int, database: str, model: str | None, function: str) -> str:
    return json.dumps(RESULT_TYPES[function](pinned(session, transaction, database, model)))


@on_constants("map_key")
def _map_field(session: int, transaction: int, database: str, model: str | None) -> str:
    return _map_key(label_type(pinned(session, transaction, database, model)))


@on_constants("given_type")
def _given_type(session: int, transaction: int, database: str, model: str | None, kind: str, added: list[str]) -> str:
    pin = pinned(session, transaction, database, model)
    key, seen = (tuple(pin.definition.feature_names), kind, *added), pin.session.given_types
    with pin.session.lock:
        if key not in seen:
            if len(seen) >= 64:
                seen.clear()
            seen[key] = json.dumps(arguments.given_type(pin.definition, pin.session.side.sqltype(kind), added))
        return seen[key]


def add_scalar(name: str, returns: str, answer: results.Answer) -> None:
    """Make knn__<name>(pin, the arguments' names, the arguments)."""

    @over_rows(name, returns)
    def call(number: pa.Array, names: pa.Array, given: pa.Array) -> pa.Array:
        key, named_model = divmod(number[0].as_py(), 2)
        pin: Pin = known(key)
        matrix, k = arguments.features_and_k(pin, bool(named_model), names[0].as_py(), given)
        return answer(pin.model, matrix, pin.model.ks(k), pin.workers())


add_scalar("classify", "VARCHAR", results.classify)
add_scalar("regress", "DOUBLE", results.regress)
add_scalar(
    "proba",
    f"STRUCT({', '.join(f'{identifier(key)} MAP({key}, DOUBLE)' for key in MAP_KEYS)})",
    lambda model, *call: struct(**{_map_key(model.label_type): results.proba(model, *call)}),
)


def macro(function: str) -> str:
    """The SQL that makes knn_<function>."""
    later = [f"f{i + 1}" for i in range(1, arguments.MOST)]
    return template("scalar").substitute(
        function=function,
        field="[knn__proba_key(model)]" if function == "proba" else "",
        absent=f"NULL::{arguments.ABSENT}",
        separator=literal(arguments.SEPARATOR),
        later_parameters=", ".join(f"{name} := NULL::{arguments.ABSENT}" for name in [*later, "k"]),
        later_names=", ".join(f"alias({name})" for name in later),
        arguments=", ".join(f"{name} := {name}" for name in ["f1", *later, "k"]),
    )


@over_rows("distance", "DOUBLE")
def _distance(session: pa.Array, a: pa.Array, b: pa.Array, metric: pa.Array, p: pa.Array) -> pa.Array:
    if any(len(column.unique()) > 1 for column in (metric, p)):
        raise Error("knn_distance needs the same metric and p for every row. Give them as constants.")
    options = Options.checked({"label": "", "metric": plain(metric[0]), "p": plain(p[0])})
    function = known(session[0].as_py()).database.metric(options.metric)
    return distances.between(a, b, options.metric, options.p, function)
