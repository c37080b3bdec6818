"""The values of `same` and `before`, in a form that compares as DuckDB's own = and < do."""

from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnsql.errors import Error
from knnsql.neighbors.arrays import flags, from_numpy, view
from knnsql.neighbors.columns import DAY, is_dated, numbers
from knnsql.neighbors.features import Feature

_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
# The days since the epoch that Python's datetime can hold, with a margin.
_FIRST_DAY, _LAST_DAY = -719_000, 2_932_000


def _midnights(days: np.ndarray, zone: str) -> np.ndarray:
    """When each day starts, in microseconds. Of two readings at a clock change, DuckDB takes the later.

    Arrow's own conversion knows of no summer time after 2037.
    """

    def offset(day: int) -> int:
        midnight = _EPOCH + timedelta(day)
        readings = (midnight.replace(tzinfo=ZoneInfo(zone), fold=fold).utcoffset() for fold in (0, 1))
        return min(reading or timedelta() for reading in readings) // _MICROSECOND

    distinct, index = np.unique(days.clip(_FIRST_DAY, _LAST_DAY), return_inverse=True)
    return days * DAY - np.array([*map(offset, distinct.tolist())], np.int64)[index]


def _local_times(instants: np.ndarray, zone: str) -> np.ndarray:
    """Times without a zone that are before, at or after each midnight just as these instants are."""
    days = instants // DAY + 1
    for _ in range(2):  # the local date is within a day of that in UTC
        days = days - (instants < _midnights(days, zone))
    return days * DAY + np.minimum(instants - _midnights(days, zone), DAY - 1)


def _on_clock_of(examples: pa.DataType, array: pa.Array, name: str) -> pa.Array:
    """Dates or timestamps, with a time zone just if the examples have one."""
    zone, given_zone = getattr(examples, "tz", None), getattr(array.type, "tz", None)
    if bool(zone) == bool(given_zone):
        return array
    if pa.types.is_timestamp(examples) and pa.types.is_timestamp(array.type):
        kinds = ("TIMESTAMPTZ", "TIMESTAMP") if zone else ("TIMESTAMP", "TIMESTAMPTZ")
        raise Error(
            f"{name!r} is {kinds[0]} in the examples, but it was given a {kinds[1]}, so the answer would depend on "
            "the session's time zone. Say which zone the TIMESTAMP is in, by writing AT TIME ZONE 'UTC' or the like "
            f"after the given value, or accept the session's zone with ::{kinds[0]}."
        )
    is_finite = np.isfinite(numbers(array, Feature(name, "date"), given_zone))
    ticks = view(array.cast(pa.date32() if zone else pa.timestamp("us", given_zone), safe=False))
    ticks = np.where(is_finite, ticks, 0).astype(np.int64)
    moved = _midnights(ticks, zone) if zone else _local_times(ticks, str(given_zone))
    return from_numpy(moved, is_finite).cast(pa.timestamp("us", zone))


def comparable(array: pa.Array, condition: Feature, examples: pa.DataType) -> pa.Array:
    """Dates or timestamps in the terms of the examples' type. Other values stay as they are."""
    if not (is_dated(array.type) and is_dated(examples)) or array.null_count == len(array):
        return array
    array = _on_clock_of(examples, array, condition.name)
    has_nanoseconds = getattr(array.type, "unit", None) == "ns"
    if condition.kind != "category" or (array.type == examples and not has_nanoseconds):
        return array
    # Categories are matched by their text, in days or microseconds. A value with a finer part equals none of those.
    coarse = examples if pa.types.is_date(examples) else pa.timestamp("us", examples.tz)
    rounded = array.cast(coarse, safe=False)
    is_whole = pc.equal(rounded.cast(array.type, safe=False), array)
    return pc.if_else(is_whole, rounded.cast(pa.string()), array.cast(pa.string()))


def _split(integers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest floats, and exactly what they lack."""
    high, low = (integers >> 32) * 2.0**32, (integers & 0xFFFFFFFF).astype(np.float64)
    return high + low, high - (high + low) + low


def _decimal_remainder(value: Decimal, rounded: float) -> float:
    """A float with a fraction stands for the number that it prints as, so that the literal 2.6 is the DOUBLE 2.6."""
    return float(value - Decimal(repr(rounded) if rounded % 1 else rounded))


def exact_times(array: pa.Array, condition: Feature, zone: str | None) -> np.ndarray:
    """Two columns: what each value loses by being rounded to a float, and that float, which is NaN for a gap.

    A float alone cannot tell 64-bit integers or nanoseconds apart. Values are in order of it, and then of the rest.
    """
    kind, rounded = array.type, numbers(array, condition, zone).astype(np.float64)
    is_finite, rest = np.isfinite(rounded), np.zeros(len(array))
    if kind in (pa.int64(), pa.uint64()) or getattr(kind, "unit", None) == "us" and is_dated(kind):
        rest = _split(view(array))[1]
    elif pa.types.is_timestamp(kind) and kind.unit == "ns":
        microseconds, nanoseconds = np.divmod(view(array), 1000)
        rounded, rest = _split(microseconds)
        rest += nanoseconds / 1000
    elif pa.types.is_decimal(kind):
        long = np.flatnonzero(flags(array.is_valid()) & (np.abs(rounded) >= 10.0 ** (15 - kind.scale)))
        values = array.take(from_numpy(long)).to_pylist()
        rest[long] = [*map(_decimal_remainder, values, rounded[long].tolist(), strict=True)]
    return np.column_stack([np.where(is_finite, rest, 0), np.where(is_finite, rounded, np.nan)])
