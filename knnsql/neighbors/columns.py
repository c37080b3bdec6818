"""One Arrow column as numbers, as list elements or as category keys."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnsql.errors import Error
from knnsql.names import tidied
from knnsql.neighbors.arrays import PLAIN, flags, from_numpy, view
from knnsql.neighbors.features import ANY_CATEGORY, ANY_NUMBER, Feature

# Dates are held as whole microseconds, so that subtracting two is exact. Scaling turns them into days.
DAY = 86_400_000_000
_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_ANY_DATE = Feature("date", "date")
_ITEM = r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|nan)"
_LIST = rf"^\[\s*{_ITEM}((\s*,\s*|\s+){_ITEM})*\s*\]$"


class BadList(Error):
    """A list of the wrong length, in this row of its array."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message)
        self.row = row


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(kind: pa.DataType) -> bool:
    return kind.id in PLAIN or pa.types.is_decimal(kind)


def is_dated(kind: pa.DataType) -> bool:
    return bool(pa.types.is_date(kind) or pa.types.is_timestamp(kind))


def shown_value(array: pa.Array) -> str:
    """A value to show in a message: one that is not a number, if there is one."""
    values = array.drop_null()[:2048].to_pylist()
    odd = (value for value in values if not str(value).lstrip("+-").replace(".", "", 1).isdigit())
    return repr(next(odd, values[0]))[:80]


def _decimals(array: pa.Array) -> np.ndarray:
    """Correctly rounded, so that the literal 2.6 is the DOUBLE 2.6. Arrow's own cast can be a bit off."""
    if array.type.byte_width == 16 and 0 <= array.type.scale <= 22:
        words = view(array, "2i8")
        if (words[:, 1] == words[:, 0] >> 53).all() and (words[:, 1] == words[:, 0] >> 63).all():
            return words[:, 0] / 10.0**array.type.scale
    return view(array.cast(pa.string()).cast(pa.float64()))


def _microseconds(array: pa.Array) -> np.ndarray:
    if pa.types.is_interval(array.type):
        parts = view(array, "i4,i4,i8")
        return (parts["f0"] * 30.0 + parts["f1"]) * DAY + parts["f2"] / 1e3
    ticks = view(array)
    per_tick = DAY if pa.types.is_date32(array.type) else _MICROSECONDS[getattr(array.type, "unit", "ms")]
    # DuckDB writes 'infinity' as the largest integer.
    return np.where(np.abs(ticks) == np.iinfo(ticks.dtype).max, np.nan, ticks * float(per_tick))


def _on_the_same_clock(array: pa.Array, zone: str | None) -> pa.Array:
    """As DuckDB compares them: a timestamp without a zone is local time."""
    if not is_dated(array.type):
        return array
    given = getattr(array.type, "tz", None)
    if bool(given) == bool(zone) or (given or zone) in ("UTC", "Etc/UTC"):
        return array
    if given:
        return pc.local_timestamp(array)
    local = array.cast(pa.timestamp("us"), safe=False)
    return pc.assume_timezone(local, zone, ambiguous="latest", nonexistent="latest")


def numbers(array: pa.Array, feature: Feature, zone: str | None = None) -> np.ndarray:
    """The values of a number or date feature, with NaN for NULL. They keep their own type where they can."""
    kind = array.type
    if not array.null_count and feature.kind == "number" and kind.id in PLAIN:
        return view(array)
    if array.null_count == len(array):
        return np.full(len(array), np.nan)
    dated = is_dated(kind)
    if dated != (feature.kind == "date") and (dated or is_number(kind) or pa.types.is_boolean(kind)):
        raise Error(
            f"{feature.name!r} is a {feature.kind}, but it was given a {'date' if dated else 'number'}, such as "
            f"{array.drop_null()[:1].cast(pa.string())[0]}. Check the order of the features, or cast it."
        )
    if kind.id in PLAIN:
        values = view(array)
    elif pa.types.is_decimal(kind):
        values = _decimals(array)
    elif pa.types.is_boolean(kind):
        values = flags(array)
    elif pa.types.is_temporal(kind):
        values = _microseconds(_on_the_same_clock(array, zone)) / (1 if feature.kind == "date" else DAY)
    elif feature.kind == "date" and is_text(kind):
        try:
            return numbers(array.cast(pa.timestamp("us")), feature, zone)
        except pa.ArrowInvalid as error:
            raise Error(f"{feature.name!r} is a date, but it was given text ({error}). Cast it to DATE.") from None
    else:
        given = "a list" if is_list(kind) else "a struct" if pa.types.is_nested(kind) else "text"
        raise Error(
            f"{feature.name!r} is a {feature.kind}, but it was given {given}, such as {shown_value(array)}. "
            "Cast it to a number, with try_cast if some values should count as missing."
        )
    return np.where(flags(array.is_valid()), values, np.nan) if array.null_count else values


