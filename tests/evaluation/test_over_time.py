"""A model with order_by: how it is evaluated, what it chooses, and its ranges."""

import datetime

import numpy as np
import pyarrow as pa
import pytest
from sklearn.neighbors import KNeighborsRegressor

import knnsql
from knnsql.evaluation import splits


def walk(days=400, each=5, step=0.3, seed=0):
    """The label is x plus a level that wanders from day to day."""
    rng = np.random.default_rng(seed)
    day = np.arange(days).repeat(each)
    x = rng.normal(size=len(day))
    y = x + np.cumsum(step * rng.normal(size=days))[day] + rng.normal(size=len(day)) / 5
    return pa.table({"day": day, "sold": day.astype("datetime64[D]"), "x": x, "y": y})


def scores(con, arguments=""):
    return dict(con.sql(f"SELECT metric, value FROM knn_evaluate({arguments}) WHERE label IS NULL").fetchall())


def test_the_time_column_stays_a_feature_and_orders_the_evaluation(con):
    table = walk().drop_columns("day")
    assert knnsql.fit(con, "timed", table, label="y", order_by="SOLD")["features"] == ["sold", "x"]
    knnsql.fit(con, "plain", table, label="y")
    ordered = scores(con, "model := 'timed'")
    assert ordered == scores(con, "model := 'plain', order_by := 'sold'")
    assert scores(con, "model := 'timed', method := 'loo'") == scores(con, "model := 'plain'")
    assert ordered["mae"] > 2 * scores(con, "model := 'plain'")["mae"]
    con.register("later", walk(20, seed=1))
    assert scores(con, "model := 'timed', test := 'later'") == scores(con, "model := 'plain', test := 'later'")


def test_under_before_leave_one_out_stays_the_default(con):
    knnsql.fit(con, "m", walk(), label="y", features=["x"], before="day", order_by="day")
    assert scores(con) == scores(con, "method := 'loo'")


def test_k_is_chosen_on_later_rows(con):
    table = walk()
    found = knnsql.fit(con, "m", table, label="y", features=["x", "day"], scale="none", k="auto", weights="uniform",
                       order_by="day")  # fmt: skip
    x, y = np.column_stack([table["x"], table["day"]]), table["y"].to_numpy()

    def loss(k):
        folds = [(slice(0, start), slice(start, start + 400)) for start in (400, 800, 1200, 1600)]
        fits = [(KNeighborsRegressor(k).fit(x[past], y[past]), now) for past, now in folds]
        return sum(np.square(fit.predict(x[now]) - y[now]).sum() for fit, now in fits)

    assert found["k"] == min(range(1, 51), key=loss)


@pytest.mark.parametrize(
    ("horizon", "days"),
    [("INTERVAL 2 WEEK", 14), ("'1 month'", 30), ("'36 hours'", 1.5), ("7", 7), ("INTERVAL 1 QUARTER", 90)],
)
def test_a_horizon_is_stored_in_days(con, horizon, days):
    con.register("rows", walk(20))
    con.execute(f"CALL knn_fit('m', 'rows', label := 'y', order_by := 'sold', horizon := {horizon})")
    assert con.sql("SELECT (options ->> 'horizon')::DOUBLE FROM knn_models").fetchall() == [(days,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 3}, "needs the time column"),
        ({"order_by": "sold", "horizon": "soon"}, "must be an interval above 0"),
        ({"order_by": "sold", "horizon": datetime.timedelta(-1)}, "must be an interval above 0"),
        ({"order_by": "sold", "horizon": "1m"}, "unit 'm' can be read in more than one way"),
        ({"order_by": "sold", "horizon": "1 year 6MS"}, "unit 'ms'"),
        ({"order_by": "sold", "horizon": "23 hours"}, "under a day"),
        ({"order_by": "sold", "horizon": 0.5}, "under a day"),
        ({"order_by": "day", "horizon": 0}, "above 0"),
        ({"order_by": "day", "horizon": "1 month"}, "'day' is a number"),
        ({"order_by": "y"}, "is the label"),
        ({"order_by": "kind"}, "must be a date or a number"),
        ({"order_by": "slod"}, "sold"),
    ],
)
def test_a_bad_time_order_is_refused(con, options, message):
    with pytest.raises(knnsql.Error, match=message):
        knnsql.fit(con, "m", walk(20).append_column("kind", pa.array(["a", "b"] * 50)), label="y", **options)


