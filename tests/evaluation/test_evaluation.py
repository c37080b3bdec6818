"""knn_evaluate, knn_confusion and knn_thresholds, against a literal loop and scikit-learn's metrics."""

import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import reference
from evaluating import confused, evaluated, fit, literal_loop, points, store
from pytest import approx
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from small import fitted, one, refused

import knnsql
from knnsql.evaluation import scores, splits
from knnsql.evaluation.method import Method
from knnsql.evaluation.summaries import best_possible_error


@pytest.fixture
def large_from_17(monkeypatch):
    monkeypatch.setattr("knnsql.neighbors.index.LARGE_GROUP", 16)
    monkeypatch.setattr("knnsql.neighbors.outside.LARGE_GROUP", 16)


def groupings(kind, rng):
    """No groups, small ones, or small ones beside two that are large enough to be searched around."""
    return {"none": None, "small": rng.integers(20, size=48), "large": rng.permutation(48).clip(18, 30)}[kind]


def class_metrics(y, predicted, proba, labels):
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(y, predicted, zero_division=0)
    present = np.union1d(y, predicted)
    return {
        "error": metrics.zero_one_loss(y, predicted),
        "accuracy": metrics.accuracy_score(y, predicted),
        "balanced_error": 1 - metrics.balanced_accuracy_score(y, predicted),
        "brier": metrics.brier_score_loss(y, proba, labels=labels),
        "auc": metrics.roc_auc_score(y, proba[:, 1] if len(labels) == 2 else proba, multi_class="ovr"),
        **{
            (name, str(label)): value
            for name, values in {"precision": precision, "recall": recall, "f1": f1}.items()
            for label, value in zip(present, values, strict=True)
        },
    }


def value_metrics(y, predicted):
    return {
        "mse": metrics.mean_squared_error(y, predicted),
        "rmse": metrics.root_mean_squared_error(y, predicted),
        "mae": metrics.mean_absolute_error(y, predicted),
        "r2": metrics.r2_score(y, predicted),
    }


def assert_has(found, expected):
    assert {name: found[name] for name in expected} == approx(expected, rel=1e-9, abs=1e-12)


def test_a_row_never_votes_for_itself_but_its_twin_does(con):
    fitted(con, "x, y", "(1, 'a'), (1, 'b'), (5, 'a'), (5, 'a')")
    assert con.execute("FROM knn_confusion(method := 'loo')").fetchall() == [
        ("a", "a", 2),
        ("a", "b", 1),
        ("b", "a", 1),
    ]


@pytest.mark.usefixtures("large_from_17")
@pytest.mark.parametrize("grouping", ["none", "small", "large"])
@pytest.mark.parametrize("twins", [True, False])
@pytest.mark.parametrize("ties", ["share", "all", "first"])
def test_leave_one_out_of_classes_is_a_literal_loop(con, ties, twins, grouping, monkeypatch):
    monkeypatch.setattr("knnsql.neighbors.entries.BLOCK_ENTRIES", 20)
    x, rng = points(twins)
    y, groups = rng.choice(3, 48, p=[0.5, 0.3, 0.2]), groupings(grouping, rng)
    store(con, "ex", x, y, g=np.arange(48) if groups is None else groups)
    balanced = {label: 48 / (3 * count) for label, count in Counter(y).items()}
    for k, weights, class_weights in (1, "uniform", None), (4, "uniform", "balanced"), (7, "distance", None):
        options = {"k": k, "ties": ties, "weights": weights, "class_weights": class_weights}
        knnsql.fit(con, "m", "ex", label="y", exclude="g", replace=True, **options)
        loop = literal_loop(x, k, ties, weights, groups, scale="zscore")
        answers = [reference.classify(found, y, ties, class_weights and balanced) for found in loop]
        predicted = [label for label, _ in answers]
        arguments = "" if groups is None else "group_by := 'G'"
        assert confused(con, arguments) == Counter(zip(y, predicted, strict=True))
        proba = np.array([[shares.get(label, 0) for label in range(3)] for _, shares in answers])
        expected = class_metrics(y, predicted, proba.round(11), [0, 1, 2])
        assert_has(evaluated(con, arguments), expected | {"rows": 48, "unscored": 0})


