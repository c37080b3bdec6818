"""The scikit-learn estimators, against scikit-learn's own and against SQL."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_classifiers_train,
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import knnsql
from knnsql.options import NAMES
from knnsql.sklearn import KNNClassifier, KNNRegressor

EXPECTED_FAILURES = {
    "check_classifiers_train": "A tied vote goes to the nearer class, where the check expects the first class.",
}

rng = np.random.default_rng(0)
X, QUERIES = rng.normal(size=(200, 3)), rng.normal(size=(40, 3))
VALUES = X[:, 0] + rng.normal(size=200)
CLASSES = np.where(VALUES > 0, "up", "down")


def loans(size, seed):
    """Every kind of column, with gaps and many ties."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "loan_id": np.arange(size),
            "age": rng.choice([20, 30, 40, np.nan], size),
            "y": rng.integers(4, size=size),
            "town": rng.choice(np.array(["Ayr", "Ely", None]), size),
            "branch": pd.Categorical(rng.integers(3, size=size)),
            "grade": pd.Categorical(rng.choice(["a", "b"], size)),
            "owner": rng.random(size) < 0.5,
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(5, size=size), "D"),
        }
    ).set_axis(np.arange(size)[::-1] * 3)


@parametrize_with_checks([KNNClassifier(), KNNRegressor()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
@pytest.mark.slow
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("readonly_memmap", [False, True])
def test_the_training_check_passes_where_no_vote_is_tied(readonly_memmap):
    check_classifiers_train("KNNClassifier", KNNClassifier(weights="distance"), readonly_memmap)


def test_column_names_are_checked():
    check_dataframe_column_names_consistency("KNNRegressor", KNNRegressor())


def test_the_parameters_are_the_options():
    shared = {*NAMES, "n_jobs"} - {"label", "task"}
    assert KNNClassifier().get_params().keys() == shared - {"average"}
    assert KNNRegressor().get_params().keys() == shared - {"class_weights", "positive", "threshold"}


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_answers_agree_with_scikit_learn(weights):
    ours = KNNClassifier(k=3, weights=weights, scale="none").fit(X, CLASSES)
    theirs = KNeighborsClassifier(3, weights=weights).fit(X, CLASSES)
    assert ours.predict(QUERIES).tolist() == theirs.predict(QUERIES).tolist()
    assert ours.predict_proba(QUERIES) == pytest.approx(theirs.predict_proba(QUERIES))
    values = KNNRegressor(k=3, weights=weights, scale="none").fit(X, VALUES).predict(QUERIES)
    assert values == pytest.approx(KNeighborsRegressor(3, weights=weights).fit(X, VALUES).predict(QUERIES))


@pytest.mark.parametrize("queries", [QUERIES, None], ids=["queries", "examples"])
@pytest.mark.parametrize("metric", ["euclidean", cdist], ids=["built-in", "function"])
def test_kneighbors_agrees_with_scikit_learn(queries, metric):
    distances, positions = KNeighborsRegressor().fit(X, VALUES).kneighbors(queries, 4)
    ours = KNNRegressor(scale="none", metric=metric).fit(X, VALUES)
    assert ours.kneighbors(queries, 4)[0] == pytest.approx(distances)
    assert ours.kneighbors(queries, 4, return_distance=False).tolist() == positions.tolist()


def test_kneighbors_counts_rows_that_are_left_out_and_pads_short_lists():
    points, weights = [[0], [1], [1], [3], [9]], [0, 1, 1, 1, 1]
    distances, positions = KNNRegressor(k=2, within=2, scale="none").fit(points, range(5), weights).kneighbors()
    assert positions.tolist() == [[1, 2], [2, 3], [1, 3], [1, 2], [-1, -1]]
    assert distances.tolist() == [[1, 1], [0, 2], [0, 2], [2, 2], [np.inf, np.inf]]
    everyone = KNNRegressor(k="all", within=2, scale="none").fit(points, range(5))
    assert everyone.kneighbors([[2], [8]], return_distance=False).tolist() == [[1, 2, 3, 0], [4, -1, -1, -1]]


@pytest.mark.parametrize(
    "options",
    [{}, {"k": 3, "class_weights": {"bad": 2}}, {"same": ["grade"], "positive": "bad", "threshold": 0.2}],
    ids=str,
)
def test_a_frame_gives_the_answers_of_sql(con, options):
    examples, queries = loans(120, 1), loans(50, 2)
    labels = np.random.default_rng(3).choice(["bad", "good", "late"], 120)
    found = knnsql.fit(con, "m", examples.assign(status=labels), label="status", **options)
    con.register("queries", queries)
    rows = con.sql("SELECT knn_classify(queries), map_values(knn_proba(queries)) FROM queries").fetchall()

    ours = KNNClassifier(**options).fit(examples, labels)

    assert ours.findings_["features"] == found["features"]
    assert list(zip(ours.predict(queries), ours.predict_proba(queries).tolist(), strict=True)) == rows


@pytest.mark.parametrize("convert", [pl.from_pandas, lambda frame: pa.Table.from_pandas(frame, preserve_index=False)])
def test_polars_and_arrow_give_the_answers_of_pandas(convert):
    examples, queries = (loans(size, size).drop(columns="branch") for size in (200, 50))
    expected = KNNRegressor().fit(examples, VALUES).predict(queries)
    assert KNNRegressor().fit(convert(examples), VALUES).predict(convert(queries)).tolist() == expected.tolist()


def test_a_frame_leaves_out_identifiers_and_says_so_but_an_array_has_none(caplog):
    frame = pd.DataFrame({"serial": range(200), "size": X[:, 0]})
    assert KNNRegressor().fit(frame, VALUES).findings_["features"] == ["size"]
    assert "serial (an identifier" in caplog.text
    for unnamed in (frame.to_numpy(), frame.set_axis([0, 1], axis=1)):
        assert KNNRegressor().fit(unnamed, VALUES).findings_["features"] == ["x0", "x1"]
    assert KNNRegressor(before="x0").fit(frame.to_numpy(), VALUES).findings_["features"] == ["x1"]


def test_names_that_sql_cannot_tell_apart_are_refused():
    with pytest.raises(knnsql.Error, match="'t', 'T', but names must differ"):
        KNNRegressor().fit(pd.DataFrame(X, columns=["t", "u", "T"]), VALUES)


def test_a_fractional_sample_weight_is_a_factor_on_the_vote():
    points, labels = [[0], [1], [2], [3]], ["a", "b", "c", "c"]
    ours = KNNClassifier(k=3).fit(points, labels, sample_weight=[0, 3, 0.5, 0.5])
    assert ours.classes_.tolist() == ["a", "b", "c"] and ours.predict([[0]]).tolist() == ["b"]
    assert ours.predict_proba([[0]]).tolist() == [[0, 0.75, 0.25]]


def test_bagging_gives_the_probabilities_of_the_resampled_rows():
    ours, theirs = (
        BaggingClassifier(one, 3, random_state=0).fit(X, CLASSES).predict_proba(QUERIES)
        for one in (KNNClassifier(scale="none"), KNeighborsClassifier())
    )
    assert ours == pytest.approx(theirs)


def test_kneighbors_gives_the_positions_of_repeated_rows_in_x():
    ours = KNNRegressor(k=2, scale="none").fit([[0], [1], [3], [9]], range(4), sample_weight=[0, 2, 1, 1])
    assert ours.kneighbors([[8], [0]], return_distance=False).tolist() == [[3, 2], [1, 1]]
    assert ours.kneighbors(return_distance=False).tolist() == [[1, 1], [1, 2], [1, 1], [2, 1]]


def test_a_fit_that_fails_leaves_the_old_model_whole():
    ours = KNNClassifier(k=1).fit(pd.DataFrame({"u": [0.5, 9.5]}), ["a", "b"])
    with pytest.raises(ValueError, match="k is 9"):
        ours.set_params(k=9).fit(np.eye(3), ["x", "y", "z"])
    assert ours.predict(pd.DataFrame({"u": [1, 8]})).tolist() == ours.classes_.tolist() == ["a", "b"]


def test_a_row_with_no_answer():
    queries = [[0, 0, 0], [0, np.nan, 0]]
    assert np.isnan(KNNRegressor().fit(X, VALUES).predict(queries)).tolist() == [False, True]
    classifier = KNNClassifier().fit(X, CLASSES)
    assert np.isnan(classifier.predict_proba(queries)).tolist() == [[False, False], [True, True]]
    with pytest.raises(knnsql.Error, match="1 row with no answer, the first at position 1.*missing='impute'"):
        classifier.predict(queries)
    assert len(classifier.set_params(missing="impute").fit(X, CLASSES).predict(queries)) == 2


def test_a_grid_search_over_a_pipeline_scores_as_scikit_learn_does_and_can_be_pickled():
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), last), {name: [1, 7]}, cv=3, scoring="roc_auc").fit(X, CLASSES)
        for last, name in [
            (KNNClassifier(scale="none"), "knnclassifier__k"),
            (KNeighborsClassifier(), "kneighborsclassifier__n_neighbors"),
        ]
    )
    assert ours.cv_results_["mean_test_score"] == pytest.approx(theirs.cv_results_["mean_test_score"])
    assert pickle.loads(pickle.dumps(ours)).predict(QUERIES).tolist() == theirs.predict(QUERIES).tolist()


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({"weights": "distanse"}, None, "Did you mean 'distance'"),
        ({"metric": "manhatan"}, None, "Did you mean 'manhattan'"),
        ({"k": 201}, None, "k is 201"),
        ({"row_weights": "x0"}, np.full(200, 0.5), "Leave one out"),
        ({}, np.full(200, 10**9), "divide the weights by their sum"),
        ({}, -np.ones(200), "'sample_weight' is -1.0 in row 1"),
    ],
)
def test_bad_input_is_both_our_error_and_a_value_error(options, weights, message):
    with pytest.raises(ValueError, match=message) as raised:
        KNNClassifier(**options).fit(X, CLASSES, weights)
    assert isinstance(raised.value, knnsql.Error)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_matrices_give_scikit_learn_s_answers(metric):
    rng = np.random.default_rng(0)
    X, queries = (sparse.random_array((rows, 30), density=0.4, rng=rng) for rows in (60, 10))
    y = rng.random(60)
    expected = KNeighborsRegressor(3, metric=metric).fit(X.tocsr(), y).predict(queries.tocsr())
    fitted = pickle.loads(pickle.dumps(KNNRegressor(k=3, metric=metric).fit(X, y)))
    assert fitted.predict(queries) == pytest.approx(expected)
    assert fitted.predict(queries.toarray()) == pytest.approx(expected)


def test_a_zero_vector_under_cosine_is_named():
    fitted = KNNClassifier(k=1, metric="cosine").fit(sparse.csr_array(np.eye(2)), ["a", "b"])
    with pytest.raises(ValueError, match=r"zero vector.*metric='euclidean'"):
        fitted.predict(sparse.csr_array((1, 2)))
