"""The row of totals that people put below a table, which would pass for one more example."""

import math
import re
from collections import deque

from knnsql.store.files.cells import Cells, Row
from knnsql.store.files.header import filled
from knnsql.store.files.shapes import TOTAL, Shapes


def find_totals(cells: Cells, shapes: dict[int, Shapes]) -> Row | None:
    """The last row, if it is labelled as totals, or if it has a gap that no other row has and its numbers are sums."""
    sums = {i: _sum_in(seen) for i, seen in shapes.items()}
    gappy = [i for i, seen in shapes.items() if "blank" in seen and len(seen) > 1]
    if not any("total" in seen for seen in shapes.values()) and not (gappy and any(sums.values())):
        return None

    gaps = dict.fromkeys(gappy, 0)
    last: deque[Row] = deque(maxlen=1)
    for line, row in cells.rows():
        if filled(row):
            last.append((line, row))
            for i in gaps:
                gaps[i] += not row[i].strip()
    line, row = last[0]
    first = next(i for i, cell in enumerate(row) if cell.strip())
    has_gap = any(count == 1 and not row[i].strip() for i, count in gaps.items())
    if re.fullmatch(TOTAL, row[first].strip()) and "total" in shapes[first]:
        return (line, row) if has_gap or shapes[first]["total"].cells == 1 or len(filled(row)) < len(row) else None
    numbers = {i: float(cell) for i, cell in enumerate(row) if re.fullmatch(r" *-?[0-9]+(\.[0-9]+)? *", cell)}
    are_sums = numbers and all(math.isclose(2 * value, _total(shapes[i])) for i, value in numbers.items())
    return (line, row) if has_gap and are_sums else None


def _total(seen: Shapes) -> float:
    return sum(each.total or 0 for each in seen.values())


def _sum_in(seen: Shapes) -> bool:
    """Whether the largest of four numbers or more is the sum of the others."""
    numbers = [each for each in seen.values() if each.most is not None]
    most = max((each.most or 0 for each in numbers), default=0)
    return most > 0 and sum(each.cells for each in numbers) > 3 and math.isclose(2 * most, _total(seen))
