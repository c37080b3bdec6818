"""knn_join: each row of one source beside its nearest rows in another. Its model lasts for one statement."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error
from knnsql.fitting import defaults
from knnsql.functions import binding, join_features, join_places
from knnsql.functions.arguments import comparable_type
from knnsql.functions.binding import KEPT, RETURN_TYPES, Binder, Collector, ColumnsOf, Deferred, Kinds, return_type_for
from knnsql.functions.comparison import PAIRED, Comparison, merged
from knnsql.functions.statement import Statement
from knnsql.functions.tables import batch_of, check_names, neighbor_sql
from knnsql.model import results
from knnsql.model.model import Model
from knnsql.names import find
from knnsql.neighbors.arrays import combine_chunks, from_numpy, struct
from knnsql.options import SEARCH_NAMES, Options, flag
from knnsql.search.neighbors import ALL
from knnsql.store.checksums import NUMBER, numbered
from knnsql.store.loading import arrow_type, column_as
from knnsql.store.quoting import Sql, identifier, struct_of
from knnsql.store.sources import NUMBERS, TEXTS, element_of, is_date, is_list
lazy from knnsql.unsupervised import matching

PREFIX = "neighbor_"


def codes_of(options: Options) -> dict[str, str]:
    """The kinds that keep the spellings of a file's ids and codes."""
    codes = {options.id: "id"} if options.id else {}
    return codes | dict.fromkeys(options.categorical + options.text + options.same, "category")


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


def collected(
    statement: Statement, rows: Sql, kinds: Kinds, compared: Collection[str], sets: Collection[str] = ()
) -> Collector:
    """Columns that may be compared come as they are, and the others in a type that can bring them back."""
    casts = {
        name: arrow_type(kind, True) if name in compared else RETURN_TYPES[return_type_for(kind)]
        for name, kind in kinds.items()
    }
    columns = {name: column_as(name, kinds[name], cast) for name, cast in casts.items()}
    return Collector(statement, rows, struct_of(columns), [name for name in compared if not find(name, sets)])


def _family(kind: DuckDBPyType) -> str:
    element = element_of(kind)
    family = "dates" if is_date(element) else "numbers" if element.id in NUMBERS else "other"
    return f"a list of {family}" if is_list(kind) else family


def _check_comparable(model: Model, rows: pa.Array, passed: Mapping[str, str], source: Kinds, examples: Kinds) -> None:
    """Text may spell a category or a list. A column with no values may have any type, as it does in a CSV file."""
    lists = [feature.name for feature in model.definition.features if feature.length]
    spelled = {*model.options.categorical, *model.options.same, *model.options.text, *lists}
    for name in filter(passed.__contains__, model.definition.input_names):
        kinds = examples[name], source[own := passed[name]]
        adaptable = {"boolean", "null", '"null"', *(["varchar", "enum"] if name in spelled else [])}
        is_adaptable = {element_of(kind).id for kind in kinds} & adaptable or rows.field(name).null_count == len(rows)
        if _family(kinds[0]) != _family(kinds[1]) and not is_adaptable:
            may_be_codes = {kind.id for kind in kinds} <= NUMBERS | {"varchar"}
            as_codes = f" If they are codes, name {name!r} in text or in categorical." if may_be_codes else ""
            raise Error(
                f"{own!r} is {kinds[1]} in the source, but {name!r} is {kinds[0]} in the examples, so they cannot be "
                f"compared. Cast one of them, or leave the column out.{as_codes}"
            )


def _may_be_id(name: str, kind: DuckDBPyType, options: Options) -> bool:
    return kind.id in NUMBERS | TEXTS | {"enum"} or find(options.id or "id", [name]) is not None


class _Joined(NamedTuple):
    model: Model
    ks: np.ndarray
    columns: dict[str, pa.Array]  # of the usable examples


def _all_at_once(
    statement: Statement, answer: Callable[..., pa.Array], row: Sql, with_numbers: bool, after: Deferred[Any]
) -> Sql:
    """SQL for the neighbours of each kept row, from one call of `answer` on all of them."""
    collector = Collector(statement, KEPT, row)

    def work(*_: Any) -> pa.Array:
        if (table := collector.table()) is None:
            return pa.nulls(0, results.NEIGHBORS)
        rows = struct(**{name: combine_chunks(table[name]) for name in table.column_names})
        return answer(rows, from_numpy(np.arange(len(rows)) + 1) if with_numbers else None)

    def look_up(numbers: pa.Array) -> pa.Array:
        return found.result().take(from_numpy(binding.positions(numbers)))

    found = Deferred(work, *after.inputs, collector.sql)
    return statement.per_row("neighbors", look_up, NUMBER, after=found)


