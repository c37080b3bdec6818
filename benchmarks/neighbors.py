"""Joins, conditions, outliers and imputation through SQL, beside the usual tool for each, with the build included."""

import argparse
import logging
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from speed import machine
from timing import timed

import knnsql


class Race(NamedTuple):
    """A runner returns seconds and a result. `agree` is given both results, and says how they compare."""

    job: str
    ours: Callable
    peer_name: str
    peer: Callable
    agree: Callable = lambda ours, theirs: ""


def table(x, **more):
    return pa.table({f"x{j}": x[:, j] for j in range(x.shape[1])} | more)


def through_sql(*statements, **tables):
    """A runner on a new database with these tables, and so with no index. It fetches the last statement's rows."""

    def run():
        with knnsql.connect() as con:
            for name, rows in tables.items():
                con.from_arrow(rows).create(name)

            def work():
                for statement in statements[:-1]:
                    con.execute(statement).fetchall()
                return con.sql(statements[-1]).to_arrow_table()

            return timed(work)

    return run


def same_values(ours, theirs):
    """In sorted order, for the two may list their rows differently."""
    ours, theirs = (np.ravel(r[0].drop_null() if isinstance(r, pa.Table) else r) for r in (ours, theirs))
    np.testing.assert_allclose(np.sort(ours), np.sort(theirs), rtol=1e-6, atol=1e-9)
    return "same"


def self_join(rows, options):
    return through_sql(f"SELECT distance FROM knn_join('t', 't', k := 5, scale := 'none', {options})", t=rows)


def unequal_groups(rng, rows, count):
    """Each group has a row, and the sizes fall off as 1 / rank."""
    shares = 1 / np.arange(1, count + 1)
    return rng.permutation(np.r_[np.arange(count), rng.choice(count, rows - count, p=shares / shares.sum())])


def haversine(rng, size):
    from sklearn.neighbors import BallTree

    x, q = (np.c_[np.arcsin(rng.uniform(-1, 1, n)), rng.uniform(-np.pi, np.pi, n)] for n in (size(10**5), size(10**6)))
    places, points = (pa.table(list(np.degrees(rows).T), ["lat", "lon"]) for rows in (x, q))
    return Race(
        f"{len(q):,} points to the nearest 3 of {len(x):,}, haversine",
        through_sql("SELECT distance FROM knn_join('points', 'places', k := 3)", points=points, places=places),
        "scikit-learn's BallTree",
        lambda: timed(lambda: BallTree(x, metric="haversine").query(q, 3)[0] * 6371),
        same_values,
    )


