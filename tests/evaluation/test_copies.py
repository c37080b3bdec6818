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


def some_copied(size, share, most):
    rng = np.random.default_rng(2)
    return np.arange(size).repeat(np.where(rng.random(size) < share, rng.integers(2, most + 1, size), 1))


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize(("share", "most"), [(0.1, 2), (0.3, 2), (0.1, 30), (0.97, 30)])
@pytest.mark.parametrize("steps", [None, 40, 400])
def test_ranges_cover_new_rows_whatever_share_is_copied(con, steps, share, most, weights):
    (x, y), rows = noisy_line(2600, 0), some_copied(600, share, most)
    x = np.round(x[:, :1] * steps) if steps else x
    fit(con, x[rows], y[rows], weights=weights)
    store(con, "recent", x[600:], y[600:])
    assert 0.85 < evaluated(con, "test := 'recent', coverage := 0.9")["coverage"] < 0.95


def test_a_few_copies_do_not_flatter_a_classifier(con):
    (x, y), rows = noisy_line(300, 0), some_copied(300, 0.1, 3)
    y = (y > 0).astype(int)
    fit(con, x[rows], y[rows], k=1, scale="none", task="classify")
    expected = cross_val_predict(KNeighborsRegressor(1), x[rows], y[rows], groups=rows, cv=LeaveOneGroupOut())
    assert evaluated(con)["accuracy"] == pytest.approx(np.mean(expected == y[rows]))


CHANCE = {
    "few integers": lambda rng: rng.integers(100, size=(600, 1)),
    "many integers": lambda rng: rng.integers(2000, size=(600, 1)),
    "tenths": lambda rng: rng.normal(0, 5, size=(600, 1)).round(1),
    "counts": lambda rng: rng.geometric(0.15, size=(600, 2)),
    "often all zeros": lambda rng: rng.normal(size=(600, 2)) * rng.integers(2, size=(600, 1)),
    "one-hot": lambda rng: np.eye(6)[rng.integers(6, size=(600, 2))].reshape(600, -1),
}


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("features", CHANCE)
def test_numbers_that_repeat_by_chance_are_no_copies(con, features, noise):
    rng = np.random.default_rng(0)
    x = CHANCE[features](rng).astype(float)
    y = np.round(100 * np.sin(x @ rng.normal(size=x.shape[1])) + noise * rng.normal(size=len(x)))
    fit(con, x, y, k=1, scale="none", task="regress")
    voters = literal_loop(x, 1, "share", "uniform", np.arange(len(x)))
    expected = [sum(y[i] * vote for i, _, vote in some) for some in voters]
    assert evaluated(con)["mse"] == pytest.approx(np.mean((expected - y) ** 2))


def test_a_list_price_with_a_few_discounts_is_not_taken_for_copies(con):
    rng = np.random.default_rng(0)
    x = rng.integers(12, size=(1500, 2))
    y = rng.uniform(10, 100, (12, 12))[*x.T] - (rng.random(1500) < 0.1) * rng.uniform(0, 5, 1500)
    fit(con, x.astype(float), y, k=1)
    assert evaluated(con)["mse"] < 0.02 * y.var()
