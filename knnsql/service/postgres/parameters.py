"""A statement's parameters, from PostgreSQL's text or binary form to values that DuckDB binds."""

import math
import re
import struct
import uuid
from decimal import Decimal
from functools import cache
from itertools import batched
from typing import Any

import duckdb
import numpy as np

from knnsql.service.postgres import types
from knnsql.service.postgres.errors import SqlError
from knnsql.service.postgres.types import BY_NAME, TEXT, PgType

_JSONB = PgType("jsonb", 3802, 3807, -1, "json")
_SCALARS = {one.oid: one for one in [*types.TYPES, _JSONB]} | {26: BY_NAME["int4"]}  # 26 is an OID
_ARRAYS = {one.array_oid: one for one in [*types.TYPES, _JSONB]} | {1028: BY_NAME["int4"]}
_ARRAYS |= dict.fromkeys([1003, 1014, 1015], TEXT)  # of name, char and varchar
_LAYOUTS = {"bool": "?", "int2": "h", "int4": "i", "int8": "q", "float4": "f", "float8": "d"}
_SPECIAL_NUMBERS = {0xC000: "NaN", 0xD000: "Infinity", 0xF000: "-Infinity"}
_MOST_DIGITS = 400  # A few bytes of a binary numeric could stand for a hundred thousand.
_ARRAY_PART = re.compile(r'[{}]|"(?:[^"\\]|\\.)*+"|[^{},"\s][^{},"]*+', re.DOTALL)
_SAMPLES = {"date": "2000-01-01", "time": "00:00:00", "timetz": "00:00:00+00", "interval": "1 day", "uuid": "0" * 32}
_SAMPLES |= dict.fromkeys(["timestamp", "timestamptz"], "2000-01-01")
_ZONED_DAY = re.compile(rb"(\d{4}-[01]\d-[0-3]\d) ([+-][01]\d(?::[0-5]\d){0,2})")


def decoded(content: bytes | None, oid: int, is_binary: bool) -> Any:
    """A value of no known type is text, which DuckDB casts as it would a literal."""
    if content is None:
        return None
    kind = _ARRAYS.get(oid) or _SCALARS.get(oid, TEXT)
    try:
        if oid in _ARRAYS:
            return _binary_array(content, kind) if is_binary else _text_array(content.decode(), kind)
        return _binary(content, kind) if is_binary else _text(content.decode(), kind)
    except (ValueError, ArithmeticError, LookupError, struct.error, RecursionError) as error:
        raise SqlError("22P03" if is_binary else "22P02", f"A parameter is not a valid {kind.name}: {error}") from error


def from_jdbc(content: bytes | None, oid: int, is_binary: bool) -> Any:
    """JDBC's setDate writes the client's offset after the day, which DuckDB reads only after a time.

    It gives no type, or text once the server has described the parameter so. JDBC's strings are varchar.
    """
    day = _ZONED_DAY.fullmatch(content) if content and oid in (0, TEXT.oid) and not is_binary else None
    return decoded(b"%s 00:00:00%s" % day.groups() if day else content, oid, is_binary)


def sample(oid: int) -> Any:
    """Some value of a type, with which a statement can be bound before its own have come."""
    kind = _ARRAYS.get(oid) or _SCALARS.get(oid, TEXT)
    value = _text(_SAMPLES.get(kind.name, "1"), kind) if oid else None
    return [value] if oid in _ARRAYS else value


def _typed(value: Any, kind: PgType) -> Any:
    return value if kind is TEXT else duckdb.Value(value, _duckdb_type(kind))


@cache
def _duckdb_type(kind: PgType) -> Any:
    return duckdb.sqltype(kind.duckdb_ids.partition(",")[0])


def _text(text: str, kind: PgType) -> Any:
    if kind.name == "numeric":
        return Decimal(text)
    if kind.name == "bytea":
        return bytes.fromhex(text[2:]) if text.startswith("\\x") else text.encode()
    if kind.name.startswith(("date", "timestamp")):
        text = re.sub(r"^(\S+)(.*) BC$", r"\1 (BC)\2", text)
    return _typed(text, kind)