def groups(rng, size):
    from pykdtree.kdtree import KDTree

    x = rng.random((size(10**6), 2))
    group = unequal_groups(rng, len(x), count := min(500, len(x) // 10))

    def tree_for_each():
        parts = np.split(x[np.argsort(group, kind="stable")], np.cumsum(np.bincount(group))[:-1])
        return np.concatenate([KDTree(part).query(part, min(5, len(part)))[0].ravel() for part in parts])

    return Race(
        f"a self-join of {len(x):,} × 2 in {count} unequal groups, k = 5",
        self_join(table(x, g=group), "same := ['g']"),
        "a pykdtree for each group",
        lambda: timed(tree_for_each),
        same_values,
    )


def same_and_before(rng, size):
    n = size(50_000)
    rows = table(rng.random((n, 4)), g=rng.integers(10, size=n), day=rng.integers(3650, size=n))
    distance = f"sqrt({' + '.join(f'(a.x{j} - b.x{j}) * (a.x{j} - b.x{j})' for j in range(4))})"
    by_hand = (
        f"SELECT unnest(min_by({distance}, {distance}, 5)) FROM t a JOIN t b ON a.g = b.g AND b.day < a.day "
        "GROUP BY a.rowid"
    )
    return Race(
        f"{n:,} × 4 with `same` (10 groups) and `before`, k = 5",
        self_join(rows, "same := ['g'], before := 'day'"),
        "DuckDB's join with `min_by`",
        through_sql(by_hand, t=rows),
        same_values,
    )


def before(rng, size):
    n = size(10**6)
    rows = table(rng.random((n, 4)), day=rng.integers(3650, size=n))
    job = f"{n:,} × 4 with `before`, k = 5"
    return Race(job, self_join(rows, "before := 'day'"), "knnsql without it", self_join(rows, "exclude := ['day']"))


def radius(rng, size):
    from scipy.spatial import cKDTree

    x = rng.random((size(10**6), 3))
    within = float(20 / len(x) / (4 / 3 * np.pi)) ** (1 / 3)
    query = f"SELECT distance FROM knn_join('t', 't', k := 'all', within := {within!r}::DOUBLE, scale := 'none')"
    return Race(
        f"all within a radius, {len(x):,} × 3, about 20 each",
        through_sql(query, t=table(x)),
        "SciPy's `query_ball_point`",
        lambda: timed(lambda: cKDTree(x).query_ball_point(x, within, workers=-1)),
        lambda ours, theirs: same_values([len(ours)], [sum(map(len, theirs))]) + " count",
    )


def outliers(rng, size):
    from sklearn.neighbors import LocalOutlierFactor

    x = rng.normal(size=(size(300_000), 4))
    fit = "CALL knn_fit('m', 't', features := ['x0', 'x1', 'x2', 'x3'], scale := 'none')"
    return Race(
        f"LOF of {len(x):,} × 4, k = 20",
        through_sql(fit, "SELECT lof FROM knn_outliers()", t=table(x)),
        "scikit-learn",
        lambda: timed(lambda: -LocalOutlierFactor(20, n_jobs=-1).fit(x).negative_outlier_factor_),
        same_values,
    )


def impute(rng, size):
    from sklearn.impute import KNNImputer

    n = size(25_000)
    true = (rng.normal(size=(n, 3)) @ rng.normal(size=(3, 8)) + 0.5 * rng.normal(size=(n, 8))) * 3.0 ** np.arange(8)
    x = np.where(rng.random(true.shape) < 0.1, np.nan, true)

    def standardised():
        mean, deviation = np.nanmean(x, axis=0), np.nanstd(x, axis=0)
        return KNNImputer().fit_transform((x - mean) / deviation) * deviation + mean

    def error(filled):
        return np.sqrt(np.mean(((filled - true) / true.std(axis=0))[np.isnan(x)] ** 2))

    return Race(
        f"{n:,} × 8 with a tenth of the cells missing",
        through_sql("FROM knn_impute('t')", t=table(x)),
        "`KNNImputer`",
        lambda: timed(standardised),
        lambda ours, theirs: f"RMSE {error(np.column_stack(ours.columns)):.4f} against {error(theirs):.4f}",
    )


def many_groups(rng, size):
    x = rng.random((size(10**6), 2))
    counts = size(100_000), min(500, size(100_000))
    many, few = (self_join(table(x, g=unequal_groups(rng, len(x), count)), "same := ['g']") for count in counts)
    return Race(f"a self-join of {len(x):,} × 2 in {counts[0]:,} groups", many, f"knnsql on {counts[1]} groups", few)


def ties(rng, size):
    def evaluation(n):
        rows = pa.table({name: np.char.add("v", rng.integers(5000, size=n).astype(str)) for name in "abc"})
        fit = "CALL knn_fit('m', 't', label := 'y', features := ['a', 'b', 'c'])"
        return through_sql(fit, "FROM knn_evaluate()", t=rows.append_column("y", pa.array(rng.integers(2, size=n))))

    job = f"evaluation of {size(20_000):,} rows, 3 text features of 5,000 values"
    return Race(job, evaluation(size(20_000)), f"knnsql on {size(2000):,} rows", evaluation(size(2000)))


JOBS = {
    job.__name__: job
    for job in (haversine, groups, same_and_before, before, radius, outliers, impute, many_groups, ties)
}


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS, metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--size", type=float, default=1, metavar="FACTOR", help="multiply the rows by this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)
    logging.getLogger("knnsql").setLevel("ERROR")
    print(machine(), "\n\n| job | knnsql | peer | speed-up | answer |\n|---|--:|---|--:|---|")
    for name in options.only:
        race = JOBS[name](np.random.default_rng(0), lambda rows: max(30, round(rows * options.size)))
        race.ours()  # so that the compile cache is warm
        best = [np.inf, np.inf]
        for _ in range(options.rounds):
            (seconds, ours), (peer_seconds, theirs) = race.ours(), race.peer()
            best = np.minimum(best, [seconds, peer_seconds])
        print(
            f"| {race.job} | {best[0]:.3f} s | {race.peer_name} {best[1]:.3f} s | {best[1] / best[0]:.2f}× "
            f"| {race.agree(ours, theirs)} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
