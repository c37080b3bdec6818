"""knn_tune, knn_importance and the two 'auto's."""

import numpy as np
import pytest
import reference
from evaluating import evaluated, fit, literal_loop, points, store
from pytest import approx
from sklearn import metrics
from small import fitted, refit

import knnsql
from knnsql import api
from knnsql.evaluation import tuning


def loop_score(objective, loop, y, ties="share", class_weights=None):
    if objective in ("mse", "mae"):
        gaps = np.array([reference.regress(found, y)[0] for found in loop]) - y
        return np.mean(gaps**2 if objective == "mse" else np.abs(gaps))
    answers = [reference.classify(found, y, ties, class_weights) for found in loop]
    predicted, proba = [label for label, _ in answers], [shares.get(1, 0) for _, shares in answers]
    weight = [(class_weights or {}).get(label, 1) for label in y]
    return {
        "error": lambda: metrics.zero_one_loss(y, predicted, sample_weight=weight),
        "balanced_error": lambda: 1 - metrics.balanced_accuracy_score(y, predicted),
        "brier": lambda: metrics.brier_score_loss(y, np.clip(proba, 0, 1), sample_weight=weight),
        "auc": lambda: metrics.roc_auc_score(y, proba),
    }[objective]()


@pytest.mark.parametrize("ties", ["share", "all", "first"])
@pytest.mark.parametrize("objective", ["error", "balanced_error", "brier", "mse", "mae"])
def test_every_k_and_weighting_scores_as_a_literal_loop(con, objective, ties):
    x, rng = points(twins=True, n=30)
    classes = objective not in ("mse", "mae")
    y, class_weights = (rng.integers(2, size=30), {1: 3}) if classes else (rng.normal(size=30), None)
    fit(con, x, y, scale="none", ties=ties, class_weights=class_weights)
    rows = con.execute(f"FROM knn_tune(max_k := 9, objective := '{objective}')").fetchall()
    assert [row[:2] for row in rows] == [
        (k, w) for k in range(1, 10) for w in ("uniform", "distance", "inverse_square")
    ]
    expected = [loop_score(objective, literal_loop(x, k, ties, w), y, ties, class_weights) for k, w, _, _ in rows]
    assert [row[2] for row in rows] == approx(expected)
    assert [score for _, _, score, best in rows if best] == [approx(min(expected))]


@pytest.mark.parametrize("held", [1 << 25, 1000])
def test_the_best_auc_is_the_highest(con, held, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_HELD", held)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2))
    y = (x[:, 0] + rng.normal(size=60) > 0).astype(int)
    fit(con, x, y, scale="none", objective="auc")
    rows = con.execute("FROM knn_tune(max_k := 6)").fetchall()
    expected = [loop_score("auc", literal_loop(x, k, "share", weights), y) for k, weights, _, _ in rows]
    assert [row[2] for row in rows] == approx(expected)
    assert [score for _, _, score, best in rows if best] == [approx(max(expected))]


def test_of_equal_scores_the_smallest_k_wins_and_is_odd_for_two_classes(con):
    x = np.array([[0], [1], [2], [3], [4], [5], [6], [7], [3.4], *([100 + i] for i in range(8))])
    # The stray example misleads its two neighbours at k = 1. At k = 2 the nearer voter still wins.
    y = np.array([0] * 8 + [1] * 9)
    fit(con, x, y, class_weights={0: 2}, scale="none")
    rows = con.execute("SELECT k, score, best FROM knn_tune() WHERE weights = 'uniform'").fetchall()
    assert len(rows) == 16
    assert rows[0][1] > rows[1][1] == rows[2][1] == min(score for _, score, _ in rows)
    assert [k for k, _, best in rows if best] == [3]


def test_importance_is_the_score_lost_without_each_feature(con):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3))
    y = 3 * x[:, 2] + x[:, 0]
    fit(con, x, y, scale="none", k=3)
    whole = loop_score("mse", literal_loop(x, 3, "share", "uniform"), y)
    without = [loop_score("mse", literal_loop(np.delete(x, j, 1), 3, "share", "uniform"), y) for j in range(3)]
    expected = [(f"x{j}", approx(without[j]), approx(without[j] - whole)) for j in (2, 0, 1)]
    assert con.execute("SELECT * EXCLUDE (standard_error) FROM knn_importance()").fetchall() == expected


