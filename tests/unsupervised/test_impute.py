"""knn_impute against scikit-learn, a scan written from the rules, and sums by hand."""

import datetime
from collections import defaultdict
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from sklearn.impute import KNNImputer
from small import column, refused

from knnsql.unsupervised import donor_tree, imputation


def gappy(rng, rows, width, share=0.15):
    x = rng.normal(size=(rows, width)) * 10.0 ** rng.integers(-2, 3, width)
    x[rng.random(x.shape) < share] = np.nan
    return x[~np.isnan(x).all(axis=1)]


def table(x):
    return pa.table({f"x{j}": pa.array(x[:, j], from_pandas=bool(j % 2)) for j in range(x.shape[1])})


def imputed(con, rows, options=""):
    con.from_arrow(rows).create("t")
    result = con.sql(f"FROM knn_impute('t'{options and ', ' + options})").to_arrow_table()
    con.execute("DROP TABLE t")
    return result


def matrix(rows):
    return np.column_stack([values.to_numpy() for values in rows.columns])


def values(con, columns, rows, options="k := 2"):
    con.execute(f"CREATE OR REPLACE TABLE t AS FROM (VALUES {rows}) v({columns})")
    return con.execute(f"FROM knn_impute('t', {options})").fetchall()


@pytest.mark.parametrize(
    ("rows", "width", "weights"), [(12, 3, "uniform"), (3000, 5, "uniform"), (700, 70, "distance")]
)
@pytest.mark.slow
def test_agrees_with_scikit_learn(con, rows, width, weights):
    x = gappy(np.random.default_rng(rows), rows, width)
    mean, deviation = np.nanmean(x, axis=0), np.nanstd(x, axis=0)
    expected = KNNImputer(n_neighbors=3, weights=weights).fit_transform((x - mean) / deviation) * deviation + mean
    found = matrix(imputed(con, table(x), f"k := 3, weights := '{weights}'"))
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-12)
    assert (found == x)[~np.isnan(x)].all()


def by_scan(x, is_category, significance, groups, k):
    filled = x.copy()
    for i, j in np.argwhere(np.isnan(x)):
        gaps = np.abs(x - x[i])
        shared = (~np.isnan(gaps) * significance).sum(axis=1)
        donors = np.flatnonzero((shared > 0) & ~np.isnan(x[:, j]) & (groups == groups[i]))
        if not len(donors):
            continue
        squares = np.nansum(np.where(is_category, np.minimum(gaps, 1), gaps) ** 2 * significance, axis=1)
        distances = np.round(squares[donors] / shared[donors], 9)
        last = np.sort(distances)[:k][-1]
        share = (min(k, len(donors)) - (distances < last).sum()) / (distances == last).sum()
        votes = np.select([distances < last, distances == last], [1, share])
        if not is_category[j]:
            filled[i, j] = np.average(x[donors, j], weights=votes)
            continue
        totals, nearest = defaultdict(float), defaultdict(lambda: np.inf)
        for value, vote, distance in zip(x[donors, j], votes, distances, strict=True):
            totals[value], nearest[value] = totals[value] + vote, min(nearest[value], distance)
        filled[i, j] = min(totals, key=lambda value: (-round(totals[value], 9), nearest[value], value))
    return filled


@pytest.mark.parametrize("seed", range(8))
def test_ties_categories_and_groups_agree_with_a_scan_in_any_row_order(con, seed):
    rng = np.random.default_rng(seed)
    rows, k = int(rng.choice([30, 5 * donor_tree.LEAF])), int(rng.choice([1, 2, 5, 40]))
    x, groups = rng.integers(0, rng.integers(2, 9, 4), (rows, 4)).astype(float), rng.integers(0, 1 + seed % 3, rows)
    x[rng.random(x.shape) < 0.25] = np.nan
    con.execute(f"SET threads = {1 + seed % 2 * 3}")
    options = f"k := {k}, scale := 'none', categorical := ['x2', 'x3'], significance := {{'x1': 3}}, same := ['g']"
    source, order = table(x).append_column("g", pa.array(groups)), rng.permutation(rows)
    found = matrix(imputed(con, source, options))
    np.testing.assert_allclose(found[:, :4], by_scan(x, [0, 0, 1, 1], np.array([1, 3, 1, 1]), groups, k), atol=1e-12)
    np.testing.assert_array_equal(matrix(imputed(con, source.take(order), options)), found[order])


