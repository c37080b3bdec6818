"""Metrics, scaling and the kinds of feature."""

from math import sqrt

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx
from scipy.spatial.distance import cdist
from small import column, fitted, one, refit, refused

import knnsql


def distances(con, row, k):
    con.execute(f"CREATE OR REPLACE TABLE q AS SELECT {row}")
    return column(con, f"distance FROM knn_neighbors('q', k := {k})")


def test_large_values_with_small_gaps(con):
    fitted(con, "t, y", "(1800000000,'a'), (1800000003,'b'), (1800000010,'c')", "scale := 'none'")
    assert one(con, "knn_classify(1800000002, 1)") == "b"
    assert distances(con, "1800000002 AS t", 3) == [1, 2, 8]
    con.execute("CREATE TABLE many AS SELECT 1800000002 AS t FROM range(200000)")
    counted = con.execute("SELECT distance, neighbor_label, count(*) FROM knn_neighbors('many', k := 3) GROUP BY ALL")
    assert sorted(counted.fetchall()) == [(1, "b", 200000), (2, "a", 200000), (8, "c", 200000)]
    assert column(con, "DISTINCT knn_classify(t, 1) FROM many") == ["b"]


@pytest.mark.parametrize("scale", ["none", "zscore"])
@pytest.mark.parametrize("size", [1e-200, 1e99])
def test_tiny_and_huge_values(con, scale, size):
    fitted(con, "x, y", f"({size}, 'a'), ({3 * size}, 'b')", f"scale := '{scale}', weights := 'inverse_square'")
    assert one(con, f"knn_proba({2.5 * size}, 2)['b']") == approx(0.9)


def test_a_decimal_literal_is_the_double_that_it_reads_as(con):
    values = [f"{n / 1000:.3f}" for n in range(1, 3000, 7)] + ["12345678901234567.891"]
    fitted(con, "x, y", ",".join(f"('{value}'::DOUBLE, 1)" for value in values), "scale := 'none'")
    for some in (values[:-1], values):
        con.execute(f"CREATE OR REPLACE TABLE q AS SELECT unnest({some})::DECIMAL(30, 3) AS x")
        assert one(con, "max(nearest_distance) FROM knn_predict('q')") == 0


def test_cosine_leaves_out_zero_vectors(con):
    found = fitted(con, "u, v, y", "(0,0,'z'), (1,0,'a'), (1,1,'b')", "metric := 'cosine'")
    assert (found["examples_used"], found["examples_left_out"]) == (2, 1)
    assert one(con, "knn_classify(-1, 0, 1), knn_classify(0, 0, 1), knn_proba(5, 0, 1)") == (
        "b",
        None,
        {"a": 1, "b": 0},
    )
    assert distances(con, "-1 AS u, 0 AS v", 1) == approx([1 + sqrt(0.5)])


def test_a_zero_vector_is_imputed_like_any_missing_value(con):
    fitted(con, "u, v, y", "(0,0,'z'), (4,0,'a'), (1,1,'b'), (0,5,'c')", "metric := 'cosine', missing := 'impute'")
    assert one(con, "knn_proba(0, 0, 2)") == {"a": 0, "b": 0.5, "c": 0, "z": 0.5}


def test_a_distance_does_not_depend_on_the_sizes_in_other_rows(con):
    rows = "(VALUES ([3, 4], [0, 0]), ([0, 0], [1e-200, 0]), ([0, 0], [1e-80, 0])) t(a, b)"
    assert column(con, f"knn_distance(a, b) FROM {rows} LIMIT 1") == [5]
    rows = "(VALUES ([0], [1e-80]), ([0], [1e90]), ([0], [-1e90])) t(a, b)"
    assert column(con, f"knn_distance(a, b) FROM {rows}") == [1e-80, 1e90, 1e90]