def test_importance_of_the_only_feature(con):
    fitted(con, "x, y", "(1, 0.5), (2, 0.5), (8, 3.5), (9, 3.5)")
    assert con.execute("FROM knn_importance()").fetchall() == [("x", approx(4), approx(4), 0)]
    fitted(con, "x, y", "([1, 0], 'a'), ([2, 0], 'a'), ([0, 1], 'b')", "metric := 'cosine'")
    assert con.execute("FROM knn_importance()").fetchall() == [("x", None, None, None)]


def test_k_auto_is_stored_and_keeps_the_weighting(con):
    x, rng = points(twins=False)
    y = x[:, 0] + 3 * rng.normal(size=48)
    store(con, "ex", x, y)
    found = refit(con, "weights := 'distance', scale := 'none'", k="'auto'")
    scores = [loop_score("mse", literal_loop(x, k, "share", "distance"), y) for k in range(1, 48)]
    assert (found["k"], found["weights"]) == (1 + np.argmin(scores), "distance")
    con.execute("DELETE FROM ex WHERE rowid < 3")
    assert api.snapshot(con).options.k == found["k"]


def test_the_weighting_can_be_chosen_along_with_k(con):
    x = np.random.default_rng(0).normal(size=(60, 2))
    fit(con, x, x.sum(axis=1))
    [best] = con.execute("SELECT k, weights FROM knn_tune() WHERE best").fetchall()
    found = knnsql.fit(con, "chosen", "ex", label="y", k="auto")
    assert (found["k"], found["weights"]) == best and found["weights"] != "uniform"


def test_k_auto_finds_a_rare_class_with_balanced_weights(con):
    rng = np.random.default_rng(0)
    y = (rng.random(1500) < 0.03).astype(int)
    store(con, "ex", rng.normal(size=(1500, 2)) + 1.5 * y[:, None], y)
    assert refit(con, "class_weights := 'balanced'", k="'auto'")["k"] > 10
    assert evaluated(con)["auc"] > 0.85


@pytest.mark.parametrize("rows", ["(1, 2, 'a')", "(1, 2, 'a'), (1, 2, 'b')", "(1, 2, 0.5), (3, 2, 1.5), (4, 2, 1.5)"])
def test_both_autos_on_next_to_nothing(con, rows):
    found = fitted(con, "a, b, y", rows, "significance := 'auto'", k="'auto'")
    assert (found["k"], found["significance"]) == (1, {"a": 1, "b": 1})


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_significance_switches_noise_off_and_stretches_a_thousandfold(con, task):
    rng = np.random.default_rng(0)
    x = rng.random((3000, 3))
    y = np.sin(250 * x[:, 0]) + 2 * x[:, 1]
    y = (y > 1).astype(int) if task == "classify" else y
    store(con, "ex", x[:2500], y[:2500])
    store(con, "recent", x[2500:], y[2500:])
    score = "accuracy" if task == "classify" else "r2"
    refit(con, k=5)
    assert evaluated(con, "test := 'recent'")[score] < 0.7
    learnt = refit(con, "significance := 'auto'", k=5)["significance"]
    assert learnt["x2"] == 0 and learnt["x0"] >= 1000 * learnt["x1"] > 0
    assert evaluated(con, "test := 'recent'")[score] > 0.85
    con.execute("SET threads = 1")
    assert refit(con, "significance := 'auto'", k=5)["significance"] == learnt


def test_significance_undoes_unequal_units(con):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2))
    fit(con, x * [1e-6, 1e6], x.sum(axis=1), scale="none", significance="auto")
    assert evaluated(con)["r2"] > 0.9


def test_significance_learns_nothing_from_noise(con):
    rng = np.random.default_rng(0)
    store(con, "ex", rng.normal(size=(200, 3)), rng.integers(2, size=200))
    assert knnsql.fit(con, "m", "ex", label="y", significance="auto")["significance"] == {"x0": 1, "x1": 1, "x2": 1}


@pytest.mark.parametrize("seed", [100, 101, 102])
@pytest.mark.slow
def test_many_noise_features_do_not_flatter_the_error(con, seed):
    rng = np.random.default_rng(seed)
    fit(con, rng.normal(size=(30, 100)).T, rng.integers(2, size=100), significance="auto", k="auto")
    assert evaluated(con)["error"] > 0.35
