"""The filter for text, sets and sparse vectors: an inverted index, read from the query's rarest term on.

A point is some dense coordinates and a sparse vector. What is measured between a query q and a point a is

    Σ dense delta² + |q − a|² / 2  =  Σ dense delta² + (|q|² + |a|²) / 2 − q·a,

so a neighbour needs a large enough q·a. Let t be the rarest term that the two share. Every shared term is then t or a
commoner one, and by Cauchy–Schwarz q·a is at most the length of q from t on, times that of a from t on. A term's
postings are sorted by the second length, so they are read only until the product is too small.

A second bound spares most of the rest from being measured. Each term u has a base weight, and no weight of a exceeds
r times its base. A posting holds r, and a 64-bit signature of a's terms from t on. So q·a ≤ r Σ |q[u]| base[u], over
the terms of q that fit the signature. A text's weights are in proportion to the bases, which makes this nearly exact.

Points that share no term with a query are scanned only if the neighbours found so far are no nearer than they could be.
"""

from typing import NamedTuple

import numpy as np

from knnsql.native.helpers import helper, prefetch
from knnsql.native.kernel import Kernel
from knnsql.search.neighbors import ALL, TIE, Neighbors, Queries
from knnsql.search.space import COSINE_ZERO, Space, count_of

# Bounds give way by this share of the squared lengths, which covers the rounding of a sum of a million terms.
SLACK = 1e-9
# All that is measured within this factor of the k-th value is proposed, which includes its whole tie group.
WIDENING = 1 + 5 * TIE
# The lengths in postings are rounded up to one of this many levels, so that one integer sorts them.
LEVELS = 1 << 16
# Points that are measured together, between two looks at the limit.
SHORTLIST = 32
# A call takes no further query once it has this many candidates.
MOST_CANDIDATES = 1 << 18


class Vectors(NamedTuple):
    """Row i has the terms term[offsets[i]:offsets[i + 1]], in ascending order. Rarer terms have lower numbers."""

    dense: np.ndarray
    offsets: np.ndarray
    term: np.ndarray  # int32
    weight: np.ndarray
    private: np.ndarray  # each row's squared length in terms that are not listed, as no other row can share them
    square: np.ndarray  # its whole squared length


class Geometry(NamedTuple):
    """Dense coordinate j of two rows lies min(|x − a| * weights[j], caps[j]) apart."""

    weights: np.ndarray
    caps: np.ndarray
    base: np.ndarray  # for each term, above 0
    is_cosine: bool  # whether what is measured is the distance itself, and not its square


class _Postings(NamedTuple):
    """Term t has the postings starts[t]:starts[t + 1], by group and then by descending length."""

    starts: np.ndarray
    point: np.ndarray
    length: np.ndarray  # at least that of the point's vector from this term on
    ratio: np.ndarray  # the greatest of the point's weights, in units of their bases
    signature: np.ndarray  # bit u % 64 for each of the point's terms u from this one on
    groups: np.ndarray  # of each point, as in a space
    counts: np.ndarray
    least_square: float  # of any point


class _Scratch(NamedTuple):
    weight_of: np.ndarray  # the query's weight for each term
    met_by: np.ndarray  # for each point, 1 + the last query that has considered it
    sums: np.ndarray  # for each byte of a signature and each of its values, Σ |weight| base of the query's terms there
    shortlist: np.ndarray  # points to measure
    best: np.ndarray  # the k least values so far, as a heap with the greatest first


@Kernel
def _suffixes(vectors: Vectors, length: np.ndarray, signature: np.ndarray) -> None:
    for i in range(len(vectors.offsets) - 1):
        square, bits = 0.0, np.int64(0)
        for at in range(vectors.offsets[i + 1] - 1, vectors.offsets[i] - 1, -1):
            square += vectors.weight[at] * vectors.weight[at]
            bits |= np.int64(1) << np.int64(vectors.term[at] & 63)
            length[at], signature[at] = np.sqrt(square), bits


def _suffixes_of(vectors: Vectors) -> tuple[np.ndarray, np.ndarray]:
    """For each term of each row, the length and the signature of the row from that term on."""
    length, signature = np.empty(len(vectors.term)), np.empty(len(vectors.term), np.int64)
    _suffixes(len(length), vectors, length, signature)
    return length, signature


@helper
def _or_zero(geometry: Geometry, value: float) -> float:
    """Under cosine, a distance this small is rounding noise between parallel vectors."""
    return 0.0 if geometry.is_cosine and value < COSINE_ZERO else value


@helper
def _dense_square(geometry: Geometry, queries: Vectors, i: int, points: Vectors, point: int) -> float:
    total = 0.0
    for j in range(len(geometry.weights)):
        delta = min(abs(queries.dense[i, j] - points.dense[point, j]) * geometry.weights[j], geometry.caps[j])
        total += delta * delta
    return total


