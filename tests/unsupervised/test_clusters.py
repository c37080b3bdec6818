"""knn_clusters against scikit-learn's DBSCAN for cores and noise, and a plain scan for borders and numbering."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.metrics.pairwise import haversine_distances
from small import refused

import knnsql
from knnsql.unsupervised import clusters


def expected(distances, within, min_rows):
    """Each row's cluster and its size. A distance is NaN where there is none."""
    distances = np.nan_to_num(distances, nan=1e9)
    np.fill_diagonal(distances, 0)
    peer = DBSCAN(within + 1e-12, min_samples=min_rows, metric="precomputed").fit(distances)
    cores, labels = peer.core_sample_indices_, peer.labels_.tolist()
    for row in set(np.flatnonzero(peer.labels_ >= 0)) - set(cores):
        labels[row] = labels[cores[distances[row, cores].round(10).argmin()]]
    order = [label for label in dict.fromkeys(labels) if label >= 0]
    return [(order.index(label) + 1, labels.count(label)) if label >= 0 else (None, None) for label in labels]


def found(con, x, arguments, **more):
    con.register("t", pa.table({"a": x[:, 0], "b": x[:, 1], **more}))
    return con.execute(f"SELECT cluster, cluster_size FROM knn_clusters('t', {arguments})").fetchall()