def test_numbers_mixed_with_categories(con):
    fitted(con, "x, zone, y", "(0,10,'a'), (2,90,'b')", "categorical := ['zone']")
    assert one(con, "knn_classify(1.2, 10, 1), knn_classify(1.3, 10, 1), knn_classify(1.8, 11, 1)") == ("a", "b", "b")
    assert distances(con, "1.3 AS x, 10 AS zone", 1) == approx([sqrt(1.49)])
    assert distances(con, "1.8 AS x, 11 AS zone", 1) == approx([sqrt(1.04)])
    assert column(con, "knn_classify(1, v, 1) FROM (VALUES ('90'), ('10')) t(v)") == ["b", "a"]
    assert one(con, "knn_classify(1, 90.0, 1), knn_classify(1, 90::FLOAT, 1)") == ("b", "b")


def test_a_missing_category_is_one_of_its_own_and_accents_match_in_either_form(con):
    fitted(con, "town, y", "('Besançon','a'), (NULL,'b'), ('','c')")
    assert one(con, "knn_classify(NULL, 1), knn_classify('', 1), knn_proba('Besanc\u0327on', 1)['a']") == ("b", "c", 1)


def test_spaces_around_a_category_do_not_count(con):
    fitted(con, "work, y", "(' Private','a'), (' State','b')")
    assert one(con, "knn_proba('State', 1)['b']") == 1


def test_a_constant_feature_counts_for_nothing_under_scaling(con):
    fitted(con, "x, c, y", "(0, 0.1::DOUBLE, 'a'), (2, 0.1, 'b'), (4, 0.1, 'c')", "scale := 'minmax'")
    assert distances(con, "1 AS x, 1e6 AS c", 3) == [0.25, 0.25, 0.75]
    refit(con, "features := ['c']")
    assert distances(con, "5 AS c", 3) == [0, 0, 0]


def test_dates_and_timestamps_are_days(con):
    fitted(
        con,
        "d, y",
        "(DATE '2026-01-01','a'), (DATE '2026-01-11','b'), ('infinity'::DATE,'c')",
        "scale := 'none', missing := 'null'",
    )
    assert distances(con, "TIMESTAMP '2026-01-02 12:00' AS d", 2) == approx([1.5, 8.5])
    assert one(con, "knn_classify('2026-01-09', 1), knn_classify(TIMESTAMPTZ '2026-01-02 00:00Z', 1)") == ("b", "a")


def test_a_date_and_a_number_are_not_taken_for_each_other(con):
    fitted(con, "d, x, y", "(DATE '2026-01-01', 1, 'a')")
    refused(con, "SELECT knn_classify(20260101, 1, 1)", "'d' is a date", "20260101")
    refused(con, "SELECT knn_classify(DATE '2026-01-01', DATE '2026-01-02', 1)", "'x' is a number", "2026-01-02")


def test_timestamps_a_second_apart_still_tie(con):
    fitted(con, "t, y", "(TIMESTAMP '2026-03-01 10:00:00', 0), (TIMESTAMP '2026-03-01 10:00:02', 1)")
    assert one(con, "knn_regress(TIMESTAMP '2026-03-01 10:00:01', 1)") == 0.5


@pytest.mark.parametrize("kind", ["FLOAT[]", "DOUBLE[2]", "INTEGER[]"])
def test_a_list_is_a_feature_for_each_element(con, kind):
    found = fitted(con, "v, y", f"([0, 0]::{kind},'a'), ([30, 4],'b'), (NULL,'c'), ([1, NULL],'d')")
    assert (found["examples_used"], found["scale"]) == (2, "none")
    assert distances(con, "[3, 4] AS v", 2) == [5, 27]
    assert column(con, "knn_classify(v, 1) FROM ex") == ["a", "b", None, None]
    refused(con, "SELECT knn_classify([1, 2, 3], 1)", "length 3", "length 2")


def test_a_large_p_does_not_overflow(con):
    fitted(con, "u, v, y", "(0, 0, 'a'), (1e6, 1e6, 'b')", "p := 1000, scale := 'none'")
    assert distances(con, "1e5 AS u, 1e5 AS v", 2) == approx([1e5 * 2**0.001, 9e5 * 2**0.001])


