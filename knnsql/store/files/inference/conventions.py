"""The decimal mark and the date order that a file is written with.

The only evidence for the mark is a column that is itself read as numbers, and for the order the same column of dates.
A file with no evidence follows the other files of its format and separator. What is still open is asked about.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from knnsql.names import folded
from knnsql.notices import warn
from knnsql.store.files.cells import Cells
from knnsql.store.files.inference.shapes import INTEGERS, MARKS, MISSING, NUMBERS
from knnsql.store.files.kinds import PASSED_THROUGH
from knnsql.store.files.options import ReadOptions, ask, with_option


@dataclass
class Conventions:
    """The evidence in one file, whose columns are to be read as `kinds`.

    `shared` is that of the other files with its format and separator, by column name for dates and under None for
    the decimal mark. `comma_file` finds an input of any format that has decimal commas.
    """

    cells: Cells
    kinds: dict[int, str | None]
    options: ReadOptions
    shared: dict[str | None, set[str]] = field(default_factory=dict)
    comma_file: Callable[[], str | None] = lambda: None
    used_shared: bool = False

    def found(self, i: int) -> set[str]:
        return self.cells.shapes[i].keys() - MISSING

    @property
    def expects_point(self) -> bool:
        """Between commas and in JSON, a decimal comma is the exception."""
        return self.cells.delimiter == "," or not self.cells.is_grid

    def is_numeric(self, i: int) -> bool:
        """Whether a column is read as numbers. One that only might be is left as text, which changes nothing."""
        found = self.found(i)
        if self.kinds[i] in ("number", "exact"):
            return found <= NUMBERS | {"code"}
        if not found <= NUMBERS or found == {"address"} or found - INTEGERS == {"float_or_code"}:
            return False
        if self.options.decimal == "," or _marks(found) != {","} or "grouped_comma" in found:
            return True
        if found <= {"point_groups", "address"}:  # 555.123.456 may be a telephone number.
            return any(self.found(j) & {"comma", "grouped_comma"} and self.is_numeric(j) for j in self.kinds)
        if self.cells.delimiter == ";" or self.cells.file.format == "workbook":
            return True
        # "1,2" may be a list of two items.
        return not (self._has_points or (self.expects_point and self.kinds[i] in PASSED_THROUGH))

    @cached_property
    def _has_points(self) -> bool:
        shapes = {shape for i in self.kinds if self.found(i) <= NUMBERS for shape in self.found(i)}
        return "." in _marks(shapes) or (self.options.decimal == "." and "point_or_group" in shapes)

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks that the file shows. A sheet's number cells say nothing of how its text was typed."""
        columns = [i for i, kind in self.kinds.items() if kind in (None, "any", "number", "exact", *PASSED_THROUGH)]
        marks = _marks(shape for i in columns if self.is_numeric(i) for shape in self.found(i))
        return marks - {"."} if self.cells.file.format == "workbook" else marks

    def share(self, shared: dict[str | None, set[str]], comma_file: Callable[[], str | None]) -> None:
        self.shared, self.comma_file = shared, comma_file
        shared.setdefault(None, set()).update(self.marks)
        for i in self.kinds:
            shared.setdefault(folded(self.cells.names[i]), set()).update(self.found(i) & {"dmy", "mdy"})

    def _evidence(self, own: set[str], key: str | None) -> set[str]:
        self.used_shared |= not own and bool(self.shared.get(key))
        return own or self.shared.get(key, set())

    def date_orders(self, i: int) -> list[str]:
        """The orders that a column of dates may be in: dmy, mdy or both."""
        if self.options.date_format:
            return [self.options.date_format]
        return sorted(self._evidence(self.found(i) & {"dmy", "mdy"}, folded(self.cells.names[i])) or ["dmy", "mdy"])

    def decimal_mark(self, i: int) -> str:
        """The mark for cells such as 34.500, which could be 34.5 or 34500."""
        found = self.found(i)
        ambiguous = found & {"point_or_group", "comma_or_group"}
        if not ambiguous or i in self.cells.beyond_double:
            return "."
        if self.options.decimal or len(_marks(found)) == 1:
            return self.options.decimal or min(_marks(found))
        value, reason = self.cells.shapes[i][min(ambiguous)].example, ""
        marks = self._evidence(self.marks, None) if "," in value or not self.expects_point else self.marks
        if marks == {"."} or (marks == {","} and not self.expects_point):
            return min(marks)
        if self.expects_point and (other := self.cells.file.name if "," in self.marks else self.comma_file()):
            reason = f", since {other} has decimal commas"
        elif self.expects_point and "," not in value:
            if any("comma" in self.found(j) and self.found(j) <= NUMBERS for j in self.kinds):
                place = f"{self.cells.file.name}, column {self.cells.names[i]!r}"
                doubt = f"the point in {value} is read as decimal, though a column of text has cells such as 1,2"
                warn(with_option(f"{place}: {doubt}. If it marks thousands, give --decimal ','.", decimal=","))
            return "."
        written, other = (".", ",") if "." in value else (",", ".")
        digits = value.replace("−", "-")
        raise ask(
            f"{self.cells.locate(i, value)} has {value!r}, which could be {float(digits.replace(',', '.')):g} or "
            f"{digits.replace(written, '')}{reason}. Give --decimal '{written}' for the first, or --decimal '{other}' "
            "for the second.",
            decimal=written,
        )


def _marks(shapes: Iterable[str]) -> set[str]:
    return {MARKS[shape] for shape in shapes if shape in MARKS}
