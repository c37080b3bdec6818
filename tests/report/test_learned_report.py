"""The report on learned distances, thresholds, conditions and test sets."""

import html
import re

import numpy as np
import pyarrow as pa
import pytest
from programs import run
from pytest import approx
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import knnsql
from knnsql import api
from knnsql.evaluation import autotune, scores
from knnsql.evaluation.method import Method
from knnsql.evaluation.validation import Validation
from knnsql.options import WEIGHTS
from knnsql.parallel import Workers
from knnsql.report.page import page
from knnsql.report.reliability import reliability


def report(con, **judging):
    model = api.snapshot(con)
    text = page(autotune.validation_of(model, Method.checked(judging, model.definition), Workers()), None, None)
    assert not re.search(r">[^<]*\b(nan|inf|None)\b(?!\.| was)", text)
    return text


def words(text):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())


def drawn(text, about):
    return words(re.search(rf'(?s)aria-label="{about}".*?</figure>', text)[0])


def noisy_classes(size=300):
    rng = np.random.default_rng(0)
    x = rng.normal(size=size)
    return x, rng.random(size) < 1 / (1 + np.exp(1 - 2 * x))


@pytest.mark.slow
def test_curves_are_in_raw_units_and_every_weighting_is_drawn(con):
    con.execute("""
        CREATE TABLE ex AS SELECT DATE '2020-01-01' + (i * 37 % 200 * 5)::INT AS sold,
            ['flat', '<b>villa'][i % 2 + 1] AS kind,
            if(i % 9 = 0, NULL, 1000 + i * 53 % 200 * 10) AS size, [i % 7, sin(i)] AS pair,
            i * 37 % 200 + 100 * (i % 2) + coalesce(size, 3500) / 10 + 20 * (i % 7) AS y
        FROM range(200) t(i)""")
    knnsql.fit(con, "m", "ex", label="y", features=["sold", "kind", "size", "pair"], metric="learned", task="regress")
    text = report(con, method="holdout")
    assert re.search(r"202[01]-\d\d-\d\d", drawn(text, "The effect of sold"))
    assert "<b>villa flat" in drawn(text, "The effect of kind") and "<b>villa" not in text
    assert "gap" in drawn(text, "The effect of size") and "gap" not in drawn(text, "The effect of sold")
    assert "pair" in drawn(text, "Each feature&#39;s weight in the distance") and "The effect of pair" not in text
    assert all(name.replace("_", " ") in drawn(text, "The score for each k and weighting") for name in WEIGHTS)
    assert "one standard error" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "said"),
    [
        ("'c' || i // 20", "effect on the probability of each class"),
        ("'c' || i // 5", "The score has no unit"),
        ("'only'", "What it learned"),
    ],
)
def test_any_number_of_classes_gets_its_curves(con, label, said):
    con.execute(f"CREATE TABLE ex AS SELECT i AS x, ['a', 'b'][i // 30 + 1] AS half, {label} AS y FROM range(60) t(i)")
    knnsql.fit(con, "m", "ex", label="y", metric="learned", k=3)
    assert said in words(report(con, method="holdout"))


@pytest.mark.slow
def test_each_fold_learns_once_though_its_rows_are_sampled(con, monkeypatch):
    x, y = noisy_classes(60)
    knnsql.fit(con, "m", pa.table({"x": x, "y": y}), label="y", metric="learned", k=3)
    sizes, choose = [], autotune.chosen_again
    monkeypatch.setattr("knnsql.report.page.MOST_JUDGED_LEARNED", 20)
    monkeypatch.setattr(autotune, "chosen_again", lambda m, w: sizes.append(len(m.examples)) or choose(m, w))
    text = words(report(con, folds=2))
    assert sizes == [30, 30] and "on 60 rows" in text and "judged on at most 20 rows" in text