@pytest.mark.usefixtures("large_from_17")
@pytest.mark.parametrize("grouping", ["none", "small", "large"])
@pytest.mark.parametrize("twins", [True, False])
@pytest.mark.parametrize("ties", ["share", "all", "first"])
def test_leave_one_out_of_values_is_a_literal_loop(con, ties, twins, grouping):
    x, rng = points(twins)
    y, groups = rng.integers(8, size=48) + 0.5, groupings(grouping, rng)
    store(con, "ex", x, y, g=np.arange(48) if groups is None else groups)
    for k, weights, average in (1, "uniform", "mean"), (4, "uniform", "median"), (7, "inverse_square", "mean"):
        knnsql.fit(
            con, "m", "ex", label="y", exclude="g", replace=True, k=k, ties=ties, weights=weights, average=average
        )
        loop = literal_loop(x, k, ties, weights, groups, scale="zscore")
        predicted = [reference.regress(found, y, average)[0] for found in loop]
        found = evaluated(con, "" if groups is None else "group_by := 'g'")
        assert_has(found, value_metrics(y, predicted) | {"baseline_mse": y.var()})


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev", "cosine", "hamming", "mine"])
def test_leave_one_out_under_each_metric(con, metric):
    knnsql.register_metric(con, "mine", lambda a, b: np.abs(a[:, None] - b).sum(axis=2))
    x, rng = points(twins=True)
    y = rng.normal(size=48)
    fit(con, x, y, metric=metric, scale="none", k=6)
    loop = literal_loop(x, 6, "share", "uniform", metric=metric.replace("mine", "manhattan"))
    assert_has(evaluated(con), value_metrics(y, [reference.regress(found, y)[0] for found in loop]))


def test_many_twins_are_judged_once_and_counted_in_full(con):
    con.execute("CREATE TABLE ex AS SELECT i % 2 AS x, (i % 2 = 0) != (i % 10 < 2) AS y FROM range(200000) t(i)")
    knnsql.fit(con, "m", "ex", label="y")
    assert confused(con) == {(False, False): 80000, (False, True): 20000, (True, False): 20000, (True, True): 80000}


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_a_test_source_scores_as_in_scikit_learn(con, classes, weights):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(300, 3))
    y = np.digitize(x[:, 0] + rng.normal(size=300), np.linspace(-1, 1, classes + 1)[1:-1] + 0.3)
    fit(con, x[:200], y[:200], ties="first", weights=weights)
    store(con, "recent", x[200:], y[200:])
    theirs = make_pipeline(StandardScaler(), KNeighborsClassifier(7, weights=weights)).fit(x[:200], y[:200])
    proba = theirs.predict_proba(x[200:])
    expected = class_metrics(y[200:], theirs.predict(x[200:]), proba, list(range(classes)))
    baseline = np.mean(y[200:] != np.bincount(y[:200]).argmax())
    assert evaluated(con, "test := 'recent', k := 7") == approx(
        expected | {"rows": 100, "unscored": 0, "baseline_error": baseline}
    )

    rows = np.array(con.execute("FROM knn_thresholds(positive := 1, test := 'recent', k := 7)").fetchall())
    precision, recall, levels = metrics.precision_recall_curve(y[200:] == 1, proba[:, 1])
    alarms = metrics.roc_curve(y[200:] == 1, proba[:, 1], drop_intermediate=False)[0][:0:-1]
    flagged = (proba[:, 1] >= levels[:, None]).sum(axis=1)
    assert rows == approx(np.column_stack([levels, flagged, precision[:-1], recall[:-1], alarms]))


@pytest.mark.parametrize("arguments", ["method := 'kfold', seed := 3", "method := 'holdout', seed := 3"])
def test_each_training_part_is_scaled_by_itself(con, arguments):
    rng = np.random.default_rng(2)
    x = rng.standard_cauchy(size=(90, 2))
    y = rng.normal(size=90) + np.tanh(x[:, 0])
    fit(con, x, y, scale="zscore")
    parts = splits.folds(y, None, 5, 3) if "kfold" in arguments else [splits.holdout(y, None, 0.7, 3)]
    theirs = make_pipeline(StandardScaler(), KNeighborsRegressor(5))
    predicted = [theirs.fit(np.delete(x, part, 0), np.delete(y, part)).predict(x[part]) for part in parts]
    found = evaluated(con, arguments)
    assert_has(found, value_metrics(y[np.concatenate(parts)], np.concatenate(predicted)))
    assert found["rows"] == (90 if "kfold" in arguments else 27)
    assert found == evaluated(con, arguments) != evaluated(con, arguments.replace("3", "4"))


