"""The exact peers, each as a careful user would run it: scale, build, search on all cores, and vote in NumPy."""

import os
from pathlib import Path

# FAISS ships an old OpenBLAS that takes newer processors for very old ones, and then runs at a third of its speed.
_flags = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else []
if "avx2" in _flags:
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if "avx512bw" in _flags else "Haswell"
    os.environ.pop("OPENBLAS_L2_SIZE", None)

import faiss
import numpy as np
from pykdtree.kdtree import KDTree
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors
from sklearnex.neighbors import NearestNeighbors as IntelNeighbors

POWERS = {"euclidean": 2, "cosine": 2, "manhattan": 1, "chebyshev": np.inf}


def pykdtree(x, k, p):
    tree = KDTree(x)
    return lambda q: tree.query(q, k)


def in_float32(build):
    def narrowed(x, k, p):
        search = build(x.astype(np.float32, copy=False), k, p)
        return lambda q: search(q.astype(np.float32, copy=False))

    return narrowed


def ckdtree(x, k, p):
    tree = cKDTree(x, balanced_tree=False, compact_nodes=False)  # its quicker build
    return lambda q: tree.query(q, k, p=p, workers=-1)


def scikit_learn(algorithm, kind=NearestNeighbors):
    def build(x, k, p):
        metric = {"metric": "chebyshev"} if p == np.inf else {"p": p}
        return kind(n_neighbors=k, algorithm=algorithm, n_jobs=-1, **metric).fit(x).kneighbors

    return build


def faiss_flat(x, k, p):
    metric = {2: faiss.METRIC_L2, 1: faiss.METRIC_L1, np.inf: faiss.METRIC_Linf}[p]
    index = faiss.IndexFlat(x.shape[1], metric)
    index.add(x.astype(np.float32, copy=False))

    def search(q):
        distances, rows = index.search(q.astype(np.float32, copy=False), k)
        return np.sqrt(distances) if p == 2 else distances, rows

    return search


def power(workload):
    return workload.options.get("p") or POWERS[workload.options.get("metric", "euclidean")]


def able(workload, data):
    """The peers that can run a workload, by name."""
    p, d = power(workload), data.x.shape[1]
    peers = {
        "scikit-learn brute": scikit_learn("brute"),
        "sklearnex brute": in_float32(scikit_learn("brute", IntelNeighbors)),
    }
    if d <= 127:
        peers |= {"cKDTree": ckdtree, "scikit-learn tree": scikit_learn("kd_tree")}
    if d <= 127 and p == 2:
        intel = scikit_learn("kd_tree", IntelNeighbors)
        peers |= {"pykdtree": pykdtree, "pykdtree float32": in_float32(pykdtree)}
        peers |= {"sklearnex tree": intel, "sklearnex tree float32": in_float32(intel)}
    return peers | ({"FAISS flat": faiss_flat} if p in (1, 2, np.inf) else {})


def scaled(workload, data):
    """The examples and queries at knnsql's distances."""
    x, q = data.x, data.q
    if workload.options.get("metric") == "cosine":
        return (rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] for rows in (x, q))
    if not workload.scaled:
        return x, q
    mean = np.einsum("ij->j", x) / len(x)
    x, q = x - mean, q - mean
    factor = np.einsum("ij,ij->j", x, x) / len(x)
    factor = np.where(np.arange(len(factor)) < data.numbers, factor**-0.5, 1)
    x *= factor
    q *= factor
    return x, q


def vote(workload, y, distances, rows):
    near = y.take(rows.reshape(len(rows), -1))
    if workload.regress:
        weights = 1 / np.maximum(distances**2, 1e-300)
        return np.einsum("ij,ij->i", weights, near) / np.einsum("ij->i", weights)
    classes = y.max() + 1
    if classes == 2:
        return (2 * np.einsum("ij->i", near) > workload.k).astype(int)
    cells = (np.arange(len(near))[:, None] * classes + near).ravel()
    return np.bincount(cells, minlength=len(near) * classes).reshape(-1, classes).argmax(axis=1)


def predict(build, workload, data):
    x, q = scaled(workload, data)
    return vote(workload, data.y, *build(x, workload.k, power(workload))(q))
