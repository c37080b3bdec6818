"""Every filter, on data chosen to strain its error bound, against a plain float64 scan."""

import os
import subprocess
import sys

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from knnsql.native import kernel, targets
from knnsql.parallel import Interrupted, Workers
from knnsql.search.brute_force import BruteForce
from knnsql.search.index import Challenger, Index
from knnsql.search.neighbors import ALL, NO_WINDOWS, Queries, rerank
from knnsql.search.space import inverse_norms, space_of
from knnsql.search.sweep import Sweep
from knnsql.search.tiles import TiledScan
from knnsql.search.tree import Tree

pytestmark = pytest.mark.slow

FILTERS = {
    "plain": lambda space, workers: BruteForce(space),
    "tree": Tree,
    "precise tree": lambda space, workers: Tree(space, workers, precise=True),
    "tiles": TiledScan,
    "sweep": lambda space, workers: Sweep(Tree(space, workers)),
}


def with_outlier(x, rng, size):
    x[rng.integers(len(x))] *= size
    return x


SHAPES = {
    "normal": lambda x, rng: x,
    "lattice": lambda x, rng: np.round(x * 2),
    "tenths": lambda x, rng: np.round(x * 3) / 10 + 0.1,
    "binary": lambda x, rng: (x > 1) + 1.0,
    "near ties": lambda x, rng: np.round(x) + 5 + rng.normal(size=x.shape) * 1e-7,
    "offset": lambda x, rng: x + 1e9,
    "outlier": lambda x, rng: with_outlier(x, rng, 1e12),
    "huge outlier": lambda x, rng: with_outlier(x, rng, 1e90),
    "two far clusters": lambda x, rng: x + 1e9 * (rng.random((len(x), 1)) < 0.4),
    "heavy tails": lambda x, rng: rng.standard_cauchy(x.shape) ** 3,
    "rows of any size": lambda x, rng: x * 10.0 ** rng.integers(-30, 30, (len(x), 1)),
    "columns of any size": lambda x, rng: x * 10.0 ** rng.integers(-6, 6, x.shape[1]),
    "tiny": lambda x, rng: x * 1e-120,
    "huge": lambda x, rng: x * 1e99,
    "sorted": lambda x, rng: np.sort(x, axis=0),
    "on a sphere": lambda x, rng: x / np.linalg.norm(x, axis=1, keepdims=True),
}


def problem(seed, shape, n, d):
    """Points, and queries among them, on them, at their centre and far outside."""
    rng = np.random.default_rng(seed)
    both = SHAPES[shape](rng.normal(size=(n + 9, d)), rng)
    x, queries = both[:n], both[n:]
    far = queries[:3] * np.array([[30], [1e4], [-1e10]])
    queries = np.vstack([queries, x[:2], np.median(x, axis=0) + x.std() * 1e-9, np.clip(far, -1e100, 1e100)])
    # One far query makes those beside it walk the tree in floats, so half of the problems have none.
    return rng, x, queries[:12] if seed % 2 else queries


def check(finder, space, queries, k, true_distances, radius=np.inf, windows=NO_WINDOWS):
    done = 0
    while done < len(queries):
        rest = Queries(queries, k, radius, windows).take(slice(done, None))
        found = rerank(space, rest, finder.propose(rest))
        for start, stop in zip(found.offsets, found.offsets[1:], strict=False):
            counts = space.counts if len(space.counts) else np.ones(len(space.points), int)
            point_of = np.repeat(np.arange(len(counts)), counts)
            if len(windows):
                point_of = point_of[(windows[done, 0] <= point_of) & (point_of < windows[done, 1])]
            groups = reference.tie_groups(true_distances(done)[point_of], k)
            groups = [group for group in groups if group[0] <= radius * (1 + reference.TIE)]
            expected = {int(point_of[row]): distance for distance, rows in groups for row in rows}
            actual = dict(zip(found.point[start:stop].tolist(), found.distance[start:stop], strict=True))
            assert actual == pytest.approx(expected, rel=1e-11, abs=0)
            assert (np.diff(found.distance[start:stop]) >= 0).all()
            done += 1


problems = {
    "seed": st.integers(0, 2**32),
    "shape": st.sampled_from(list(SHAPES)),
    "n": st.sampled_from([1, 2, 31, 33, 200, 1025, 1500, 5000]),
    "k": st.sampled_from([1, 2, 5, 33, 300]),
    "threads": st.sampled_from([1, 3]),
    "repeats": st.booleans(),
}


