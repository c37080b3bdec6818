"""The kinds of column that a caller may ask for. A kind says how a column of text is typed.

Every cell must have the type, or it is an error:
    number, date, list   As a model's features are. A number may be rounded to DOUBLE.
    exact                A number with all its digits.

The type is inferred, and the column stays text if a cell does not have it:
    any                  With no further rule.
    None                 The same, but a column called id is an id.
    boolean              Also TRUE and False. 1 and 0 stay numbers, and Yes and No stay text.
    id, category, class  Numbers only if that keeps their spellings. In a class, NA is missing.

The column only passes through, so nothing in it is an error:
    unused               Typed only where nothing is in doubt.
    copied               It goes to an output, and is typed only if it would be written as it was read.
    verbatim             It goes from CSV to CSV, as text with the spaces around it.

The kind "text" is never typed.
"""

import re
from collections.abc import Mapping

from knnsql.names import folded

type Wanted = Mapping[str, str] | None  # The kinds of some columns, by name.

PASSED_THROUGH = ("unused", "copied", "verbatim")
NUMBER_TYPE = r"(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\))"

_SQL_TYPES = {
    "number": NUMBER_TYPE,
    "list": NUMBER_TYPE + r"\[\d*\]",
    "date": r"DATE|TIMESTAMP[\w ]*",
    "boolean": "BOOLEAN",
    "text": r"VARCHAR[\w .]*|ENUM\(.*\)|UUID|BLOB",
}


def wanted_kind(sql_type: str) -> str:
    """The kind to read a file's column as, when it is bound for a column of this type."""
    return next((kind for kind, types in _SQL_TYPES.items() if re.fullmatch(types, sql_type, re.DOTALL)), "unused")


def by_folded_name(wanted: Wanted) -> dict[str, str]:
    return {folded(name): kind for name, kind in (wanted or {}).items()}
