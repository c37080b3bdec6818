"""The scalar functions: knn_classify, knn_regress, knn_proba and knn_distance."""

import json

import pyarrow as pa

from knnsql.errors import Error
from knnsql.functions import arguments
from knnsql.functions.session import Pin, known
from knnsql.functions.udfs import on_constants, over_rows, plain, template
from knnsql.model import distances, results
from knnsql.model.model import match_features
from knnsql.model.names import find
from knnsql.model.options import Options
from knnsql.store.quoting import identifier, literal

MOST_ARGUMENTS = 16

# For each function that takes features or a row: the SQL type of its result, given the model.
RESULT_TYPES = {
    "classify": lambda pin: label_type(pin),
    "regress": lambda pin: "DOUBLE",
    "proba": lambda pin: f"MAP({label_type(pin)}, DOUBLE)",
}


def label_type(pin: Pin) -> str:
    return pin.loader.types[pin.definition.options.label]


def id_type(pin: Pin) -> str:
    return pin.loader.types.get(pin.definition.options.id or "", "BIGINT")


def pinned(session: int, transaction: int, database: str, model: object) -> Pin:
    if not isinstance(model, str | None):
        raise Error(f"model is {model!r}, but it must be a model's name, in quotes.")
    pin: Pin = known(session).pin(transaction, database, model or None)
    return pin


@on_constants("pin", "BIGINT")
def _pin(session: int, transaction: int, database: str, model: str | None) -> int:
    pin = pinned(session, transaction, database, model)
    _ = pin.model  # now, on one thread, and not when DuckDB's threads are waiting
    return pin.number * len(arguments.Choice) + arguments.Choice.of(model)


@on_constants("result_type")
def _result_type(session: int, transaction: int, database: str, model: str | None, function: str) -> str:
    return json.dumps(RESULT_TYPES[function](pinned(session, transaction, database, model)))


@on_constants("row_type")
def _row_type(session: int, transaction: int, database: str, model: str | None, kind: str, added: list[str]) -> str:
    """A row's type with the features alone, so that its other columns never reach Python."""
    if not kind.startswith("STRUCT("):
        return json.dumps("DOUBLE" if kind == '"NULL"' else kind)
    pin = pinned(session, transaction, database, model)
    with pin.session.lock:
        fields = dict(pin.session.side.sqltype(kind).children)
    for name in added:
        if clash := find(name, fields):
            raise Error(
                f"The source already has a column {clash!r}, which the result would add. "
                f"Rename it or leave it out, as in SELECT * EXCLUDE ({identifier(clash)})."
            )
    wanted = match_features(pin.definition, fields)
    return json.dumps(f"STRUCT({', '.join(f'{identifier(name)} {fields[name]}' for name in wanted)})")


def add_scalar(name: str, returns: str, answer: results.Answer) -> None:
    """Make knn__<name>(pin, argument names, k, arguments). Without a name for k, the model's own is used."""

    @over_rows(name, returns)
    def call(number: pa.Array, names: pa.Array, k: pa.Array, given: pa.Array) -> pa.Array:
        (key, choice), text = divmod(number[0].as_py(), len(arguments.Choice)), names[0].as_py()
        pin: Pin = known(key)
        matrix = arguments.features(pin, choice, text, given)
        if not matrix.shape[1]:
            return pa.nulls(len(matrix))
        ks = pin.model.ks(None if text.endswith(arguments.SEPARATOR) else k)
        return answer(pin.model, matrix, ks, pin.workers())


add_scalar("classify", "VARCHAR", results.classify)
add_scalar("regress", "DOUBLE", results.regress)
add_scalar("proba", "MAP(VARCHAR, DOUBLE)", results.proba)


def overloads(function: str) -> str:
    """The macro knn_<function>, for a row with or without k, and for up to 16 features and k."""

    def form(parameters: list[str], given: str, names: list[str], k: str) -> str:
        named = f"concat_ws({literal(arguments.SEPARATOR)}, {', '.join(names)})"
        return f"({', '.join(parameters)}, model VARCHAR := '') AS knn__as_{function}({given}, {named}, {k}, model)"

    forms = [
        form(["r"], "knn__one(r, model)", ["knn__name(r)", "''"], "NULL"),
        form(["f1", "k DOUBLE"], "knn__one(f1, model)", ["knn__name(f1)", "alias(k)"], "k"),
    ]
    for count in range(2, MOST_ARGUMENTS + 1):
        given = [f"f{i + 1}" for i in range(count)]
        names = [f"alias({name})" for name in [*given, "k"]]
        forms.append(form([*given, "k DOUBLE"], f"row({', '.join(given)})", names, "k"))
    common = template("scalar").substitute(function=function)
    return f"{common}CREATE OR REPLACE TEMP MACRO knn_{function}{', '.join(forms)};"


@over_rows("distance", "DOUBLE")
def _distance(session: pa.Array, a: pa.Array, b: pa.Array, metric: pa.Array, p: pa.Array) -> pa.Array:
    if any(len(column.unique()) > 1 for column in (metric, p)):
        raise Error("knn_distance needs the same metric and p for every row. Give them as constants.")
    options = Options.checked({"label": "", "metric": plain(metric[0]), "p": plain(p[0])})
    function = known(session[0].as_py()).database.metric(options.metric)
    return distances.between(a, b, options.metric, options.p, function)
