"""The rules of docs/method.md as plain loops over every example. It shares no code with knnsql."""

import math
from collections import defaultdict

import numpy as np

TIE = 1e-9


def distances(x, query, metric="euclidean", p=2, scale="none", significance=None, categories=()):
    """From one query to every row of x, in float64."""
    x, query = np.asarray(x, float), np.asarray(query, float)
    s = np.ones(x.shape[1]) if significance is None else np.array(significance, float)
    low, high = x.min(axis=0), x.max(axis=0)
    mean = np.array([math.fsum(column) / len(x) for column in (x - low).T])
    size = {"zscore": np.sqrt(((x - low - mean) ** 2).mean(axis=0)), "minmax": high - low, "none": np.ones(len(s))}[
        scale
    ]
    if scale != "none":
        size = np.where(low == high, np.inf, size)
    if metric == "cosine":
        origin = {"zscore": low + mean, "minmax": low, "none": 0}[scale]
        u, v = (np.sqrt(s) * (rows - origin) / size for rows in (x, query[None]))
        u, v = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (u, v))
        half = ((u - v) ** 2).sum(axis=1) / 2
        return np.where(half < 1e-24, 0, half)
    gaps = np.abs(x - query) / size
    for j in range(len(s)) if metric == "hamming" else categories:
        gaps[:, j] = x[:, j] != query[j]
    if metric == "chebyshev":
        return (s * gaps).max(axis=1)
    p = {"euclidean": 2, "manhattan": 1, "hamming": 1}.get(metric, p)
    gaps = gaps * (s > 0)
    widest = gaps.max(axis=1, keepdims=True)
    return widest[:, 0] * (s * (gaps / np.where(widest > 0, widest, 1)) ** p).sum(axis=1) ** (1 / p)


def tie_groups(far, k):
    """(distance, rows in table order) for each tie group, up to the one that holds the k-th example."""
    groups = []
    for seen, row in enumerate(np.argsort(far, kind="stable").tolist()):
        if not groups or far[row] > groups[-1][0] * (1 + TIE):
            if seen >= k:
                break
            groups.append((far[row], []))
        groups[-1][1].append(row)
    return [(distance, sorted(rows)) for distance, rows in groups]


def voters(far, k, ties="share", weights="uniform", row_weights=None):
    """(row, distance, vote) for each example that votes. An example at an infinite distance is not eligible."""
    if row_weights is not None:
        found = voters(np.where(np.asarray(row_weights) > 0, far, np.inf), k, ties, weights)
        return [(row, d, vote * row_weights[row]) for row, d, vote in found]
    found, left = [], k
    for distance, rows in tie_groups(far, k):
        share = min(1, left / len(rows)) if ties == "share" else 1
        found += [(row, distance, share) for row in (rows[:left] if ties == "first" else rows) if distance < np.inf]
        left -= len(rows)
    if weights == "uniform" or not found:
        return found
    if weights == "exponential":
        return [(row, d, share * math.exp(found[0][1] - d)) for row, d, share in found]
    if weights in ("triangular", "gaussian"):
        beyond = min((d for d in far if d > found[-1][1] * (1 + TIE)), default=np.inf)
        kernel = {"triangular": lambda u: 1 - u, "gaussian": lambda u: math.exp(-2 * u * u)}[weights]
        return [(row, d, share * kernel(d / beyond)) for row, d, share in found]
    if found[0][1] == 0:
        return [voter for voter in found if voter[1] == 0]
    return [(row, d, share / d ** (1 if weights == "distance" else 2)) for row, d, share in found]


def classify(found, labels, ties="share", class_weights=None, positive=None, threshold=None):
    """The winning label, and the probability of each label that has votes."""
    totals, nearest = defaultdict(float), {}
    for row, distance, vote in found:
        totals[labels[row]] += vote * (class_weights or {}).get(labels[row], 1)
        nearest.setdefault(labels[row], 0 if ties == "first" else distance)
    everything = sum(totals.values())
    parts = {label: total / everything for label, total in totals.items()}
    if positive is not None and parts.get(positive, 0) >= threshold - TIE:
        return positive, parts
    totals.pop(positive, None)
    drawn = [label for label, total in totals.items() if total * (1 + TIE) >= max(totals.values())]
    return min(drawn, key=lambda c: (nearest[c], c)), parts


def regress(found, values, average="mean"):
    """The prediction, and the voters' standard deviation."""
    pairs = sorted((values[row], vote) for row, _, vote in found)
    total = sum(vote for _, vote in pairs)
    mean = sum(value * vote for value, vote in pairs) / total
    spread = math.sqrt(sum(vote * (value - mean) ** 2 for value, vote in pairs) / total)
    if average == "mean":
        return mean, spread
    below = 0
    for i, (value, vote) in enumerate(pairs):
        below += vote
        if math.isclose(below, total - below, rel_tol=TIE):
            return (value + pairs[i + 1][0]) / 2, spread
        if below > total / 2:
            return value, spread
    raise AssertionError
