"""A join on places: the distance that suits the coordinates, and the checks that they are what they seem."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error, listed
from knnsql.functions.binding import Kinds
from knnsql.model.model import Model
from knnsql.names import find
from knnsql.neighbors.arrays import from_numpy
from knnsql.neighbors.columns import is_number, numbers, parsed_numbers, without_marks
from knnsql.neighbors.coordinates import Pair, find_axes, grid_pairs, latitude_among, xy_pairs
from knnsql.neighbors.features import ANY_NUMBER
from knnsql.neighbors.index import Block, Query
from knnsql.notices import warn
from knnsql.options import Options
from knnsql.parallel import Workers
from knnsql.store.quoting import Sql, literal, sql
from knnsql.store.sources import NUMBERS

# x and y are taken for a map unless one's standard deviation is over this many times the other's.
MOST_SPREAD_RATIO = 2
# Coordinates are taken for exchanged if, of at least so many rows, this share would then be so many times nearer.
FEWEST_ROWS, EXCHANGED_SHARE, TIMES_NEARER = 20, 0.9, 5
TRIED_ROWS = 200
# Under unknown names, degrees mostly have more decimals than this. Shares and standard scores stay nearer to 0.
MEASURED_DECIMALS, LEAST_DEGREES = 3, 5
_LONGITUDE_AND_LATITUDE = "OGC:CRS84"


class Place(NamedTuple):
    """Two features that are coordinates, and what follows for the options that were not given."""

    axes: Pair
    # Degrees, a plane or perhaps a plane. None where the user's own options say how to measure.
    surface: Literal["sphere", "plane", "x and y"] | None

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if self.surface == "sphere":
            return {"metric": "haversine"}
        # A place with a gap is nowhere, and not at the median.
        return {"scale": "none", "missing": given["missing"] or "null"} if self.surface else {}


def _crs(kind: DuckDBPyType) -> tuple[str | None, bool]:
    """A short name for a geometry's coordinate reference system, and whether that is longitude and latitude."""
    if not (found := re.fullmatch(r"GEOMETRY\('(.*)'\)", str(kind), re.DOTALL)):
        return None, False
    name = found[1].replace("''", "'")
    is_geographic = name.startswith(("GEOG", "OGC:CRS"))  # WKT, or a code
    if name.startswith("{"):  # PROJJSON
        crs = json.loads(name)
        crs = crs.get("source_crs") or crs.get("components", [crs])[0]
        name = f"{crs['id']['authority']}:{crs['id']['code']}" if "id" in crs else f"{crs.get('name')} {name}"
        is_geographic = crs.get("type") == "GeographicCRS"
    # A geometry has the longitude first under either name.
    return (_LONGITUDE_AND_LATITUDE, True) if name == "EPSG:4326" else (name, is_geographic)


def coordinates_sql(column: str, axes: Pair) -> dict[str, Sql]:
    """SQL for the coordinates of a column of points. An empty point is a gap."""
    refusal = (
        f"{column!r} has a shape that is not a point, and distances are only between points. Give each shape "
        "one, as with ST_Centroid of DuckDB's spatial extension, or leave out those rows."
    )
    otherwise = t"CASE WHEN NOT starts_with({column:id}::VARCHAR, 'POINT') THEN error({refusal}) END"
    return {
        name: sql(t"coalesce(vertex_extract({column:id}, {axis}), {otherwise})")
        for name, axis in zip(axes, "yx", strict=True)
    }


def _points(features: Mapping[str, str], source: Kinds, examples: Kinds, given: Mapping[str, Any]) -> Place:
    (name, own), *others = features.items()
    if others or source[own].id != examples[name].id:
        raise Error(
            f"The features are {listed(features)}, but points are compared only with points, and on their own. Put "
            "other columns in same, or take the coordinates with vertex_extract(point, 'x') and 'y'."
        )
    (crs, is_geographic), (own_crs, _) = _crs(examples[name]), _crs(source[own])
    if crs != own_crs:
        raise Error(
            f"The source's {own!r} has the CRS {own_crs or 'none':.40}, and the examples' {name!r} has "
            f"{crs or 'none':.40}. Give them one CRS: convert with ST_Transform of DuckDB's spatial extension, or "
            f"state a missing one, as in ST_SetCRS(point, '{_LONGITUDE_AND_LATITUDE}') for longitude and latitude."
        )
    stem = name
    while find(f"{stem}.y", examples) or find(f"{stem}.x", examples):
        stem += "_"
    axes, is_plain = (f"{stem}.y", f"{stem}.x"), given["metric"] is None and given["scale"] is None
    if not crs and is_plain:
        warn(
            f"{name!r} has no CRS, so distances are in its own unit. If it is longitude and latitude, add "
            "metric := 'haversine'. If not, scale := 'none' says so."
        )
    if is_geographic and is_plain and given["p"] is None and given["significance"] is None:
        return Place(axes, "sphere")
    return Place(axes, "plane" if given["scale"] is None and Options.checked(given).metric != "haversine" else None)


def has_points(features: Mapping[str, str], source: Kinds, examples: Kinds) -> bool:
    return any("geometry" in (examples[name].id, source[own].id) for name, own in features.items())


