"""Dot products of bytes: six queries against a tile of 32 points, in the best instructions the processor has.

A tile holds unsigned bytes as (quad, point, 4): four features of a point side by side. Queries are signed.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from knnsql.search.lanes import GROUP, LANES
from knnsql.search.simd import (
    FEATURES,
    I8,
    I16,
    I32,
    I64,
    Vector,
    address,
    call,
    dot_of_halves,
    intrinsic,
    lanes,
    spread,
)

_WIDTH = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4  # points in a register
_FUSED = "avx512vnni" in FEATURES or ("avxvnni" in FEATURES and _WIDTH == 8)
# Without the fused instruction x86 adds two products in 16 bits, and 2 * 255 * 63 just fits.
QUERY_RANGE = 127 if _FUSED or _WIDTH == 4 else 63


def _add_quads(b: Any, total: Any, points: Any, query: Any) -> Any:
    """total + the four products in each 32-bit lane."""
    if _FUSED:
        return call(b, f"x86.avx512.vpdpbusd.{32 * _WIDTH}", total.type, total, points, query)
    octets, pairs = ir.VectorType(I8, 4 * _WIDTH), ir.VectorType(I16, 2 * _WIDTH)
    if _WIDTH > 4:
        first = "x86.avx512.pmaddubs.w.512" if _WIDTH == 16 else "x86.avx2.pmadd.ub.sw"
        second = "x86.avx512.pmaddw.d.512" if _WIDTH == 16 else "x86.avx2.pmadd.wd"
        halves = call(b, first, pairs, b.bitcast(points, octets), b.bitcast(query, octets))
        return b.add(total, call(b, second, total.type, halves, spread(b, I16(1), pairs.count)))
    # Portable: the even bytes, then the odd ones, as 16-bit numbers whose products are added in pairs.
    points, query, eight = b.bitcast(points, pairs), b.bitcast(query, pairs), spread(b, I16(8), pairs.count)
    for a, q in ((b.shl(points, eight), b.shl(query, eight)), (points, query)):
        total = b.add(total, dot_of_halves(b, b.lshr(a, eight), b.ashr(q, eight)))
    return total


@intrinsic
def products(_: Any, tiles: Any, tile_at: Any, codes: Any, codes_at: Any, quads: Any, starts: Any, at: Any) -> Any:
    """A vector of products for each of six queries. Those of query i have starts[at + 32 i] added.

    `tiles` and `codes` hold quads as int32, and `codes` has a row of six for each quad.
    """
    result = types.UniTuple(Vector(types.int32), GROUP)

    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        register = ir.VectorType(I32, _WIDTH)

        def code(row: Any, member: int) -> Any:
            place = b.add(values[3], b.add(b.mul(row, I64(GROUP)), I64(member)))
            return spread(b, b.load(address(context, b, codes, values[2], place, I32)), _WIDTH)

        def start(member: int) -> Any:
            place = b.add(values[6], I64(member * LANES))
            return spread(b, b.load(address(context, b, starts, values[5], place, I32)), _WIDTH)

        parts: list[list[Any]] = [[] for _ in range(GROUP)]
        # Two registers of points at a time: twelve totals are enough to hide the latency, and few enough not to spill.
        for first in range(0, LANES, 2 * _WIDTH):
            totals = [[cgutils.alloca_once_value(b, start(m)) for _ in range(2)] for m in range(GROUP)]
            with cgutils.for_range(b, values[4]) as loop:
                place = b.add(values[1], b.add(b.mul(loop.index, I64(LANES)), I64(first)))
                source = address(context, b, tiles, values[0], place, register)
                points = [b.load(b.gep(source, [I64(half)]), align=1) for half in range(2)]
                for member, pair in enumerate(totals):
                    query = code(loop.index, member)
                    for total, half in zip(pair, points, strict=True):
                        b.store(_add_quads(b, b.load(total), half, query), total)
            for part, pair in zip(parts, totals, strict=True):
                part.extend(b.load(total) for total in pair)
        for part in parts:
            while len(part) > 1:
                part[:] = [lanes(b, x, range(2 * x.type.count), y) for x, y in zip(part[::2], part[1::2], strict=True)]
        return context.make_tuple(b, result, [part[0] for part in parts])

    return result(tiles, types.intp, codes, types.intp, types.intp, starts, types.intp), emit
