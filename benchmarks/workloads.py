"""The data that the benchmarks run on. All of it is generated from a seed, except the optional public sets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from problem import Problem

POWERS = {"euclidean": 2, "cosine": 2, "manhattan": 1, "chebyshev": np.inf}


@dataclass
class Data:
    """Examples and queries as tables for knnsql, and as ready arrays for the peers."""

    examples: pa.Table
    queries: pa.Table
    x: np.ndarray
    y: np.ndarray
    q: np.ndarray
    numbers: int  # the arrays' first columns; the rest are one-hot, at a distance of 1 between categories


@dataclass
class Workload:
    name: str
    n: int
    d: int
    m: int
    points: Callable  # (rng, rows, d) -> matrix
    k: int = 5
    options: dict = field(default_factory=dict)
    as_list: bool = False
    categories: int = 0

    @property
    def regress(self):
        return self.options.get("task") == "regress"

    @property
    def scaled(self):
        return not self.as_list and self.options.get("scale") != "none"

    def data(self, shrink=1):
        rng, n, m = np.random.default_rng(0), max(self.k, self.n // shrink), max(2, self.m // shrink)
        x = self.points(rng, n + m, self.d - self.categories)
        x[-m:] = self.moved(x[-m:])
        x = x.astype(np.float32) if self.as_list else x
        score = x[:, 0].argsort().argsort() / len(x) + rng.normal(size=len(x)) * 0.2
        y = score if self.regress else (score > 0.5).astype(np.int64)
        if self.as_list:
            columns = {"v": pa.FixedSizeListArray.from_arrays(x.ravel(), self.d).cast(pa.list_(pa.float32()))}
        else:
            columns = {f"f{j}": column for j, column in enumerate(x.T)}
        for j in range(self.categories):
            levels = 2 + j
            columns[f"c{j}"] = np.array([f"kind {i}" for i in range(levels)])[rng.integers(levels, size=len(x))]
        return split(pa.table({**columns, "label": y}), n, x if not self.categories else None)

    def moved(self, queries):
        return queries

    def problem(self, data):
        metric = self.options.get("metric", "euclidean")
        power, z_scored = self.options.get("p") or POWERS[metric], data.numbers if self.scaled else 0
        return Problem(data.x, data.y, data.q, self.k, power, self.regress, metric == "cosine", z_scored)


def split(table, n, matrix=None):
    """The first n rows are the examples."""
    features = table.drop_columns("label")
    numbers = features.num_columns if matrix is None else matrix.shape[1]
    if matrix is None:
        texts = [c for c in features.columns if pa.types.is_string(c.type) or pa.types.is_large_string(c.type)]
        plain = [c.to_numpy() for c in features.columns if c.type not in (pa.string(), pa.large_string())]
        codes = [c.combine_chunks().dictionary_encode(null_encoding="encode").indices.to_numpy() for c in texts]
        matrix = np.column_stack([*plain, *(np.eye(c.max() + 1)[c] * 0.5**0.5 for c in codes)]).astype(float)
        numbers = len(plain)
    y = table["label"].to_numpy()[:n]
    y = y if y.dtype.kind == "f" else np.unique(y, return_inverse=True)[1]
    return Data(table[:n], features[n:], matrix[:n].copy(), y, matrix[n:].copy(), numbers)


def structureless(rng, n, d):
    return rng.normal(size=(n, d))


def clustered(rng, n, d):
    return rng.normal(size=(n, d)) * rng.uniform(0.2, 1, d) + 2 * rng.normal(size=(20, d))[rng.integers(20, size=n)]


def continuous(rng, n, d):
    return np.column_stack([rng.uniform(18, 80, n), rng.lognormal(10.6, 0.5, n)])


def repeats(rng, n, d):
    age, income = continuous(rng, n, d).T
    return np.column_stack([age.round(), income.round(-3)])


def offset_and_outlier(rng, n, d):
    x = structureless(rng, n, d) + 1e9
    x[0] += 1e6
    return x


def embeddings(rng, n, d):
    """Topics in a 64-dimensional subspace with a falling spectrum, a shared direction, and noise in all the rest."""
    latent = rng.normal(size=(200, 64))[rng.integers(200, size=n)] + rng.normal(size=(n, 64))
    x = (latent * np.arange(1, 65) ** -0.5).astype(np.float32) @ rng.standard_normal((64, d), np.float32)
    return x + rng.standard_normal(d, np.float32) + rng.standard_normal((n, d), np.float32)


def heavy_tails(rng, n, d):
    return rng.standard_t(1.5, size=(n, d))


def two_far_clusters(rng, n, d):
    return structureless(rng, n, d) + 1e9 * (rng.random((n, 1)) < 0.4)


def on_a_sheet(rng, n, d):
    return np.sin(rng.normal(size=(n, 3)) @ rng.normal(size=(3, d)))


def sparse_flags(rng, n, d):
    return (rng.random((n, d)) < 0.1).astype(float)


def around_cities(rng, n, d):
    """Clusters whose sizes fall off as those of towns do, and whose widths follow their sizes."""
    city = rng.zipf(1.5, n) % 500
    return rng.uniform(0, 100, (500, d))[city] + rng.normal(size=(n, d)) * (3 / np.sqrt(1 + city))[:, None]


def counts_and_amounts(rng, n, d):
    activity = rng.gamma(2, size=(n, 1))
    return np.column_stack([rng.poisson(3 * activity, (n, d // 2)), activity * rng.gamma(4, size=(n, d - d // 2))])


def sensor_windows(rng, n, d):
    """Consecutive readings of a signal that drifts."""
    signal = np.convolve(rng.normal(size=n + d + 60), 0.9 ** np.arange(60), "valid")
    return np.lib.stride_tricks.sliding_window_view(signal, d)[rng.permutation(n)]


def shares(rng, n, d):
    return rng.dirichlet(np.full(d, 0.5), n)


class FarQueries(Workload):
    def moved(self, queries):
        return queries * 1000


class Public(Workload):
    """`points` reads the table."""

    def data(self, shrink=1):
        return split(self.points(), self.n)


INVERSE_SQUARE = {"task": "regress", "weights": "inverse_square"}
MAIN = [
    Workload("whole ages, rounded incomes", 1_000_000, 2, 1_000_000, repeats),
    Workload("continuous", 1_000_000, 2, 1_000_000, continuous),
    Workload("clustered, 1/d² regression", 1_000_000, 4, 300_000, clustered, options=INVERSE_SQUARE),
    Workload("clustered, k = 100", 200_000, 4, 100_000, clustered, k=100),
    Workload("clustered", 200_000, 8, 50_000, clustered),
    Workload("clustered, Manhattan", 100_000, 16, 20_000, clustered, options={"metric": "manhattan"}),
    Workload("clustered, Chebyshev", 100_000, 16, 20_000, clustered, options={"metric": "chebyshev"}),
    Workload("no structure", 100_000, 32, 20_000, structureless),
    Workload("offset of 1e9, one far outlier", 100_000, 32, 20_000, offset_and_outlier),
    Workload("FLOAT list, no structure", 100_000, 128, 10_000, structureless, as_list=True),
    Workload("cosine, embedding-like", 60_000, 768, 5_000, embeddings, options={"metric": "cosine"}, as_list=True),
    Workload("half categories", 200_000, 12, 50_000, clustered, categories=6),
]

RAW = {"scale": "none"}
OTHER = [
    Workload("one feature", 500_000, 1, 500_000, structureless),
    Workload("few examples", 2_000, 3, 1_000_000, structureless),
    Workload("few queries", 2_000_000, 3, 5_000, clustered),
    Workload("heavy tails", 300_000, 5, 100_000, heavy_tails),
    Workload("heavy tails", 50_000, 48, 10_000, heavy_tails),
    FarQueries("queries far outside", 300_000, 5, 50_000, structureless),
    FarQueries("queries far outside", 50_000, 48, 10_000, structureless),
    Workload("two clusters 1e9 apart, unscaled", 300_000, 3, 100_000, two_far_clusters, options=RAW),
    Workload("no structure", 150_000, 7, 50_000, structureless),
    Workload("no structure", 150_000, 11, 30_000, structureless),
    Workload("no structure", 150_000, 17, 20_000, structureless),
    Workload("a curved sheet", 300_000, 40, 50_000, on_a_sheet),
    Workload("sparse flags, unscaled", 50_000, 60, 10_000, sparse_flags, options=RAW),
    Workload("no structure, Manhattan", 100_000, 16, 10_000, structureless, options={"metric": "manhattan"}),
    Workload("no structure, Chebyshev", 100_000, 16, 10_000, structureless, options={"metric": "chebyshev"}),
    Workload("no structure, Manhattan", 50_000, 100, 3_000, structureless, options={"metric": "manhattan"}),
    Workload("p = 3", 100_000, 6, 50_000, clustered, options={"metric": "minkowski", "p": 3}),
    Workload("k = 1,000", 100_000, 3, 10_000, clustered, k=1000),
    Workload("no structure, k = 100", 50_000, 64, 10_000, structureless, k=100),
]

# Shapes that played no part in tuning.
FRESH = [
    Workload("around cities", 700_000, 2, 500_000, around_cities, k=9),
    Workload("counts and amounts, 1/d² regression", 350_000, 7, 120_000, counts_and_amounts, 8, INVERSE_SQUARE),
    Workload("shares of a whole, Manhattan", 180_000, 10, 60_000, shares, k=11, options={"metric": "manhattan"}),
    Workload("windows of a signal", 140_000, 20, 30_000, sensor_windows, k=25),
    Workload("cosine, embedding-like", 90_000, 384, 7_000, embeddings, k=7, options={"metric": "cosine"}, as_list=True),
]


def public(folder):
    """UCI's Letter Recognition and Adult sets, as letter.parquet, adult_train.parquet and adult_test.parquet."""

    def read(*names):
        return lambda: pa.concat_tables(pq.read_table(Path(folder, f"{name}.parquet")) for name in names)

    return [
        Public("letter", 16_000, 16, 4_000, read("letter")),
        Public("Adult", 32_561, 14, 16_281, read("adult_train", "adult_test")),
    ]