@pytest.mark.parametrize("arguments", ["folds := 3", "train_fraction := 0.5"])
def test_class_weights_and_baselines_come_from_each_training_part(con, arguments):
    rng = np.random.default_rng(3)
    groups = np.arange(60) // 10
    x, y = rng.normal(size=(60, 2)), (np.arange(60) % 10 < np.array([1, 2, 4, 6, 7, 10])[groups]).astype(int)
    fit(con, x, y, groups, class_weights="balanced", scale="none")
    parts = splits.folds(y, groups, 3, 0) if "folds" in arguments else [splits.holdout(y, groups, 0.5, 0)]
    proba, guessed = [], []
    for part in parts:
        known = np.delete(y, part)
        votes = KNeighborsClassifier(5).fit(np.delete(x, part, 0), known).predict_proba(x[part]) / np.bincount(known)
        proba += list(votes[:, 1] / votes.sum(axis=1))
        guessed += [np.bincount(known).argmax()] * len(part)
    y = y[np.concatenate(parts)]
    expected = {"brier": metrics.brier_score_loss(y, proba), "baseline_error": np.mean(y != guessed)}
    assert_has(evaluated(con, arguments + ", group_by := 'g'"), expected)


def test_a_baseline_never_sees_the_labels_that_are_held_out(con):
    fitted(con, "x, g, y", "(1, 0, 0.5), (2, 0, 0.5), (3, 1, 10.5), (4, 1, 10.5)", "features := ['x'], id := 'g'")
    assert evaluated(con, "folds := 2, group_by := 'g'")["baseline_mse"] == 100
    assert str(Method("holdout", group_by="g")).startswith("a holdout of 30% of the groups")


@pytest.mark.parametrize("rare", [0, 1])
def test_groups_are_stratified_whichever_class_sorts_first(rare):
    y, groups = np.where(np.arange(300) < 15, rare, 1 - rare), np.arange(300) // 3
    for seed in range(3):
        assert [(y[part] == rare).sum() for part in splits.folds(y, groups, 5, seed)] == [3] * 5


@pytest.mark.parametrize("arguments", ["", "folds := 3"])
def test_auc_is_the_same_when_probabilities_are_not_held(con, arguments, monkeypatch):
    x, rng = points(twins=True)
    fit(con, x, rng.integers(4, size=48), class_weights="balanced")
    query = f"SELECT score FROM knn_tune(max_k := 3, objective := 'auc'{arguments and ', ' + arguments})"
    held, tuned = evaluated(con, arguments), np.array(con.execute(query).fetchall())
    monkeypatch.setattr(scores, "SPARE", -5)
    assert evaluated(con, arguments) == approx(held)
    assert np.array(con.execute(query).fetchall()) == approx(tuned)


@pytest.mark.parametrize("call", ["knn_confusion()", "knn_evaluate()", "knn_thresholds(positive := 'c1')"])
@pytest.mark.slow
def test_memory_does_not_grow_with_rows_times_labels(con, call):
    con.execute("SET threads = 1")
    peaks = []
    for rows in 2000, 4000:
        con.execute(f"CREATE OR REPLACE TABLE ex AS SELECT i % 2 AS x, 'c' || (i // 2) AS y FROM range({rows}) t(i)")
        knnsql.fit(con, "m", "ex", label="y", replace=True)
        con.execute("FROM knn_confusion()").fetchall()
        tracemalloc.start()
        con.execute(f"FROM {call}").fetchall()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_an_unscored_row_adds_no_class(con):
    fitted(con, "x, y", "(1, 'a'), (2, 'a'), (3, 'b'), (9, 'b')", k=3)
    con.execute("CREATE TABLE t AS FROM (VALUES (NULL, 'new'), (1, 'a')) v(x, y)")
    assert_has(evaluated(con, "test := 't'"), {"brier": 1 / 9, "unscored": 1})
    con.execute("INSERT INTO t VALUES (1, 'newer')")
    assert confused(con, "test := 't'") == {("a", "a"): 1, ("newer", "a"): 1}


def test_splits_are_stratified_and_keep_groups_whole():
    y = np.repeat([0, 1, 2], [70, 20, 10])
    assert [np.bincount(y[part]).tolist() for part in splits.folds(y, None, 5, 0)] == [[14, 4, 2]] * 5
    assert np.bincount(y[splits.holdout(y, None, 0.7, 0)]).tolist() == [21, 6, 3]
    groups = np.arange(100) // 4
    parts = splits.folds(y, groups, 5, 0)
    assert sorted(np.concatenate(parts)) == list(range(100))
    for part in [*parts, splits.holdout(y, groups, 0.7, 0)]:
        assert set(Counter(groups[part]).values()) == {4}


