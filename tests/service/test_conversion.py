"""Values keep their meaning between DuckDB and Arrow."""

import datetime
import decimal

import pyarrow as pa
import pytest


def test_values_arrive_in_their_own_types(cursor):
    cursor.execute("SELECT 1.50, DATE '2026-03-01', 'Жук', [1, 2], {'a': NULL::INT}, 'b'::ENUM('a', 'b'), NULL::DOUBLE")
    expected = decimal.Decimal("1.50"), datetime.date(2026, 3, 1), "Жук", [1, 2], {"a": None}, "b", None
    assert cursor.fetchall() == [expected]
    letters = cursor.execute("SELECT ['a', 'b'][range % 2 + 1]::ENUM('a', 'b') FROM range(140000)").fetch_arrow_table()
    assert letters[0].to_pylist() == ["a", "b"] * 70_000
    assert cursor.execute("SELECT 1 AS one WHERE false").fetch_arrow_table().column_names == ["one"]


@pytest.mark.parametrize("before", ["", "SELECT 1; "])
def test_a_value_that_arrow_would_change_arrives_as_text(cursor, before):
    most = str(2**128 - 1)
    big = f"'{most}'::UHUGEINT"
    cursor.execute(
        f"{before}SELECT 1 AS a, {big} AS a, '12:00:00+02'::TIMETZ, '101'::BIT, 123::BIGNUM, "
        f"[{{'n': 1, 'b c': {big}}}], MAP {{1: {big}}}"
    )
    assert cursor.fetchall() == [(1, most, "12:00:00+02", "101", "123", [{"n": 1, "b c": most}], [(1, most)])]
    assert [column[0] for column in cursor.description[:2]] == ["a", "a"]


@pytest.mark.parametrize("before", ["", "SELECT 1; "])
def test_an_enum_arrives_as_text(cursor, before):
    result = cursor.execute(
        f"{before}SELECT e, [e], {{'e': e}} FROM (SELECT 'b'::ENUM('a', 'b') AS e)"
    ).fetch_arrow_table()
    assert result.schema.types == [pa.string(), pa.list_(pa.string()), pa.struct({"e": pa.string()})]
    assert [column[0].as_py() for column in result.columns] == ["b", ["b"], {"e": "b"}]


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (1_700_000_000_123_456_789, pa.timestamp("ns")),
        (1_700_000_000_123_456_789, pa.timestamp("ns", "Asia/Tokyo")),
        (123_456_789, pa.time64("ns")),
        ([1_700_000_000_123_456_789], pa.list_(pa.timestamp("ns"))),
    ],
)
def test_a_parameter_keeps_its_nanoseconds(cursor, value, kind):
    parameters = pa.record_batch({"0": pa.array([value, None], kind)})
    [(text,), (null,)] = cursor.execute("SELECT ?::VARCHAR", parameters).fetchall()
    assert ".123456789" in text
    assert null is None
