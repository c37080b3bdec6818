"""The exact peers, each as a careful user would run it: scale, build, search on all cores, and vote in NumPy.

speed.py runs this file as a process of its own, since scikit-learn-intelex cannot be imported on Python 3.15.
"""

import os
import pickle
import sys
import time
from pathlib import Path

# FAISS ships an old OpenBLAS that takes newer processors for very old ones, and then runs at a third of its speed.
_flags = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else []
if "avx2" in _flags:
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if "avx512bw" in _flags else "Haswell"
    os.environ.pop("OPENBLAS_L2_SIZE", None)

import faiss
import numpy as np
from problem import Problem
from pykdtree.kdtree import KDTree
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors
from sklearnex.neighbors import NearestNeighbors as IntelNeighbors
from timing import timed, versions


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


def faiss_panorama(x, k, p):
    """On the principal components of a sample, whose first ones let it give up most distances early."""
    x, d = x.astype(np.float32, copy=False), x.shape[1]
    sample = x[:: max(1, len(x) // 5000)]
    sample = sample - sample.mean(axis=0)
    rotation = np.ascontiguousarray(np.linalg.eigh(sample.T @ sample).eigenvectors[:, ::-1])
    index = faiss.IndexFlatL2Panorama(d, 8)
    index.add(x @ rotation)

    def search(q):
        distances, rows = index.search(q.astype(np.float32, copy=False) @ rotation, k)
        return np.sqrt(np.maximum(distances, 0)), rows

    return search


def able(problem):
    """The peers that can run a workload, by name."""
    p, d = problem.power, problem.x.shape[1]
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
    if d > 127 and p == 2:
        peers["FAISS Panorama"] = faiss_panorama
    return peers | ({"FAISS flat": faiss_flat} if p in (1, 2, np.inf) else {})


def vote(problem, distances, rows):
    near = problem.y.take(rows.reshape(len(rows), -1))
    if problem.regress:
        weights = 1 / np.maximum(distances**2, 1e-300)
        return np.einsum("ij,ij->i", weights, near) / np.einsum("ij->i", weights)
    classes = problem.y.max() + 1
    if classes == 2:
        return (2 * np.einsum("ij->i", near) > problem.k).astype(int)
    cells = (np.arange(len(near))[:, None] * classes + near).ravel()
    return np.bincount(cells, minlength=len(near) * classes).reshape(-1, classes).argmax(axis=1)


def predict(build, problem):
    x, q = problem.scaled()
    return vote(problem, *build(x, problem.k, problem.power)(q))


def contenders(problem):
    """The peers that a trial on some of the queries does not show to be far behind."""
    (x, q), estimates = problem.scaled(), {}
    for name, build in able(problem).items():
        began = time.perf_counter()
        search = build(x, problem.k, problem.power)
        building, count, seconds = time.perf_counter() - began, 16, 0.0
        while seconds < 0.1 and count < 4 * len(q):
            count, began = 4 * count, time.perf_counter()
            search(q[:count])
            seconds = time.perf_counter() - began
        estimates[name] = building + seconds * len(q) / min(count, len(q))
    best = min(estimates.values())
    return {name: build for name, build in able(problem).items() if estimates[name] < 1.7 * best}


def serve(requests, replies):
    """Take each `Problem` as the one to solve. Answer any other request with one timed run of each contender."""
    reply = versions("pykdtree", "scipy", "scikit-learn", "scikit-learn-intelex", "faiss-cpu")
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        if not requests.peek(1):
            return
        if isinstance(request := pickle.load(requests), Problem):
            problem, chosen, reply = request, contenders(request), None
        else:
            reply = [(*timed(predict, build, problem), name) for name, build in chosen.items()]


if __name__ == "__main__":
    serve(sys.stdin.buffer, sys.stdout.buffer)
