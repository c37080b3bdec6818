"""After rows are appended, a model keeps its index, and still answers as a plain scan of the whole table does."""

import numpy as np
import pyarrow as pa
import pytest
import reference
from pytest import approx
from small import column, one

import knnsql
from knnsql import api
from knnsql.model import appended


@pytest.fixture(autouse=True)
def small_tables_keep_their_index(monkeypatch):
    for name, value in [("FEWEST_ROWS", 50), ("MOST_GROWTH", 1), ("SETUP_ROWS", -(10**6))]:
        monkeypatch.setattr(appended, name, value)


def kept(con):
    (version,) = api.session_of(con).database.models.values()
    return version


def rows(rng, count, levels, classes, spread=1.0):
    x = rng.normal(size=(count, 3)) * [1, 5, spread]
    x = np.round(x * levels) / levels if levels else x
    x[:, 1] = rng.integers(classes, size=count)
    return x, rng.integers(classes, size=count)


def insert(con, x, y):
    con.from_arrow(pa.table([*x.T, y], ["a", "c", "b", "y"])).insert_into("ex")


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("levels", [0, 2])
@pytest.mark.parametrize(
    ("scale", "metric", "ties", "weights"),
    [
        ("zscore", "euclidean", "share", "distance"),
        ("minmax", "manhattan", "first", "uniform"),
        ("none", "chebyshev", "all", "inverse_square"),
    ],
)
def test_each_answer_is_that_of_a_scan(con, scale, metric, ties, weights, levels, in_transaction):
    rng = np.random.default_rng(levels)
    x, y = rows(rng, 300, levels, 3)
    con.execute("CREATE TABLE ex (a DOUBLE, c INT, b DOUBLE, y INT)")
    insert(con, x, y)
    options = {"scale": scale, "metric": metric, "ties": ties, "weights": weights, "class_weights": "balanced"}
    knnsql.fit(con, "m", "ex", label="y", categorical=["c"], **options)
    if in_transaction:
        con.execute("BEGIN")
    kept_index = 0
    for _ in range(8):
        more = rows(rng, rng.integers(1, 6), levels, 4, spread=1.5)  # with a new class and a new category
        insert(con, *more)
        x, y = np.vstack([x, more[0]]), np.append(y, more[1])
        query, k = [more[0][0], rows(rng, 1, levels, 4)[0][0]][rng.integers(2)], int(rng.integers(1, 8))
        far = reference.distances(x, query, metric, scale=scale, categories=[1])
        voters, sizes = reference.voters(far, k, ties, weights), np.bincount(y)
        label, shares = reference.classify(voters, y, ties, {c: 1 / size for c, size in enumerate(sizes) if size})
        call = f"{float(query[0])}::DOUBLE, {int(query[1])}, {float(query[2])}::DOUBLE, {k}"
        got = one(con, f"knn_classify({call}), knn_proba({call}), knn_regress({call}), knn_explain({call})")
        assert got[:3] == (
            label,
            approx({c: shares.get(c, 0) for c in set(y)}),
            approx(reference.regress(voters, y)[0]),
        )
        assert [(one["id"], one["distance"]) for one in got[3]["voters"]] == [
            (r + 1, approx(d)) for r, d, _ in voters[:100]
        ]
        kept_index += isinstance(kept(con), appended.Appended) and not kept(con).built
    assert kept_index >= 5


@pytest.mark.parametrize("change", ["UPDATE ex SET y = 'changed' WHERE x = 7", "DELETE FROM ex WHERE x = 7"])
def test_a_change_beside_new_rows_is_noticed(con, change):
    con.execute("CREATE TABLE ex AS SELECT range::DOUBLE AS x, 'c' || range % 10 AS y FROM range(100)")
    knnsql.fit(con, "m", "ex", label="y")
    con.execute(f"INSERT INTO ex VALUES (50.5, 'new'), (60.5, 'new'); {change}")
    assert one(con, "knn_classify(7.1, 1), knn_classify(50.6, 1)") == ("changed" if "UPD" in change else "c8", "new")


def test_a_function_that_needs_every_row_gets_them(con):
    con.execute("CREATE TABLE ex AS SELECT range::DOUBLE AS x, range % 2 AS y FROM range(100)")
    knnsql.fit(con, "m", "ex", label="y")
    con.execute("INSERT INTO ex VALUES (50.5, 1); CREATE TABLE q AS SELECT 50.6 AS x")
    assert one(con, "knn_classify(50.6, 1)") == 1 and isinstance(kept(con), appended.Appended)
    assert one(con, "neighbor_id FROM knn_neighbors('q', k := 1)") == 101
    assert one(con, "value FROM knn_evaluate() WHERE metric = 'rows'") == 101


@pytest.mark.parametrize("options", [{"metric": "haversine"}, {"metric": "learned"}, {"same": ["g"], "within": 0.5}])
def test_other_models_answer_as_they_do_when_read_anew(con, options):
    con.execute("""SELECT setseed(0.1);
        CREATE MACRO made(n) AS TABLE SELECT random() * 9 AS lat, random() * 9 AS lon, range % 3 AS g,
            random() AS y FROM range(n);
        CREATE TABLE ex AS FROM made(200); CREATE TABLE q AS FROM made(5)""")
    knnsql.fit(con, "m", "ex", label="y", features=["lat", "lon"], **options)
    con.execute("INSERT INTO ex SELECT lat + 0.01, lon, g, 20 FROM q")
    got = column(con, "knn_regress(q) FROM q")
    assert isinstance(kept(con), appended.Appended) and not kept(con).built
    api.session_of(con).database.models.clear()
    assert got == approx(column(con, "knn_regress(q) FROM q"))
