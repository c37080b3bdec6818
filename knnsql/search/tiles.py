"""The tiled scan: a filter in 8-bit integers for Euclidean and cosine data with many effective dimensions.

Why it loses no neighbour. Each centred, weighted row z is stored as step * codes, with a step of its own, so an
outlier coarsens no other row. Its error e is at least |z - step * codes|. The squared distance between two
stored rows, S = N_q + N_a - 2 step_q step_a (codes_q . codes_a), needs only an exact integer product, and by the
triangle inequality the true distance lies within e_q + e_a of its root. S is formed in a few float32 operations
on terms no larger than N_q + N_a, so SLACK (N_q + N_a), 32 roundings' worth, covers them. If k examples have an
upper bound of at most R, a neighbour has a lower bound of at most R, widened for ties. So a point is dropped when
S > (R + e_q + e_a)², which `_survivors` tests with every square moved by SLACK in the point's favour. A row too
large for float32 has infinite error, and a comparison with NaN drops nothing.

Most tiles never come to that test. A tile's points are chosen to have nearly the same step and N, so its extremes give
a least product that any survivor must have. That bound adds three roundings, which SLACK covers too.

A query far outside the points has a large e_q. With its true N_q in S, that error only meets the point: S is within
2 e_q M of |q - a|², where M is the longest stored point, and so its root within 2 e_q M / (|q| - M) of |q - a|.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from knnsql.native.helpers import helper
from knnsql.native.kernel import Kernel
from knnsql.parallel import Workers
from knnsql.search.bounds import filter_radius
from knnsql.search.lanes import ALL_LANES, GROUP, LANES, aligned
from knnsql.search.neighbors import Neighbors, Queries, fetch_point
from knnsql.search.shortlist import ListCapacity, kth_bound, next_review
from knnsql.search.space import FAR, Space, inverse_norm
lazy from knnsql.search.products import QUERY_RANGE, products
lazy from knnsql.search.simd import (
    bit_count,
    choose,
    compress_store,
    convert,
    first_lane,
    first_lanes,
    fma,
    highest,
    load,
    load_lanes,
    lowest,
    root,
    rounded,
    splat,
    store,
    summed,
    vmax,
    vmin,
)

SLACK = 2.0**-19
# Rows are trusted between these sizes; float32 squares neither overflow nor vanish there.
SMALLEST, LARGEST = 1e-15, 1e15
# Bytes of tiles that every query visits before the next are read: they stay in the second-level cache.
CACHED_BYTES = 1 << 18
# Bytes of codes that are sorted together, to find the points that share a tile.
SORTED_BYTES = 1 << 21
# What is kept about each row. BASE is N - e² for a point, and the right side of the test for a query.
STEP, SQUARE, ERROR, BASE, REACH, RADIUS = range(6)
HELD, REVIEW, OFFSET = range(3)
# What is kept about each tile.
LEAST_BASE, MOST_ERROR, LEAST_INVERSE, MOST_INVERSE = range(4)
# No product of codes comes near this.
FAR_PRODUCT = 2.0**30


class Tiles(NamedTuple):
    codes: np.ndarray  # int32 (tile, quad, point): four bytes of a point, each plus 128
    facts: np.ndarray  # float32 (tile, STEP to BASE, point)
    point: np.ndarray  # int32 (tile, point): the row in the space, or -1
    extremes: np.ndarray  # float32 (LEAST_BASE to MOST_INVERSE, tile), of its points' BASE, ERROR and 1 / STEP
    longest: float = 0.0


class TileLists(NamedTuple):
    """For each query, its candidates with their bounds, and how far the search has come."""

    lower: np.ndarray
    upper: np.ndarray
    point: np.ndarray
    facts: np.ndarray  # float32 (query, STEP to RADIUS)
    progress: np.ndarray  # (query, HELD to OFFSET); the offset undoes the 128 in the points' bytes


class Scratch(NamedTuple):
    codes: np.ndarray  # int32 (group, quad, query): four bytes of a query
    starts: np.ndarray  # (query of a group, tile): as `_starts` gives them
    spill: np.ndarray  # (query of a group, point): products
    z: np.ndarray  # one query's coordinates
    row: np.ndarray  # its codes
    row_quads: np.ndarray  # the same bytes, as int32


@helper
def _quantise(
    space: Space, row: np.ndarray, inverse_length: float, top: int, offset: int, z: np.ndarray, codes: np.ndarray
) -> tuple[Any, float, float, int]:
    """Round a row to codes from -top to top, stored plus `offset`. Returns its step, N, e and the codes' sum."""
    d, peaks = len(row), splat(0, z)
    for at in range(0, d, LANES):
        real = first_lanes(d - at)
        raw = convert(load_lanes(row, at, real), np.float64) * inverse_length
        centred = convert((raw - load_lanes(space.centre, at, real)) * load_lanes(space.weights, at, real), z)
        store(z, at, centred)
        peaks = vmax(peaks, abs(centred))
    peak = highest(peaks)
    usable = SMALLEST < peak < LARGEST
    # Only eight steps to each power of two, so that many rows share one.
    fraction, exponent = math.frexp(peak / top if usable else 0)
    step = np.float32(math.ldexp(np.ceil(fraction * 16) / 16, exponent))
    inverse = np.float32(1 / step if usable else 0)
    sums = squares = errors = splat(0, z)
    for at in range(0, d, LANES):
        centred = choose(ALL_LANES if usable else 0, load(z, at), 0)
        whole = rounded(centred * inverse)
        store(codes, at, convert(convert(whole, np.int32) + offset, codes))
        lost = centred - whole * step
        # Whole numbers below 2^24, so these two are exact.
        sums, squares = sums + whole, fma(whole, whole, squares)
        errors = fma(lost, lost, errors)
    square = summed(convert(squares, np.float64)) * step * step
    # The margins cover the float32 rounding of z, of `lost` and of its sum.
    error = np.sqrt(summed(errors)) * 1.001 + np.sqrt(square) * 1e-6 + SMALLEST * d
    return step, square, error if peak < LARGEST else np.inf, int(summed(sums))


