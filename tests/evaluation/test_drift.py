"""knn_drift, and the same table in a batch job's summary."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx
from scipy.stats import chi2_contingency
from sklearn.neighbors import NearestNeighbors
from small import refused

import knnsql
from knnsql.evaluation.drift_bins import p_value

NUMBERS = list("abcdef")


def draw(seed, size, correlation=0.9, **more):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(6, size))
    x[1] = correlation * x[0] + (1 - correlation**2) ** 0.5 * x[1]
    columns = dict(zip(NUMBERS, x, strict=True)) | {"y": x[3] + rng.normal(size=size)}
    return pa.table(columns | {name: make(rng, columns, size) for name, make in more.items()})


def drift(con, rows):
    con.register("new_rows", rows)
    return {row["feature"]: row for row in con.sql("FROM knn_drift('new_rows')").to_arrow_table().to_pylist()}


def marked(con, rows):
    return [name for name, row in drift(con, rows).items() if row["drifted"]]


def by_hand(examples, rows):
    q, p = ((np.array(counts) + 0.5) / (sum(counts) + len(counts) / 2) for counts in (examples, rows))
    return approx(sum((p - q) * np.log(p / q)))


def test_psi_and_the_shares_equal_sums_by_hand(con):
    examples = pa.table({"x": range(100), "town": ["A"] * 70 + ["B"] * 30, "y": ["no", "yes"] * 50})
    knnsql.fit(con, "m", examples, label="y", features=["x", "town"], k=1)
    found = drift(con, pa.table({"x": [-5, 3, 15, 200, None], "town": ["A", "B", "B", "C", None]}))
    assert list(found) == ["x", "town", "(prediction)", "(rows)"]
    assert found["x"]["psi"] == by_hand([10] * 10 + [0], [2, 1, 0, 0, 0, 0, 0, 0, 0, 1, 1])
    assert found["town"]["psi"] == by_hand([70, 30, 0, 0], [1, 2, 1, 1])
    assert [(found[name]["missing"], found[name]["unseen"]) for name in ("x", "town")] == [(0.2, 0.4), (0.2, 0.2)]


def test_the_test_agrees_with_scipy():
    counts = np.array([[500, 300, 200, 400], [450, 340, 230, 380]])
    assert p_value(*counts) == approx(chi2_contingency(counts, lambda_="log-likelihood").pvalue, rel=0.05)


@pytest.mark.parametrize("label", ["y", None])
def test_far_rows_agree_with_scikit_learn(con, label):
    examples, rows = draw(0, 200), draw(1, 100, -0.9)
    knnsql.fit(con, "m", examples, label=label, features=NUMBERS, scale="none")
    x, q = (np.column_stack([table[name] for name in NUMBERS]) for table in (examples, rows))
    index = NearestNeighbors(n_neighbors=1).fit(x)
    limit = np.sort(index.kneighbors()[0][:, 0])[189]
    assert drift(con, rows)["(rows)"]["unseen"] == approx(np.mean(index.kneighbors(q)[0] > limit))


def test_a_shift_and_a_reversed_correlation_are_marked(con):
    knnsql.fit(con, "m", draw(0, 1000), label="y")
    assert marked(con, draw(1, 30)) == marked(con, draw(1, 500)) == []
    assert marked(con, draw(2, 500, f=lambda rng, x, n: x["f"] + 0.5))[0] == "f"
    assert marked(con, draw(3, 500, -0.9)) == ["(rows)"]
    assert "(prediction)" in marked(con, draw(4, 500, d=lambda rng, x, n: x["d"] + 1))


def test_a_sure_but_slight_shift_is_not_marked(con):
    knnsql.fit(con, "m", pa.table({"flag": [0, 1] * 5000}), features=["flag"])
    assert marked(con, pa.table({"flag": [0] * 5500 + [1] * 4500})) == []
    assert marked(con, pa.table({"flag": [0] * 8000 + [1] * 2000})) == ["flag"]


def test_a_few_examples_prove_nothing(con):
    knnsql.fit(con, "m", draw(0, 6), label="y", features=["d"])
    assert marked(con, draw(1, 200)) == []


def test_a_category_with_one_example_promises_no_unseen_ones(con):
    towns = ["A"] * 20 + ["B"] * 18 + ["C", "D"]
    knnsql.fit(con, "m", pa.table({"town": towns}), features=["town"], categorical=["town"])
    assert marked(con, pa.table({"town": towns * 500})) == []


def test_the_rare_value_of_a_flag_has_its_own_bin(con):
    knnsql.fit(con, "m", pa.table({"flag": [0] * 10 + [1] * 190}), features=["flag"])
    assert marked(con, pa.table({"flag": [0, 1] * 100})) == ["flag"]


def lists(values):
    return pa.array(values.tolist())


def maps(keys):
    return pa.array([[(key, 1.5)] for key in keys.tolist()], pa.map_(pa.int64(), pa.float64()))


# How to draw the usual values and changed ones, and any options.
KINDS = {
    "many categories": (lambda r, n: r.integers(300, size=n), lambda r, n: r.integers(200, 900, n), "categorical"),
    "list": (lambda r, n: lists(r.normal(size=(n, 3))), lambda r, n: lists(r.normal([0, 1, 0], size=(n, 3))), None),
    "set": (lambda r, n: lists(r.integers(9, size=(n, 2))), lambda r, n: lists(r.integers(4, size=(n, 2))), "sets"),
    "text": (lambda r, n: r.integers(999, size=n).astype(str), lambda r, n: r.choice(["red", "blue"], n), "text"),
    "sparse": (lambda r, n: maps(r.integers(9, size=n)), lambda r, n: maps(r.integers(3, size=n)), None),
    "gaps": (
        lambda r, n: pa.array(r.random(n), mask=r.random(n) < 0.2),
        lambda r, n: pa.array(r.random(n), mask=r.random(n) < 0.6),
        None,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_feature(con, kind):
    usual, changed, option = KINDS[kind]
    options = {option: ["z"]} if option else {"missing": "null"}
    knnsql.fit(con, "m", draw(0, 300, z=lambda r, x, n: usual(r, n)), label="y", features=["d", "z"], **options)
    assert marked(con, draw(1, 300, z=lambda r, x, n: usual(r, n))) == []
    assert "z" in marked(con, draw(2, 300, z=lambda r, x, n: changed(r, n)))


def test_rows_that_are_equal_by_chance_share_their_prediction(con):
    def town(rng, x, size):
        return rng.choice(["A", "B", "C"], size)

    knnsql.fit(con, "m", draw(0, 300, town=town), label="y", features=["town"])
    assert marked(con, draw(1, 500, town=town)) == []


def test_copies_are_held_out_together(con):
    knnsql.fit(con, "m", draw(0, 150).take(np.arange(450) // 3), label="y")
    assert marked(con, draw(1, 300)) == []


@pytest.mark.parametrize("options", [{}, {"order_by": "day"}, {"before": "day"}, {"same": ["odd"]}])
def test_a_date_that_has_moved_on_is_no_drift(con, options):
    def dated(seed, first, last):
        days = np.linspace(first, last, 300).astype(np.int32)
        more = {"day": lambda *_: pa.array(days, pa.date32()), "y": lambda r, x, n: x["y"] + days / 30}
        return draw(seed, 300, odd=lambda r, x, n: r.integers(2, size=n), **more)

    knnsql.fit(con, "m", dated(0, 1000, 1300), label="y", features=["d", "day"], **options)
    assert marked(con, dated(1, 1500, 1530)) == []
    assert drift(con, dated(1, 1500, 1530))["day"]["unseen"] == 1
    assert marked(con, dated(1, 0, 30)) == ["day"]


def test_rows_with_no_eligible_example_are_far(con):
    def places(seed, north):
        return draw(seed, 200, lat=lambda r, x, n: north + x["a"] / 10, lon=lambda r, x, n: x["c"] / 10)

    knnsql.fit(con, "m", places(0, 50), label="y", features=["lat", "lon"], within=20)
    assert marked(con, places(1, 50)) == []
    assert marked(con, places(1, 55)) == ["lat", "(prediction)", "(rows)"]


def test_sources_that_are_empty_constant_or_lack_a_column(bank):
    found = bank.sql("FROM knn_drift('FROM applicants WHERE false', model := 'risk')").fetchall()
    assert found == [(name, None, None, None, False) for name in ("age", "income", "(prediction)", "(rows)")]
    constant = "knn_drift('SELECT 42 AS age, 34 AS income FROM range(200)')"
    assert bank.sql(f"SELECT drifted FROM {constant} WHERE feature = 'age'").fetchall() == [(True,)]
    refused(bank, "FROM knn_drift('SELECT 1 AS age')", "'income'")


def test_it_sees_the_examples_of_an_open_transaction(bank):
    bank.execute("BEGIN; UPDATE borrowers SET age = age + 100")
    assert bank.execute("SELECT unseen FROM knn_drift('applicants') WHERE feature = 'age'").fetchall() == [(1,)]


@pytest.mark.parametrize("cluster", [None, pytest.param("local", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("empty_folder")
def test_a_job_adds_up_its_files_and_names_what_drifted(con, cluster):
    knnsql.fit(con, "m", draw(0, 300), label="y")
    rows = draw(1, 300, f=lambda rng, x, n: x["f"] + 1)
    Path("in").mkdir()
    for start in (0, 100, 200):
        pq.write_table(rows.slice(start, 100), f"in/{start}.parquet")
    summary = knnsql.score(con, "in/", "out/", summary="run.json", cluster=cluster)
    assert summary["drift"] == list(drift(con, rows).values()) == json.loads(Path("run.json").read_text())["drift"]
    [warning] = summary["warnings"]
    assert "drifted from the examples of model 'm', in 'f'" in warning
    assert [row["psi"] for row in knnsql.score(con, "in/", "out/")["drift"]] == [None] * 8


def test_a_date_further_on_than_the_examples_span_is_drift(con, tmp_path):
    def dated(days):
        return draw(0, 300, day=lambda *_: pa.array(np.resize(np.array(days, np.int32), 300), pa.date32()))

    knnsql.fit(con, "m", dated(range(1000, 1300)), label="y", features=["d", "day"])
    assert not drift(con, dated([1299 + 299]))["day"]["drifted"]
    assert not drift(con, dated([1310] * 299 + [2_932_896]))["day"]["drifted"]
    assert drift(con, dated([1310] * 9 + [2_932_896]))["day"]["drifted"]
    far = drift(con, dated([1299 + 300]))["day"]
    assert (far["drifted"], far["unseen"], far["missing"]) == (True, 1, 0)
    assert far["psi"] == by_hand([30] * 10 + [0], [0] * 9 + [300, 0])
    [warning] = knnsql.score(con, "FROM new_rows", tmp_path / "out.parquet")["warnings"]
    assert "drifted" in warning and "'day'" in warning


@pytest.mark.parametrize("call", ["knn_drift(", "knn_evaluate(test := ", "knn_cross_predict(test := "])
def test_a_source_that_lacks_a_column_is_offered_only_its_own(con, call):
    knnsql.fit(con, "m", draw(0, 30), label="y", features=["a", "b"])
    refused(con, f"FROM {call}'SELECT 1 AS a, 2 AS y')", "Choose from 'a', 'y'.")
