"""What a function with no stored model compares, and how: the columns, the distance and the model of the examples."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pyarrow as pa
from duckdb.sqltypes import DOUBLE

from knnsql.errors import Error, listed
from knnsql.fitting import defaults, features
from knnsql.functions import join_features, join_places
from knnsql.functions.binding import Kinds
from knnsql.functions.statement import Statement
from knnsql.model.definition import Table
from knnsql.model.examples import Rows
from knnsql.model.model import Model
from knnsql.names import find, resolve
from knnsql.neighbors.arrays import combine_chunks
from knnsql.notices import log
from knnsql.options import Options
from knnsql.search.space import MetricFunction
from knnsql.store.loading import among_examples
from knnsql.store.quoting import Sql, sql

# The options whose columns may have another name on each side.
PAIRED = ("features", "same", "before")
_UNITS = {
    "none": "in their own units",
    "zscore": "in standard deviations",
    "robust": "in units of their interquartile ranges",
    "minmax": "in shares of their ranges",
}
_UNSCALED = {
    "category": "as equal or different",
    "text": "by their spelling",
    "set": "as sets",
    "sparse": "as sparse vectors",
}


def _model_of(
    statement: Statement,
    name: str,
    table: pa.Table,
    kinds: Kinds,
    given: Mapping[str, Any],
    shared: Collection[str],
    function: MetricFunction | None,
) -> Model:
    """A model with no label that is not stored. Without features, it compares what it may of the `shared` columns."""
    options = Options.checked(given)
    with statement.registered(table) as source:
        columns = features.Columns(statement.side, source, kinds)
        compared = options.features or join_features.chosen(columns, shared, options)
        given = {**given, "features": compared, "text": join_features.texts(columns, compared, options)}
        definition, _ = features.define(
            columns, name, Table("", "", name), given, bool(function), text_rows=join_features.NAME_ROWS
        )
    with among_examples(definition):
        rows = Rows.read(
            definition, [table], len(table), {n: str(kind) for n, kind in kinds.items()}, statement.workers
        )
    model = defaults.first_model(definition, rows, function, statement.workers)
    # Where only texts and sets are compared, an example that shares no term with a row is no match for it.
    if (radius := model.metric.related_radius) < (math.inf if options.within is None else options.within):
        return model.with_options(statement.workers, within=radius)
    return model


def _unit(model: Model) -> str:
    if model.options.metric == "haversine":
        return "in kilometres"
    if model.options.metric not in ("euclidean", "manhattan", "chebyshev", "minkowski"):
        return f"by the metric {model.options.metric!r}"
    units = [_UNITS[scale] for scale in model.metric.scaler.scales_in_use()]
    kinds = {feature.kind for feature in model.definition.features}
    return " and ".join(units + [how for kind, how in _UNSCALED.items() if kind in kinds])


def merged(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each column of the examples, the source's. The model has one input for each, so there can be only one."""
    found: dict[str, str] = {}
    for name, own in pairs:
        if found.setdefault(name, own) != own:
            raise Error(
                f"The examples' {name!r} is paired with both {found[name]!r} and {own!r} of the source. Give the "
                "examples a copy of that column under another name, and pair one of them with that."
            )
    return found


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
        pairs = [
            (resolve("column", b, examples, "the examples"), resolve("column", a, source, "the source"))
            for a, b in pairs
        ]
    except Error as error:
        raise Error(f"{error} To pair different names, write {option} := {{'in source': 'in examples'}}.") from None
    return merged(pairs)


class Comparison:
    """The columns of a source and of the examples that are compared. Both sides may be the same rows."""

    def __init__(
        self, statement: Statement, given: Mapping[str, Any], named: Mapping[str, Any], source: Kinds, examples: Kinds
    ) -> None:
        """`given` has the function's arguments, and `named` its options with the examples' names for the columns."""
        self.statement, options = statement, Options.checked(named)
        self._marks = options.missing_values
        compared, same, before = (_pairs(option, given.get(option), source, examples) for option in PAIRED)
        if compared:
            compared = {name: found for name, found in compared.items() if not find(name, options.exclude)}
        else:
            compared = join_features.shared_columns(source, examples, options, same | before)
        self.compared = compared  # for each column of the examples, the source's
        self.place = place = join_places.place_of(compared, source, examples, named)
        self.is_on_sphere = place is not None and place.surface == "sphere"
        # A registered metric serves only where it is named, even one that is called haversine.
        self._function = statement.shared.metric(options.metric)
        self._named = {**named, "features": place.axes, **place.options(named)} if place else named
        # A column of points is compared as two of coordinates. These have their SQL, for the source and the examples.
        self.coordinates: dict[str, Sql] = {}
        self._added: dict[str, Sql] = {}
        if place and join_places.has_points(compared, source, examples):
            [(points, own_points)] = compared.items()
            self.coordinates = join_places.coordinates_sql(own_points, place.axes)
            self._added = join_places.coordinates_sql(points, place.axes)
        self.kinds = examples | dict.fromkeys(self._added, DOUBLE)
        # The columns that are compared as they are.
        self.inputs = merged(*pairs.items() for pairs in ({} if self._added else compared, same, before))

    def with_coordinates(self, examples: Sql) -> Sql:
        """The examples with all the columns of `kinds`."""
        added = [t"{value} AS {name:id}" for name, value in self._added.items()]
        return sql(t"(SELECT *, {added:list} FROM {examples})") if added else examples

    def model(self, name: str, table: pa.Table, side: str) -> Model:
        """A model of the examples, which messages call `side`."""
        place = self.place
        if place and self.is_on_sphere:
            pair = [combine_chunks(table[axis]) for axis in place.axes]
            for axis, column in zip(place.axes, join_places.without_zeros(pair, self._marks, side), strict=True):
                table = table.set_column(table.column_names.index(axis), axis, column)
        model = _model_of(self.statement, name, table, self.kinds, self._named, self.compared, self._function)
        if place and place.surface == "x and y":
            join_places.check_is_map(model)
        if not place and all(self._named.get(option) is None for option in ("metric", "p", "scale", "significance")):
            join_places.warn_if_degrees(model)
        log.info("Compared %s, %s.", listed(self.compared if place else model.definition.feature_names), _unit(model))
        return model
