"""Ten times the rows cost at most fifteen times the work, and the ways that ensure it give the answers of a scan."""

import numpy as np
import pyarrow as pa
import pytest
import reference
from small import fitted, one

import knnsql
from knnsql.neighbors.entries import Entries
from knnsql.parallel import Workers
from knnsql.search import index
from knnsql.search.index import Index
from knnsql.search.split import Split


@pytest.fixture
def work(monkeypatch):
    """The candidates that filters propose, and the entries that are listed."""
    counts, record, listing = [], Index.record, Entries._listing

    def recorded(self, timed, seconds, queries, proposed, kept):
        counts.append(proposed)
        record(self, timed, seconds, queries, proposed, kept)

    def listed(self, offsets, entry, distance):
        counts.append(len(entry))
        return listing(self, offsets, entry, distance)

    monkeypatch.setattr(Index, "record", recorded)
    monkeypatch.setattr(Entries, "_listing", listed)
    return counts


def shops(rows, seed=0):
    rng = np.random.default_rng(seed)
    brand, x = np.arange(rows) % 8, rng.normal(size=rows)
    columns = {"brand": brand, "x": x, "region": x + 100 * brand, "floor": rng.integers(5, size=rows)}
    return pa.table(columns | {"y": rng.normal(size=rows), "street": [f"street {row // 4}" for row in range(rows)]})


