"""Models from arrays, their scores, and the plain loop that those are checked against."""

import numpy as np
import pyarrow as pa
import reference

import knnsql


def store(con, name, x, y, **more):
    rows = pa.table({**{f"x{j}": x[:, j] for j in range(x.shape[1])}, "y": y, **more})
    con.from_arrow(rows).create(name)


def fit(con, x, y, groups=None, **options):
    store(con, "ex", x, y, **({} if groups is None else {"g": groups}))
    knnsql.fit(con, "m", "ex", label="y", features=[f"x{j}" for j in range(x.shape[1])], **options)


def evaluated(con, arguments=""):
    rows = con.execute(f"FROM knn_evaluate({arguments})").fetchall()
    return {metric if label is None else (metric, label): value for metric, label, value in rows}


def confused(con, arguments=""):
    return {(a, p): count for a, p, count in con.execute(f"FROM knn_confusion({arguments})").fetchall()}


def points(twins, n=48, seed=0):
    rng = np.random.default_rng(seed)
    if twins:
        return rng.integers(1, 5, (n, 2)).astype(float), rng
    return np.stack(np.divmod(rng.permutation(2 * n)[:n], 9), axis=1) + 1.0, rng  # ties, but no twins


def literal_loop(x, k, ties, weights, groups=None, **geometry):
    """Each row's voters once it, or its group, is removed. Scaling is that of the whole table."""
    groups = np.arange(len(x)) if groups is None else groups
    for row in range(len(x)):
        others = np.flatnonzero(groups != groups[row])
        far = reference.distances(x, x[row], **geometry)[others]
        yield [(others[i], distance, vote) for i, distance, vote in reference.voters(far, k, ties, weights)]
