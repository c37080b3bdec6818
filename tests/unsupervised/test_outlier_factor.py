"""knn_outliers against scikit-learn, and against the definition where there are ties."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import LocalOutlierFactor
from small import refused

import knnsql


def table(x, **more):
    return pa.table({"a": x[:, 0], "b": x[:, 1], **more})


def scores(con, arguments):
    return np.array(con.execute(f"SELECT k_distance, lof FROM knn_outliers({arguments})").fetchall(), float).T


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_tie_free_data_agrees_with_scikit_learn(con, metric):
    x, queries = np.random.default_rng(0).standard_t(3, size=(2, 150, 2))
    knnsql.fit(con, "m", table(x), features=["a", "b"], scale="none", metric=metric)
    con.register("q", table(queries))
    peer = LocalOutlierFactor(20, metric=metric, novelty=True).fit(x)
    np.testing.assert_allclose(scores(con, ""), [peer.kneighbors()[0][:, -1], -peer.negative_outlier_factor_], 1e-5)
    np.testing.assert_allclose(
        scores(con, "'q'"), [peer.kneighbors(queries)[0][:, -1], -peer.score_samples(queries)], 1e-5
    )


@pytest.mark.parametrize("k", [1, 4, 20])
@pytest.mark.parametrize("same", [[], ["town"]])
def test_ties_and_duplicates_follow_the_definition(con, k, same):
    rng = np.random.default_rng(k)
    x, town = np.round(rng.normal(size=(300, 2))), rng.integers(2, size=300)
    knnsql.fit(con, "m", table(x, town=town), features=["a", "b"], scale="none", same=same)
    far = np.where(np.eye(300, dtype=bool) | ((town[:, None] != town) & bool(same)), np.inf, cdist(x, x))
    cut = np.sort(far)[:, k - 1]
    k_distance, near = np.maximum(cut, np.where(far > 0, far, np.inf).min(axis=1)), far <= cut[:, None]
    density = 1 / np.maximum(far, k_distance).mean(axis=1, where=near)
    np.testing.assert_allclose(scores(con, f"k := {k}"), [k_distance, near @ density / near.sum(axis=1) / density])


def test_examples_all_in_one_place_have_finite_scores(con):
    knnsql.fit(con, "m", table(np.ones((30, 2))), features=["a", "b"], scale="none")
    assert scores(con, "").T.tolist() == [[0, 1]] * 30
    assert scores(con, "'SELECT 4 AS a, 5 AS b'").T.tolist() == [[5, 30]]


@pytest.mark.parametrize("repeats", [5, 19, 20, 21, 99, 5000])
def test_an_outlier_stands_above_any_number_of_repeats(con, repeats):
    knnsql.fit(con, "m", pa.table({"a": [5.0] * repeats + [500.0]}), features=["a"])
    np.testing.assert_allclose(scores(con, "")[1], [1] * repeats + [repeats])


@pytest.mark.parametrize("size", [2, 3, 5, 20, 21])
def test_an_outlier_is_found_in_a_small_table_or_group(con, size):
    a = [*np.linspace(1, 2, size), 500.0]
    rows = pa.table({"a": a + list(np.linspace(0, 900, 50)), "g": ["small"] * len(a) + ["large"] * 50})
    for examples, same in [(rows[: len(a)], []), (rows, ["g"])]:
        knnsql.fit(con, "m", examples, features=["a"], same=same, replace=True)
        lof = scores(con, "")[1]
        assert lof[:size].max() < 2 and lof[size] > 100


def test_a_row_that_is_no_example_keeps_its_place(con):
    con.execute("CREATE TABLE t AS FROM (VALUES (0, 'a'), (NULL, 'a'), (1, 'b'), (9, NULL), (3, 'a')) t(x, y)")
    knnsql.fit(con, "m", "t", label="y", scale="none", missing="null", k=1)
    np.testing.assert_allclose(scores(con, "k := 1"), [[1, np.nan, 1, 6, 2], [1, np.nan, 1, 3, 2]])
    refused(con, "FROM knn_outliers(k := 3)", "only 2 others")


def test_an_outlier_stands_above_the_ordinary_rows_beside_many_zeros(con):
    knnsql.fit(con, "m", pa.table({"a": [0.0] * 9900 + [*np.linspace(0.01, 1, 100), 5.0]}), features=["a"])
    lof = scores(con, "")[1]
    assert lof[-1] > 2 * lof[:-1].max()
