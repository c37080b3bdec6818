"""The one error that knnsql raises, and the phrases that its messages share."""

import difflib
import re
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class Error(Exception):
    """Something a user can put right. The message gives the value, what was expected and the way out."""


def listed(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut short when there are many."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def unknown(kind: str, name: object, choices: Iterable[str], where: str = "") -> Error:
    """The error for a name that is not among `choices`, with the closest one."""
    by_lower = {choice.lower(): choice for choice in choices}
    closest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[closest[0]]!r}?" if closest else ""
    known = f" Choose from {listed(by_lower.values())}." if by_lower else ""
    return Error(f"There is no {kind} {name!r}{where and ' in ' + where}.{hint}{known}")


def words_of(error: BaseException) -> str:
    """An error's message, without the wrapping that DuckDB puts around a knnsql error raised inside SQL."""
    ours = re.search(r"while executing the UDF: Error: (.*?)(?:\n\nAt:\n|\n\nLINE \d+:|$)", str(error), re.DOTALL)
    return ours[1] if ours else str(error)


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an optional extra, or say which extra is missing."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"This needs knnsql's {extra!r} extra, which is not installed ({error}). "
            f"Install knnsql again with [{extra}] after its path, as in pip install '.[{extra}]' in a clone."
        ) from error