def test_a_sample_keeps_a_rare_class_and_stands_for_all_rows():
    y = np.repeat([0, 1], [9970, 30])
    rows, times = splits.sample(y, 100, favour_rare=True)
    assert np.bincount(y[rows]).tolist() == [70, 30]
    assert np.bincount(y[rows], times) == approx([9970, 30])


@pytest.mark.parametrize("method", ["loo", "kfold", "holdout"])
def test_groups_stop_a_customer_from_judging_itself(con, method):
    # Each customer has three like rows, and its neighbours have the other label.
    con.execute("""CREATE TABLE ex AS
        SELECT i // 3 AS c, c + i / 1e4 AS x, 'c' || c AS customer, c % 2 AS y FROM range(120) t(i)""")
    knnsql.fit(con, "m", "ex", label="y", features=["x"], k=1)
    assert evaluated(con, f"method := '{method}'")["error"] < 0.3
    assert evaluated(con, f"method := '{method}', group_by := 'customer'")["error"] > 0.6


def test_a_missing_group_is_the_row_alone_and_rows_left_out_are_counted(con):
    rows = "(NULL, 'p', 'a'), (1, NULL, 'a'), (1, NULL, 'a'), (5, 'q', 'b'), (5, 'q', 'b'), (6, 'r', NULL)"
    fitted(con, "x, g, y", rows, "features := ['x'], missing := 'null'")
    assert confused(con, "group_by := 'g'") == {("a", "a"): 2, ("b", "a"): 2}
    assert_has(evaluated(con), {"rows": 4, "unscored": 2})


def test_a_class_with_one_example_is_never_found(con):
    fitted(con, "x, y", "(1, 'a'), (2, 'a'), (3, 'a'), (4, 'a'), (9, 'b')")
    for arguments in ("", "folds := 5"):
        assert_has(evaluated(con, arguments), {"error": 0.2, ("recall", "b"): 0, ("precision", "b"): 0, "auc": 0.5})


def test_one_class_has_no_auc(con):
    fitted(con, "x, y", "(1, 'a'), (2, 'a')")
    assert_has(found := evaluated(con), {"error": 0, "brier": 0})
    assert found["auc"] is None


@pytest.mark.parametrize("kind", ["VARCHAR", "ENUM('a', 'b')"])
def test_unseen_classes_are_wrong_and_incomplete_rows_are_unscored(con, kind):
    fitted(con, "x, y", f"(1, 'a'::{kind}), (9, 'b'::{kind})")
    source = "WITH t(note, Y, X) AS (VALUES ('', 'a', 1), ('', 'new', 2), ('', 'b', NULL), ('', NULL, 3)) "
    assert con.execute(source + "FROM knn_confusion(test := 't')").fetchall() == [("a", "a", 1), ("new", "a", 1)]
    figures = con.execute(source + "SELECT value FROM knn_evaluate(test := 't') LIMIT 3").fetchall()
    assert figures == [(2,), (2,), (0.5,)]


@pytest.mark.parametrize(
    ("first", "second", "written"),
    [
        ("1", "2", "1.0"),
        ("1.50::DECIMAL(4, 2)", "2.25", "1.5"),
        ("1e0", "2e0", "1"),
        ("true", "false", "true"),
        ("DATE '2020-01-01'", "DATE '2021-01-01'", "2020-01-01"),
        ("'0042'", "'it''s'", "0042"),
    ],
)
def test_a_test_file_names_classes_of_any_type(con, tmp_path, first, second, written):
    fitted(con, "x, y", f"(1, {first}), (9, {second})", "task := 'classify'")
    (tmp_path / "t.csv").write_text(f"x,y\n2,{written}\n8,{written}\n")
    one, other = con.execute(f"SELECT {first}, {second}").fetchall()[0]
    assert confused(con, f"test := '{tmp_path}/t.csv'") == {(one, one): 1, (one, other): 1}


