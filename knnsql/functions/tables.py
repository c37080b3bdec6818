"""The table functions over a source: knn_predict and knn_neighbors."""

import functools

from knnsql.errors import Error
from knnsql.functions.arguments import SEPARATOR
from knnsql.functions.scalars import add_scalar, id_type, label_type, pinned
from knnsql.functions.session import Pin
from knnsql.functions.udfs import on_constants, template
from knnsql.model import results
from knnsql.model.definition import Definition
from knnsql.options import checked_k
from knnsql.store import files, sources
from knnsql.store.files import wanted_kind
from knnsql.store.quoting import identifier, literal

NEIGHBOUR_COLUMNS = ["rank", "distance", "neighbor_id", "neighbor_label"]
_RANK_WITH_TIES = 'rank() OVER (PARTITION BY "knn before" ORDER BY "knn neighbor".distance ASC)'
_NEIGHBOURS = "STRUCT(distance DOUBLE, id VARCHAR, label VARCHAR)[]"

add_scalar(
    "predict_classify", "STRUCT(prediction VARCHAR, confidence DOUBLE, nearest_distance DOUBLE)", results.predict
)
add_scalar("predict_regress", "STRUCT(prediction DOUBLE, spread DOUBLE, nearest_distance DOUBLE)", results.predict)
add_scalar("nearest", _NEIGHBOURS, results.neighbours)
add_scalar("tied", _NEIGHBOURS, functools.partial(results.neighbours, with_ties=True))


def wanted_features(definition: Definition, types: dict[str, str]) -> dict[str, str]:
    return {feature.name: wanted_kind(types[feature.name]) for feature in definition.features}


def source_sql(pin: Pin, schemas: list[str], source: object, wanted: dict[str, str] | None = None) -> str:
    """What follows FROM. A name that is no committed table or file is left to the caller, who may have such a CTE."""
    source = sources.check_text(source)
    session, parts = pin.session, sources.name_parts(source)
    if len(parts) == 1 and not files.is_path(source):
        return identifier(*parts)
    with session.lock:
        if table := sources.find_table(session.side, source, pin.catalog.database, schemas):
            return identifier(*table)
        if files.is_path(source):
            wanted = wanted_features(pin.definition, pin.loader.types) | (wanted or {})
            return f"({files.select(session.side, source, session.reading, wanted)})"
    return identifier(*parts)


def _answer(udf: str, pin: Pin, k: object, added: list[str]) -> str:
    """The call that answers each row of the source, which is known as "knn source"."""
    model = literal(pin.definition.name)
    given = '"knn source"' if k is None else f'"knn source", k := {checked_k("k", k)}'
    names = literal(SEPARATOR + ("" if k is None else "k"))
    return (
        f"knn__{udf}(knn__token({model}), {names}, knn__given(struct_pack(f1 := {given}), {model}, {literal(added)}))"
    )


@on_constants("predict_sql")
def _predict_sql(
    session: int, transaction: int, database: str, schemas: list[str], model: str | None, source: str, k: object
) -> str:
    pin = pinned(session, transaction, database, model)
    task = pin.definition.options.task
    added = results.predicted_columns(task)
    return template("predict").substitute(
        source=source_sql(pin, schemas, source),
        answer=_answer(f"predict_{task}", pin, k, added),
        prediction_type=label_type(pin) if task == "classify" else "DOUBLE",
        support=added[1],
    )


@on_constants("neighbors_sql")
def _neighbors_sql(
    session: int,
    transaction: int,
    database: str,
    schemas: list[str],
    model: str | None,
    source: str,
    k: object,
    with_ties: object,
) -> str:
    if not isinstance(with_ties, bool):
        raise Error(f"with_ties is {with_ties!r}, but it must be true or false.")
    pin = pinned(session, transaction, database, model)
    return template("neighbors").substitute(
        source=source_sql(pin, schemas, source),
        answer=_answer("tied" if with_ties else "nearest", pin, k, NEIGHBOUR_COLUMNS),
        rank=_RANK_WITH_TIES if with_ties else '"knn place"',
        # Without ties, the windows are running counts, which keep the rows in order with no sort.
        order='ORDER BY "knn before" ASC, "knn place" ASC' if with_ties else "",
        id_type=id_type(pin),
        label_type=label_type(pin),
    )
