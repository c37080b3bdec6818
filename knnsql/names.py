"""How model and column names match."""

import string
import unicodedata
from collections.abc import Iterable

from knnsql.errors import unknown

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def folded(name: str) -> str:
    """A name without its letter case, the form of its accents and the spaces around it."""
    return unicodedata.normalize("NFC", name.strip().lower())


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
