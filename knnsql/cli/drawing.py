"""Small tables and a curve, in plain text."""

from collections.abc import Callable, Sequence

from knnsql.cli.printing import aligned, column_widths, plain
lazy from knnsql.evaluation.tuning import Candidate

HEIGHT, WIDTH = 14, 60
MARKS = {"gaussian": "g", "triangular": "t", "exponential": "e", "inverse_square": "x", "distance": "+", "uniform": "o"}


def width(rows: Sequence[Sequence[object]]) -> int:
    """How many columns of the terminal a table takes."""
    return sum(column_widths(map(plain, row) for row in rows)) + 2 * (len(rows[0]) - 1)


def table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows after an empty line, with the first column to the left and the others to the right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = column_widths(cells)
    print()
    for line in cells:
        print(aligned(line, widths, [place > 0 for place in range(len(widths))]))


def curve(candidates: Sequence[Candidate], shown: Callable[[float], str]) -> None:
    """Print the score against k, with a mark for each weighting and a star on the best."""
    last, scores = candidates[-1].k, [candidate.score for candidate in candidates]
    low, high = min(scores), max(scores)
    height = HEIGHT if high > low else 1
    step = min(6, WIDTH // last) or WIDTH / last
    width = int((last - 1) * step) + 1
    lines = [[" "] * width for _ in range(height)]
    for k, weights, score, best in sorted(candidates, key=lambda one: (one.best, list(MARKS).index(one.weights))):
        line = round((high - score) / ((high - low) or 1) * (height - 1))
        lines[line][int((k - 1) * step)] = "*" if best else MARKS[weights]
    ticks = [shown(high - (high - low) * i / max(1, height - 1)) for i in range(height)]
    margin = max(map(len, ticks))
    for tick, marks in zip(ticks, lines, strict=True):
        print(f"{tick:>{margin}} | {''.join(marks)}".rstrip())
    every = next(every for every in (1, 5, 10, 20, 50, 100, 200, 500, 1000, 2000) if every * step >= 5)
    axis = "1"
    for k in range(max(2, every), last + 1, every):
        axis = axis.ljust(int((k - 1) * step)) + str(k)
    print(f"{'':{margin}} +{'-' * (width + 1)}\n{'k':>{margin}}   {axis}")
    key = [f"{MARKS[name]} {name}" for name in dict.fromkeys(candidate.weights for candidate in candidates)]
    print(f"{'':{margin}}   " + "   ".join([*key, "* best"]))