@pytest.mark.parametrize("seed", range(24))
def test_ties_duplicates_groups_and_gaps(con, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    # With few links, small inputs take many rounds.
    monkeypatch.setattr(clusters, "LINKS", int(rng.choice([1, 2, 8])))
    metric = ["euclidean", "manhattan", "chebyshev"][seed % 3]
    within, min_rows = int(rng.choice([0, 1, 2, 2, 3])), int(rng.choice([1, 2, 4, 7]))
    x = rng.integers(rng.choice([8, 16, 24]), size=(150, 2)).astype(float)
    x[rng.random(x.shape) < 0.03 * (seed % 2)] = np.nan
    group = rng.integers(1 + seed // 8, size=len(x))
    distances = cdist(x, x, metric.replace("manhattan", "cityblock"))
    has_gap = np.isnan(x).any(axis=1)
    distances[(group[:, None] != group) | has_gap[:, None] | has_gap] = np.nan
    arguments = f"{within}, {min_rows}, metric := '{metric}', scale := 'none', missing := 'null', same := ['g']"
    assert found(con, x, arguments, g=pa.array(group, mask=group == 1)) == expected(distances, within, min_rows)


@pytest.mark.parametrize("seed", range(12))
def test_leaders_lose_no_pair(con, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(clusters, "LINKS", 2)
    monkeypatch.setattr(clusters, "LARGE_GROUP", 0)
    monkeypatch.setattr(clusters, "LEADER_SPACING", 2 + seed % 3)
    x, group = rng.integers(120, size=(200, 2)) * [1, seed % 2 / 4], rng.integers(1 + seed // 6, size=200)
    distances = np.where(group[:, None] == group, cdist(x, x), np.nan)
    assert found(con, x, "4, scale := 'none', same := ['g']", g=group) == expected(distances, 4, 1)


@pytest.mark.parametrize("chosen", ["brute_force", pytest.param("tree", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("within", "min_rows"), [(0.5, 1), (1.5, 1), (1.5, 12), (0.08, 5)])
def test_dense_regions_that_only_just_reach_each_other(con, monkeypatch, chosen, within, min_rows):
    monkeypatch.setenv("KNNSQL_FILTER", chosen)
    rng = np.random.default_rng(0)
    centres = np.c_[np.cumsum(rng.uniform(1, 3.5, 6)), np.zeros(6)]
    x = centres[rng.choice(6, 900, p=[0.35, 0.3, 0.2, 0.1, 0.03, 0.02])] + rng.normal(0, 0.15, (900, 2))
    assert found(con, x, f"{within}, {min_rows}, scale := 'none'") == expected(cdist(x, x), within, min_rows)


@pytest.mark.parametrize("min_rows", [1, 5])
@pytest.mark.parametrize(("metric", "within"), [("cosine", 0.003), ("sqeuclidean", 0.08)])
def test_distances_without_the_triangle_inequality(con, metric, within, min_rows):
    knnsql.register_metric(con, "sqeuclidean", lambda a, b: cdist(a, b, "sqeuclidean"))
    x = np.random.default_rng(1).normal(size=(200, 2))
    x[[3, 9]] = 0  # under cosine, these have no distance
    arguments = f"{within}, {min_rows}, metric := '{metric}', scale := 'none'"
    assert found(con, x, arguments) == expected(cdist(x, x, metric), within, min_rows)


def test_a_border_joins_its_nearest_core_or_the_earlier_and_may_give_the_number(con):
    def of(*values):
        x = np.c_[values, np.zeros(len(values))]
        return [cluster for cluster, _ in found(con, x, "10, 4, scale := 'none'")]

    assert of(0, -15, -16, -17, 10, -10, 15, 16, 17, 99) == [1, 2, 2, 2, 1, 2, 1, 1, 1, None]
    assert of(0, -15, -16, -17, 10, -9, 15, 16, 17, 99) == [1, 1, 1, 1, 2, 1, 2, 2, 2, None]


@pytest.mark.parametrize(
    "columns", ["a AS lat, b AS lon", "ST_SetCRS(('POINT(' || b || ' ' || a || ')')::GEOMETRY, 'OGC:CRS84') AS place"]
)
def test_places_are_in_kilometres(con, columns):
    x = np.random.default_rng(2).uniform([59, 10], [60, 12], (80, 2))
    con.register("t", pa.table({"a": x[:, 0], "b": x[:, 1]}))
    con.execute(f"CREATE TABLE places AS SELECT {columns} FROM t")
    rows = con.execute("SELECT cluster, cluster_size FROM knn_clusters('places', within := 10, min_rows := 3)")
    assert rows.fetchall() == expected(6371 * haversine_distances(np.radians(x)), 10, 3)


def test_names_are_compared_by_spelling_and_blanks_are_no_duplicates(con):
    names = ["Acme Trading Ltd", "", "Borealis Foods", "ACME Trading Ltd.", None, "Acme Tradng Ltd", "", None]
    con.register("t", pa.table({"name": [*names, "Borealis Foods"]}))
    query = "SELECT list(cluster) FROM knn_clusters('t', within := 0.6, min_rows := {})"
    assert con.execute(query.format(1)).fetchone()[0] == [1, 2, 3, 1, 4, 1, 5, 6, 3]
    assert con.execute(query.format(2)).fetchone()[0] == [1, None, 2, 1, None, 1, None, None, 2]


@pytest.mark.parametrize("min_rows", [1, 18])
def test_sets_in_large_clusters(con, min_rows):
    rng = np.random.default_rng(3)
    baskets = [9 * kind + rng.choice(9, 5, replace=False) for kind in rng.integers(3, size=300)]
    con.register("t", pa.table({"tags": [[f"tag {item}" for item in basket] for basket in baskets]}))
    x = np.array([np.bincount(basket, minlength=27) for basket in baskets])
    rows = con.execute(f"SELECT cluster, cluster_size FROM knn_clusters('t', 0.5, {min_rows})").fetchall()
    assert rows == expected(np.sqrt(cdist(x, x, "cosine")), 0.5, min_rows)


def test_rows_keep_their_order_and_columns_over_many_batches(con):
    con.execute("CREATE TABLE t AS SELECT i AS id, i % 3 AS n, [i::VARCHAR] AS tags FROM range(30000) r(i)")
    rows = con.execute("FROM knn_clusters('t', within := 0, features := ['n'])").fetchall()
    assert rows == [(i, i % 3, [str(i)], i % 3 + 1, 10000) for i in range(30000)]


def test_no_rows_one_row_and_too_few(con):
    assert con.execute("FROM knn_clusters('SELECT 1 AS a WHERE false', 1)").fetchall() == []
    assert con.execute("FROM knn_clusters('SELECT 7 AS a', 1)").fetchall() == [(7, 1, 1)]
    assert con.execute("FROM knn_clusters('SELECT 7 AS a', 1, 1e12)").fetchall() == [(7, None, None)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'SELECT 1 AS a'", "within := 0.5"),
        ("'SELECT 1 AS a', -1", "0 or more"),
        ("'SELECT 1 AS a', 1, 0", "min_rows is 0"),
        ("'SELECT 1 AS a', 1, 2.5", "min_rows is 2.5"),
        ("'SELECT 1 AS a', 1, metric := 'learned'", "needs a label"),
        ("'SELECT 1 AS a', 1, features := ['b']", "'b'"),
        ("'SELECT 1 AS a, 2 AS cluster', 1", "already has a column 'cluster'"),
        ("'SELECT 1 AS lat, 2 AS lon, 3 AS size', 1", "Say which columns to compare"),
    ],
)
def test_refusals(con, arguments, message):
    refused(con, f"FROM knn_clusters({arguments})", message)