@Kernel
def _encode(space: Space, first: int, rows: np.ndarray, facts: np.ndarray, z: np.ndarray) -> None:
    """The codes and facts of as many points, from `first`, as `rows` has room for."""
    for at in range(len(rows)):
        i = first + at
        step, square, error, _ = _quantise(space, space.points[i], inverse_norm(space, i), 127, 128, z, rows[at])
        facts[at, STEP], facts[at, SQUARE], facts[at, ERROR] = step, square, error
        facts[at, BASE] = square * (1 - SLACK) - error * error * (1 + SLACK)


@Kernel
def _lay_out(tiles: Tiles, places: np.ndarray, first: int, order: np.ndarray, quads: np.ndarray, facts: Any) -> None:
    """Fill the tiles at these places with encoded points, in this order. The last point also fills any spare lanes."""
    for at, tile in enumerate(places):
        for lane in range(LANES):
            row = order[min(at * LANES + lane, len(order) - 1)]
            tiles.point[tile, lane] = first + row if at * LANES + lane < len(order) else -1
            for quad in range(tiles.codes.shape[1]):
                tiles.codes[tile, quad, lane] = quads[row, quad]
            for fact in range(BASE + 1):
                tiles.facts[tile, fact, lane] = facts[row, fact]
        own, extremes = tiles.facts[tile], tiles.extremes[:, tile]
        extremes[LEAST_BASE], extremes[MOST_ERROR] = lowest(load(own[BASE], 0)), highest(load(own[ERROR], 0))
        extremes[LEAST_INVERSE] = 1 / highest(load(own[STEP], 0))
        extremes[MOST_INVERSE] = 1 / lowest(load(own[STEP], 0))


@helper
def _starts(tiles: Tiles, tile: int, lists: TileLists, i: int) -> Any:
    """For 32 tiles, what to add to query i's products so that they are negative unless their point may survive."""
    extremes, mine = tiles.extremes, lists.facts[i]
    needed = fma(load(extremes[MOST_ERROR], tile), mine[REACH], load(extremes[LEAST_BASE], tile)) - mine[BASE]
    inverse = choose(needed > 0, load(extremes[LEAST_INVERSE], tile), load(extremes[MOST_INVERSE], tile))
    least = needed * (1 / abs(mine[STEP])) * inverse
    least = vmin(choose(least > -FAR_PRODUCT, least, -FAR_PRODUCT), FAR_PRODUCT)
    return lists.progress[i, OFFSET] + 1 - convert(least, np.int32)


