"""Whole models through SQL, against the plain rules and against scikit-learn."""

from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import knnsql
from knnsql.native import kernel

NAMES = ["a", "b", "c"]


def table(x, **more):
    return pa.table({**dict(zip(NAMES, x.T, strict=True)), **more})


def data(seed, kind, n):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n + 12, 3)) * [1, 2, 0.7]
    x = {"continuous": x, "repeats": np.round(x) + 9, "offset": np.round(x * 2) / 4 + 1e9}[kind]
    return rng, x[:n], np.vstack([x[n:], x[:3]])


models = {
    "seed": st.integers(0, 2**32),
    "kind": st.sampled_from(["continuous", "repeats", "offset"]),
    "n": st.sampled_from([9, 60, 1300]),
    "k": st.integers(1, 9),
    "metric": st.sampled_from(["euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "hamming"]),
    "scale": st.sampled_from(["zscore", "minmax", "none"]),
    "significance": st.sampled_from([(1, 1, 1), (2, 0.5, 1), (1, 0, 9)]),
    "weights": st.sampled_from(["uniform", "distance", "inverse_square"]),
    "ties": st.sampled_from(["share", "all", "first"]),
    "category": st.booleans(),
}


@pytest.fixture(scope="module")
def shared():
    with knnsql.connect() as con:
        yield con


def fit(con, examples, metric, significance, category, **options):
    knnsql.fit(
        con,
        "m",
        examples,
        replace=True,
        features=[name for name in examples.column_names if name in NAMES],
        metric=metric,
        p=3 if metric == "minkowski" else None,
        significance=dict(zip(NAMES, significance, strict=True)),
        categorical=["c"] * category,
        **options,
    )


@pytest.mark.parametrize("patience", [np.inf, pytest.param(0, marks=pytest.mark.slow)], ids=["numpy", "numba"])
@settings(max_examples=90)
@given(**models, threads=st.sampled_from([1, 4]), average=st.sampled_from(["mean", "median"]), balanced=st.booleans())
def test_answers_follow_the_rules(
    shared, patience, seed, kind, n, k, metric, scale, significance, weights, ties, category, threads, average, balanced
):
    if metric == "cosine":
        kind, scale, category = kind.replace("offset", "repeats"), "none", False
    rng, x, queries = data(seed, kind, n)
    labels = rng.choice([1, 2, 7], n, p=[0.6, 0.3, 0.1]).tolist()
    shared.execute(f"SET threads = {threads}")
    shared.register("q", table(queries))
    options = {"label": "y", "scale": scale, "weights": weights, "ties": ties, "average": average, "k": k}
    with mock.patch.dict(kernel.PATIENCE, dict.fromkeys(kernel.PATIENCE, patience)):
        fit(
            shared,
            table(x, y=labels),
            metric,
            significance,
            category,
            class_weights="balanced" if balanced else None,
            **options,
        )
        rows = shared.execute(
            f"SELECT knn_classify(a, b, c, {k}), knn_proba(q), knn_regress(q, {k}), confidence, nearest_distance "
            "FROM knn_predict('q') q"
        ).fetchall()
        listed = shared.execute("SELECT neighbor_id - 1 FROM knn_neighbors('q')").fetchnumpy().popitem()[1]

    sizes = Counter(labels)
    class_weights = {label: n / (len(sizes) * size) for label, size in sizes.items()} if balanced else None
    for query, row, neighbours in zip(queries, rows, listed.reshape(-1, k), strict=True):
        far = reference.distances(x, query, metric, 3, scale, significance, [2] * category)
        voters = reference.voters(far, k, ties, weights)
        winner, parts = reference.classify(voters, labels, ties, class_weights)
        assert row[0] == winner
        assert row[1] == pytest.approx({label: parts.get(label, 0) for label in sizes}, rel=1e-9)
        expected = (reference.regress(voters, labels, average)[0], parts[winner], far.min())
        assert row[2:] == pytest.approx(expected, rel=1e-9)
        assert neighbours.tolist() == [row for row, _, _ in reference.voters(far, k, "first")]


@settings(max_examples=40)
@given(**{**models, "ties": st.sampled_from(["share", "all"])})
@pytest.mark.slow
def test_the_order_of_rows_and_columns_changes_nothing(
    shared, seed, kind, n, k, metric, scale, significance, weights, ties, category
):
    if metric == "cosine":
        kind, category = "continuous", False
    rng, x, queries = data(seed, kind, n)
    examples = table(x, y=rng.integers(3, size=n))
    shared.register("q", table(queries))
    answers = []
    for arranged in (examples, examples.take(rng.permutation(n)).select(["c", "y", "a", "b"])):
        fit(shared, arranged, metric, significance, category, label="y", scale=scale, weights=weights, ties=ties, k=k)
        answers.append(np.array(shared.execute("SELECT knn_classify(q), knn_regress(q) FROM q").fetchall(), float))
    np.testing.assert_allclose(*answers, rtol=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "minkowski", "cosine"])
@pytest.mark.parametrize(("scale", "scaler"), [("zscore", StandardScaler), ("minmax", MinMaxScaler)])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_tie_free_data_agrees_with_scikit_learn(shared, metric, scale, scaler, weights):
    rng = np.random.default_rng(0)
    x, queries, y = (
        rng.normal(size=(500, 3)) * [1, 50, 0.1],
        rng.normal(size=(200, 3)) * [1, 50, 0.1],
        rng.integers(2, size=500),
    )
    how = {"n_neighbors": 5, "metric": metric, "p": 3, "weights": weights}
    classifier = make_pipeline(scaler(), KNeighborsClassifier(**how)).fit(x, y)
    regressor = make_pipeline(scaler(), KNeighborsRegressor(**how)).fit(x, y)

    fit(shared, table(x, y=y), metric, (1, 1, 1), False, label="y", scale=scale, weights=weights)
    shared.register("q", table(queries))
    got = np.array(shared.execute("SELECT knn_classify(q), knn_proba(q)[1], knn_regress(q) FROM q").fetchall())

    np.testing.assert_array_equal(got[:, 0], classifier.predict(queries))
    np.testing.assert_allclose(got[:, 1], classifier.predict_proba(queries)[:, 1], rtol=1e-8)
    np.testing.assert_allclose(got[:, 2], regressor.predict(queries), rtol=1e-8)


@pytest.mark.parametrize("average", ["mean", "median"])
def test_spread_counts_every_repeated_example(shared, average):
    rng, x, queries = data(3, "repeats", 2000)
    values = rng.normal(size=len(x))
    fit(shared, table(x, y=values), "euclidean", (1, 1, 1), False, label="y", scale="none", average=average, k=30)
    shared.register("q", table(queries))
    expected = [reference.regress(reference.voters(reference.distances(x, q), 30), values, average) for q in queries]
    np.testing.assert_allclose(shared.execute("SELECT prediction, spread FROM knn_predict('q')").fetchall(), expected)
