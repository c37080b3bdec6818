"""Skewed ranges, their floor, and sets that reach classes with no vote."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist

import knnsql


def ranges(con, new, coverage=0.9):
    con.register("new_rows", new)
    return con.sql(f"FROM knn_predict('new_rows', coverage := {coverage})").to_arrow_table()


def test_a_skewed_label_misses_equally_above_and_below(con):
    rng = np.random.default_rng(0)
    x = rng.normal(size=12_000)
    table = pa.table({"x": x, "y": x + 3 * rng.exponential(size=len(x))})
    knnsql.fit(con, "m", table[:4000], label="y", k=30)
    found = ranges(con, table[4000:]).to_pandas()
    assert (found.y > found.prediction_high).mean() == pytest.approx(0.05, abs=0.012)
    assert (found.y < found.prediction_low).mean() == pytest.approx(0.05, abs=0.012)
    assert (found.prediction_high - found.prediction > 1.5 * (found.prediction - found.prediction_low)).all()


@pytest.mark.parametrize(("lowest", "has_floor"), [(0, True), (-0.01, False)])
def test_an_end_goes_below_zero_only_if_a_label_does(con, lowest, has_floor):
    rng = np.random.default_rng(0)
    x = rng.random(500)
    table = pa.table({"x": x, "y": np.r_[lowest, np.maximum(5 * x - 2 + rng.normal(size=500), 0)[1:]]})
    knnsql.fit(con, "m", table, label="y")
    low = min(ranges(con, table)["prediction_low"].to_pylist())
    assert low == 0 if has_floor else low < -0.1


def many_classes(rows, seed, decimals=12):
    rng = np.random.default_rng(seed)
    y = rng.integers(40, size=rows)
    x = np.random.default_rng(9).normal(size=(40, 3))[y] + rng.normal(size=(rows, 3)) / 3
    return x.round(decimals), y


@pytest.mark.parametrize(("decimals", "ties"), [(12, "share"), (0, "share"), (0, "first")])
def test_a_class_with_no_vote_is_ranked_by_its_nearest_example(con, decimals, ties):
    (x, y), (queries, truth) = many_classes(900, 0, decimals), many_classes(300, 1, decimals)
    coverage = 0.97
    knnsql.fit(con, "m", pa.table({"x": list(x), "y": y}), label="y", task="classify", k=2, ties=ties)

    def places(distances):
        """Of each class's nearest example."""
        order = np.argsort(np.argsort(distances, axis=1, kind="stable"), axis=1)
        nearer = order if ties == "first" else (distances[:, None, :] < distances[:, :, None]).sum(axis=2)
        return np.array([nearer[:, y == one].min(axis=1) for one in range(40)]).T + 1

    others = cdist(x, x, "sqeuclidean") + np.diag(np.full(900, np.inf))
    own = np.concatenate([places(part) for part in np.split(others, 30)])[np.arange(900), y]
    reach = np.sort(own)[int(np.ceil(901 * coverage)) - 1]
    expected = [np.flatnonzero(row <= reach).tolist() for row in places(cdist(queries, x, "sqeuclidean"))]

    found = ranges(con, pa.table({"x": list(queries)}), coverage)["plausible"].to_pylist()
    assert reach > 2
    assert found == expected
    assert np.mean([one in labels for one, labels in zip(truth, found, strict=True)]) > 0.94

    con.register("labelled", pa.table({"x": list(queries), "y": truth}))
    arguments = f"test := 'labelled', coverage := {coverage}"
    width = con.sql(f"SELECT value FROM knn_evaluate({arguments}) WHERE metric = 'width'").fetchall()[0][0]
    assert width == pytest.approx(np.mean([len(labels) for labels in expected]))
    assert con.sql(f"SELECT list(plausible) FROM knn_cross_predict({arguments})").fetchall()[0][0] == expected


@pytest.mark.slow
def test_a_large_job_gets_the_same_sets(con, monkeypatch):
    monkeypatch.setattr("knnsql.model.fused.COMPILED_AFTER", 0)
    (x, y), (queries, _) = many_classes(30_000, 0), many_classes(30_000, 1)
    knnsql.fit(con, "m", pa.table({"x": list(x), "y": y}), label="y", task="classify", k=3)
    new = pa.table({"x": list(queries)})
    found = ranges(con, new, 0.97)[-50:]
    assert found.equals(ranges(con, new[-50:], 0.97))
    assert 3 < max(map(len, found["plausible"].to_pylist())) < 40
