"""How model and column names match."""

import string
import unicodedata
from collections.abc import Iterable

from knnsql.errors import unknown

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def folded(name: str) -> str:
    """A name without its letter case, the form of its accents and the spaces around it."""
    return unicodedata.normalize("NFC", name.strip().lower())


def find(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that is meant. DuckDB folds ASCII letters only, so a match of that kind comes first."""
    loose = None
    strict, wanted = name.translate(_ASCII_LOWER), folded(name)
    for candidate in names:
        if folded(candidate) == wanted:
            if candidate.translate(_ASCII_LOWER) == strict:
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
