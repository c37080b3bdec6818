"""What replacing a model changed in its options, which take their defaults wherever they are not given again."""

from dataclasses import asdict
from typing import Any

from duckdb import DuckDBPyConnection

from knnsql.errors import Error, listed
from knnsql.store.catalog import Catalog
from knnsql.store.sources import value_of


def stored_options(con: DuckDBPyConnection, name: str) -> dict[str, Any]:
    """Empty if there is no such model, or if its row is damaged."""
    try:
        return asdict(Catalog(con, value_of(con, t"SELECT current_database()")).definition(name).options)
    except Error:
        return {}


def describe_changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """A phrase for each option that differs, such as "k from 3 to 5"."""
    return [_change(option, old, after[option]) for option, old in before.items() if after.get(option, old) != old]


def _change(option: str, old: Any, new: Any) -> str:
    if isinstance(old, tuple) and isinstance(new, tuple) and set(old) != set(new):
        sides = {"adding": [one for one in new if one not in old], "dropping": [one for one in old if one not in new]}
        return f"{option}, " + " and ".join(f"{verb} {listed(names)}" for verb, names in sides.items() if names)
    return f"{option} from {_format(old)} to {_format(new)}"


def _format(value: Any) -> str:
    if isinstance(value, dict):
        value = tuple(f"{key}={factor:g}" for key, factor in value.items())
    return "none" if not value else f"[{listed(value)}]" if isinstance(value, tuple) else str(value)