def test_a_registered_metric_gets_scaled_and_stretched_values(con):
    knnsql.register_metric(con, "canberra", lambda a, b: cdist(a, b, "canberra"))
    fitted(
        con,
        "u, v, y",
        "(0,10,'a'), (2,30,'b'), (4,20,'c')",
        "metric := 'Canberra', scale := 'minmax', significance := {'v': 4}",
    )
    expected = cdist([[0.25, 1.5]], [[0, 0], [0.5, 2], [1, 1]], "canberra")[0]
    assert distances(con, "1 AS u, 25 AS v", 3) == approx(sorted(expected))
    knnsql.register_metric(con, "canberra", lambda a, b: cdist(a, b, "cityblock"))
    assert distances(con, "1 AS u, 25 AS v", 1) == [0.75]


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        (lambda a, b: np.zeros(len(a)), "shape (1,)"),
        (lambda a, b: cdist(a, b) * np.nan, "nan"),
        (lambda a, b: -cdist(a, b), "0 or more"),
        (lambda a, b: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_metric_is_named(con, metric, words):
    knnsql.register_metric(con, "mine", metric)
    fitted(con, "x, y", "(0,'a'), (2,'b')", "metric := 'mine'")
    refused(con, "SELECT knn_classify(1, 1)", "The metric", words)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "hamming", "mine"])
def test_knn_distance_agrees_with_scipy(con, metric):
    knnsql.register_metric(con, "mine", lambda a, b: cdist(a, b, "braycurtis"))
    rng = np.random.default_rng(0)
    pairs = [rng.integers(1, 5, (2, size)).tolist() for size in rng.integers(2, 5, 40)]
    name = {"manhattan": "cityblock", "mine": "braycurtis"}.get(metric, metric)
    extra = {"p": 3} if metric == "minkowski" else {}
    expected = [cdist([a], [b], name, **extra)[0, 0] * (len(a) if metric == "hamming" else 1) for a, b in pairs]
    rows = ",".join(f"({a}, {b})" for a, b in pairs)
    call = f"knn_distance(a, b, metric := '{metric}', p := {extra.get('p', 2)})"
    got = column(con, f"{call} FROM (VALUES {rows}, (NULL, [1])) t(a, b)")
    assert got == approx([*expected, None], abs=1e-15)


def test_knn_distance_on_missing_and_bad_lists(con):
    assert one(con, "knn_distance([1, NULL], [1, 2]), knn_distance([0], [1], metric := 'cosine')") == (None, None)
    refused(con, "SELECT knn_distance([1, 2], [1])", "length 2 and 1")
    refused(con, "SELECT knn_distance(1, 2)", "two lists")
    refused(con, "SELECT knn_distance([1], [2], metric := 'cosin')", "Did you mean 'cosine'")


@pytest.mark.parametrize(("metric", "p"), [("euclidean", 2), ("manhattan", 1), ("chebyshev", np.inf)])
def test_many_pairs_of_lists_take_the_compiled_way_and_odd_ones_do_not_spoil_it(con, monkeypatch, metric, p):
    monkeypatch.setattr("knnsql.neighbors.distances._measure_pairs.spent", 10.0)
    a, b = np.random.default_rng(0).normal(size=(2, 6000, 3))
    a[2500, 1], a[5000], b[5000] = np.nan, [3e-120, 0, 0], 0
    con.register("pairs", pa.table({"a": a.tolist(), "b": b.tolist()}))
    expected = np.linalg.norm((a - b) * 2.0**300, p, axis=1) / 2.0**300
    got = con.sql(f"SELECT coalesce(knn_distance(a, b, metric := '{metric}'), 'nan') AS d FROM pairs").fetchnumpy()
    np.testing.assert_allclose(got["d"], expected, rtol=1e-12)