@helper
def _survivors(dots: Any, steps: Any, errors: Any, bases: Any, facts: np.ndarray, i: int) -> int:
    """Lanes that pass N_a - e_a² - 2 step_q step_a dot - 2 reach e_a <= reach² - N_q, where reach = R + e_q."""
    left = fma(convert(dots, np.float32) * steps, facts[i, STEP], fma(errors, facts[i, REACH], bases))
    return ALL_LANES ^ (left > facts[i, BASE])


@helper
def _set_radius(space: Space, facts: np.ndarray, kth: float) -> None:
    """A query's STEP and REACH are stored times -2, as the test uses them."""
    facts[RADIUS] = min(facts[RADIUS], kth * (1 + SLACK) + space.zero + SMALLEST)
    reach = np.float64(facts[RADIUS]) + facts[ERROR]
    facts[REACH] = -2 * reach
    facts[BASE] = reach * reach * (1 + SLACK) - facts[SQUARE] * (1 - SLACK)


@helper
def _review(space: Space, lists: TileLists, i: int, k: int) -> None:
    """Shrink query i's radius to the k-th upper bound, and drop the candidates that are now outside it."""
    lower, upper, point, held = lists.lower[i], lists.upper[i], lists.point[i], lists.progress[i, HELD]
    _set_radius(space, lists.facts[i], kth_bound(upper, point, 0, held, space.counts, k))
    kept = 0
    for at in range(0, held, LANES):
        lows = load(lower, at)
        within = first_lanes(held - at) & ~(lows > lists.facts[i, RADIUS])
        compress_store(upper, kept, load(upper, at), within)
        compress_store(point, kept, load(point, at), within)
        compress_store(lower, kept, lows, within)
        kept += bit_count(within)
    lists.progress[i, HELD], lists.progress[i, REVIEW] = kept, max(k, next_review(kept))


@helper
def _length_between(space: Space, query: np.ndarray, point: int) -> float:
    """In float64, but summed across lanes. So it is several times quicker than `distance`, and as good for a bound."""
    row, inverse_length, total = space.points[point], inverse_norm(space, point), splat(0, query)
    for at in range(0, len(row), LANES):
        real = first_lanes(len(row) - at)
        delta = load_lanes(query, at, real) - convert(load_lanes(row, at, real), np.float64) * inverse_length
        delta = vmin(abs(delta) * load_lanes(space.weights, at, real), FAR)
        total = fma(delta, delta, total)
    return np.sqrt(summed(total))


@helper
def _sharpen(space: Space, query: np.ndarray, lists: TileLists, i: int, up_to: float) -> None:
    """Replace the bounds of candidates whose upper bound is at most `up_to` by their true distance."""
    lower, upper = lists.lower[i], lists.upper[i]
    for at in range(lists.progress[i, HELD]):
        if upper[at] <= up_to and upper[at] > lower[at] * (1 + 4 * SLACK) + 4 * SMALLEST:
            true = _length_between(space, query, lists.point[i, at])
            lower[at], upper[at] = min(true * (1 - SLACK), LARGEST), true * (1 + SLACK) + SMALLEST + space.zero


@helper
def _admit(tiles: Tiles, tile: int, dots: Any, mask: int, lists: TileLists, windows: np.ndarray, i: int) -> None:
    facts, mine, held = tiles.facts[tile], lists.facts[i], lists.progress[i, HELD]
    points = load(tiles.point[tile], 0)
    mask &= (points >= windows[i, 0]) & (points < windows[i, 1]) if len(windows) else points >= 0
    both = load(facts[SQUARE], 0) + mine[SQUARE]
    square = fma(convert(dots, np.float32) * load(facts[STEP], 0), mine[STEP], both)
    error = load(facts[ERROR], 0) + mine[ERROR]
    compress_store(lists.lower[i], held, root(vmax(square - both * SLACK, 0)) - error, mask)
    compress_store(lists.upper[i], held, root(vmax(square + both * SLACK, 0)) + error, mask)
    compress_store(lists.point[i], held, points, mask)
    lists.progress[i, HELD] = held + bit_count(mask)


