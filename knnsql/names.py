"""How model and column names match."""

import re
import string
import unicodedata
from collections.abc import Iterable

from knnsql.errors import unknown

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_SPACES = str.maketrans("\u00a0\u2007\u202f", "   ")


def folded(name: str) -> str:
    """A name without its letter case, the form of its accents and the spaces around it."""
    return tidied(name.lower())


def tidied(text: str) -> str:
    """Text without the differences that nobody can see: outer spaces, no-break spaces and the form of accents."""
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text.translate(_SPACES).strip())


def words(name: str) -> list[str]:
    """A column name's words in lower case, as in Loan ID, loan_id or loanId."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())


def same(one: str, other: str) -> bool:
    """Whether DuckDB takes two names for one. It folds ASCII letters only."""
    return one.translate(_ASCII_LOWER) == other.translate(_ASCII_LOWER)


def find(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that is meant. One that DuckDB would match comes first."""
    loose, wanted = None, folded(name)
    for candidate in names:
        if folded(candidate) == wanted:
            if same(candidate, name):
                return candidate
            loose = loose or candidate
    return loose


def resolve(kind: str, name: str, names: Iterable[str], where: str = "") -> str:
    """Like `find`, but a name that matches none is an error that suggests the closest."""
    names = list(names)
    found = name if name in names else find(name, names)
    if found is None:
        raise unknown(kind, name, names, where)
    return found
