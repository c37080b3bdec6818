"""`same`, `before`, `within` and `exclude_self` on every search path, against a plain SQL join and window."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

import knnsql
from knnsql.search.index import FILTERS

DLAT, DLON = "abs(q.lat - e.lat)", "abs(q.lon - e.lon)"
# Each metric in SQL, and a radius. On a grid, many pairs lie exactly on most of these.
METRICS = {
    "euclidean": (f"sqrt({DLAT} ** 2 + {DLON} ** 2)", 2),
    "manhattan": (f"{DLAT} + {DLON}", 3),
    "chebyshev": (f"greatest({DLAT}, {DLON})", 1),
    "minkowski": (f"cbrt({DLAT} ** 3 + {DLON} ** 3)", 2),
    "hamming": ("(q.lat != e.lat)::INT + (q.lon != e.lon)::INT", 1),
    "cosine": ("list_cosine_distance([q.lat, q.lon], [e.lat, e.lon])", 0.013),
    "haversine": (
        f"2 * 6371 * asin(sqrt(sin(radians({DLAT} / 2)) ** 2"
        f" + cos(radians(q.lat)) * cos(radians(e.lat)) * sin(radians({DLON} / 2)) ** 2))",
        250,
    ),
    "mahalanobis": (
        f"sqrt((yy * {DLAT} ** 2 - 2 * xy * (q.lat - e.lat) * (q.lon - e.lon) + xx * {DLON} ** 2)"
        " / (xx * yy - xy * xy))",
        0.7,
    ),
}

PLAIN = """
CREATE OR REPLACE TABLE plain AS
WITH measured AS (
    SELECT q.n, e.n AS other, e.y, round(({distance})::DOUBLE, 11) AS distance
    FROM {source} q, ex e, (SELECT var_pop(lat) xx, var_pop(lon) yy, covar_pop(lat, lon) xy FROM ex)
    WHERE {eligible}
)
SELECT *, rank() OVER near AS rank, row_number() OVER (PARTITION BY n ORDER BY distance::FLOAT, other) AS place,
    count(*) OVER (PARTITION BY n, distance::FLOAT) AS tied
FROM measured WHERE distance <= {within}
WINDOW near AS (PARTITION BY n ORDER BY distance::FLOAT)
"""
PLAIN_VOTE = """
WITH voters AS (SELECT *, least(1, ($k - rank + 1) / tied) AS vote FROM plain WHERE rank <= $k)
SELECT n, sum(vote * y) / sum(vote), min(distance), count(vote) FROM (SELECT n FROM {source}) LEFT JOIN voters USING (n)
GROUP BY n ORDER BY n
"""


def rows(rng, size, on_grid):
    """On the grid there are ties and duplicates. Ids repeat, and every condition has NULLs."""
    place = rng.integers(1, rng.choice([4, 12]), (2, size)) * 1.0 if on_grid else rng.uniform(1, 12, (2, size))

    def with_nulls(values):
        return pa.array(values, mask=rng.random(size) < 0.06)

    return pa.table(
        {
            "n": np.arange(size),
            "id": with_nulls(rng.integers(size // rng.choice([1, 15]) + 1, size=size)),
            "lat": place[0],
            "lon": place[1],
            "town": with_nulls(rng.choice(["a", "b", "c", f"only {size}"], size, p=[0.7, 0.2, 0.07, 0.03])),
            "kind": rng.integers(2, size=size),
            "day": with_nulls(np.datetime64("2020-01-01") + rng.integers(rng.choice([4, 300]), size=size)),
            "y": rng.normal(size=size),
        }
    )


def matrix(con, sql, **parameters):
    return np.array(con.execute(sql, parameters).fetchall(), float)


@pytest.fixture(scope="module")
def shared():
    with knnsql.connect() as con:
        yield con


MIXES = list(itertools.product([False, True], [False, True], ["any", "within", "all"], [False, True]))


@pytest.mark.parametrize("path", FILTERS)
@pytest.mark.parametrize(("same", "before", "reach", "exclude_self"), MIXES)
@pytest.mark.slow
def test_every_mix_equals_a_join_and_a_window(shared, monkeypatch, path, same, before, reach, exclude_self):
    con, case = shared, MIXES.index((same, before, reach, exclude_self)) * len(FILTERS) + FILTERS.index(path)
    rng = np.random.default_rng(case)
    monkeypatch.setenv("KNNSQL_FILTER", path)
    metric, on_grid, with_ties = list(METRICS)[case % len(METRICS)], rng.random() < 0.7, bool(rng.integers(2))
    metric = "euclidean" if path == "tiles" and metric in ("manhattan", "chebyshev", "minkowski") else metric
    size = int(rng.choice([25, 200, 1200]))
    source = "ex" if size < 1000 and rng.integers(2) else "qs"
    for name, table in [("ex", rows(rng, size, on_grid)), ("qs", rows(rng, 40, on_grid))]:
        con.from_arrow(table).query("made", f"CREATE OR REPLACE TABLE {name} AS FROM made")
    distance, radius = METRICS[metric]
    k = 10**6 if reach == "all" else int(rng.choice([1, 3, 17]))
    columns = [["town"], ["town", "kind"]][rng.integers(2)] * same
    by_id = source == "qs" or rng.integers(2)
    if not by_id:
        con.execute("ALTER TABLE ex DROP id")

    eligible = ["true", *(f"q.{name} IS NOT DISTINCT FROM e.{name}" for name in columns), *["e.day < q.day"] * before]
    eligible += ["(q.id = e.id) IS NOT true" if by_id else "q.n != e.n"] * exclude_self
    within = 1e9 if reach == "any" else radius
    con.execute(PLAIN.format(distance=distance, source=source, eligible=" AND ".join(eligible), within=within))
    listed = matrix(
        con,
        f"SELECT n, {'rank' if with_ties else 'place'}, distance, y FROM (SELECT n FROM {source}) "
        f"LEFT JOIN (FROM plain WHERE {'rank' if with_ties else 'place'} <= {k}) USING (n) ORDER BY n, place",
    )

    options = {"features": ["lat", "lon"], "metric": metric, "k": "all" if reach == "all" else k}
    options |= {"scale": "none"} if metric not in ("haversine", "mahalanobis") else {}
    options |= {"p": 3} if metric == "minkowski" else {}
    options |= {"same": columns} if same else {}
    options |= {"before": "day"} if before else {}
    options |= {"within": radius} if reach != "any" else {}
    options |= {"id": "id"} if by_id else {}
    written = ", ".join(f"{name} := {value!r}" for name, value in options.items())
    call = f"exclude_self := {exclude_self}, with_ties := {with_ties}"
    if by_id or exclude_self:
        joined = matrix(con, f"SELECT n, rank, distance, neighbor_y FROM knn_join('{source}', 'ex', {written}, {call})")
        np.testing.assert_allclose(joined, listed, atol=1e-7)

    knnsql.fit(con, "m", "ex", label="y", replace=True, **options)
    found = matrix(con, f"SELECT n, rank, distance, neighbor_label FROM knn_neighbors('{source}', {call})")
    np.testing.assert_allclose(found, listed, atol=1e-7)

    wanted = "n, prediction, nearest_distance" + ", voter_count" * (same or before or reach != "any")
    voted = matrix(con, f"SELECT {wanted} FROM knn_predict('{source}', exclude_self := {exclude_self})")
    expected = matrix(con, PLAIN_VOTE.format(source=source), k=k)
    np.testing.assert_allclose(voted, expected[:, : voted.shape[1]], atol=1e-7)