def _binary(content: bytes, kind: PgType) -> Any:
    value: Any
    match kind.name:
        case "bytea":
            return content
        case "numeric":
            return _numeric(content)
        case "date" | "timestamp" | "timestamptz":
            value = _moment(content, kind)
        case "time":
            value = _clock(*struct.unpack("!q", content))
        case "timetz":
            microseconds, west = struct.unpack("!qi", content)
            value = _clock(microseconds) + ("-" if west > 0 else "+") + _clock(abs(west) * 10**6)[:8]
        case "interval":
            value = "{} microseconds {} days {} months".format(*struct.unpack("!qii", content))
        case "uuid":
            value = str(uuid.UUID(bytes=content))
        case name if name in _LAYOUTS:
            [value] = struct.unpack(f"!{_LAYOUTS[name]}", content)
            value = repr(value)  # DuckDB would take Python's NaN for NULL.
        case _:
            value = content[kind is _JSONB :].decode()  # jsonb begins with its version
    return _typed(value, kind)


def _numeric(content: bytes) -> Decimal:
    count, power, sign, places = struct.unpack_from("!HhHH", content)
    if sign in _SPECIAL_NUMBERS:
        return Decimal(_SPECIAL_NUMBERS[sign])
    if max(4 * power, places) > _MOST_DIGITS:
        raise ValueError(f"it may have {_MOST_DIGITS} digits on either side of the point")
    digits = "".join(f"{digit:04}" for digit in struct.unpack_from(f"!{count}H", content, 8))
    number = Decimal(f"{'-' if sign else ''}0{digits}e{4 * (power + 1 - count)}")
    return Decimal(f"{number:.{places}f}")


def _clock(microseconds: int) -> str:
    seconds, fraction = divmod(microseconds, 10**6)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:06}"


def _moment(content: bytes, kind: PgType) -> str:
    is_date = kind.name == "date"
    [ticks] = struct.unpack("!i" if is_date else "!q", content)
    if abs(ticks) >= 2 ** (8 * kind.size - 1) - 1:
        return "infinity" if ticks > 0 else "-infinity"
    moment = np.datetime64("2000-01-01") + np.timedelta64(ticks, "D" if is_date else "us")
    return f"{moment}+00" if kind.name == "timestamptz" else str(moment)


def _text_array(text: str, kind: PgType) -> list[Any]:
    open_lists: list[list[Any]] = [[]]
    for part in _ARRAY_PART.findall(text[text.index("{") :]):
        if part == "{":
            open_lists.append([])
        elif part == "}":
            open_lists[-2].append(open_lists.pop())
        elif part.startswith('"'):
            open_lists[-1].append(_text(re.sub(r"(?s)\\(.)", r"\1", part[1:-1]), kind))
        else:
            open_lists[-1].append(None if part.strip().upper() == "NULL" else _text(part.strip(), kind))
        _check_depth(len(open_lists) - 1)
    [[array]] = open_lists
    return array


def _binary_array(content: bytes, kind: PgType) -> list[Any]:
    [dimensions] = struct.unpack_from("!I", content)
    _check_depth(dimensions)
    sizes, at = struct.unpack_from(f"!{2 * dimensions}I", content, 12)[::2], 12 + 8 * dimensions
    array: list[Any] = []
    for _ in range(math.prod(sizes) if sizes else 0):
        [length] = struct.unpack_from("!i", content, at)
        array.append(None if length < 0 else _binary(content[at + 4 : at + 4 + length], kind))
        at += 4 + max(length, 0)
    for size in sizes[:0:-1]:
        array = list(map(list, batched(array, size, strict=True)))
    return array


def _check_depth(dimensions: int) -> None:
    if dimensions > 6:
        raise ValueError("an array may have six dimensions")
