"""Exact k-nearest-neighbour classification and regression in DuckDB SQL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from knnsql.errors import Error

if TYPE_CHECKING:
    from knnsql.api import connect, fit, register, register_metric
    from knnsql.batch.job import score

__version__ = "0.3.1"
__all__ = ["Error", "connect", "fit", "register", "register_metric", "score"]

# Loaded on first use, so that `knnsql --help` does not wait for DuckDB and Arrow.
_HOMES = dict.fromkeys(["connect", "fit", "register", "register_metric"], "knnsql.api")
_HOMES["score"] = "knnsql.batch.job"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'knnsql' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
