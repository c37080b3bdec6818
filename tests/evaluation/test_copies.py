"""Copies of a record are held out together, and rows that are equal by chance are not."""

import numpy as np
import pytest
from evaluating import evaluated, fit, literal_loop, store
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor

import knnsql


def noisy_line(size, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 2))
    return x, x[:, 0] + rng.normal(size=size)


def copied(size, times):
    """Row numbers, each repeated that many times, or from one to five."""
    return np.arange(size).repeat(times or np.random.default_rng(0).integers(1, 6, size))


@pytest.mark.parametrize("times", [2, 20, None])
def test_a_row_is_judged_without_its_copies(con, times):
    (x, y), rows = noisy_line(60, 0), copied(60, times)
    fit(con, x[rows], y[rows], k=1, scale="none")
    expected = cross_val_predict(KNeighborsRegressor(1), x[rows], y[rows], groups=rows, cv=LeaveOneGroupOut())
    error = np.mean((expected - y[rows]) ** 2)
    assert evaluated(con)["mse"] == pytest.approx(error)
    assert con.execute("SELECT min(score) FROM knn_tune(max_k := 1)").fetchone() == pytest.approx((error,))
    assert evaluated(con, "folds := 5")["mse"] > 0.7 * error


@pytest.mark.parametrize("times", [2, None])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "distance"},
        {"k": "auto"},
        pytest.param({"metric": "learned"}, marks=pytest.mark.slow),
        pytest.param({"significance": "auto"}, marks=pytest.mark.slow),
    ],
)
def test_ranges_cover_new_rows(con, times, options):
    (x, y), rows = noisy_line(500, 0), copied(500, times)
    fit(con, x[rows], y[rows], **options)
    store(con, "recent", *noisy_line(2000, 1))
    assert 0.86 < evaluated(con, "test := 'recent', coverage := 0.9")["coverage"] < 0.94


@pytest.mark.parametrize("times", [1, 2])
def test_rows_that_are_equal_by_chance_judge_each_other(con, times):
    rng = np.random.default_rng(0)
    x = rng.integers(4, size=(150, 2)).astype(float)
    y, rows = (x[:, 0] + rng.integers(3, size=150)) / 2, copied(150, times)
    fit(con, x[rows], y[rows], k=3, scale="none", task="regress")
    voters = literal_loop(x[rows], 3, "share", "uniform", rows)
    expected = [sum(y[rows][i] * vote for i, _, vote in some) / 3 for some in voters]
    assert evaluated(con)["mse"] == pytest.approx(np.mean((expected - y[rows]) ** 2))


def test_a_class_that_follows_from_a_few_categories_is_not_taken_for_copies(con):
    con.execute("""CREATE TABLE ex AS SELECT *, hash(a, b, c) % 2 = 0 AS y FROM (
        SELECT 'a' || hash(i, 'a') % 6 AS a, 'b' || hash(i || 'b') % 6 AS b, 'c' || hash(i || 'c') % 6 AS c
        FROM range(1500) t(i))""")
    knnsql.fit(con, "m", "ex", label="y", k=1)
    assert evaluated(con)["accuracy"] > 0.98


def test_a_price_that_follows_from_a_few_categories_is_not_taken_for_copies(con):
    con.execute("""CREATE TABLE ex AS SELECT *, hash(a, b, c) % 1000 / 8 AS y FROM (
        SELECT 'a' || hash(i, 'a') % 6 AS a, 'b' || hash(i || 'b') % 6 AS b, 'c' || hash(i || 'c') % 6 AS c
        FROM range(1500) t(i))""")
    knnsql.fit(con, "m", "ex", label="y", k=1)
    [(variance,)] = con.execute("SELECT var_pop(y) FROM ex").fetchall()
    assert evaluated(con)["mse"] < 0.02 * variance
