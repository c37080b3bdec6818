"""A result as PostgreSQL's DataRow messages, in text or in binary.

DuckDB first casts each column to a type whose Arrow form keeps its value. Whole columns are then encoded at once.
"""

import re
import struct
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyRelation
from duckdb.sqltypes import DuckDBPyType
from pygwire.messages import FieldDescription, RowDescription

from knnsql.service.postgres import types
from knnsql.service.postgres.errors import SqlError
from knnsql.service.postgres.types import PgType
from knnsql.store.quoting import Sql, joined

_BYTES, _STRING = pa.large_binary(), pa.large_string()
_NUMBERS = {"bool": "?", "int2": ">i2", "int4": ">i4", "int8": ">i8", "float4": ">f4", "float8": ">f8"}
_TIMES = {"date", "time", "timestamp", "timestamptz", "interval"}
# From DuckDB's or Arrow's spelling to PostgreSQL's.
_FLOAT, _ERA = [("nan", "^-?nan$", "NaN"), ("inf", "inf", "Infinity")], [("(BC)", r" \(BC\)(.*)", r"\1 BC")]
_RESPELLED = {"float4": _FLOAT, "float8": _FLOAT, "interval": [("month", "month", "mon")]}
_RESPELLED |= dict.fromkeys(["date", "timestamp", "timestamptz"], _ERA)


class Column(NamedTuple):
    name: str
    kind: DuckDBPyType
    is_binary: bool


def formats_of(codes: Sequence[int], count: int) -> list[bool]:
    """Whether each of some values is in binary. No code means text, and one code serves them all."""
    if len(codes) not in (0, 1, count) or not set(codes) <= {0, 1}:
        raise SqlError("08P01", f"The format codes {list(codes)} do not fit {count} values.")
    return [bool(code) for code in codes] if len(codes) == count else [any(codes)] * count


def columns_of(relation: DuckDBPyRelation, codes: Sequence[int] = ()) -> list[Column]:
    formats = formats_of(codes, len(relation.columns))
    return list(map(Column, relation.columns, relation.types, formats, strict=True))


def description(columns: list[Column]) -> RowDescription:
    def field(name: str, kind: DuckDBPyType, is_binary: bool) -> FieldDescription:
        oid, size = types.oid_of(kind), types.scalar_type(kind).size
        if (name, oid, is_binary) == ("indkey", types.TEXT.oid, False):
            oid = 22  # The catalog's int2vector. Told that it is text, ODBC takes its first bytes for a count of keys.
        return FieldDescription(name.replace("\0", " "), 0, 0, oid, size, types.modifier_of(kind), int(is_binary))

    return RowDescription(fields=[field(*column) for column in columns])


def encodable(relation: DuckDBPyRelation, columns: list[Column]) -> DuckDBPyRelation:
    """The same rows in the types that `encoded` takes. A cast binds the query again, so none is made in vain."""
    sent = [_sent_as(column.kind, column.is_binary) for column in columns]
    if sent == list(map(str, relation.types)):
        return relation
    return relation.project(str(joined(t"#{at}::{Sql(kind)}" for at, kind in enumerate(sent, 1))))


def _sent_as(kind: DuckDBPyType, is_binary: bool) -> str:
    element = types.element_of(kind)
    scalar, brackets = (types.scalar_type(kind), "") if element is None else (types.scalar_type(element), "[]")
    is_native = scalar.name in {*_NUMBERS, "bytea", "json"} or (is_binary and scalar.name in _TIMES)
    return (scalar.duckdb_ids.partition(",")[0].upper() if is_native else "VARCHAR") + brackets


def encoded(batch: pa.RecordBatch, columns: list[Column]) -> pa.Array:
    """One DataRow message for each row."""
    fields = [part for values, column in zip(batch.columns, columns, strict=True) for part in _field(values, column)]
    body = _concatenated(struct.pack("!H", len(columns)), *fields)
    return _concatenated(b"D", _packed(pc.binary_length(body).to_numpy() + 4, ">i4"), body)


def bytes_of(messages: pa.Array) -> pa.Buffer:
    _, offsets, content = messages.buffers()
    start, stop = np.frombuffer(offsets, np.int64)[[messages.offset, messages.offset + len(messages)]]
    return content[start:stop]


def _field(values: pa.Array, column: Column) -> tuple[pa.Array, pa.Array]:
    if (element := types.element_of(column.kind)) is not None:
        cells = (_binary_arrays if column.is_binary else _text_arrays)(values, types.scalar_type(element))
    else:
        cells = (_binary if column.is_binary else _text)(values, types.scalar_type(column.kind))
    return _lengths(cells), cells


def _lengths(cells: pa.Array) -> pa.Array:
    return _packed(pc.binary_length(cells).fill_null(-1).to_numpy(), ">i4")


def _concatenated(*parts: pa.Array | bytes) -> pa.Array:
    """Row by row, with nothing for a NULL."""
    arrays = [pa.scalar(part, _BYTES) if isinstance(part, bytes) else part.cast(_BYTES) for part in (*parts, b"")]
    return pc.binary_join_element_wise(*arrays, null_handling="replace")