@helper
def _sparse_square(queries: Vectors, i: int, points: Vectors, point: int) -> float:
    """|q − a|², from the differences themselves, so that it is exactly 0 between equal vectors."""
    total, other, stop = queries.private[i] + points.private[point], points.offsets[point], points.offsets[point + 1]
    for at in range(queries.offsets[i], queries.offsets[i + 1]):
        while other < stop and points.term[other] < queries.term[at]:
            total += points.weight[other] * points.weight[other]
            other += 1
        delta = queries.weight[at]
        if other < stop and points.term[other] == queries.term[at]:
            delta -= points.weight[other]
            other += 1
        total += delta * delta
    for at in range(other, stop):
        total += points.weight[at] * points.weight[at]
    return total


@helper
def _note(best: np.ndarray, value: float, times: int) -> float:
    """Put a value among the k least, for each of its examples. Returns the limit that neighbours now meet."""
    for _ in range(times):
        if value >= best[0]:
            break
        at, child = 0, 1
        while child < len(best):
            child += child + 1 < len(best) and best[child + 1] > best[child]
            if best[child] <= value:
                break
            best[at], at, child = best[child], child, 2 * child + 1
        best[at] = value
    return best[0] * WIDENING


@helper
def _spread_query(queries: Vectors, i: int, base: np.ndarray, scratch: _Scratch) -> None:
    sums = scratch.sums
    for bit in range(64):
        sums[bit >> 3, 1 << (bit & 7)] = 0.0
    for at in range(queries.offsets[i], queries.offsets[i + 1]):
        term, weight = queries.term[at], queries.weight[at]
        scratch.weight_of[term] = weight
        sums[term >> 3 & 7, 1 << (term & 7)] += abs(weight) * base[term]
    for bit in range(64):
        row, first = sums[bit >> 3], 1 << (bit & 7)
        alone = row[first]
        for lower in range(1, first):
            row[np.uintp(first + lower)] = alone + row[np.uintp(lower)]


@helper
def _first_from_group(postings: _Postings, start: int, stop: int, group: int) -> int:
    while start < stop:
        middle = (start + stop) // 2
        start, stop = (middle + 1, stop) if postings.groups[postings.point[middle]] < group else (start, middle)
    return start


@helper
def _shortlist(
    postings: _Postings, start: int, stop: int, length: float, signature: int, needed: float, scratch: _Scratch
) -> tuple[int, int]:
    """List the next points whose q·a could be what is `needed`. Returns where to go on, and how many there are."""
    count = 0
    for at in range(start, stop):
        if length * postings.length[np.uintp(at)] < needed:
            break
        if count == len(scratch.shortlist):
            return at, count
        bits, fitting = postings.signature[np.uintp(at)] & signature, 0.0
        for byte in range(8):
            fitting += scratch.sums[byte, np.uintp(bits >> 8 * byte & 255)]
        scratch.shortlist[np.uintp(count)] = postings.point[np.uintp(at)]
        count += int(fitting * postings.ratio[np.uintp(at)] >= needed)
    return stop, count


@helper
def _keep_new(points: Vectors, count: int, low: int, high: int, mark: int, scratch: _Scratch) -> int:
    """Keep the listed points that are in the window and not yet met. They lie all over memory, so ask for them now."""
    kept = 0
    for at in range(count):
        point = scratch.shortlist[kept] = scratch.shortlist[at]
        kept += int((low <= point) & (point < high) & (scratch.met_by[point] != mark))
        scratch.met_by[point] = mark
        prefetch(points.offsets, point)
    for at in range(kept):
        point = scratch.shortlist[at]
        prefetch(points.square, point)
        for ahead in range(0, 32, 8):
            prefetch(points.weight, points.offsets[point] + ahead)
            prefetch(points.term, points.offsets[point] + ahead)
    return kept


