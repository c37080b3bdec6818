"""Every type arrives with its value, in text and in binary, and so does every parameter."""

import datetime as dt
import json
import math
import uuid
from decimal import Decimal

import duckdb
import psycopg
import pytest
from psycopg.types.json import Json, Jsonb

UTC, ID = dt.UTC, uuid.UUID("123e4567-e89b-12d3-a456-426614174000")
ZONE = dt.timezone(-dt.timedelta(hours=2, minutes=30))
VALUES = {
    "true": True,
    "(-128)::TINYINT": -128,
    "255::UTINYINT": 255,
    "(-32768)::SMALLINT": -32768,
    "65535::USMALLINT": 65535,
    "(-2147483648)::INTEGER": -(2**31),
    "4294967295::UINTEGER": 2**32 - 1,
    f"{2**63 - 1}::BIGINT": 2**63 - 1,
    f"{2**64 - 1}::UBIGINT": Decimal(2**64 - 1),
    f"'{-(2**127)}'::HUGEINT": Decimal(-(2**127)),
    f"'{2**128 - 1}'::UHUGEINT": Decimal(2**128 - 1),
    f"'{10**60}'::BIGNUM": Decimal(10**60),
    "-0.00120::DECIMAL(9, 5)": Decimal("-0.00120"),
    "0.5::DECIMAL(1, 1)": Decimal("0.5"),
    "123456789012345678901234567.8::DECIMAL(38, 1)": Decimal("123456789012345678901234567.8"),
    "1.5::FLOAT": 1.5,
    "1e-300 / 3": 1e-300 / 3,
    "'-inf'::DOUBLE": -math.inf,
    "''": "",
    "'NULL'": "NULL",
    """'é "a", {b}\\ nan'""": 'é "a", {b}\\ nan',
    "'\\x00\\xFF\\x5C'::BLOB": b"\0\xff\\",
    "'0101'::BIT": "0101",
    "'b'::ENUM('a', 'b')": "b",
    "'POINT (1 2)'::GEOMETRY": "POINT (1 2)",
    f"'{ID}'::UUID": ID,
    "DATE '1969-07-20'": dt.date(1969, 7, 20),
    "TIME '23:59:59.000001'": dt.time(23, 59, 59, 1),
    "'01:02:03.000004'::TIME_NS": dt.time(1, 2, 3, 4),
    "TIMETZ '12:00:01.5-02:30'": dt.time(12, 0, 1, 500_000, ZONE),
    "TIMESTAMP '1900-01-02 03:04:05.678901'": dt.datetime(1900, 1, 2, 3, 4, 5, 678_901),
    "'2020-01-02 03:04:05'::TIMESTAMP_S": dt.datetime(2020, 1, 2, 3, 4, 5),
    "'2020-01-02 03:04:05.6'::TIMESTAMP_MS": dt.datetime(2020, 1, 2, 3, 4, 5, 600_000),
    "'2020-01-02 03:04:05.000006'::TIMESTAMP_NS": dt.datetime(2020, 1, 2, 3, 4, 5, 6),
    "TIMESTAMPTZ '2020-01-02 03:04:05+02'": dt.datetime(2020, 1, 2, 1, 4, 5, tzinfo=UTC),
    "'2020-01-02 03:04:05+02'::TIMESTAMPTZ_NS": dt.datetime(2020, 1, 2, 1, 4, 5, tzinfo=UTC),
    "INTERVAL '2 months 3 days' - INTERVAL '1.5 seconds'": dt.timedelta(63, -1.5),
    """'{"a": [1]}'::JSON""": {"a": [1]},
    "{'a': 1, 'b': ['x', NULL]}": {"a": 1, "b": ["x", None]},
    "MAP {'Yes': 0.25::DOUBLE}": {"Yes": 0.25},
    "union_value(age := 5)": {"age": 5},
    "(1, 'x')": [1, "x"],
    "5::VARIANT": 5,
    "[[1], [], [2, NULL]]": [[1], [], [2, None]],
    "[1, 2]::INTEGER[2]": [1, 2],
}


@pytest.mark.parametrize("binary", [False, True])
def test_every_type_arrives_alone_and_in_a_list(pg, binary):
    for literal, value in VALUES.items():
        rows = f"(VALUES (1, {literal}), (2, NULL), (3, {literal})) t(n, v)"
        query = f"SELECT v, CASE n WHEN 1 THEN [v, NULL] WHEN 3 THEN [] END FROM {rows} ORDER BY n"
        assert pg.execute(query, binary=binary).fetchall() == [(value, [value, None]), (None, None), (value, [])], query