@helper
def _begin(
    space: Space,
    longest: float,
    queries: np.ndarray,
    k: int,
    radius: float,
    lists: TileLists,
    codes: np.ndarray,
    z: np.ndarray,
    row: Any,
    quads: Any,
) -> None:
    for i in range(len(lists.facts)):
        step, square, error, total = _quantise(space, queries[min(i, len(queries) - 1)], 1.0, QUERY_RANGE, 0, z, row)
        for quad in range(codes.shape[1]):
            codes[i // GROUP, quad, i % GROUP] = quads[quad]
        if step and square > 25 * longest * longest:
            square = 0.0
            for j in range(queries.shape[1]):
                square += np.float64(z[j]) * z[j]
            error = 2.01 * error * longest / (np.sqrt(square) - longest) + np.sqrt(square) * 1e-6
        facts = lists.facts[i]
        facts[STEP], facts[SQUARE], facts[ERROR], facts[RADIUS] = -2 * step, square, error, np.inf
        _set_radius(space, facts, radius)
        lists.progress[i, HELD], lists.progress[i, REVIEW], lists.progress[i, OFFSET] = 0, k, -128 * total
        if i >= len(queries):  # it only fills the last group
            facts[REACH], facts[BASE] = -1, -np.inf


@helper
def _visit(space: Space, tiles: Tiles, tile: int, dots: Any, asked: Queries, lists: TileLists, i: int) -> bool:
    """List a tile's survivors for query i. False if that leaves too little room."""
    facts, room = tiles.facts[tile], lists.point.shape[1] - 2 * LANES
    mask = _survivors(dots, load(facts[STEP], 0), load(facts[ERROR], 0), load(facts[BASE], 0), lists.facts, i)
    if not mask:
        return True
    _admit(tiles, tile, dots, mask, lists, asked.windows, i)
    full = lists.progress[i, HELD] > room
    if full:
        _sharpen(space, asked.points[i], lists, i, np.inf)
    if full or lists.progress[i, HELD] >= lists.progress[i, REVIEW]:
        _review(space, lists, i, asked.k)
    return not full or lists.progress[i, HELD] <= room * 3 // 4


@Kernel
def _scan(space: Space, tiles: Tiles, asked: Queries, radius: float, lists: TileLists, scratch: Scratch) -> int:
    """Fill the lists. Returns how many queries, from the first, had room for all their candidates."""
    codes, starts, spill, z, row, row_quads = scratch
    # In the same kernel, since the range of a query's codes depends on the instructions that multiply them.
    _begin(space, tiles.longest, asked.points, asked.k, radius, lists, codes, z, row, row_quads)
    (count, quads), done = tiles.codes.shape[:2], len(asked.points)
    span = min(LANES, max(1, CACHED_BYTES // (quads * 4 * LANES)))
    for start in range(0, count, span):
        for first in range(0, done, GROUP):
            for member in range(GROUP):
                store(starts, member * LANES, _starts(tiles, start, lists, first + member))
            for tile in range(start, min(start + span, count)):
                sums = products(tiles.codes, tile * quads * LANES, codes, first * quads, quads, starts, tile - start)
                signs = sums[0]
                for member in range(1, GROUP):
                    signs = signs & sums[member]
                if not signs >= 0:
                    continue
                members = 0
                for member in range(GROUP):
                    store(spill, member * LANES, sums[member])
                    members |= ((sums[member] >= 0) != 0) << member
                members &= first_lanes(max(done - first, 0))
                while members:
                    member = first_lane(members)
                    members &= members - 1
                    added = starts[member * LANES + tile - start] - lists.progress[first + member, OFFSET]
                    dots = load(spill, member * LANES) - added
                    if not _visit(space, tiles, tile, dots, asked, lists, first + member):
                        done = first + member
                        break
    return done


@Kernel
def _finish(space: Space, queries: np.ndarray, k: int, lists: TileLists, offsets: np.ndarray, out: np.ndarray) -> None:
    """Measure the likeliest k, which halves the slack in the radius, and write out what is still within it."""
    offsets[0], count = 0, len(offsets) - 1
    for i in range(count):
        _review(space, lists, i, k)
    for i in range(count):
        following = min(i + 1, count - 1)
        for at in range(min(lists.progress[following, HELD], 16)):
            fetch_point(space.points, lists.point[following, at])
        _sharpen(space, queries[i], lists, i, lists.facts[i, RADIUS])
        _review(space, lists, i, k)
        offsets[i + 1] = offsets[i] + lists.progress[i, HELD]
        for at in range(lists.progress[i, HELD]):
            out[offsets[i] + at] = lists.point[i, at]


def _padded(d: int) -> int:
    return d + -d % LANES


class TiledScan:
    kernel = _scan
    min_step = 8 * GROUP

    def __init__(self, space: Space, workers: Workers) -> None:
        n, d = space.points.shape
        count, quads = -(-n // LANES), -(-d // 4)
        codes = aligned(count * quads * LANES, np.int32).reshape(count, quads, LANES)
        facts = aligned(count * 4 * LANES, np.float32).reshape(count, 4, LANES)
        tiles = Tiles(codes, facts, np.empty((count, LANES), np.int32), np.zeros((4, count + LANES), np.float32))
        # Tiles are shuffled: in a sorted table each would be nearer than the last, and all would survive.
        places = np.random.default_rng(0).permutation(count)

        def fill(some: slice) -> None:
            first, size = some.start * LANES, min(some.stop * LANES, n) - some.start * LANES
            rows, facts = np.empty((size, _padded(d)), np.uint8), np.empty((size, 4), np.float32)
            _encode.native(space, first, rows, facts, np.empty(_padded(d), np.float32))
            bits = facts.view(np.int32)  # which sort as positive floats do
            order = np.argsort(bits[:, STEP].astype(np.int64) << 32 | bits[:, SQUARE])
            _lay_out.native(tiles, places[some], first, order, rows.view(np.int32), facts)

        workers.map(fill, workers.spans(count, d * 2e-8, most=SORTED_BYTES // (LANES * d) + 1))
        self.space, self.capacity = space, ListCapacity()
        self.tiles = tiles._replace(longest=float(facts[:, SQUARE].max()) ** 0.5)

    @staticmethod
    def build_seconds(space: Space) -> float:
        n, d = space.points.shape
        return n * (d + 60) * 0.5e-9

    @staticmethod
    def min_seconds(space: Space) -> float:
        n, d = space.points.shape
        return n * (d + 16) * 1.5e-12

    def _attempt(self, asked: Queries, room: int) -> tuple[int, TileLists]:
        queries, radius = asked.points, filter_radius(self.space, asked)
        groups = -(-len(queries) // GROUP)
        shape = (groups * GROUP, room + 2 * LANES)
        lists = TileLists(
            np.empty(shape, np.float32),
            np.empty(shape, np.float32),
            np.empty(shape, np.int32),
            np.empty((shape[0], 6), np.float32),
            np.empty((shape[0], 3), np.int64),
        )
        codes = np.empty((groups, self.tiles.codes.shape[1], GROUP), np.int32)
        z, row = (np.empty(_padded(queries.shape[1]), kind) for kind in (np.float32, np.uint8))
        starts, spill = aligned(2 * GROUP * LANES, np.int32).reshape(2, -1)
        scratch = Scratch(codes, starts, spill, z, row, row.view(np.int32))
        return _scan.native(self.space, self.tiles, asked, radius, lists, scratch), lists

    def propose(self, queries: Queries) -> Neighbors:
        # Few enough queries that their codes and lists stay in cache beside the tiles.
        done, lists = self.capacity.fill(queries.take(slice(64 * GROUP)), self._attempt)
        offsets, out = np.empty(done + 1, np.int64), np.empty(lists.progress[:done, HELD].sum(), np.int32)
        _finish.native(self.space, queries.points, queries.k, lists, offsets, out)
        return Neighbors(offsets, out[: offsets[done]], np.empty(0))
