"""knn_clusters through SQL, with the build included: a race with scikit-learn's DBSCAN, and a dense case for memory."""

import argparse
import resource
import sys

import numpy as np
from neighbors import table, through_sql
from speed import machine
from timing import timed, versions

MIN_ROWS = 8


def squares(rows, reach, count):
    """Points in separate unit squares, and the radius within which a typical one has `reach` others."""
    rng = np.random.default_rng(0)
    radius, side = float(np.sqrt(reach * count / rows / np.pi)), int(np.ceil(count**0.5))
    corners = np.column_stack(np.divmod(rng.integers(count, size=rows), side)) * (1 + 2 * radius)
    return corners + rng.random((rows, 2)), radius


def ours(x, radius):
    statement = f"SELECT cluster FROM knn_clusters('t', within := {radius!r}, min_rows := {MIN_ROWS}, scale := 'none')"
    through_sql(statement, t=table(x[:50_000]))()  # loads the kernels
    seconds, result = through_sql(statement, t=table(x))()
    return seconds, result["cluster"].fill_null(0).to_numpy()


def race(rows, reach, count):
    from sklearn.cluster import DBSCAN

    x, radius = squares(rows, reach or 30, count)
    seconds, cluster = ours(x, radius)
    peer_seconds, peer = timed(DBSCAN(radius, min_samples=MIN_ROWS, n_jobs=-1).fit, x)
    np.testing.assert_array_equal(cluster == 0, peer.labels_ < 0)
    pairs = np.unique(np.c_[cluster, peer.labels_][peer.core_sample_indices_], axis=0)
    assert len(pairs) == cluster.max() == peer.labels_.max() + 1, "the cores are clustered differently"
    return f"{seconds:.2f} s, DBSCAN {peer_seconds:.2f} s, {peer_seconds / seconds:.1f}x; the same cores and noise"


def dense(rows, reach, count):
    seconds, cluster = ours(*squares(rows, reach or 10_000, count))
    assert cluster.min() == 1 and cluster.max() == count, "each square should be one cluster"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{seconds:.2f} s, and a peak of {peak / 1e9:.2f} GB in the whole process"


# The dense case is first, so that the peak of memory is not DBSCAN's.
CASES = {"dense": dense, "race": race}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, help="Run one case.")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--reach", type=int, help="The rows within reach of each. Default: 30, or 10,000 if dense.")
    parser.add_argument("--clusters", type=int, nargs="+", default=[1, 16], help="Run with each number of clusters.")
    given = parser.parse_args()
    print(machine(), versions("scikit-learn"), sep="\n")
    for name in [given.only] if given.only else CASES:
        for count in given.clusters:
            result = CASES[name](given.rows, given.reach, count)
            print(f"{name}, {given.rows:,} × 2, clusters: {count}: {result}", flush=True)


if __name__ == "__main__":
    main()