def bind_join(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    with_ties, exclude_self, one_to_one = (
        flag(name, given[name] or False) for name in ("with_ties", "exclude_self", "one_to_one")
    )
    if one_to_one and with_ties:
        raise Error("with_ties keeps all tied examples, but one_to_one takes the earliest of them. Leave one out.")
    named = {name: given[name] for name in SEARCH_NAMES} | {"k": 1 if given["k"] is None else given["k"]}
    named |= {
        name: list(value.values())[0] if name == "before" else list(value.values())
        for name in PAIRED
        if isinstance(value := given[name], Mapping) and value
    }
    defaults.check_without_label(named)
    options = Options.checked(named)
    is_self_join = given["source"] == given["examples"] and given["examples_reading"] is None
    reading = given["reading"] if given["examples_reading"] is None else given["examples_reading"]
    source = examples = statement.source_sql(given["examples"], reading, codes_of(options), None)
    if not is_self_join:
        own_codes = dict.fromkeys(given["same"], "category") if isinstance(given["same"], Mapping) else {}
        source = statement.source_sql(given["source"], given["reading"], codes_of(options) | own_codes, None)
    kinds: Kinds = yield ColumnsOf(examples)
    own: Kinds = kinds if is_self_join else (yield ColumnsOf(source))
    check_names(own, ["rank", "distance", *(PREFIX + name for name in kinds)])
    check_returnable(kinds)

    comparison = Comparison(statement, given, named, own, kinds)
    compared, place, is_on_sphere = comparison.compared, comparison.place, comparison.is_on_sphere
    if one_to_one and not (place or options.features or options.exclude):
        join_features.check_has_no_outcome(compared, kinds, options)
    # Which of the shared columns is the id is known only from their values, so all that could be are passed.
    shared = {name: found for name in kinds if (found := find(name, own))}
    ids = {name: found for name, found in shared.items() if exclude_self and _may_be_id(name, kinds[name], options)}
    # A self-join reads its rows once, so that their numbers tell each row from its duplicates.
    is_kept = is_self_join and exclude_self
    passed = ids | comparison.inputs
    example_rows = comparison.with_coordinates(KEPT if is_kept else numbered(examples))
    collector = collected(statement, example_rows, comparison.kinds, passed, options.sets)

    def prepare(table: pa.Table | None) -> _Joined | None:
        if table is None:
            return None
        model = comparison.model(given["examples"], table := table.combine_chunks(), "the examples")
        if (id_column := model.options.id) in ids:  # exclude_self pairs it by name, and no option may pair it otherwise
            merged([(id_column, ids[id_column]), (id_column, passed[id_column])])
        kept, columns = model.examples.kept, {name: combine_chunks(table[name]) for name in kinds}
        columns = columns if kept is None else {name: column.take(from_numpy(kept)) for name, column in columns.items()}
        return _Joined(model, np.array([ALL if options.k == "all" else options.k]), columns)

    def answer(rows: pa.Array, numbers: pa.Array | None = None) -> pa.Array:
        if not (joined := ready.result()):
            return pa.nulls(len(rows), results.NEIGHBORS)
        _check_comparable(joined.model, rows, passed, own, kinds)
        if place and is_on_sphere:
            fields = {name: rows.field(name) for name in rows.type.names}
            pair = join_places.without_zeros(
                [fields[name] for name in place.axes], options.missing_values, "the source"
            )
            fields |= dict(zip(place.axes, pair, strict=True))
            rows = pa.StructArray.from_arrays(list(fields.values()), list(fields))
        batch = batch_of(joined.model, joined.ks, rows, exclude_self, numbers)
        if is_on_sphere and not is_self_join and len(rows) >= join_places.FEWEST_ROWS:
            first_check.result(joined.model, batch.matrix, compared, statement.workers)
        if one_to_one:
            return matching.one_to_one(joined.model, batch, statement.workers)
        return results.neighbors(joined.model, batch, statement.workers, with_ties)

    def column_of(name: str) -> pa.Array | None:
        return joined.columns[name] if (joined := ready.result()) else None

    ready, first_check = collector.then(prepare), Deferred(join_places.check_not_exchanged)
    values = {name: column_as(found, own[found], comparable_type(own[found])) for name, found in passed.items()}
    row = struct_of(values | comparison.coordinates)
    if one_to_one:
        neighbors = _all_at_once(statement, answer, row, is_kept, ready)
    else:
        neighbors = statement.per_row("neighbors", answer, *([row, NUMBER] if is_kept else [row]), after=ready)
    call, columns, example = neighbor_sql(neighbors)
    columns |= {PREFIX + name: statement.value_at(example, kinds[name], partial(column_of, name)) for name in kinds}
    is_numbered = is_kept or one_to_one
    return binding.with_columns(numbered(source) if is_numbered else source, call, columns, is_numbered)
