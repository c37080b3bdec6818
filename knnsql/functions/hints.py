"""Advice for a table function's argument that landed in the wrong parameter."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from knnsql.errors import NAMED_WITH_COLON, Error
from knnsql.names import find


def hints_for(given: dict[str, Any], models: Callable[[], Iterable[str]]) -> dict[str, str]:
    """Advice for each suspect argument, by the text with which an error would quote it."""
    hints = {}
    # DuckDB compares the two sides of label = 'y', and passes the result by position.
    if any(value is False for value in given.values()):
        hints["False"] = NAMED_WITH_COLON
    first = next(iter(given.values()), None)
    lacks_model = "model" in given and given["model"] is None and "source" not in given
    if lacks_model and isinstance(first, str) and find(first, models()):
        hints[repr(first)] = f"To name the model, write model := {first!r}."
    return hints


@contextmanager
def with_hints(hints: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Error as error:
        for quoted, advice in hints.items():
            if quoted in str(error):
                raise Error(f"{error} {advice}") from None
        raise