@pytest.mark.parametrize("name", FILTERS)
@settings(max_examples=120)
@given(d=st.sampled_from([1, 2, 3, 8, 33, 130]), **problems)
def test_euclidean(name, seed, shape, n, d, k, threads, repeats):
    rng, x, queries = problem(seed, shape, n, d)
    weights = rng.choice([0.5, 1, 3], d)
    space = space_of(x, 2, weights, counts=rng.integers(1, 4, n) if repeats else None)
    finder = FILTERS[name](space, Workers(threads))
    check(finder, space, queries, min(k, n), lambda i: reference.distances(x, queries[i], significance=weights**2))


@pytest.mark.parametrize("name", ["plain", "tree", "tiles", "sweep"])
@settings(max_examples=80)
@given(d=st.sampled_from([1, 3, 20]), groups=st.sampled_from([1, 3, 400]), quantile=st.floats(0, 1.3), **problems)
def test_windows_and_a_radius(name, seed, shape, n, d, k, threads, repeats, groups, quantile):
    rng, x, queries = problem(seed, shape, n, d)
    counts = rng.integers(1, 4, n) if repeats else None
    space = space_of(x, counts=counts, groups=np.sort(rng.integers(groups, size=n)))
    windows = np.sort(rng.integers(n + 1, size=(len(queries), 2)), axis=1).astype(np.int32)
    far = [reference.distances(x, query) for query in queries]
    radius = np.quantile(far[0], quantile, method="lower") if quantile <= 1 else np.inf
    k = ALL if k == 300 else k
    check(FILTERS[name](space, Workers(threads)), space, queries, k, far.__getitem__, radius, windows)