def test_blocks_are_whole_months_whatever_their_lengths():
    months = np.arange("2020-01", "2023-06", dtype="datetime64[M]")
    for last in range(30, len(months)):
        times = months[:last].astype("datetime64[D]").astype(float).repeat(40)
        assert splits.last_blocks(times, 90, 3).tolist() == np.unique(times)[[-9, -6, -3]].tolist()


@pytest.mark.parametrize(
    ("rows", "horizon", "starts"),
    [(1000, None, [700, 800, 900]), (1000, 1, [910, 940, 970]), (1000, 500, [200, 500]), (2, 5, [1])],
)
def test_blocks_have_enough_rows_and_a_past(rows, horizon, starts):
    assert splits.last_blocks(np.r_[np.arange(rows), np.nan], horizon, 3).tolist() == starts


def test_ranges_are_those_of_the_last_three_blocks(con):
    table = walk(100, 10)
    knnsql.fit(con, "m", table, label="y", features=["x"], k=4, order_by="day", horizon=10)
    x, y = table["x"].to_numpy(), table["y"].to_numpy()

    def votes(queries, past):
        nearest = np.argsort(np.abs(queries[:, None] - x[:past]), axis=1)[:, :4]
        distance = np.abs(queries - x[nearest[:, 0]]) / x[:past].std()
        return y[nearest].mean(axis=1), y[nearest].std(axis=1), distance

    predicted, spread, nearest = np.hstack([votes(x[start : start + 100], start) for start in (700, 800, 900)])

    def difficulty(s, d):
        return 1 + s / spread.mean() + 0.1 * d / nearest.mean()

    errors = (y[700:] - predicted) / difficulty(spread, nearest)
    symmetric = np.sort(np.abs(errors))[271 - 1]  # ⌈301 × 0.9⌉
    above, below = (max(np.sort(side)[286 - 1], symmetric) for side in (errors, -errors))  # ⌈301 × 0.95⌉
    prediction, *own = votes(np.array([0.5]), 1000)
    found = con.sql("SELECT prediction_low, prediction_high FROM knn_predict('SELECT 0.5 AS x', coverage := 0.9)")
    assert above != below
    assert found.fetchall()[0] == pytest.approx(prediction + np.array([-below, above]) * difficulty(*own))


@pytest.mark.parametrize("metric", ["euclidean", pytest.param("learned", marks=pytest.mark.slow)])
def test_ranges_hold_in_the_next_period(con, metric):
    covered = {None: [], "sold": []}
    for seed in range(8):
        table = walk(220, seed=seed).drop_columns("day")
        con.register("next_period", table[1000:])
        for order_by, shares in covered.items():
            knnsql.fit(con, "m", table[:1000], label="y", metric=metric, order_by=order_by, replace=True)
            query = "SELECT avg((y BETWEEN prediction_low AND prediction_high)::INT)"
            shares += con.sql(f"{query} FROM knn_predict('next_period', coverage := 0.9)").fetchall()[0]
    assert np.mean(covered[None]) < 0.75
    assert 0.82 < np.mean(covered["sold"]) < 0.98


def test_examples_of_one_time_still_get_ranges(con, caplog):
    knnsql.fit(con, "m", walk(1, 100), label="y", features=["x"], k="auto", order_by="sold")
    query = "SELECT prediction_low, prediction_high FROM knn_predict('SELECT 0 AS x', coverage := 0.9)"
    assert np.isfinite(con.sql(query).fetchall()[0]).all()
    assert "all have the same 'sold'" in caplog.text


@pytest.mark.parametrize("options", [{"significance": "auto"}, {"metric": "learned"}])
def test_rows_with_no_time_are_examples_too(con, options):
    con.register("rows", walk(30))
    source = "SELECT x, y, CASE WHEN day % 7 > 0 THEN sold END AS sold FROM rows"
    assert knnsql.fit(con, "m", source, label="y", features=["x"], order_by="sold", **options)["examples_used"] == 150
    assert 0.5 < scores(con, "train_fraction := 0.7, coverage := 0.9")["coverage"] <= 1


def test_a_model_with_a_horizon_is_judged_that_far_ahead(con):
    table = walk()
    knnsql.fit(con, "m", table, label="y", features=["x"], scale="none", order_by="sold", horizon="10 days")
    day, x, y = (table[name].to_numpy() for name in ("day", "x", "y"))
    errors = []
    for start in range(320, 400, 10):
        past, now = day < start, (day >= start) & (day < start + 10)
        errors += list(KNeighborsRegressor(5).fit(x[past, None], y[past]).predict(x[now, None]) - y[now])
    found = scores(con)
    assert (found["rows"], found["unscored"], found["mae"]) == (400, 1600, pytest.approx(np.abs(errors).mean()))
    assert scores(con, "folds := 5")["rows"] == 1600


@pytest.mark.parametrize(
    ("kind", "mark"),
    [
        ("DATE", "9999-12-31"),
        ("TIMESTAMP", "9999-12-31"),
        ("TIMESTAMP", "9999-12-31 23:59:59"),
        ("TIMESTAMPTZ", "9999-12-31"),
        ("TIMESTAMPTZ", "9999-12-31 00:00:00+02"),
        ("BIGINT", "99999"),
    ],
)
@pytest.mark.parametrize(
    ("options", "call"), [({"order_by": "t"}, ""), ({"before": "t"}, ""), ({}, ", order_by := 't'")]
)
def test_a_marked_time_acts_as_null(con, kind, mark, options, call):
    con.execute("SET TimeZone = 'America/New_York'")
    con.register("rows", walk(40))

    def judged(gap):
        time = f"if(day % 10 = 3, {gap}::{kind}, {'day' if kind == 'BIGINT' else 'sold'}::{kind})"
        source = f"SELECT x, y, {time} AS t FROM rows"
        found = knnsql.fit(con, "m", source, label="y", features=["x"], missing_values=[mark], replace=True, **options)
        return found["warnings"], scores(con, f"coverage := 0.8{call}")

    assert judged(f"'{mark}'") == judged("NULL")


def test_fit_counts_the_examples_with_no_time_and_refuses_if_all_have_none(con):
    con.register("rows", walk(40))
    source = "SELECT x, y, if(day < {}, NULL, sold) AS sold FROM rows"
    [warning] = knnsql.fit(con, "m", source.format(3), label="y", features=["x"], order_by="sold")["warnings"]
    assert "NULL or missing in 15 of 200 examples" in warning
    with pytest.raises(knnsql.Error, match="NULL or missing in every example"):
        knnsql.fit(con, "none", source.format(40), label="y", features=["x"], order_by="sold")


@pytest.mark.parametrize(("order_by", "horizon", "unit"), [("sold", "5 years", " days"), ("day", 90, "")])
def test_fit_warns_of_a_horizon_that_the_examples_cannot_cover(con, order_by, horizon, unit):
    def warnings(horizon):
        options = {"label": "y", "features": ["x"], "order_by": order_by, "horizon": horizon}
        return knnsql.fit(con, "m", walk(100), replace=True, **options)["warnings"]

    # The first 20 of the 100 days predict the other 80.
    [warning] = warnings(horizon)
    assert f"more than 80{unit} ahead" in warning and "at most 80 " in warning
    assert warnings(80) == []


def test_a_timestamp_takes_a_horizon_under_a_day(con):
    con.register("rows", walk(40))
    knnsql.fit(con, "m", "SELECT x, y, sold::TIMESTAMP AS t FROM rows", label="y", order_by="t", horizon="6h")
    assert con.sql("SELECT (options ->> 'horizon')::DOUBLE FROM knn_models").fetchall() == [(0.25,)]
