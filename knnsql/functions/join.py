"""knn_join: each row of one source beside its nearest rows in another. Its model lasts for one statement."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error, listed
from knnsql.fitting import defaults, features
from knnsql.functions import binding
from knnsql.functions.arguments import comparable_type
from knnsql.functions.binding import KEPT, RETURN_TYPES, Binder, Collector, ColumnsOf, Kinds, return_type_for
from knnsql.functions.statement import Statement
from knnsql.functions.tables import batch_of, check_names, neighbor_sql
from knnsql.model import results
from knnsql.model.definition import Table
from knnsql.model.examples import Rows
from knnsql.model.model import Model
from knnsql.names import find, resolve
from knnsql.neighbors.arrays import combine_chunks, from_numpy
from knnsql.neighbors.metrics import find_axes
from knnsql.notices import log
from knnsql.options import SEARCH_NAMES, Options, flag
from knnsql.search.neighbors import ALL
from knnsql.store.checksums import NUMBER, numbered
from knnsql.store.loading import among_examples, arrow_type, column_as
from knnsql.store.quoting import Sql, identifier, struct_of
from knnsql.store.sources import NUMBERS, TEXTS, element_of, is_date, is_list

PREFIX = "neighbor_"
# The options whose columns may have another name on each side.
_PAIRED = ("features", "same", "before")


def codes_of(options: Options) -> dict[str, str]:
    """The kinds that keep the spellings of a file's ids and codes."""
    codes = {options.id: "id"} if options.id else {}
    return codes | dict.fromkeys(options.categorical + options.same, "category")


def _has_any_type(kind: DuckDBPyType) -> bool:
    children = kind.children if kind.id in ("list", "array", "struct", "map") else []
    nested = (child for _, child in children if isinstance(child, DuckDBPyType))
    return kind.id in ("union", "variant") or any(map(_has_any_type, nested))


def check_returnable(kinds: Kinds) -> None:
    """A value of a rarer type travels as text, which does not say which member of a UNION or VARIANT it was."""
    for name, kind in kinds.items():
        if _has_any_type(kind):
            raise Error(
                f"The column {name!r} is {kind}, which cannot be returned unchanged. "
                f"Cast it to JSON or leave it out, as in SELECT * EXCLUDE ({identifier(name)})."
            )


def collected(statement: Statement, rows: Sql, kinds: Kinds, compared: Collection[str]) -> Collector:
    """Columns that may be compared come as they are, and the others in a type that can bring them back."""
    casts = {
        name: arrow_type(kind, True) if name in compared else RETURN_TYPES[return_type_for(kind)]
        for name, kind in kinds.items()
    }
    columns = {name: column_as(name, kinds[name], cast) for name, cast in casts.items()}
    return Collector(statement, rows, struct_of(columns), compared)


def model_of(
    statement: Statement,
    name: str,
    table: pa.Table,
    kinds: Kinds,
    options: Mapping[str, Any],
    candidates: Collection[str],
) -> Model:
    """A model with no label that is not stored, with the defaults of a fit. `name` is the source's, for messages."""
    function = statement.shared.metric(Options.checked(options).metric)
    with statement.registered(table) as source:
        columns = features.Columns(statement.side, source, kinds)
        definition, _ = features.define(columns, name, Table("", "", name), options, bool(function), candidates)
    if definition.options.metric == "haversine" and options.get("metric") is None:
        log.info("%s are taken for degrees, so distances are in kilometres.", listed(definition.feature_names))
    with among_examples(definition):
        rows = Rows.read(
            definition, [table], len(table), {n: str(kind) for n, kind in kinds.items()}, statement.workers
        )
    return defaults.first_model(definition, rows, function, statement.workers)


def _pairs(option: str, value: Any, source: Kinds, examples: Kinds) -> dict[str, str]:
    """For each column of the examples that an option names, the source's."""
    if isinstance(value, Mapping):
        pairs = [(str(own), str(other)) for own, other in value.items()]
    else:
        names = getattr(Options.checked({option: value}), option) or ()
        pairs = [(name, name) for name in ([names] if isinstance(names, str) else names)]
    if option == "before" and len(pairs) > 1:
        raise Error(f"before has {len(pairs)} columns, but it takes one. Leave the others out.")
    try:
        return {
            resolve("column", b, examples, "the examples"): resolve("column", a, source, "the source") for a, b in pairs
        }
    except Error as error:
        raise Error(f"{error} To pair different names, write {option} := {{'in source': 'in examples'}}.") from None


def _family(kind: DuckDBPyType) -> str:
    element = element_of(kind)
    family = "dates" if is_date(element) else "numbers" if element.id in NUMBERS else "other"
    return f"a list of {family}" if is_list(kind) else family