@pytest.mark.parametrize(
    ("kind", "one", "two", "expected"),
    [
        ("INTEGER", "2", "3", "2"),
        ("TINYINT", "-2", "-3", "-3"),
        ("HUGEINT", "2", "6", "2"),
        ("UBIGINT", "2", "6", "2"),
        ("UHUGEINT", "2", "6", "2"),
        ("BIGINT", "1700000000000000003", "1700000000000000001", "1700000000000000001"),
        ("HUGEINT", "17000000000000000000003", "17000000000000000000001", "17000000000000000000001"),
        ("TIME", "23:50", "00:30", "00:10"),
        ("TIME", "23:59:59.999999", "00:00", "00:00"),
        ("FLOAT", "2", "3", "2.5"),
        ("DECIMAL(6, 2)", "0.10", "0.14", "0.12"),
        ("DATE", "2024-01-01", "2024-01-04", "2024-01-03"),
        ("TIMESTAMP", "2024-01-01", "2024-01-02", "2024-01-01 12:00"),
        ("TIMESTAMP_NS", "2024-01-01", "2024-01-02", "2024-01-01 12:00"),
        ("TIMESTAMPTZ", "2024-01-01", "2024-01-02", "2024-01-01 12:00"),
        ("TIME", "10:00", "11:00", "10:30"),
        ("INTERVAL", "1 hour", "2 hours", "90 minutes"),
        ("BOOLEAN", "true", "false", "false"),
        ("VARCHAR", "b", "a", "a"),
        ("BLOB", "b", "\\xFF", "b"),
        ("ENUM('z', 'it''s')", "it''s", "z", "z"),
    ],
)
def test_a_column_keeps_its_type(con, kind, one, two, expected):
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    con.execute(f'CREATE TABLE t (x DOUBLE, "a ""y""" {kind})')
    con.execute(f"INSERT INTO t VALUES (1, '{one}'), (2, NULL), (3, '{two}')")
    assert con.sql("FROM knn_impute('t')").types == con.table("t").types
    wanted = column(con, f"unnest(['{one}', '{expected}', '{two}'])::{kind}::VARCHAR")
    assert column(con, '"a ""y"""::VARCHAR FROM knn_impute(\'t\')') == wanted


def test_exponential_weights_use_the_distance_rescaled_to_all_features(con):
    # The last row has one of three features, so a difference of 1 is a distance of √3.
    rows = "(1, 0, 10::DOUBLE), (2, 1, 20), (0, NULL, NULL)"
    found = values(con, "a, b, y", rows, "k := 2, scale := 'none', weights := 'exponential'")
    assert found[2][2] == pytest.approx(np.average([10, 20], weights=np.exp(-np.sqrt(3) * np.array([1, 2]))))


def test_an_integer_is_filled_with_the_median_of_its_donors(con):
    rows = "(1, 10001), (2, 94105), (3, 10001), (4, 94105), (5, 10001), (3, NULL)"
    assert values(con, "x, y", rows, "k := 5")[-1][1] == 10001
    assert values(con, "x, y", rows.replace("(3, NULL", "(2.1, NULL"), "weights := 'distance'")[-1][1] == 94105


@pytest.mark.parametrize(
    ("name", "one", "two", "expected"),
    [
        ("lon", 179.9, -179.9, -180),
        ("longitude", 179.0, -177.0, -179),
        ("lon", 359.0, 3.0, 1),
        ("lon", -10.0, 30.0, 10),
        ("profit", 179.9, -179.9, 0),
    ],
)
def test_longitudes_are_averaged_the_short_way_round(con, name, one, two, expected):
    found = values(con, f"lat, {name}", f"(1.5, {one}::DOUBLE), (2.5, {two}), (2, NULL)")
    assert found[-1][1] == pytest.approx(expected)


@pytest.mark.parametrize(("name", "expected"), [("long_return", 10), ("long", 10), ("longitude", -170)])
def test_with_no_latitude_the_word_long_is_no_longitude(con, name, expected):
    found = values(con, f"a, {name}", "(1.5, -100::DOUBLE), (2.5, 120), (2, NULL)")
    assert found[-1][1] == pytest.approx(expected)


def test_long_as_an_adjective_is_no_longitude_beside_lat_either(con):
    found = values(con, "lat_ms, long_calls", "(1.5, 10::DOUBLE), (2.5, 300), (2, NULL)")
    assert found[-1][1] == pytest.approx(155)


