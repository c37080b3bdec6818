"""`same` and `before` compare as DuckDB's own = and < do."""

import pytest
from small import fitted, one, refused

CONDITIONS = {"same := ['t']": "=", "before := 't'": "<"}


def assert_agrees_with_duckdb(con, condition):
    con.execute("CREATE TABLE e AS SELECT 0 AS a, row_number() OVER () AS m, t FROM examples")
    con.execute("CREATE TABLE q AS SELECT 0 AS a, row_number() OVER () AS n, t FROM queries")
    joined = f"knn_join('q', 'e', ['a'], k := 100, {condition})"
    found = con.sql(f"SELECT n, neighbor_m FROM {joined} WHERE rank IS NOT NULL ORDER BY ALL").fetchall()
    expected = con.sql(f"SELECT n, m FROM q JOIN e ON e.t {CONDITIONS[condition]} q.t ORDER BY ALL").fetchall()
    assert found == expected != []


@pytest.mark.parametrize(
    "value",
    [
        "1700000000000000000 + i",
        "(18000000000000000000 + i)::UBIGINT",
        "(1::HUGEINT << 80) + i",
        "make_timestamp_ns(1700000000000000000 + i)",
        "make_timestamp(17000000000000000 + i)",
    ],
)
@pytest.mark.parametrize("condition", CONDITIONS)
def test_close_values_are_told_apart(con, value, condition):
    con.execute(f"CREATE TABLE examples AS SELECT {value} AS t FROM unnest([99, 0, 1, 1000, -1, 1]) t(i)")
    con.execute("CREATE VIEW queries AS FROM examples")
    assert_agrees_with_duckdb(con, condition)


def test_before_uses_all_the_digits_of_a_decimal(con):
    con.execute("CREATE TABLE examples AS SELECT 1700000000::DECIMAL(20, 9) + unnest([0, 0.000000001, NULL]) AS t")
    con.execute("CREATE VIEW queries AS FROM examples")
    assert_agrees_with_duckdb(con, "before := 't'")


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("sides", [("examples", "queries"), ("queries", "examples")])
@pytest.mark.parametrize(
    ("zone", "kind"),
    [("Europe/London", "TIMESTAMPTZ"), ("America/Havana", "TIMESTAMPTZ"), ("Europe/London", "TIMESTAMP")],
)
def test_a_date_against_a_timestamp_agrees_with_duckdb(con, condition, sides, zone, kind):
    # Havana's clocks change at midnight on the first two days.
    con.execute(f"""SET TimeZone = '{zone}';
        CREATE TABLE {sides[0]} AS SELECT unnest(['2023-03-12', '2023-11-05', '2040-07-01'])::DATE AS t;
        CREATE TABLE {sides[1]} AS
        SELECT t::{kind} + to_minutes(i) AS t FROM {sides[0]}, unnest([-60, -30, 0, 30, 60]) s(i)""")
    assert_agrees_with_duckdb(con, condition)


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize(("stored", "given"), [("TIMESTAMP", "TIMESTAMPTZ"), ("TIMESTAMPTZ", "TIMESTAMP")])
def test_timestamps_with_and_without_a_zone_are_refused(con, condition, stored, given):
    fitted(con, "x, t, y", f"(0, {stored} '2024-01-01', 'a'), (1, '2024-01-02', 'b')", condition)
    con.execute(f"CREATE TABLE q AS SELECT 0 AS x, {given} '2024-01-02' AS t")
    refused(con, "SELECT knn_classify(q, 1) FROM q", "AT TIME ZONE", f"::{stored}")
    refused(con, f"FROM knn_join('q', 'ex', {condition})", "AT TIME ZONE")
    assert one(con, f"knn_classify({{'x': x, 't': t::{stored}}}, 1) FROM q") == ("a" if "before" in condition else "b")