def _check_comparable(pairs: Mapping[str, str], source: Kinds, examples: Kinds, categories: Collection[str]) -> None:
    """Text may spell a category of any type."""
    for name, own in pairs.items():
        kinds = examples[name], source[own]
        adaptable = {"boolean", "null", '"null"', *(["varchar", "enum"] if name in categories else [])}
        if _family(kinds[0]) != _family(kinds[1]) and not {element_of(kind).id for kind in kinds} & adaptable:
            raise Error(
                f"{own!r} is {kinds[1]} in the source, but {name!r} is {kinds[0]} in the examples, so they cannot be "
                "compared. Cast one of them, or leave the column out."
            )


def _may_be_id(name: str, kind: DuckDBPyType, options: Options) -> bool:
    return kind.id in NUMBERS | TEXTS | {"enum"} or find(options.id or "id", [name]) is not None


class _Joined(NamedTuple):
    model: Model
    ks: np.ndarray
    columns: dict[str, pa.Array]  # of the usable examples


def bind_join(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    with_ties, exclude_self = (flag(name, given[name] or False) for name in ("with_ties", "exclude_self"))
    named = {name: given[name] for name in SEARCH_NAMES} | {"k": 1 if given["k"] is None else given["k"]}
    named |= {
        name: list(value.values())[0] if name == "before" else list(value.values())
        for name in _PAIRED
        if isinstance(value := given[name], Mapping) and value
    }
    defaults.check_without_label(named)
    options = Options.checked(named)
    is_self_join = given["source"] == given["examples"]
    examples = statement.source_sql(given["examples"], given["reading"], codes_of(options), None)
    source = (
        examples if is_self_join else statement.source_sql(given["source"], given["reading"], codes_of(options), None)
    )
    kinds: Kinds = yield ColumnsOf(examples)
    own: Kinds = kinds if is_self_join else (yield ColumnsOf(source))
    check_names(own, ["rank", "distance", *(PREFIX + name for name in kinds)])
    check_returnable(kinds)

    paired = {option: _pairs(option, given[option], own, kinds) for option in _PAIRED}
    shared = {name: found for name in kinds if (found := find(name, own))}
    others = {find(name, kinds) for name in (*options.exclude, *options.same, options.before or "")}
    candidates = paired["features"] or {name: found for name, found in shared.items() if name not in others}
    places = [find_axes([name for name in side if name not in options.exclude]) for side in (own, kinds)]
    if not paired["features"] and places[0] and places[1] and not set(places[1]) <= shared.keys():
        raise Error(
            "Both sides have a latitude and a longitude, but under different names. Say which columns to compare: for "
            f"the nearest place, features := {dict(zip(places[0], places[1], strict=True))}."
        )
    if not candidates:
        raise Error(
            f"The source has the columns {listed(own)}, and the examples {listed(kinds)}, so there is none to compare. "
            "Pair them, as in features := {'lat': 'latitude', 'lon': 'longitude'}."
        )
    # Which of the shared columns is the id is known only from their values, so all that could be are passed.
    ids = {name: found for name, found in shared.items() if exclude_self and _may_be_id(name, kinds[name], options)}
    passed = ids | candidates | paired["same"] | paired["before"]
    # A self-join reads its rows once, so that their numbers tell each row from its duplicates.
    is_kept = is_self_join and exclude_self
    collector = collected(statement, KEPT if is_kept else numbered(examples), kinds, passed)

    def prepare(table: pa.Table | None) -> _Joined | None:
        if table is None:
            return None
        table = table.combine_chunks()
        model = model_of(statement, given["examples"], table, kinds, named, candidates)
        names = model.definition.feature_names
        if not paired["features"] and len(names) > 2 and (axes := find_axes(names)):
            raise Error(
                f"Both sides have {listed(names)}, which is a latitude and a longitude among others. Say which to "
                f"compare: for the nearest place, features := {list(axes)}."
            )
        compared = {name: passed[name] for name in model.definition.input_names}
        _check_comparable(compared, own, kinds, model.options.categorical + model.options.same)
        kept, columns = model.examples.kept, {name: combine_chunks(table[name]) for name in kinds}
        columns = columns if kept is None else {name: column.take(from_numpy(kept)) for name, column in columns.items()}
        return _Joined(model, np.array([ALL if options.k == "all" else options.k]), columns)

    def answer(rows: pa.Array, numbers: pa.Array | None = None) -> pa.Array:
        if not (joined := ready.result()):
            return pa.nulls(len(rows), results.NEIGHBORS)
        batch = batch_of(joined.model, joined.ks, rows, exclude_self, numbers)
        return results.neighbors(joined.model, batch, statement.workers, with_ties)

    def column_of(name: str) -> pa.Array | None:
        return joined.columns[name] if (joined := ready.result()) else None

    ready = collector.then(prepare)
    row = struct_of({name: column_as(found, own[found], comparable_type(own[found])) for name, found in passed.items()})
    arguments = [row, NUMBER] if is_kept else [row]
    call, columns, example = neighbor_sql(statement.per_row("neighbors", answer, *arguments, after=ready))
    columns |= {PREFIX + name: statement.value_at(example, kinds[name], partial(column_of, name)) for name in kinds}
    return binding.with_columns(numbered(source) if is_kept else source, call, columns, is_kept)
