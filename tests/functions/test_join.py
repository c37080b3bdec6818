"""knn_join as a table function: its sources, its columns and its errors."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances
from small import column, one, refused

import knnsql
from knnsql.model import results

VALUES = [
    *("true", "(-128)::TINYINT", "4294967295::UINTEGER", "18446744073709551615::UBIGINT", "(2::HUGEINT << 100) + 1"),
    *("0.1::FLOAT", "'nan'::DOUBLE", "1e-310", "12345678901234567890.123456789::DECIMAL(38, 9)", "1.50::DECIMAL(4, 2)"),
    *("' it''s \"é\" '", "''", "'NULL'", "'a' || chr(0) || 'b'", r"'\x00\xFF\x5C'::BLOB", "'0101'::BIT"),
    *("'00000000-0000-0000-0000-00000000002a'::UUID", "'it''s'::ENUM('no', 'it''s')", "'{\"a\": [1,  2]}'::JSON"),
    *("DATE '0044-03-15 (BC)'", "DATE 'infinity'", "TIMESTAMP '2020-01-02 03:04:05.678901'", "TIME '23:59:59.5'"),
    *("TIMESTAMP_NS '2020-01-02 03:04:05.123456789'", "TIMESTAMP_S '2020-01-02 03:04:05'", "TIMETZ '01:02:03+04'"),
    *("TIMESTAMPTZ '2020-10-25 01:30:00+00'", "INTERVAL '1 month 2 days 3 seconds'"),
    *("[1, NULL, 9007199254740993]", "[0.1, 0.2]::FLOAT[2]", "[0.1, NULL]::DOUBLE[]", "[]::DOUBLE[]"),
    "[[0.5::DOUBLE], []]",
    *("['a, b', 'NULL', NULL, ' ', '', '''', '\\', '[']", "{'a b': 1, 'it''s': {'t': 'x: }'}, 'select': NULL::DATE}"),
    *("MAP {'k=': [1], 'NULL': NULL}", "(1, 'a')::STRUCT(a INT, b TEXT)"),
    *(r"['\x00\x5C'::BLOB]", "'POINT(1 2)'::GEOMETRY", "NULL"),
]  # fmt: skip


@pytest.fixture(scope="module")
def places():
    with knnsql.connect() as con:
        con.execute("SET TimeZone = 'Europe/London'")
        con.execute("CREATE TABLE shops AS FROM (VALUES (1, 'a', 0.0), (2, 'b', 10.0), (3, 'c', 25.0)) t(id, name, x)")
        con.execute("CREATE TABLE homes AS FROM (VALUES (7, 9.0), (8, NULL), (9, 24.0)) t(id, x)")
        yield con


@pytest.mark.parametrize("value", VALUES)
def test_a_column_of_any_type_comes_back_unchanged(places, value):
    places.execute(f"CREATE OR REPLACE TABLE ex AS SELECT i AS x, if(i = 0, {value}, NULL) AS v FROM range(2) t(i)")
    shown = "typeof({0}), {0}::VARCHAR, {0} IS NOT DISTINCT FROM (SELECT v FROM ex WHERE x = {1})"
    joined = "knn_join('ex', 'ex', ['x'], exclude_self := true) ORDER BY neighbor_x"
    found = places.execute(f"SELECT {shown.format('neighbor_v', 'neighbor_x')} FROM {joined}").fetchall()
    assert found == places.execute(f"SELECT {shown.format('v', 'e.x')} FROM ex e").fetchall()


def test_columns_and_a_row_with_no_neighbour(places):
    joined = places.sql("FROM knn_join('homes', 'shops', scale := 'none')")
    assert joined.columns == ["id", "x", "rank", "distance", "neighbor_id", "neighbor_name", "neighbor_x"]
    assert joined.fetchall() == [(7, 9, 1, 1, 2, "b", 10), (8, *[None] * 6), (9, 24, 1, 1, 3, "c", 25)]


@pytest.mark.parametrize("exclude_self", [False, True])
def test_both_sides_keep_their_order_over_many_row_groups(con, exclude_self):
    con.execute("SET threads = 4; CREATE TABLE line AS SELECT i AS n, i // 2 AS x FROM range(400_000) t(i)")
    found = con.sql(f"FROM knn_join('line', 'line', ['x'], exclude_self := {exclude_self})").fetchnumpy()
    n = np.arange(400_000)
    np.testing.assert_array_equal(found["n"], n)
    np.testing.assert_array_equal(found["neighbor_n"], n ^ 1 if exclude_self else n & ~1)


def test_empty_sides(places):
    assert column(places, "id FROM knn_join('FROM homes LIMIT 0', 'shops')") == []
    found = places.execute("SELECT id, rank, neighbor_name, neighbor_x FROM knn_join('homes', 'FROM shops LIMIT 0')")
    assert found.fetchall() == [(id, None, None, None) for id in (7, 8, 9)]


def test_a_k_above_the_examples_lists_them_all(places):
    assert column(places, "neighbor_id FROM knn_join('homes', 'shops', k := 9) WHERE id = 7") == [2, 1, 3]


def test_files_frames_and_ctes_on_a_read_only_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with knnsql.connect("shops.duckdb") as con:
        con.execute("CREATE TABLE shops AS FROM (VALUES ('007', 0), ('008', 10)) t(id, x)")
        con.execute("COPY shops TO 'shops.csv'; COPY shops TO 'shops.parquet'")
    with knnsql.connect("shops.duckdb", read_only=True) as con:
        con.register("frame", pd.DataFrame({"id": ["007", "008"], "x": [0, 10]}))
        con.register("arrow", pa.table({"id": ["007", "008"], "x": [0, 10]}))
        sources = ["shops", "shops.csv", "shops.parquet", "frame", "arrow", "cte", "SELECT * FROM cte"]
        for source, examples in zip(sources * 2, sources + sources[::-1], strict=True):
            joined = f"knn_join('{source}', '{examples}', exclude_self := true)"
            sql = f"WITH cte AS (FROM shops) SELECT id, neighbor_id FROM {joined}"
            assert con.execute(sql).fetchall() == [("007", "008"), ("008", "007")], (source, examples)


def test_different_names_are_paired(places):
    source = "SELECT 24 AS at, ''b'' AS chain, 3 AS upto"
    pairs = "features := {'at': 'x'}, same := {'chain': 'name'}, before := {'upto': 'id'}"
    assert one(places, f"neighbor_id FROM knn_join('{source}', 'shops', {pairs})") == 2


def test_a_union_in_the_source_is_compared_as_text(places):
    source = "SELECT if(i = 0, union_value(t := ''b''), NULL) AS name FROM range(2) t(i)"
    assert column(places, f"neighbor_id FROM knn_join('{source}', 'shops')") == [2, None]


def test_a_latitude_and_a_longitude_give_kilometres_as_in_scikit_learn(con):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform([-90, -180], [90, 180], (size, 2)) for size in (100, 500))
    con.register("a", pa.table({"pickup_lng": a[:, 1], "pickup_lat": a[:, 0]}))
    con.register("b", pa.table({"Latitude": b[:, 0], "Longitude": b[:, 1]}))
    found = column(con, "distance FROM knn_join('a', 'b', {'pickup_lng': 'Longitude', 'pickup_lat': 'Latitude'}, 3)")
    expected = np.sort(haversine_distances(np.radians(a), np.radians(b)))[:, :3] * 6371
    np.testing.assert_allclose(found, expected.ravel(), rtol=1e-9)


@pytest.mark.parametrize("is_singular", [False, True])
def test_mahalanobis_agrees_with_scipy(con, is_singular):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(4 - is_singular, 4)) * [1, 10, 0.1, 3]
    a, b = rng.normal(size=(50, 4)), rng.normal(size=(300, len(mixing))) @ mixing
    for name, rows in [("a", a), ("b", b)]:
        con.register(name, pa.table(dict(zip("pqrs", rows.T, strict=True))))
    expected = cdist(a, b, "mahalanobis", VI=np.linalg.pinv(np.cov(b.T, bias=True), 1e-12))
    found = column(con, "distance FROM knn_join('a', 'b', k := 3, metric := 'mahalanobis')")
    np.testing.assert_allclose(found, np.sort(expected)[:, :3].ravel(), rtol=1e-7)


PLACE = "'SELECT 95 AS lat, 0 AS lon, 1 AS size'"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("'homes', 'shops', ['name']", ["'name'", "the source"]),
        ("'shops', 'homes', same := ['name']", ["'name'", "the examples"]),
        ("'homes', 'shops', before := 'sold'", ["'sold'"]),
        ("'homes', 'shops', exclude := ['nothing']", ["'nothing'"]),
        ("'homes', 'shops', before := {'x': 'x', 'id': 'id'}", ["takes one"]),
        ("'shops', 'shops', before := 'name'", ["'name'", "date"]),
        ("'SELECT 1 AS z', 'shops'", ["none to compare"]),
        ("'SELECT current_date AS x', 'shops'", ["DATE", "cannot be compared"]),
        ("'SELECT ''far'' AS x', 'shops'", ["VARCHAR", "cannot be compared"]),
        ("'SELECT [1, 2] AS x', 'shops'", ["cannot be compared"]),
        ("'SELECT 1 AS x, current_date AS id', 'shops', before := 'id'", ["cannot be compared"]),
        ("'SELECT 1 AS x, current_date AS id', 'shops', same := ['id']", ["cannot be compared"]),
        ("'SELECT 1 AS x, [1] AS id', 'shops', same := ['id']", ["cannot be compared"]),
        ("'SELECT 1 AS x, 2 AS Distance', 'shops'", ["'Distance'", "Rename"]),
        ("'SELECT 1 AS x, 2 AS neighbor_name', 'shops'", ["'neighbor_name'", "Rename"]),
        ("'SELECT 1 AS x', 'shops', exclude_self := true", ["exclude_self", "id"]),
        ("'homes', 'SELECT 1 AS x, union_value(n := 1) AS u'", ["'u'", "UNION", "EXCLUDE"]),
        ("'homes', 'SELECT 1 AS x, [7::VARIANT] AS v'", ["'v'", "VARIANT", "EXCLUDE"]),
        ("'homes', 'shops', k := 'all'", ["within"]),
        ("'homes', 'shops', k := 'auto'", ["label"]),
        ("'homes', 'shops', metric := 'learned'", ["label"]),
        ("'homes', 'shops', within := -1", ["0 or more"]),
        ("'homes', 'shops', metric := 'haversine'", ["latitude"]),
        ("'shops', 'shops', ['name', 'x'], metric := 'mahalanobis'", ["'name'"]),
        (f"{PLACE}, {PLACE}", ["only some are coordinates", "features"]),
        (f"{PLACE}, {PLACE}, ['lat', 'lon']", ["95", "at most 90"]),
    ],
)
def test_bad_input_is_named(places, arguments, words):
    refused(places, f"FROM knn_join({arguments})", *words)


def test_a_radius_with_too_many_neighbours_is_an_error(places, monkeypatch):
    monkeypatch.setattr(results, "MOST_NEIGHBORS", 5)
    refused(places, "FROM knn_join('shops', 'shops', ['x'], 'all', within := 99)", "too many", "Lower within")


def test_a_radius_on_scaled_features_gets_a_warning(places, caplog):
    places.execute("FROM knn_join('shops', 'shops', ['x'], within := 1, scale := 'none')").fetchall()
    assert "within" not in caplog.text
    places.execute("FROM knn_join('shops', 'shops', ['x'], within := 1)").fetchall()
    assert "within" in caplog.text


@pytest.mark.parametrize(
    "sql",
    [
        *("FROM knn_predict('homes')", "SELECT knn_classify(1, 1)", "SELECT knn_regress(1, 1)", "FROM knn_tune()"),
        *("SELECT knn_proba(1, 1)", "SELECT knn_explain(1, 1)", "FROM knn_evaluate()", "FROM knn_cross_predict()"),
    ],
)
def test_a_model_with_no_label_only_finds_neighbours(places, sql):
    places.execute("CALL knn_fit('m', 'shops', features := ['x'], k := 1, replace := true)")
    assert column(places, "neighbor_id FROM knn_neighbors('homes')") == [2, None, 3]
    refused(places, sql, "has no label")
