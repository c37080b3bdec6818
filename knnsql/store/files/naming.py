"""What a file's columns are called."""

from knnsql.errors import Error
from knnsql.names import find, folded
from knnsql.store.files.cells import Cells
from knnsql.store.files.shapes import Shapes


def column_names(cells: Cells, shapes: dict[int, Shapes]) -> dict[int, str]:
    """The columns that have a name or a value. One with no name is called by its position, as DuckDB calls it."""
    names: dict[int, str] = {}
    taken: dict[str, int] = {}
    for i, name in enumerate([_first_name(cells, shapes), *cells.names[1:]]):
        if name or shapes[i].keys() - {"blank"}:
            names[i] = (name.strip() if cells.is_grid else name) or f"column{i}"
            if (first := taken.setdefault(folded(names[i]), i)) != i:
                raise Error(f"{cells.file.name} calls columns {first + 1} and {i + 1} both {name!r}. Rename one.")
    return names


def _first_name(cells: Cells, shapes: dict[int, Shapes]) -> str:
    """pandas and R put row numbers in a first column with no name. Called row_id, they are taken for no feature."""
    is_index = not cells.names[0] and any(cells.names) and shapes[0].keys() == {"whole"}
    return "row_id" if is_index and not find("row_id", cells.names) else cells.names[0]