@pytest.mark.parametrize("name", ["tree", "sweep"])
@pytest.mark.parametrize(("p", "mixed"), [(2, 0), (1, 0), (2, 1), (1, 1), (np.inf, 0), (500, 0)])
@pytest.mark.parametrize(("n", "d"), [(33, 3), (2100, 9), (700, 40)])
def test_the_packed_tree_parts_points_that_are_less_than_a_step_apart(name, p, mixed, n, d):
    rng = np.random.default_rng(d)
    x = rng.uniform(-1, 1, size=(n // 4 + 1, d))[np.arange(n) // 4] + rng.normal(size=(n, d)) * 1e-4
    # The corners are as far out as a query may be, where a sum is nearest to overflowing.
    queries = np.vstack([rng.uniform(-1, 1, size=(14, d)), x[:2], 1.4 * rng.choice([-1, 1], size=(4, d))])
    categories = (np.arange(d) == 1) & bool(mixed)
    x[:, categories], queries[:, categories] = rng.integers(2, size=(n, mixed)), rng.integers(-1, 2, size=(20, mixed))
    space = space_of(x, p, categories=categories)
    tree = Tree(space, Workers(2))
    assert len(tree.layout.packed.leaves)
    how = {"metric": "minkowski" if p < np.inf else "chebyshev", "p": p, "categories": np.flatnonzero(categories)}
    for k in (1, 6, 33):
        finder = tree if name == "tree" else Sweep(tree)
        check(finder, space, queries, k, lambda i: reference.distances(x, queries[i], **how))


def test_the_race_hands_over_to_a_quicker_filter(monkeypatch):
    monkeypatch.setattr(kernel, "PATIENCE", dict.fromkeys(kernel.PATIENCE, 0))
    _, x, queries = problem(0, "normal", 3000, 3)
    index = Index(space_of(x))
    before = [found.point for _, found in index.search(Queries(queries, 3), Workers())]
    challenger = BruteForce(index.space)
    index.challengers, index.current.seconds_each = [Challenger(0, lambda _: challenger)], 100.0
    after = [found.point for _, found in index.search(Queries(queries, 3), Workers())]
    assert index.current.filter is challenger and not index.challengers
    np.testing.assert_array_equal(np.concatenate(before), np.concatenate(after))


@pytest.mark.parametrize(("name", "kind"), [("brute_force", BruteForce), ("tree", Tree), ("tiles", TiledScan)])
def test_a_filter_can_be_named(monkeypatch, name, kind):
    monkeypatch.setenv("KNNSQL_FILTER", name)
    index = Index(space_of(np.eye(3)))
    points = [point for _, found in index.search(Queries(np.eye(3), 1), Workers()) for point in found.point]
    assert type(index.current.filter) is kind and points == [0, 1, 2]


@pytest.mark.parametrize("name", ["plain", "tree", "sweep"])
@pytest.mark.parametrize(("p", "mixed"), [(1, 0), (1, 1), (2, 1), (np.inf, 0), (1.3, 0), (3, 1), (7.5, 0), (500, 0)])
@settings(max_examples=30)
@given(d=st.sampled_from([1, 2, 5, 17]), **problems)
def test_other_powers_and_categories(name, p, mixed, seed, shape, n, d, k, threads, repeats):
    rng, x, queries = problem(seed, shape, n, d)
    categories = np.arange(d) % 2 == 0 if mixed else np.zeros(d, bool)
    x[:, categories] = rng.integers(4, size=(n, categories.sum()))
    queries[:, categories] = rng.integers(-1, 4, size=(len(queries), categories.sum()))
    s = rng.choice([0.5, 1, 3], d)
    space = space_of(x, p, s ** (1 / p if p < np.inf else 1), categories, rng.integers(1, 4, n) if repeats else None)
    how = {"metric": "minkowski" if p < np.inf else "chebyshev", "p": p, "categories": np.flatnonzero(categories)}
    finder = FILTERS[name](space, Workers(threads))
    check(finder, space, queries, min(k, n), lambda i: reference.distances(x, queries[i], significance=s, **how))


@pytest.mark.parametrize("name", ["plain", "tree", "tiles"])
@settings(max_examples=40)
@given(
    d=st.sampled_from([3, 8, 70]),
    **{**problems, "shape": st.sampled_from(["normal", "binary", "outlier", "rows of any size", "sorted"])},
)
def test_cosine_on_float32(name, seed, shape, n, d, k, threads, repeats):
    rng, x, queries = problem(seed, shape, n, d)
    x = x.astype(np.float32)
    queries = np.vstack([queries[:9], x[:2] * 4.0])
    space = space_of(x, inverse=inverse_norms(x), counts=rng.integers(1, 4, n) if repeats else None)
    finder, units = FILTERS[name](space, Workers(threads)), queries * inverse_norms(queries)[:, None]
    if shape != "sorted":
        check(finder, space, units, min(k, n), lambda i: reference.distances(x, queries[i], "cosine"))
    else:  # nearly parallel vectors: the reference's own rounding shows, so compare the points alone
        found = rerank(space, Queries(units, 1), finder.propose(Queries(units, 1)))
        assert found.point[0] == reference.distances(x, queries[0], "cosine").argmin()


@pytest.mark.parametrize("shape", ["normal", "lattice", "two far clusters"])
@pytest.mark.parametrize("d", [3, 12, 40])
def test_every_path_of_an_index_gives_the_same_bits(shape, d, monkeypatch):
    _, x, _ = problem(0, shape, 4000, d)
    space, queries = space_of(x[:3000]), x[3000:]

    def searched(threshold):
        monkeypatch.setattr(kernel, "PATIENCE", dict.fromkeys(kernel.PATIENCE, threshold))
        index = Index(space)
        blocks = [found for _ in range(3) for _, found in index.search(Queries(queries, 4), Workers(2))]
        return index, *(np.concatenate([found[part] for found in blocks]) for part in (1, 2))

    slow, slow_points, slow_distances = searched(np.inf)
    fast, points, distances = searched(0)
    assert isinstance(slow.current.filter, BruteForce) and not isinstance(fast.current.filter, BruteForce)
    np.testing.assert_array_equal(points, slow_points)
    np.testing.assert_array_equal(distances, slow_distances)


@pytest.mark.parametrize("name", ["plain", "tree", "tiles"])
@pytest.mark.parametrize(("n", "d", "k"), [(300, 4096, 3), (12_000, 4, 10_000)])
def test_at_the_stated_limits(name, n, d, k):
    _, x, queries = problem(2, "normal", n, d)
    space = space_of(x)
    check(FILTERS[name](space, Workers(2)), space, queries[:4], k, lambda i: reference.distances(x, queries[i]))


def test_a_tree_of_four_levels_built_on_several_threads():
    _, x, queries = problem(2, "normal", 1_100_000, 2)
    space = space_of(x)
    check(Tree(space, Workers(3)), space, queries[:13], 3, lambda i: np.hypot(*(x - queries[i]).T))


def test_a_stopped_search_ends():
    workers = Workers(2)
    workers.stop.set()
    with pytest.raises(Interrupted):
        list(Index(space_of(np.eye(3))).search(Queries(np.eye(3), 1), workers))


@pytest.mark.parametrize("form", ["generic", "avx2"])
def test_the_kernels_for_other_processors(form):
    # Where AVX2's code cannot run, it is never chosen.
    cpu, features = targets.AVX2 if form == "avx2" and targets.AVX2 in targets.runnable() else targets.BASELINE
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    chosen = "(test_euclidean or test_cosine or other_powers and 1-1 or packed and 9-1-1) and not plain and not sweep"
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", __file__, "-k", chosen]
    run = subprocess.run(command, env={**os.environ, **target}, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr
