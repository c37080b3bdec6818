"""metric := 'learned' through SQL."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from small import column, fitted, one, refused

import knnsql
from knnsql import api
from knnsql.evaluation import autotune

SIZE = 300


def mixed(size, seed=0):
    """The value follows a number with gaps, a category, a date and one element of a list."""
    rng = np.random.default_rng(seed)
    x, noise, day, pair = (
        rng.normal(size=size),
        rng.normal(size=size),
        rng.integers(999, size=size),
        rng.normal(size=(size, 2)),
    )
    town, is_gap = rng.choice(["a", "b", "c"], size), rng.random(size) < 0.1
    value = np.where(is_gap, 5, 2 * x) + 2 * (town == "b") + day / 300 + pair[:, 1] + rng.normal(size=size) / 4
    columns = {"x": pa.array(x, mask=is_gap), "noise": noise, "town": town, "day": np.datetime64("2020-01-01") + day}
    return pa.table({"id": np.arange(size) + size * seed, **columns, "pair": pair.tolist(), "y": value})


def store(con, name, table):
    con.from_arrow(table).query("made", f"CREATE OR REPLACE TABLE {name} AS FROM made")


def scores(con, arguments=""):
    return dict(con.execute(f"SELECT metric, value FROM knn_evaluate({arguments}) WHERE label IS NULL").fetchall())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("learned") / "learned.duckdb"
    with knnsql.connect(path) as con:
        store(con, "ex", mixed(SIZE))
        store(con, "qs", mixed(60, 1))
        con.execute("CALL knn_fit('m', 'ex', label := 'y', metric := 'learned')")
    return path


@pytest.fixture
def learned(path):
    with knnsql.connect(path) as con:
        con.execute("BEGIN")
        yield con


def test_gaps_categories_dates_and_lists_are_learned_from(learned):
    assert scores(learned, "test := 'qs'")["r2"] > 0.85


@pytest.mark.slow
def test_a_new_process_gives_the_same_answers(path):
    sql = "SELECT prediction, spread, nearest_distance FROM knn_predict('qs')"
    script = f"import json, knnsql; print(json.dumps(knnsql.connect({str(path)!r}).execute({sql!r}).fetchall()))"
    there = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    with knnsql.connect() as con:
        store(con, "qs", mixed(60, 1))
        knnsql.fit(con, "m", mixed(SIZE), label="y", metric="learned")
        np.testing.assert_allclose(con.execute(sql).fetchall(), there, rtol=1e-12)


def test_neighbours_equal_a_plain_scan_in_the_learned_coordinates(learned):
    model = api.snapshot(learned)
    examples, queries = (model.metric.points(model.matrix(table)) for table in (mixed(SIZE), mixed(60, 1)))
    far = np.linalg.norm(queries[:, None] - examples, axis=2)
    found = learned.sql("FROM knn_neighbors('qs', 7)").fetchnumpy()
    np.testing.assert_array_equal(found["neighbor_id"], np.argsort(far, kind="stable")[:, :7].ravel())
    np.testing.assert_allclose(found["distance"], np.sort(far)[:, :7].ravel())


@pytest.mark.slow
def test_row_order_changes_neither_the_model_nor_its_ranges(learned, con):
    store(con, "qs", mixed(60, 1))
    knnsql.fit(con, "m", mixed(SIZE).take(np.random.default_rng(0).permutation(SIZE)), label="y", metric="learned")
    sql = "SELECT prediction, prediction_low FROM knn_predict('qs', coverage := 0.9)"
    np.testing.assert_allclose(con.execute(sql).fetchall(), learned.execute(sql).fetchall(), rtol=1e-9)


def test_an_explanation_is_a_vote_of_real_rows(learned):
    rows = mixed(SIZE).to_pylist()
    for found, prediction in learned.execute("SELECT knn_explain(qs), knn_regress(qs) FROM qs LIMIT 10").fetchall():
        voters = found["voters"]
        assert prediction == pytest.approx(
            np.average([v["label"] for v in voters], weights=[v["vote"] for v in voters])
        )
        for voter in voters:
            assert {"id": voter["id"], **voter["features"], "y": voter["label"]} == rows[voter["id"]]
            assert sum(voter["parts"].values()) == pytest.approx(1)
            assert min(voter["parts"].values()) >= 0


def test_new_rows_vote_at_once_and_a_fit_is_advised_when_they_double_or_halve(learned, caplog):
    nearest = "prediction FROM knn_predict('FROM qs LIMIT 1', 1)"
    learned.execute("INSERT INTO ex SELECT * REPLACE (1234 AS y) FROM qs LIMIT 1")
    assert one(learned, nearest) == 1234
    assert "again" not in caplog.text
    for change in ("INSERT INTO ex FROM ex", f"DELETE FROM ex WHERE id >= {SIZE // 5}"):
        caplog.clear()
        learned.execute(change)
        one(learned, nearest)
        assert f"{SIZE}" in caplog.text


def test_an_unseen_category_or_a_huge_number_gets_an_answer_among_the_labels(learned):
    source = "SELECT * REPLACE (''new'' AS town, sign(x) * 1e90 AS x) FROM qs WHERE x NOT NULL"
    low, high = one(
        learned, f"avg(prediction) FILTER (x < 0), avg(prediction) FILTER (x > 0) FROM knn_predict('{source}')"
    )
    assert one(learned, "min(y) FROM ex") <= low < high - 3 <= one(learned, "max(y) FROM ex")


@pytest.mark.slow
def test_folds_learn_again_and_leave_one_out_warns(learned, monkeypatch, caplog):
    sizes, learn = [], autotune.learn
    monkeypatch.setattr(autotune, "learn", lambda rows, *rest: sizes.append(len(rows)) or learn(rows, *rest))
    importance = learned.execute("SELECT feature, importance, standard_error FROM knn_importance()").fetchall()
    assert sizes == [SIZE * 4 // 5] * 5
    assert [importance[0][0], importance[-1][0]] == ["x", "noise"]
    assert all(rise > 2 * error > 0 for _, rise, error in importance[:-1])
    assert "flatters" not in caplog.text
    scores(learned, "'loo'")
    assert "flatters" in caplog.text


def test_conditions_hold_under_a_learned_distance(con):
    store(con, "ex", mixed(120))
    knnsql.fit(con, "m", "ex", label="y", metric="learned", same=["town"], before="day", k=4)
    eligible = "SELECT least(4, count(*)) FROM ex e WHERE e.town = q.town AND e.day < q.day"
    assert one(con, f"bool_and(coalesce(voter_count, 0) = ({eligible})) FROM knn_predict('ex') q")
    assert scores(con, "folds := 2")["unscored"] >= 59


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"metric": "learned"}, {"k": "auto", "significance": "auto"}])
def test_labels_that_are_noise_show_no_skill(con, options):
    rng = np.random.default_rng(0)
    noise = {f"x{j}": rng.normal(size=200) for j in range(6)} | {
        "code": [f"c{code}" for code in rng.integers(60, size=200)]
    }
    knnsql.fit(con, "m", pa.table(noise | {"y": np.arange(200) % 2}), label="y", **options)
    found = scores(con)
    assert found["auc"] < 0.58
    assert found["brier"] > 0.24


@pytest.mark.parametrize(
    "rows",
    [
        "(1, 5, 'a')",
        "(1, 5, 'a'), (2, 5, 'b')",
        "(1, 5, 'a'), (2, 5, 'a'), (3, 5, 'a'), (4, 5, 'a'), (5, 5, 'a')",
        "(1, 5, 'a'), (2, 5, 'a'), (3, 5, 'b'), (4, 5, 'b'), (NULL, 5, 'b'), (9, 5, 'c')",
        "(1, 5, 1.5), (1, 5, 1.5), (1, 5, 2.5), (1, 5, 0.5), (1, 5, 1.5)",
    ],
)
def test_a_handful_of_rows_gives_a_sound_model(con, rows):
    fitted(con, "x, constant, y", rows, "metric := 'learned'", k="NULL")
    assert None not in column(con, "prediction FROM knn_predict('ex', coverage := 0.5)")
    assert one(con, "knn_explain(ex) FROM ex LIMIT 1")["voters"]
    if one(con, "count(*) FROM ex") >= 5:
        assert scores(con)["unscored"] == 0
    else:
        refused(con, "FROM knn_evaluate()", "add examples")


def test_a_new_class_votes_at_once(con):
    fitted(con, "x, y", ", ".join(f"({x}, '{'ab'[x > 20]}')" for x in range(40)), "metric := 'learned'")
    con.execute("INSERT INTO ex SELECT 30, 'new' FROM range(50)")
    assert one(con, "knn_classify(30, 1)") == "new"