@Kernel
def _search(
    geometry: Geometry,
    points: Vectors,
    postings: _Postings,
    queries: Vectors,
    length: np.ndarray,
    signature: np.ndarray,
    windows: np.ndarray,
    widest: float,
    k: int,
    scratch: _Scratch,
    found: Neighbors,
) -> int:
    """Candidates with their measured values, for as many queries as it returns. With k of 0, all up to `widest`."""
    size = found.offsets[0] = 0
    for i in range(len(queries.square)):
        low, high = (windows[i, 0], windows[i, 1]) if len(windows) else (0, len(points.square))
        _spread_query(queries, i, geometry.base, scratch)
        for at in range(len(scratch.best)):
            scratch.best[at] = np.inf
        limit, unshared = widest, (queries.square[i] + postings.least_square) / 2

        for at in range(queries.offsets[i], queries.offsets[i + 1] if low < high else 0):
            start, stop = postings.starts[queries.term[at]], postings.starts[queries.term[at] + 1]
            if len(windows) and len(postings.groups):
                start = _first_from_group(postings, start, stop, postings.groups[low])
                stop = _first_from_group(postings, start, stop, postings.groups[high - 1] + 1)
            while start < stop:
                needed = max(unshared * (1 - SLACK) - limit, 0.0)
                start, count = _shortlist(postings, start, stop, length[at], signature[at], needed, scratch)
                for one in range(_keep_new(points, count, low, high, i + 1, scratch)):
                    point = scratch.shortlist[one]
                    dense = _dense_square(geometry, queries, i, points, point)
                    apart = dense + (queries.square[i] + points.square[point]) / 2 * (1 - SLACK)
                    for other in range(np.uintp(points.offsets[point]), np.uintp(points.offsets[point + 1])):
                        apart -= scratch.weight_of[np.uintp(points.term[other])] * points.weight[other]
                    if apart <= limit:
                        value = _or_zero(geometry, dense + _sparse_square(queries, i, points, point) / 2)
                        found.point[size], found.distance[size] = point, value
                        size += 1
                        limit = min(limit, _note(scratch.best, value, min(count_of(postings.counts, point), k)))

        # In this case no posting was passed over, so the points that were not met share no term with the query.
        for other in range(low, high if unshared <= limit else 0):
            value = _dense_square(geometry, queries, i, points, other) + (queries.square[i] + points.square[other]) / 2
            value = _or_zero(geometry, value)
            if value <= limit and scratch.met_by[other] != i + 1:
                found.point[size], found.distance[size] = other, value
                size += 1
                limit = min(limit, _note(scratch.best, value, min(count_of(postings.counts, other), k)))

        proposed, size = size, found.offsets[i]
        for at in range(size, proposed):
            found.point[size], found.distance[size] = found.point[at], found.distance[at]
            size += found.distance[at] <= limit
        found.offsets[i + 1] = size
        for at in range(queries.offsets[i], queries.offsets[i + 1]):
            scratch.weight_of[queries.term[at]] = 0.0
        if size >= MOST_CANDIDATES:
            return i + 1
    return len(queries.square)


class SparseDistance:
    """What an index needs to know of points that hold codes, each of which stands for a sparse vector."""

    geometry: Geometry

    def vectors(self, points: np.ndarray) -> Vectors:
        raise NotImplementedError


class InvertedIndex:
    min_step = 64

    def __init__(self, space: Space, distance: SparseDistance) -> None:
        self.distance, self.points = distance, (points := distance.vectors(space.points))
        length, signature = _suffixes_of(points)
        point = np.repeat(np.arange(len(space.points), dtype=np.int32), np.diff(points.offsets))
        base, ratio = distance.geometry.base, np.zeros(len(space.points))
        np.maximum.at(ratio, point, np.abs(points.weight) / base[points.term])
        step = length.max(initial=1e-300) / (LEVELS - 2)
        level = (length / step).astype(np.int32) + 1
        run = points.term.astype(np.int64)
        if len(space.groups):
            run = run * (int(space.groups[-1]) + 1) + space.groups[point]
        order = np.argsort(run * LEVELS - level)
        starts = np.r_[0, np.cumsum(np.bincount(points.term, minlength=len(base)))]
        point = point[order]
        sorted_columns = point, level[order] * step, ratio[point], signature[order]
        self.postings = _Postings(starts, *sorted_columns, space.groups, space.counts, float(points.square.min()))

    @np.errstate(over="ignore")
    def propose(self, queries: Queries) -> Neighbors:
        geometry, vectors = self.distance.geometry, self.distance.vectors(queries.points)
        count, size, k = len(queries.points), len(self.points.square), queries.k if queries.k < ALL else 0
        scratch = _Scratch(
            np.zeros(len(geometry.base)),
            np.zeros(size, np.int32),
            np.zeros((8, 256)),
            np.empty(SHORTLIST, np.int32),
            np.empty(k or 1),
        )
        room = MOST_CANDIDATES + size
        found = Neighbors(np.empty(count + 1, np.int64), np.empty(room, np.int32), np.empty(room))
        widest = float(queries.radius if geometry.is_cosine else np.square(float(queries.radius))) * WIDENING
        asked = vectors, *_suffixes_of(vectors), np.ascontiguousarray(queries.windows, np.int32), widest, k
        steps = count * (500 + len(self.points.term))
        done = _search(steps, geometry, self.points, self.postings, *asked, scratch, found)
        point, values = found.point[: found.offsets[done]], found.distance[: found.offsets[done]]
        return Neighbors(
            found.offsets[: done + 1], point.copy(), values.copy() if geometry.is_cosine else np.sqrt(values)
        )