def test_calibration_agrees_with_scikit_learn(con):
    x, y = noisy_classes()
    knnsql.fit(con, "m", pa.table({"x": x, "y": y}), label="y", k=13)
    shares = cross_val_predict(KNeighborsClassifier(13), x[:, None], y, cv=LeaveOneOut(), method="predict_proba")[:, 1]
    observed, predicted = calibration_curve(y, shares, n_bins=10, strategy="uniform")
    found = reliability(scores.predictions(Validation(api.snapshot(con), Workers()), 13), 1, 1.0)
    assert (found.observed, found.predicted) == (approx(observed), approx(predicted))
    first = y[shares <= 0.1]
    interval = binomtest(int(first.sum()), len(first)).proportion_ci(method="wilson")
    assert (found.low[0], found.high[0]) == approx(interval, abs=1e-4)


@pytest.mark.slow
def test_a_stored_threshold_is_used_and_judged_by_its_cost(con):
    x, y = noisy_classes(120)
    knnsql.fit(con, "m", pa.table({"x": x, "y": y}), label="y", k=13, positive=True, threshold=0.25)
    shares = cross_val_predict(KNeighborsClassifier(13), x[:, None], y, cv=LeaveOneOut(), method="predict_proba")[:, 1]
    flagged, text = shares >= 0.25, report(con)
    assert words(re.search(r"<tr class=in-use>.*?</tr>", text)[0]).startswith(
        f"25.0% {flagged.sum()} {flagged[y].mean():.1%} {y[flagged].mean():.1%}"
    )
    cost, guess = 3 * (y & ~flagged).sum() + (flagged & ~y).sum(), min(3 * y.sum(), (~y).sum())
    assert f"costs 3 false alarms, as the threshold implies, the model costs {1 - cost / guess:.1%} less" in text
    assert "The chart shows the Brier score" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"same": ["g"], "before": "t", "weights": "gaussian"}, "only if it has the same g and has an earlier t."),
        ({"within": 0.5, "k": "all", "weights": "triangular"}, "all that are near enough"),
        ({"row_weights": "w", "weights": "exponential", "positive": True, "threshold": 1}, "for a weight of 0"),
        ({"metric": "learned", "before": "t", "row_weights": "w", "k": 5}, "What it learned"),
    ],
)
def test_conditions_and_weights_get_a_report(con, options, said):
    con.execute(
        "CREATE TABLE ex AS SELECT sin(t) AS a, t % 2 AS g, t, t % 5 AS w, a + cos(7 * t) > 0 AS y FROM range(40) r(t)"
    )
    knnsql.fit(con, "m", "ex", label="y", features=["a"], **options)
    assert said in words(report(con))


@pytest.mark.slow
def test_with_a_test_set_the_best_k_is_chosen_on_the_examples(con, tmp_path):
    # The test rows are near copies of the noisy examples, so on them k = 1 would be perfect.
    rng = np.random.default_rng(0)
    x = rng.normal(size=30)
    y = x + 2 * rng.normal(size=30)
    for name, shift in ("examples", 0), ("test", 1e-6):
        con.from_arrow(pa.table({"x": x + shift, "y": y})).write_csv(str(tmp_path / f"{name}.csv"))
    files = ["--train", tmp_path / "examples.csv", "--test", tmp_path / "test.csv", "-o", tmp_path / "r.html"]
    run("report", *files, "--label", "y", "--k", 1)
    text = words((tmp_path / "r.html").read_text("utf-8"))
    k, weights, miss = re.search(r"The best is k = (\d+) with ([\w ]+) weights, at ([\d.]+\d)", text).groups()
    weigh = {"inverse square": lambda d: d**-2}.get(weights, weights)
    predicted = cross_val_predict(KNeighborsRegressor(int(k), weights=weigh), x[:, None], y, cv=LeaveOneOut())
    assert int(k) > 1 and float(miss) == approx(np.mean((predicted - y) ** 2) ** 0.5, rel=1e-3)
    assert "Typical miss (RMSE) 0 " in text and "by leave-one-out on the examples" in text
