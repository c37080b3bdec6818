"""What a command prints: results on standard output, notes, progress and errors on standard error."""

import logging
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
lazy import tempfile

lazy import duckdb
lazy from duckdb import DuckDBPyRelation
lazy from rich.cells import cell_len
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from knnsql.errors import Error, words_of
lazy from knnsql.store.files import outputs
lazy from knnsql.store.quoting import joined
lazy from knnsql.store.sources import NUMBERS

ROWS_ON_A_TERMINAL = 40
ROWS_THAT_SET_WIDTHS = 10_000
ROWS_THAT_DUCKDB_COUNTS = 10_000

_CONTROLS = {code: repr(chr(code))[1:-1] for code in chain(range(32), range(127, 160))}


def plain(value: object) -> str:
    """A value as one line that cannot steer a terminal."""
    return str(value).translate(_CONTROLS)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar stands in for sys.stderr while it is shown.
        sys.stderr.write("".join(plain(line) + "\n" for line in self.format(record).split("\n")))


def print_notes(quiet: bool) -> None:
    """Send knnsql's notes to standard error."""
    log = logging.getLogger("knnsql")
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.WARNING if quiet else logging.INFO)


@contextmanager
def progress(description: str, quiet: bool, total: float | None = None) -> Iterator[Callable[..., None]]:
    """A progress bar on a terminal. Yields `update(completed=..., advance=..., total=..., description=...)`."""
    if quiet or not sys.stderr.isatty():
        yield lambda **changes: None
        return
    title = TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        bar.console.show_cursor()  # A job that is killed could not bring it back.
        task = bar.add_task(description, total=total)
        yield lambda **changes: bar.update(task, **changes)


def complain(error: BaseException) -> None:
    """Print an error as one paragraph."""
    words = words_of(error) or type(error).__name__
    if isinstance(error, MemoryError) or "Out of Memory Error: " in words:
        cause = re.search(r"Out of Memory Error: (.*)", words)
        detail = f" ({cause[1].rstrip('.')})" if cause else ""
        words = f"There is not enough memory{detail}. Use fewer rows or columns, or give the command more memory."
    if not re.match(r"[A-Za-z ]*Error: ", words):
        words = f"Error: {words}"
    print("\n".join(plain(line) for line in words.expandtabs(1).splitlines() if line.strip()), file=sys.stderr)


def show(relation: DuckDBPyRelation, form: str) -> None:
    """Print a result. Only a table on a terminal is ever cut short."""
    if form != "table":
        _show_as_file(relation, form)
    elif relation.columns == ["explain_key", "explain_value"]:
        print("\n".join(plan for _, plan in relation.fetchall()))
    elif sys.stdout.isatty():
        _show_on_terminal(relation, shutil.get_terminal_size().columns)
    else:
        _show_whole_table(relation)
    sys.stdout.flush()


def write(relation: DuckDBPyRelation, path: str) -> int:
    """Write a result to a file. The writer works through a temporary view, which no list of tables should show."""
    if re.search(r"(?i)\b(show\s|information_schema\.|duckdb_(views|columns)\b)", relation.sql_query()):
        relation = relation.materialize()
    try:
        return outputs.write(relation, path)
    except duckdb.Error as error:
        # The line that DuckDB points at is the writer's, which the user never typed.
        raise Error(words_of(error).partition("\n\nLINE ")[0]) from error


def show_facts(facts: Mapping[str, object]) -> None:
    """Print names and values, one pair to a line, leaving out what is empty."""
    width = max(map(len, facts))
    for name, value in facts.items():
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        if text not in (None, ""):
            print(f"{name.replace('_', ' '):{width}}  {plain(f'{text:,}' if type(text) is int else text)}")


def _show_as_file(relation: DuckDBPyRelation, extension: str) -> None:
    """The very bytes that -o would write, and none of them if the query fails halfway."""
    with tempfile.TemporaryDirectory(prefix="knnsql-") as folder:
        path = f"{folder}/result.{extension}"
        write(relation, path)
        with open(path, "rb") as result:
            shutil.copyfileobj(result, sys.stdout.buffer)


def _show_on_terminal(relation: DuckDBPyRelation, width: int) -> None:
    """One row that is too wide for the window is shown whole, a column to a line."""
    relation = relation.limit(ROWS_THAT_DUCKDB_COUNTS).materialize()  # The statement must run only once.
    if len(relation) == 1:
        names, [cells] = [plain(name) for name in relation.columns], _as_text(relation)
        # DuckDB's table has a row of types, and three characters between columns.
        if sum(each + 3 for each in column_widths([names, map(str, relation.types), cells])) >= width:
            widths = [max(map(_width, names)), 0]
            print("\n".join(aligned(pair, widths, [False, False]) for pair in zip(names, cells, strict=True)))
            return
    relation.show(max_rows=ROWS_ON_A_TERMINAL, max_width=width)


def _as_text(relation: DuckDBPyRelation) -> Iterator[list[str]]:
    columns = joined(t"coalesce(#{place + 1}::VARCHAR, 'NULL')" for place in range(len(relation.columns)))
    texts = relation.project(str(columns))  # DuckDB would take a subclass of str for one column's name.
    return ([plain(cell) for cell in row] for row in texts.iter_rows())


def _show_whole_table(relation: DuckDBPyRelation) -> None:
    """DuckDB's own table stops at 10,000 rows, so a pipe or a file gets this one."""
    names = [plain(name) for name in relation.columns]
    right = [kind.id in NUMBERS for kind in relation.types]
    rows = _as_text(relation)
    first = list(islice(rows, ROWS_THAT_SET_WIDTHS))
    widths = column_widths([names, *first])
    lines = chain([names, ["-" * width for width in widths]], first, rows)
    sys.stdout.writelines(aligned(cells, widths, right) + "\n" for cells in lines)


def column_widths(rows: Iterable[Iterable[str]]) -> list[int]:
    return [max(map(_width, column)) for column in zip(*rows, strict=True)]


def aligned(cells: Iterable[str], widths: Sequence[int], right: Sequence[bool]) -> str:
    """One line of a table, with each cell to the right or the left of its column."""
    padded = []
    for cell, width, to_right in zip(cells, widths, right, strict=True):
        padding = " " * (width - _width(cell))
        padded.append(padding + cell if to_right else cell + padding)
    return "  ".join(padded).rstrip(" ")


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