def tied_by_a_flag(rows):
    """A row that lacks one number shares only the flag with all that lack the other."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=rows), rng.integers(10**6, size=rows), rng.integers(2, size=rows)])
    x[:, :2][rng.random((rows, 2)) < 0.2] = np.nan
    return x, table(x).cast(pa.schema({"x0": pa.float64(), "x1": pa.int64(), "x2": pa.bool_()}))


def test_pooled_donors_agree_with_a_scan(con, monkeypatch):
    monkeypatch.setattr(imputation, "_MOST_LISTINGS", -1)
    x, rows = tied_by_a_flag(500)
    x[::7, 2], groups = np.nan, np.arange(500) % 2
    options = "scale := 'none', categorical := ['x2'], same := ['g']"
    found = matrix(imputed(con, table(x).append_column("g", pa.array(groups)), options))
    np.testing.assert_allclose(found[:, :3], by_scan(x, [0, 0, 1], np.ones(3), groups, 5), atol=1e-9)
    pooled = imputed(con, rows)
    monkeypatch.setattr(imputation, "_MOST_LISTINGS", np.inf)
    assert pooled["x1"] == imputed(con, rows)["x1"]


@pytest.mark.slow
def test_the_donors_listed_grow_with_the_rows_and_not_with_the_ties(con, monkeypatch):
    listed, cut = [], imputation.cut_at_kth
    monkeypatch.setattr(imputation, "cut_at_kth", lambda *a: listed.append(len(a[2].point)) or cut(*a))
    work = []
    for rows in (2000, 20_000):
        listed.clear()
        assert imputed(con, tied_by_a_flag(rows)[1])["x0"].null_count == 0
        work.append(sum(listed))
    assert work[1] < 15 * work[0]


def test_the_mean_of_timestamps_is_exact_to_the_microsecond(con):
    rows = ", ".join(f"({x}, TIMESTAMP '2024-01-01 00:00:00.{2 * x + 1:06}')" for x in range(40))
    assert values(con, "x, at_time", f"{rows}, (0, NULL)", "k := 40")[-1][1].microsecond == 40


def test_donors_that_are_held_in_several_blocks_give_the_same_values(con, monkeypatch):
    rows = table(gappy(np.random.default_rng(0), 40, 3))
    expected = imputed(con, rows)
    monkeypatch.setattr(imputation, "_MOST_HELD", 0)
    assert imputed(con, rows) == expected


def test_features_say_what_is_compared_and_exclude_what_is_left_alone(con):
    rows = "(1, 9, 10, 'a', {'s': 1}), (2, 0, NULL, NULL, NULL), (9, 0, 30, 'b', NULL)"
    found = values(con, "x, noise, y, note, s", rows, "k := 1, features := ['x'], exclude := ['note']")
    assert found == [(1, 9, 10, "a", {"s": 1}), (2, 0, 10, None, None), (9, 0, 30, "b", None)]


def test_an_identifier_is_neither_compared_nor_filled(con, caplog):
    found = values(con, "customer_id, x, y", "(1, 1, 10), (2, 8, NULL), (900, 9, 30), (NULL, 0, 0)", "k := 1")
    assert (found[1], found[3]) == ((2, 8, 30), (None, 0, 0))
    assert "'customer_id' is an identifier by its name, so its gaps stay, in 1 row" in caplog.text
    assert "Filled gaps: 1 in 'y'" in caplog.text


def test_marks_are_gaps_and_infinity_is_not(con):
    rows = "(1, 10, '4', 'a', 1::DOUBLE), (2, -9999, '?', '?', 'inf'), (3, 20, '7', 'a', 'nan')"
    found = values(con, "x, y, z, c, d", rows, "missing_values := ['-9999', '?']")
    assert found[1:] == [(2, 10, "4", "a", np.inf), (3, 20, "7", "a", 1)]


def test_a_gap_with_no_neighbour_stays_with_a_warning(con, caplog):
    rows = "('a', 1, 5), ('a', 2, NULL), ('b', 1, NULL), (NULL, 1, 7), (NULL, 3, NULL)"
    assert [y for _, _, y in values(con, "g, x, y", rows, "same := 'g'")] == [5, 5, None, 7, 7]
    assert "'y' keeps 1 gap: no row of the same group" in caplog.text


def test_the_warning_names_a_counter_that_was_taken_for_an_identifier(con, caplog):
    con.execute("CREATE TABLE t AS SELECT range AS step, nullif(range, 7)::DOUBLE * 9 AS y FROM range(30)")
    assert column(con, "y FROM knn_impute('t') WHERE step = 7") == [None] and "names them: 'step'" in caplog.text
    assert column(con, "y FROM knn_impute('t', features := ['step']) WHERE step = 7") == [63]


def test_the_largest_integer_and_a_column_with_no_type(con):
    assert values(con, "x, y", f"(1, {2**63 - 1}), (2, NULL)")[1][1] == 2**63 - 1
    refused(con, "FROM knn_impute('SELECT 1 AS x, NULL AS y')", "'y' has no value")


def test_a_list_is_compared_but_not_filled(con, caplog):
    found = values(con, "v, y", "([0, 0], 1), ([5, 5], 9), ([4, 5], NULL), (NULL, 3)", "k := 1")
    assert found[2:] == [([4, 5], 9), (None, 3)] and "'v' is a list" in caplog.text


def test_an_extreme_value_does_not_silence_its_feature(con):
    rows = ", ".join(f"({x}.0, {x % 2}, {x}.0)" for x in range(10)) + ", (1e9, 0, 0), (7.1, 0, NULL)"
    assert values(con, "x, b, y", rows, "k := 1, features := ['x', 'b'], significance := {'b': 0.001}")[-1][2] == 7
    options = "k := 1, features := ['x', 'b'], significance := {'b': 0.001}, scale := 'zscore'"
    assert values(con, "x, b, y", rows, options)[-1][2] != 7


def test_sources(con, tmp_path):
    (path := tmp_path / "t.csv").write_text("day;kg\n2024-01-01;1,5\n2024-01-02;\n2024-01-09;9,5\n")
    found = con.execute("FROM knn_impute(?, 1, reading := {'decimal': ','})", [str(path)]).fetchall()
    assert found[1] == (datetime.date(2024, 1, 2), 1.5)
    assert con.execute("FROM knn_impute('SELECT 1 AS x, 2 AS y WHERE false')").fetchall() == []
    query = "WITH c AS (FROM (VALUES (1, 2.5), (2, NULL)) v(x, y)) SELECT y FROM knn_impute('c') WHERE x = 2"
    assert con.execute(query).fetchall() == [(Decimal("2.5"),)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", ["'empty' has no value in any row", "exclude := ['empty']"]),
        ("exclude := ['empty', 'text'], missing_values := [7]", ["'seven' has no value"]),
        ("exclude := ['empty']", ["'text' is text, but mostly numbers"]),
        ("k := 0", ["k is 0"]),
        ("k := 'auto'", ["k is 'auto'"]),
        ("weights := 'gaussian'", ["'gaussian'", "inverse_square"]),
        ("significance := 'auto'", ["needs a label"]),
        ("same := ['xx']", ["no column 'xx'"]),
    ],
)
def test_bad_input(con, options, words):
    con.execute(
        "CREATE TABLE t AS SELECT range AS x, NULL::INT AS empty, 7 AS seven, range::TEXT AS text FROM range(4)"
    )
    refused(con, f"FROM knn_impute('t'{options and ', ' + options})", *words)


def test_values_that_look_like_marks_of_a_gap_are_warned_of(con, caplog):
    rows = "(1.5, 10, 'x'), (2.5, -9999, '?'), (3.5, NULL, 'x'), (4.5, 12, 'x'), (5.5, 11, 'x'), (6.5, 13, 'x')"
    con.execute(f"CREATE TABLE t AS FROM (VALUES {rows}) t(a, b, c)")
    con.execute("FROM knn_impute('t', k := 2)").fetchall()
    assert "'b' has extreme values, such as -9999" in caplog.text and "'c' is '?' in 1 row" in caplog.text


@pytest.mark.parametrize("low", [10001, 1700000000000000001])
def test_a_decimal_with_no_fraction_is_filled_as_an_integer(con, low):
    con.execute(f"""CREATE TABLE t AS SELECT i / 10 AS v,
        CASE WHEN i > 3 THEN {low} + 84104 WHEN i > 0 THEN {low} END::DECIMAL(20, 0) AS z FROM range(6) r(i)""")
    assert con.execute("SELECT z FROM knn_impute('t') WHERE v = 0").fetchall() == [(low,)]