def test_a_view_and_a_prepared_statement_follow_the_examples(bank):
    bank.execute("CREATE TEMP VIEW judged AS SELECT value FROM knn_evaluate() WHERE metric = 'rows'")
    bank.execute("PREPARE again AS SELECT sum(count) FROM knn_confusion(k := $1)")
    assert bank.execute("FROM judged").fetchall() == bank.execute("EXECUTE again(3)").fetchall() == [(60,)]
    bank.execute("DELETE FROM borrowers WHERE id > 50")
    assert bank.execute("FROM judged").fetchall() == bank.execute("EXECUTE again(3)").fetchall() == [(50,)]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("knn_evaluate(method := 'kfld')", "Did you mean 'kfold'"),
        ("knn_evaluate(method := 'kfold', folds := 61)", "only 60 usable examples"),
        ("knn_evaluate(folds := 1)", "2 or more"),
        ("knn_evaluate(folds := 3, group_by := 'overdue')", "only 2 groups"),
        ("knn_evaluate(method := 'loo', folds := 3)", "folds goes with the method 'kfold'"),
        ("knn_evaluate(train_fraction := 70)", "between 0 and 1"),
        ("knn_evaluate(train_fraction := 0.999)", "nothing to test on"),
        ("knn_evaluate(method := 'holdout', seed := -1)", "0 or more"),
        ("knn_evaluate(k := 60)", "Choose k from 1 to 59"),
        ("knn_evaluate(k := 50, method := 'kfold')", "only 48 examples"),
        ("knn_evaluate(k := 2.5)", "whole number"),
        ("knn_evaluate(test := 'applicants')", "no column 'overdue'"),
        ("knn_evaluate(test := 'ageless')", "no column 'age' in the test source"),
        ("knn_evaluate(test := 'nobody')", "has no rows"),
        ("knn_evaluate(test := 'unlabelled')", "None of the 60 rows"),
        ("knn_evaluate(test := 'recoded')", "Write 'overdue' the same way"),
        ("knn_evaluate(test := 'borrowers', method := 'kfold')", "Leave one out"),
        ("knn_evaluate(test := 'borrowers', group_by := 'age')", "cannot go with a test source"),
        ("knn_evaluate(group_by := 'incme')", "Did you mean 'income'"),
        ("knn_evaluate(model := 'rsk')", "Did you mean 'risk'"),
        ("knn_confusion(model := 'pay')", "does regression"),
        ("knn_thresholds(positive := 'Yse')", "Choose from 'No', 'Yes'"),
        ("knn_tune(objective := 'mse')", "does not suit the task 'classify'"),
        ("knn_tune(max_k := 0)", "max_k is 0"),
        ("knn_importance(objective := 'auc', model := 'pay')", "Choose from mse, mae"),
    ],
)
def test_bad_input_is_named(bank, call, words):
    bank.execute("""
        CREATE VIEW ageless AS SELECT income, overdue FROM borrowers;
        CREATE VIEW nobody AS FROM borrowers LIMIT 0;
        CREATE VIEW unlabelled AS SELECT age, income, NULL AS overdue FROM borrowers;
        CREATE VIEW recoded AS SELECT age, income, overdue[2:] AS overdue FROM borrowers;
    """)
    if "pay" in call:
        knnsql.fit(bank, "pay", "borrowers", label="income")
    refused(bank, f"FROM {call}", words)


@pytest.mark.parametrize(("best", "classes"), [(0.0, 2), (0.1, 2), (0.3, 5)])
def test_cover_and_hart_bound_is_inverted(best, classes):
    nearest = best * (2 - best * classes / (classes - 1))
    assert best_possible_error(nearest, classes) == approx((best, nearest))


def test_a_view_is_judged_in_the_callers_time_zone(con):
    con.execute("""SET TimeZone = 'UTC';
        CREATE VIEW ex AS SELECT i AS x, hour(to_timestamp(i))::TEXT AS y FROM range(4) r(i)""")
    con.execute("CALL knn_fit('m', 'ex', label := 'y', k := 1)").fetchall()
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    assert con.execute("FROM knn_confusion()").fetchall() == [("9", "9", 4)]


def test_auc_of_many_classes_with_weights_agrees_with_scikit_learn(con):
    rng = np.random.default_rng(3)
    y = rng.permutation(np.arange(900) % 60)
    x = y + rng.normal(size=900) * 2
    con.from_arrow(pa.table({"x": x[:600], "y": y[:600]})).create("ex")
    con.from_arrow(pa.table({"x": x[600:], "y": y[600:]})).create("held")
    knnsql.fit(con, "m", "ex", label="y", task="classify", k=7, weights="distance")
    shares = KNeighborsClassifier(7, weights="distance").fit(x[:600, None], y[:600]).predict_proba(x[600:, None])
    expected = np.mean([metrics.roc_auc_score(y[600:] == code, shares[:, code].round(12)) for code in set(y[600:])])
    assert one(con, "value FROM knn_evaluate(test := 'held') WHERE metric = 'auc'") == pytest.approx(expected)