def place_of(features: Mapping[str, str], source: Kinds, examples: Kinds, given: Mapping[str, Any]) -> Place | None:
    """`features` has the source's column for each of the examples'. The names of either side may say what they are."""
    if has_points(features, source, examples):
        return _points(features, source, examples, given)
    options = Options.checked(given)
    if len(features) != 2 or any(find(name, options.categorical) for name in features):
        return None
    first, second = features
    sides = [first, second], [features[first], features[second]]
    is_turned = latitude_among(*sides[0]) == second or (
        not latitude_among(*sides[0]) and latitude_among(*sides[1]) == features[second]
    )
    axes = (second, first) if is_turned else (first, second)
    if options.metric == "haversine":
        return Place(axes, None)
    if any(map(find_axes, sides)):
        is_plain = all(given[option] is None for option in ("metric", "p", "scale", "significance"))
        return Place(axes, "sphere") if is_plain else None
    is_flat = given["scale"] is None and options.metric in ("euclidean", "manhattan", "chebyshev", "minkowski")
    if is_flat and any(map(grid_pairs, sides)):
        return Place(axes, "plane")
    if is_flat and any(map(xy_pairs, sides)) and all(examples[name].id in NUMBERS for name in features):
        return Place(axes, "x and y")
    return None


def check_is_map(model: Model) -> None:
    """x and y could be any two quantities. On a map they have one unit, and usually a similar spread."""
    spreads = np.nanstd(model.usable.matrix[:, :2], axis=0)
    if spreads.max() > MOST_SPREAD_RATIO * spreads.min():
        a, b = model.definition.feature_names
        raise Error(
            f"{a!r} has a standard deviation of {spreads[0]:.4g} and {b!r} of {spreads[1]:.4g}, so they may not be a "
            "map. If they are coordinates in one unit, add scale := 'none'. If they are different quantities, add "
            "scale := 'zscore'."
        )


def warn_if_degrees(model: Model) -> None:
    """No list of names has every language, so the values of two scaled features may show that they are a place."""
    features = model.definition.features
    if len(features) != 2 or any(feature.kind != "number" or feature.length for feature in features):
        return
    values = model.usable.matrix[:: 1 + len(model.usable.matrix) // TRIED_ROWS, :2]
    values = np.abs(values[np.isfinite(values).all(axis=1)])
    if not len(values):
        return
    is_in_range = values.max(axis=0).min() <= 90 and values.max() <= 180
    is_precise = (np.abs(values - values.round(MEASURED_DECIMALS)) > 1e-5).mean(axis=0).min() > 0.5
    if is_in_range and is_precise and np.median(values, axis=0).max() > LEAST_DEGREES:
        warn(
            f"{listed(model.definition.feature_names)} are scaled as two quantities, but their values could be "
            "degrees. For kilometres on the map, add metric := 'haversine' and name the latitude first in features. "
            "If they are no place, scale := 'auto' says so."
        )


def without_zeros(pair: list[pa.Array], marks: Sequence[str], side: str) -> list[pa.Array]:
    """A latitude and a longitude with NULL for 0, 0, which is what geocoders write when they fail."""
    degrees = [parsed_numbers(without_marks(column, marks)) for column in pair]
    if not all(is_number(column.type) for column in degrees):
        return pair
    is_zero = np.logical_and(*(numbers(column, ANY_NUMBER) == 0 for column in degrees))
    if not is_zero.any():
        return pair
    warn(f"Some rows of {side} are at 0, 0, which counts as a gap. If it is a place, add metric := 'haversine'.")
    return [column.take(from_numpy(np.arange(len(column)), ~is_zero)) for column in pair]


def check_not_exchanged(model: Model, queries: np.ndarray, features: Mapping[str, str], workers: Workers) -> None:
    """`queries` is a matrix of the source's rows, with the latitude first."""
    queries = queries[np.isfinite(queries[:, :2]).all(axis=1)]
    queries = queries[:: 1 + len(queries) // TRIED_ROWS]
    exchanged = queries[can_exchange := np.abs(queries[:, 1]) <= 90]
    if len(queries) < FEWEST_ROWS or can_exchange.mean() < EXCHANGED_SHARE:
        return
    exchanged[:, :2] = exchanged[:, [1, 0]]
    index = model.index(workers)

    def nearest(matrix: np.ndarray) -> np.ndarray:
        distances = np.full(len(matrix), np.nan)

        def note(block: Block) -> None:
            offsets = block.listing.offsets
            has_any = np.diff(offsets) > 0
            distances[block.rows[has_any]] = block.listing.distance[offsets[:-1][has_any]]

        index.map(note, Query(matrix, 1, all_ties=False), index.examples, workers)
        return distances

    given, other = nearest(queries[can_exchange]), nearest(exchanged)
    measured = np.isfinite(given)
    if measured.sum() >= FEWEST_ROWS and (given > TIMES_NEARER * other)[measured].mean() >= EXCHANGED_SHARE:
        latitude, longitude = model.definition.feature_names
        way_out = "Correct them"
        if latitude in features:
            crossed = {features[longitude]: latitude, features[latitude]: longitude}
            way_out += f", or if it is the source, write features := {literal(crossed)}"
        raise Error(
            f"The latitude and the longitude seem exchanged on one side: the nearest example is typically "
            f"{np.nanmedian(given):,.0f} km away, but would be {np.nanmedian(other):,.1f} km. {way_out}. "
            "If they are right, add metric := 'haversine'."
        )