@pytest.mark.parametrize("binary", [False, True])
def test_the_extremes_of_every_type_are_sent(pg, binary):
    """Python has no such dates, so the client leaves the values as they came."""
    with pytest.raises(psycopg.DataError, match="too early.*VARCHAR"):
        pg.execute("SELECT date FROM test_all_types()", binary=True)
    early = ["date", "timestamp", "timestamp_s", "timestamp_ms", "timestamp_tz"]
    replaced = ", ".join(f"if({binary} AND {one} < '0001-01-01', 'epoch', {one}) AS {one}" for one in early)
    result = pg.execute(f"SELECT * REPLACE ({replaced}) FROM test_all_types()", binary=binary).pgresult
    expected = duckdb.sql("SELECT COLUMNS(*) IS NULL FROM test_all_types()").fetchall()
    assert [tuple(result.get_value(row, at) is None for at in range(result.nfields)) for row in range(3)] == expected


def test_values_that_python_lacks_are_spelled_as_postgresql_does(pg):
    query = """SELECT 'infinity'::DATE, '-infinity'::TIMESTAMP, '0044-03-15 (BC) 12:00:00'::TIMESTAMP, 'nan'::DOUBLE,
        '2020-01-01 00:00:00.123456789'::TIMESTAMP_NS"""
    text, binary = (pg.execute(query, binary=binary).pgresult for binary in (False, True))
    assert [text.get_value(0, at) for at in range(5)] == [
        *(b"infinity", b"-infinity", b"0044-03-15 12:00:00 BC", b"NaN", b"2020-01-01 00:00:00.123456789")
    ]
    assert [binary.get_value(0, at).hex() for at in range(2)] == ["7fffffff", "8000000000000000"]


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
def test_parameters_keep_their_values(pg, placeholder):
    values = [value for value in VALUES.values() if not isinstance(value, dict | list) and value != Decimal(10**60)]
    for value in [*values, 2**70]:
        if isinstance(value, Decimal) and len(str(value)) > 38:
            continue
        assert pg.execute(f"SELECT {placeholder}", [value]).fetchall() == [(value,)]
        if not isinstance(value, str) or placeholder == "%b":  # psycopg gives no type to a list of strings as text
            assert pg.execute(f"SELECT {placeholder}", [[value, None]]).fetchall() == [([value, None],)]
    for wrapped in Json({"a": 1}), Jsonb({"a": 1}):
        assert json.loads(pg.execute(f"SELECT {placeholder}::VARCHAR", [wrapped]).fetchone()[0]) == {"a": 1}
    assert pg.execute(f"SELECT isnan({placeholder}), {placeholder}[2][1]", [math.nan, [[1], [2]]]).fetchone() == (
        True,
        2,
    )


def test_a_decimal_has_its_precision_and_scale(pg):
    [column] = pg.execute("SELECT 1::DECIMAL(12, 3) AS amount").description
    assert (column.name, column.precision, column.scale) == ("amount", 12, 3)


def test_a_parameter_that_is_not_its_type_is_named(pg):
    result = pg.pgconn.exec_params(b"SELECT $1", [b"abc"], [23], [1])
    assert result.error_field(psycopg.pq.DiagnosticField.SQLSTATE) == b"22P03"


def test_a_string_that_looks_like_a_date_from_jdbc_stays_as_it_is(pg):
    day = "2024-02-29 +05:30"
    assert pg.execute("SELECT %s, %b", [day] * 2).fetchone() == (day, day)


def test_a_numeric_with_very_many_digits_is_refused(pg):
    with pytest.raises(psycopg.DataError, match="400 digits"):
        pg.execute("SELECT %b", [Decimal("1e100000")])


@pytest.mark.parametrize(
    ("query", "values", "hint"),
    [
        ("CREATE TABLE habits (id BIGSERIAL)", None, "nextval"),
        ("CREATE TABLE habits (note jsonb)", None, "Use JSON"),
        ("FROM public.habits", None, "schema is main"),
        ("CREATE TABLE public.habits (n INT)", None, "schema is main"),
        ("SELECT 'a' = ANY(%s)", [["a", "b"]], "%b"),
    ],
)
def test_a_habit_from_postgresql_gets_a_hint(pg, query, values, hint):
    with pytest.raises(psycopg.Error) as caught:
        pg.execute(query, values)
    assert hint in caught.value.diag.message_hint


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("PIVOT (SELECT 'a' AS x) ON x", "List the PIVOT's values"),
        ("EXPLAIN SELECT 1", "only reads"),
        ("FROM knn_use('risk')", "only reads"),
        ("WITH one AS (SELECT 1) INSERT INTO notes FROM one RETURNING *", "only reads"),
    ],
)
def test_a_cursor_whose_columns_cannot_be_told_is_refused(pg, query, reason):
    with pytest.raises(psycopg.NotSupportedError, match=reason), pg.transaction():
        pg.execute(f"DECLARE unknown CURSOR FOR {query}")