SELF_JOIN = "knn_join('t', 't', features := ['{}'], id := 'brand', exclude_self := true)"
CASES = {
    "other brands": (None, SELF_JOIN.format("x")),
    "other brands, all far away": (None, SELF_JOIN.format("region")),
    "other brands among duplicates": (None, SELF_JOIN.format("floor")),
    "pools without a brand": ({"features": ["floor"], "id": "brand"}, "knn_predict('t', exclude_self := true)"),
    "first of duplicates": ({"features": ["floor"], "ties": "first"}, "knn_cross_predict()"),
    "first of another brand": (
        {"features": ["floor"], "ties": "first", "id": "brand"},
        "knn_predict('t', exclude_self := true)",
    ),
    "median of duplicates": ({"features": ["floor"], "average": "median"}, "knn_cross_predict()"),
    "first of the farthest": ({"features": ["street"], "ties": "first"}, "knn_cross_predict()"),
    "median of the farthest": ({"features": ["street"], "average": "median"}, "knn_cross_predict()"),
    "median near duplicates": ({"features": ["floor"], "average": "median"}, "knn_predict('SELECT x AS floor FROM t')"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_work_grows_with_the_rows(con, work, monkeypatch, case):
    monkeypatch.setenv("KNNSQL_FILTER", "brute_force")
    (options, call), totals = CASES[case], []
    for rows in (600, 6000):
        con.register("shops", shops(rows))
        con.execute("CREATE OR REPLACE TABLE t AS FROM shops")
        if options:
            knnsql.fit(con, "m", "t", label="y", replace=True, **options)
        work.clear()
        assert len(con.sql(f"FROM {call}").to_arrow_table()) == rows
        totals.append(sum(work))
    assert 0 < totals[1] < 15 * totals[0]


@pytest.mark.slow
def test_a_category_of_many_values_is_searched_apart(con, work, monkeypatch):
    monkeypatch.setenv("KNNSQL_FILTER", "split")
    totals = []
    for rows in (3000, 30_000):
        table = shops(rows)
        knnsql.fit(con, "m", table, label="y", features=["x", "street"], replace=True)
        con.register("t", table)
        work.clear()
        found = con.execute("SELECT prediction FROM knn_predict('t', k := 6)").fetchnumpy()["prediction"]
        totals.append(sum(work))
        x = np.column_stack([table["x"], np.arange(rows) // 4])
        for row in range(0, rows, rows // 10):
            voters = reference.voters(reference.distances(x, x[row], scale="zscore", categories=[1]), 6)
            assert found[row] == pytest.approx(reference.regress(voters, table["y"].to_numpy())[0])
    assert 0 < totals[1] < 15 * totals[0]


@pytest.mark.slow
def test_a_category_of_many_values_is_searched_apart_unasked(con, monkeypatch):
    next_filters, first_filter = [], Index._first_filter

    def noted(self, *arguments):
        chosen = first_filter(self, *arguments)
        next_filters.extend(challenger.build for challenger in self.challengers[:1])
        return chosen

    monkeypatch.delenv("KNNSQL_FILTER", raising=False)
    monkeypatch.setattr(index, "loading_seconds", lambda: 0)
    monkeypatch.setattr(Index, "_repays", lambda *_: True)
    monkeypatch.setattr(Index, "_first_filter", noted)
    knnsql.fit(con, "m", shops(3000), label="y", features=["x", "street"])
    one(con, "knn_regress(0, 'street 0', 5)")
    assert isinstance(next_filters[0](Workers()), Split)


@pytest.mark.parametrize("ties", ["share", "first"])
@pytest.mark.parametrize("average", ["mean", "median"])
@pytest.mark.parametrize(("weights", "places"), [("uniform", 3), ("triangular", 4), ("distance", 10**6)])
def test_large_groups_and_pools_are_left_out_as_in_a_scan(con, ties, average, weights, places):
    rng = np.random.default_rng(places)
    x, y, town = rng.integers(places, size=(400, 1)), rng.integers(50, size=400) / 2, rng.integers(2, size=400)
    brand, w = np.minimum(rng.integers(5, size=400), 3) * 1000, 10.0 ** rng.integers(-30, 1, size=400)
    brand[:40], w = np.arange(40), np.ones(400) if weights == "uniform" else w
    table = pa.table({"x": x[:, 0], "y": y, "brand": brand, "town": town, "w": w})
    options = {"ties": ties, "average": average, "weights": weights, "row_weights": "w", "same": ["town"]}
    knnsql.fit(con, "m", table, label="y", features=["x"], id="brand", scale="none", task="regress", **options)
    con.register("q", table[:80])
    found = con.execute("SELECT prediction, spread FROM knn_predict('q', k := 4, exclude_self := true)").fetchall()
    for row in range(80):
        far = np.where((brand == brand[row]) | (town != town[row]), np.inf, reference.distances(x, x[row]))
        assert found[row] == pytest.approx(reference.regress(reference.voters(far, 4, ties, weights, w), y, average))


@pytest.mark.parametrize(("ties", "average"), [("first", "mean"), ("share", "median")])
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("weights", ["uniform", "gaussian"])
def test_examples_that_share_no_category_vote_as_in_a_scan(con, ties, average, width, weights):
    rng = np.random.default_rng(width)
    x, y, brand = rng.integers(30 * width**2, size=(60, width)), rng.normal(size=60), rng.integers(25, size=60)
    names = ["a", "b"][:width]
    con.register("q", table := pa.table(dict(zip(names, x.T, strict=True)) | {"y": y, "brand": brand}))
    options = {"ties": ties, "average": average, "weights": weights}
    knnsql.fit(con, "m", table, label="y", features=names, categorical=names, id="brand", **options)
    for excludes in (False, True):
        found = con.execute(f"SELECT prediction FROM knn_predict('q', k := 4, exclude_self := {excludes})").fetchall()
        for row in range(60):
            far = np.where((brand == brand[row]) & excludes, np.inf, reference.distances(x, x[row], "hamming") ** 0.5)
            assert found[row][0] == pytest.approx(
                reference.regress(reference.voters(far, 4, ties, weights), y, average)[0]
            )


@pytest.mark.parametrize("x", ["(0, {}), (0, {}), (0, {}), (5, {})", "('a', {}), ('b', {}), ('c', {})"])
@pytest.mark.parametrize(("label", "weight"), [(10, 1e-20), (1e20, 1)])
def test_a_row_that_is_left_out_leaves_no_trace(con, x, label, weight):
    rows = x.format(f"{label}::DOUBLE, 1::DOUBLE", *(f"{y}, {weight}" for y in (20, 30, 99)))
    weighted = ", row_weights := 'w'" if weight != 1 else ""
    fitted(con, "x, y, w", rows, f"features := ['x'], task := 'regress'{weighted}", k=2)
    assert one(con, "prediction, spread FROM knn_cross_predict(method := 'loo') LIMIT 1") == pytest.approx((25, 5))
