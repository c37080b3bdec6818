"""Conformal ranges and sets, and the standard error of an importance."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.stats import sem
from scoring import run
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from small import fitted, one, refused

import knnsql


def made(size, seed, task):
    """The noise grows with a."""
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(size=(2, size))
    y = 3 * b + 2 * a * a * rng.normal(size=size)
    y = y if task == "regress" else np.digitize(y, [1, 2])
    return pa.table({"a": a, "b": b, "town": rng.integers(3, size=size), "y": y})


def fit(con, task, size=1500, **options):
    con.register("q", made(3000, 1, task))
    knnsql.fit(con, "m", made(size, 0, task), label="y", features=["a", "b"], scale="none", k=15, **options)


def reached(con, arguments):
    return [one(con, f"value FROM knn_evaluate({arguments}) WHERE metric = '{name}'") for name in ("coverage", "width")]


def test_ranges_cover_and_are_narrower_than_one_fixed_width(con):
    fit(con, "regress")
    found = con.sql("FROM knn_predict('q', coverage := 0.9)").fetchnumpy()
    y, low, high = found["y"], found["prediction_low"], found["prediction_high"]
    covered, width = np.mean((low <= y) & (y <= high)), np.mean(high - low)
    assert 0.88 < covered < 0.92
    assert width < 0.9 * 2 * np.quantile(np.abs(y - found["prediction"]), covered)
    assert reached(con, "test := 'q', coverage := 0.9") == pytest.approx([covered, width])
    assert reached(con, "coverage := 0.9") == pytest.approx([0.9, width], rel=0.03)


@pytest.mark.parametrize("options", [{}, {"positive": 2, "threshold": 0.05}])
def test_sets_are_those_of_leave_one_out_in_scikit_learn(con, options):
    fit(con, "classify", weights="distance", **options)
    (*x, _, y), (*queries, _, truth) = (made(*how, "classify").columns for how in [(1500, 0), (3000, 1)])
    peer = KNeighborsClassifier(15, weights="distance").fit(np.transpose(x), y)
    least = np.sort(peer.predict_proba(None)[np.arange(1500), y])[::-1][int(np.ceil(1501 * 0.9)) - 1]
    found = con.execute("SELECT prediction, plausible FROM knn_predict('q', coverage := 0.9)").fetchall()
    for (prediction, plausible), shares in zip(found, peer.predict_proba(np.transpose(queries)), strict=True):
        assert plausible == sorted({prediction, *np.flatnonzero(shares >= least - 1e-9)})
    expected = np.mean(
        [(label in labels, len(labels)) for label, (_, labels) in zip(truth.to_pylist(), found, strict=True)], 0
    )
    assert reached(con, "test := 'q', coverage := 0.9") == pytest.approx(expected)


def test_too_few_examples_are_unbounded_until_more_arrive(con, caplog):
    fitted(con, "x, y", "(1, 1.5), (2, 2.5), (4, 3.5)")
    sql = "prediction_low, prediction_high FROM knn_predict('SELECT 3 AS x', coverage := 0.9)"
    assert one(con, sql) == (0, np.inf)
    assert "at least 9 examples" in caplog.text
    con.execute("INSERT INTO ex SELECT i, i % 5 FROM range(5, 11) t(i)")
    assert np.isfinite(one(con, sql)).all()
    refused(con, "FROM knn_predict('ex', coverage := 90)", "between 0 and 1")


def test_examples_with_no_eligible_neighbour_leave_the_range_unbounded(con):
    fitted(con, "x, town, y", "(1, 'a', 1.5), (2, 'b', 2.5)", "same := ['town']")
    assert one(con, "prediction, prediction_high FROM knn_predict('ex', coverage := 0.9) LIMIT 1") == (1.5, np.inf)


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_score_adds_what_knn_predict_does(tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    pq.write_table(made(200, 2, task), "in.parquet")
    with knnsql.connect("m.duckdb") as con:
        fit(con, task, 300, same=["town"], within=0.06)
        expected = con.sql("FROM knn_predict('in.parquet', coverage := 0.8)").to_arrow_table().to_pydict()
    done = run("score", "in.parquet", "--db", "m.duckdb", "--output", "out.parquet", "--coverage", "0.8", "--neighbors")
    assert done.returncode == 0, done.stderr
    found = pq.read_table("out.parquet").to_pydict()
    assert [len(listed or []) for listed in found.pop("neighbors")] == expected["voter_count"]
    assert found == expected
    assert 0 in found["voter_count"]


def test_standard_error_is_that_of_the_paired_differences(con):
    fit(con, "regress", 200)
    a, b, _, y = map(np.array, made(200, 0, "regress").columns)
    whole, without_a, without_b = (
        (KNeighborsRegressor(15).fit(np.transpose(x), y).predict(None) - y) ** 2 for x in ([a, b], [b], [a])
    )
    found = con.execute("SELECT importance, standard_error FROM knn_importance() ORDER BY feature").fetchall()
    np.testing.assert_allclose(found, [[np.mean(rise), sem(rise)] for rise in (without_a - whole, without_b - whole)])


def test_a_row_with_few_voters_gets_a_wider_range(con):
    con.execute("""SELECT setseed(0.2); CREATE TABLE ex AS SELECT range // 12 AS g, range AS day, random() AS x,
        random() + random() + random() AS y FROM range(12000)""")
    knnsql.fit(con, "m", "ex", label="y", same=["g"], before="day")
    covered = con.execute("""SELECT avg((y BETWEEN prediction_low AND prediction_high)::INT)
        FROM knn_cross_predict(coverage := 0.9) WHERE voter_count > 0 GROUP BY voter_count""").fetchall()
    assert len(covered) == 5 and min(covered)[0] > 0.85


@pytest.mark.parametrize("method", ["method := 'holdout'", "folds := 2"])
def test_ranges_in_order_of_time_are_those_of_a_fit_on_the_past(con, method):
    rng, day = np.random.default_rng(0), np.arange(1000)
    x = rng.normal(size=1000)
    days, cut = (
        pa.table({"day": day, "x": x, "y": x + day / 50 + rng.normal(size=1000)}),
        700 if "holdout" in method else 500,
    )
    con.register("later", days[cut:])
    knnsql.fit(con, "past", days[:cut], label="y", features=["x"])
    knnsql.fit(con, "m", days, label="y", features=["x"])
    figures = "avg((y BETWEEN prediction_low AND prediction_high)::INT), avg(prediction_high - prediction_low)"
    expected = one(con, f"{figures} FROM knn_predict('later', model := 'past', coverage := 0.9)")
    arguments = f"model := 'm', {method}, order_by := 'day', coverage := 0.9"
    assert expected[0] < 0.5
    assert reached(con, arguments) == pytest.approx(expected)
    assert one(con, f"{figures} FROM knn_cross_predict({arguments})") == pytest.approx(expected)


def test_new_groups_get_the_ranges_that_the_model_would_give_them(con):
    rng, shop = np.random.default_rng(0), np.arange(600) // 10
    x, y = (rng.normal(size=60)[shop] + noise * rng.normal(size=600) for noise in (0.001, 0.1))
    knnsql.fit(con, "m", pa.table({"shop": shop, "x": x, "y": y}), label="y", features=["x"])
    covered, width = reached(con, "group_by := 'shop', coverage := 0.9")
    figures = "avg((y BETWEEN prediction_low AND prediction_high)::INT), avg(prediction_high - prediction_low)"
    crossed = one(con, f"{figures} FROM knn_cross_predict(group_by := 'shop', coverage := 0.9)")
    assert crossed == pytest.approx((covered, width))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 8])
@pytest.mark.parametrize("task", ["classify", "regress"])
def test_learned_ranges_cover_a_label_that_is_noise(con, task, seed):
    rng = np.random.default_rng(seed)

    def noise(size):
        y = rng.normal(size=size) if task == "regress" else rng.choice(["a", "b"], size)
        numbers = {f"x{j}": rng.normal(size=size) for j in range(4)}
        return pa.table(numbers | {"code": [f"c{code}" for code in rng.integers(400, size=size)], "y": y})

    knnsql.fit(con, "m", noise(510), label="y", metric="learned", categorical=["code"])
    con.register("q", noise(2000))
    assert reached(con, "test := 'q', coverage := 0.9")[0] >= 0.85
