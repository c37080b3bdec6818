"""The row of totals that people put below a table, which would pass for one more example."""

import math
import re
from collections import deque

from knnsql.errors import Error
from knnsql.store.files.cells import Cells, Row
from knnsql.store.files.header import filled
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.shapes import MEAN, TOTAL, Shapes


def find_totals(cells: Cells, shapes: dict[int, Shapes], options: ReadOptions) -> set[int]:
    """The lines to leave out. They are asked about, unless the options say what to do."""
    totals = [] if options.totals == "keep" else _totals(cells, shapes)
    if totals and options.totals != "drop":
        line, row = totals[-1]
        raise Error(
            f"{cells.file.name}, {cells.unit} {line} looks like a row of totals: {', '.join(filled(row)[:6])}. "
            "Give --totals drop to leave it out, or --totals keep if it is a row like the others."
        )
    return {line for line, _ in totals}


def _totals(cells: Cells, shapes: dict[int, Shapes]) -> list[Row]:
    """The last row, if it is labelled as totals, or if it has a gap that no other row has and its numbers are sums.

    A row of means counts too. Rows labelled as subtotals come before it in the list.
    """
    has_sum = any(map(_sum_in, shapes.values()))
    gappy = [i for i, seen in shapes.items() if "blank" in seen and len(seen) > 1]
    means = [i for i, seen in shapes.items() if "mean" in seen and seen["mean"].cells == 1]
    if not (means or any("total" in seen for seen in shapes.values()) or (gappy and has_sum)):
        return []

    gaps = dict.fromkeys(gappy, 0)
    last: deque[Row] = deque(maxlen=2)
    for line, row in cells.rows():
        if filled(row):
            last.append((line, row))
            for i in gaps:
                gaps[i] += not row[i].strip()
    line, row = last[-1]
    first = next(i for i, cell in enumerate(row) if cell.strip())
    has_gap = any(count == 1 and not row[i].strip() for i, count in gaps.items())
    if re.fullmatch(TOTAL, row[first].strip()) and "total" in shapes[first]:
        labelled = [(at, other) for at, other in cells.rows() if re.fullmatch(TOTAL, other[first].strip())]
        is_alone = sum(other[first].strip() == row[first].strip() for _, other in labelled) == 1
        if not (has_gap or is_alone or len(filled(row)) < len(row)):
            return []
        return [each for each in labelled if each[0] == line or each[1][first].strip().lower().startswith("sub")]
    numbers = {i: float(cell) for i, cell in enumerate(row) if re.fullmatch(r" *-?[0-9]+(\.[0-9]+)? *", cell)}
    if first in means and re.fullmatch(MEAN, row[first].strip()):
        if re.fullmatch(TOTAL, last[0][1][first].strip()):
            return list(last)
        return [(line, row)] if numbers and all(_is_mean(row[i].strip(), shapes[i]) for i in numbers) else []
    are_sums = numbers and all(math.isclose(2 * value, _total(shapes[i])) for i, value in numbers.items())
    return [(line, row)] if has_gap and are_sums else []


def _total(seen: Shapes) -> float:
    return sum(each.total or 0 for each in seen.values())


def _is_mean(cell: str, seen: Shapes) -> bool:
    """Whether a cell is the mean of its column, to as many places as it shows."""
    count = sum(each.cells for each in seen.values() if each.total is not None)
    places = len(cell.partition(".")[2])
    return count > 2 and math.isclose(float(cell), _total(seen) / count, abs_tol=0.51 / 10**places)


def _sum_in(seen: Shapes) -> bool:
    """Whether the largest of four numbers or more is the sum of the others."""
    numbers = [each for each in seen.values() if each.most is not None]
    most = max((each.most or 0 for each in numbers), default=0)
    return most > 0 and sum(each.cells for each in numbers) > 3 and math.isclose(2 * most, _total(seen))