def _packed(numbers: np.ndarray, layout: str) -> pa.Array:
    packed = np.ascontiguousarray(numbers, layout)
    offsets = np.arange(len(packed) + 1, dtype=np.int64) * (packed.nbytes // max(len(packed), 1))
    return pa.Array.from_buffers(_BYTES, len(packed), [None, pa.py_buffer(offsets), pa.py_buffer(packed.tobytes())])


def _null_as(values: pa.Array, cells: pa.Array) -> pa.Array:
    return pc.if_else(values.is_valid(), cells, None) if values.null_count else cells


def _each(function: Callable[[Any], bytes], values: pa.Array) -> pa.Array:
    return pa.array([None if value is None else function(value) for value in values.to_pylist()], _BYTES)


def _text(values: pa.Array, kind: PgType) -> pa.Array:
    if kind.name == "bytea":
        return _each(lambda value: b"\\x" + value.hex().encode(), values).cast(_STRING)
    text = (pc.if_else(values, "t", "f") if kind.name == "bool" else values).cast(_STRING)
    for sign, pattern, replacement in _RESPELLED.get(kind.name, ()):
        if sign.encode() in (text.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _binary(values: pa.Array, kind: PgType) -> pa.Array:
    if kind.name in _NUMBERS:
        numbers = values.fill_null(pa.scalar(0).cast(values.type)).to_numpy(zero_copy_only=False)
        return _null_as(values, _packed(numbers, _NUMBERS[kind.name]))
    if kind.name in _TIMES:
        return _null_as(values, _binary_times(values, kind))
    convert = {"numeric": _numeric, "timetz": _time_with_zone, "uuid": lambda text: uuid.UUID(text).bytes}
    return _each(convert[kind.name], values) if kind.name in convert else values.cast(_BYTES)


def _binary_times(values: pa.Array, kind: PgType) -> pa.Array:
    stored: Any = partial(
        np.frombuffer, values.buffers()[1] or b"", count=len(values), offset=values.offset * kind.size
    )
    if kind.name == "interval":
        months, days, nanoseconds = (stored("i4,i4,i8")[field] for field in ("f0", "f1", "f2"))
        return _packed(np.rec.fromarrays([nanoseconds // 1000, days, months]), ">i8,>i4,>i4")
    ticks = stored(f"i{kind.size}")
    epoch = {"time": 0, "date": types.EPOCH_DAYS}.get(kind.name, types.EPOCH_MICROSECONDS)
    most = np.iinfo(ticks.dtype).max
    # DuckDB's infinities are ±most, and PostgreSQL's lower one is a tick below that.
    shifted = np.where(ticks == most, most, np.where(ticks == -most, -most - 1, ticks - epoch))
    if ((ticks > -most) & (ticks < epoch - most) & values.is_valid().to_numpy(zero_copy_only=False)).any():
        raise SqlError("22008", f"A {kind.name} is too early for PostgreSQL's binary form. Cast it to VARCHAR.")
    return _packed(shifted, f">i{kind.size}")


def _numeric(text: str) -> bytes:
    """A count of digits in base 10,000, the power of the first, the sign, the decimal places, and the digits."""
    whole, _, fraction = text.lstrip("-").partition(".")
    padded = "0" * (-len(whole) % 4) + whole + fraction + "0" * (-len(fraction) % 4)
    digits = [int(padded[at : at + 4]) for at in range(0, len(padded), 4)]
    head = len(digits), (len(whole) - 1) // 4, 0x4000 * text.startswith("-"), len(fraction)
    return struct.pack(f"!HhHH{len(digits)}H", *head, *digits)


def _time_with_zone(text: str) -> bytes:
    """Microseconds, and the zone's seconds west of UTC."""
    time, sign, zone = re.split("([+-])", text)
    time_seconds, zone_seconds = (
        sum(float(part) * unit for part, unit in zip(clock.split(":"), (3600, 60, 1), strict=False))
        for clock in (time, zone)
    )
    return struct.pack("!qi", round(time_seconds * 10**6), -int(f"{sign}{zone_seconds:.0f}"))


def _lists_of(lists: pa.Array, elements: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The elements that `flatten` gave, in lists again, and where each list starts."""
    starts = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy(), dtype=np.int64))
    return pa.LargeListArray.from_arrays(starts, elements), starts


def _text_arrays(lists: pa.Array, kind: PgType) -> pa.Array:
    elements = lists.flatten()
    text = _text(elements, kind)
    if kind.name not in _NUMBERS:
        text = _null_as(elements, _concatenated(b'"', pc.replace_substring_regex(text, r'["\\]', r"\\\0"), b'"'))
    texts, _ = _lists_of(lists, text.cast(_BYTES).fill_null(b"NULL"))
    return _null_as(lists, _concatenated(b"{", pc.binary_join(texts, pa.scalar(b",", _BYTES)), b"}"))


def _binary_arrays(lists: pa.Array, kind: PgType) -> pa.Array:
    """The dimensions, whether an element may be NULL, their type, the length and first index if any, and each one."""
    cells = _binary(lists.flatten(), kind)
    elements, starts = _lists_of(lists, _concatenated(_lengths(cells), cells))
    sizes = np.diff(starts)
    bounds = pc.if_else(sizes > 0, _concatenated(_packed(sizes, ">i4"), struct.pack("!i", 1)), None)
    head = _packed(sizes > 0, ">i4"), struct.pack("!iI", cells.null_count > 0, kind.oid), bounds
    return _null_as(lists, _concatenated(*head, pc.binary_join(elements, pa.scalar(b"", _BYTES))))