def _parsed_lists(array: pa.Array, feature: Feature) -> pa.Array:
    """Lists of numbers from text, as DuckDB, JSON, Python or NumPy prints them."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(array))
    is_gap = pc.match_substring_regex(text, "^(|na|n/a|nan|null|none)$")
    text = text.take(from_numpy(np.arange(len(text)), flags(pc.and_kleene(text.is_valid(), pc.invert(is_gap)))))
    text = pc.replace_substring_regex(pc.replace_substring_regex(text, r"np\.\w+\(|\)", ""), "null|none", "nan")
    if len(odd := array.filter(pc.invert(pc.match_substring_regex(text, _LIST)))):
        raise Error(
            f"{feature.name!r} is a list of {feature.width:,} values, but it was given {shown_value(odd)}. "
            "Pass a list, such as [1.5, 2], or name that text in missing_values if it marks a gap."
        )
    bare = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, r"[\[\],]", " "))
    return pc.utf8_split_whitespace(bare).cast(pa.list_(pa.float64()))


def elements(array: pa.Array, feature: Feature) -> pa.Array:
    """A list feature's elements, row after row. A NULL list gives NULL elements."""
    if array.null_count == len(array):
        return pa.nulls(len(array) * feature.width)
    if is_text(array.type):
        array = _parsed_lists(array, feature)
    if not is_list(array.type):
        raise Error(
            f"{feature.name!r} is a list of {feature.width:,} values, but it was given {shown_value(array)}. "
            "Pass a list."
        )
    lengths = view(array.value_lengths())
    if len(odd := np.flatnonzero((lengths != feature.width) & flags(array.is_valid()))):
        are_integers = pa.types.is_integer(array.type.value_type)
        as_set = " If they are sets, such as baskets, name the column in sets." if are_integers else ""
        raise BadList(
            f"{feature.name!r} has a list of length {lengths[odd[0]]:,}, but the model's lists "
            f"have length {feature.width:,}. Give every list that length, or make the odd ones NULL.{as_set}",
            int(odd[0]),
        )
    if not array.null_count:
        return array.flatten()
    present = np.repeat(flags(array.is_valid()), feature.width)
    return array.flatten().take(from_numpy(np.cumsum(present) - 1, present))


def category_key(value: object) -> str | None:
    """What a category is known by, whatever type it came in: 10, 10.0 and '10' are one category."""
    if isinstance(value, float | Decimal):
        return (str(int(value)) if value == int(value) else repr(float(value))) if math.isfinite(value) else None
    if value is None:
        return None
    text = tidied(str(value))
    return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text


def distinct_values(array: pa.Array, feature: Feature) -> tuple[list[object], np.ndarray]:
    """The values that occur in a category, and each row's index among them."""
    if pa.types.is_nested(array.type) and array.null_count < len(array):
        raise Error(f"{feature.name!r} is a category, but it was given {shown_value(array)}. Pass a single value.")
    if array.null_count == len(array):
        return [None], np.zeros(len(array), np.int32)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    encoded = array.dictionary_encode(null_encoding="encode")
    values = encoded.dictionary
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp("us"), safe=False)
    if is_dated(values.type) or pa.types.is_float32(values.type):
        texts = values.cast(pa.string())
        values = texts.cast(pa.float64()) if pa.types.is_float32(values.type) else texts
    return values.to_pylist(), view(encoded.indices)


def as_decimal(text: str) -> Decimal | None:
    with suppress(ArithmeticError, ValueError):
        return number if (number := Decimal(text)).is_finite() and abs(number.adjusted()) < 400 else None
    return None


def _are_marked_times(array: pa.Array, marks: Sequence[str]) -> np.ndarray:
    """As in DuckDB, a date is its midnight, and a time without a zone is local."""
    zone, marked = getattr(array.type, "tz", None), np.zeros(len(array), bool)
    for mark in marks:
        if as_decimal(mark) is None:
            with suppress(ValueError):
                time = datetime.fromisoformat(mark.strip())
                ticks = (time - datetime(1970, 1, 1, tzinfo=time.tzinfo and UTC)) // timedelta(microseconds=1)
                one = from_numpy(np.array([ticks], np.int64)).cast(pa.timestamp("us", time.tzinfo and "UTC"))
                marked |= numbers(array, _ANY_DATE, zone) == numbers(one, _ANY_DATE, zone)
    return marked


def without_marks(array: pa.Array, marks: Sequence[str]) -> pa.Array:
    """The array with NULL for each value that marks a gap. Numbers and dates match by value, text as a category."""
    if not marks or array.null_count == len(array) or pa.types.is_nested(array.type):
        return array
    values = np.array([float(number) for mark in marks if (number := as_decimal(mark)) is not None])
    if is_number(array.type):
        given = numbers(array, ANY_NUMBER)
        marked = np.isin(given, values.astype(np.float32) if given.dtype == np.float32 else values)
    else:
        keys = {*map(category_key, [*marks, *values])}
        distinct, index = distinct_values(array, ANY_CATEGORY)
        marked = np.array([category_key(value) in keys for value in distinct])[index]
        if is_dated(array.type):
            marked |= _are_marked_times(array, marks)
    return array.take(from_numpy(np.arange(len(array)), ~marked)) if marked.any() else array


def parsed_numbers(array: pa.Array) -> pa.Array:
    """Text as numbers if all of it is that, as in a column that is text only because of its marks for gaps."""
    if is_text(array.type):
        with suppress(pa.ArrowInvalid):
            return pc.utf8_trim_whitespace(array).cast(pa.float64())
    return array
