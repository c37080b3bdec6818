"""A model's options: each one's default, meaning and check. SQL, Python and the CLI all read them from here."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

from knnsql.errors import Error, unknown

MAX_K = 10_000
DEFAULT_MAX_K = 50  # the largest k that tuning tries, unless it is told
MAX_FEATURES = 4_096
MAX_MAGNITUDE = 1e100

# A stored model may use a registered metric of any other name, even one that has since become a built-in.
FORMAT_1_METRICS = ("euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "hamming")
METRICS = (*FORMAT_1_METRICS, "haversine", "mahalanobis", "learned")
SPARSE_METRICS = ("euclidean", "cosine")  # those that can compare text, sets and sparse vectors
WEIGHTS = ("uniform", "distance", "inverse_square", "exponential", "triangular", "gaussian")
KERNELS = WEIGHTS[-2:]  # they weigh a distance against that of the next example beyond the neighbours
TIES = ("share", "all", "first")
OBJECTIVES = {"classify": ("error", "balanced_error", "brier", "auc"), "regress": ("mse", "mae")}

type Check = Callable[[str, Any], Any]


def number(name: str, value: Any) -> float:
    """A finite number, which the command line gives as text."""
    try:
        if not isinstance(value, bool) and isinstance(value, Real | Decimal | str) and math.isfinite(float(value)):
            return float(value)
    except ValueError:
        pass
    raise Error(f"{name} is {value!r}, but it must be a finite number.")


def checked_k(name: str, value: Any) -> int:
    """A number of neighbours within the stated limit."""
    k = number(name, value)
    if k != int(k) or not 1 <= k <= MAX_K:
        raise Error(
            f"{name} is {k:,.12g}, but it must be a whole number from 1 to {MAX_K:,}. Choose one in that range."
        )
    return int(k)


def checked_call_k(k: Any) -> int | str | None:
    """The k of a call, which may be absent or 'all'."""
    return k if k is None else "all" if str(k).lower() == "all" else checked_k("k", k)


def check_width(features: int) -> None:
    if features > MAX_FEATURES:
        raise Error(
            f"There are {features:,} features once lists are spread, but the limit is {MAX_FEATURES:,}. "
            "Name fewer features, or shorten the lists."
        )


def one_of(*choices: str) -> Check:
    """The check for an option with a few named values."""

    def check(name: str, value: Any) -> str:
        if str(value).lower() not in choices:
            raise unknown(f"{name} value", value, choices)
        return str(value).lower()

    return check


_objective = one_of(*OBJECTIVES["classify"], *OBJECTIVES["regress"])


def _name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise Error(f"{name} is {value!r:.60}, but it must be a name. Write it as text, in quotes.")
    return value


def _names(name: str, value: Any) -> tuple[str, ...]:
    many = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return tuple(_name(name, item) for item in (value if many else [value]))


def _k(name: str, value: Any) -> int | str:
    return str(value).lower() if str(value).lower() in ("auto", "all") else checked_k(name, value)


def _values(name: str, value: Any) -> tuple[str, ...]:
    """Single values, as text."""
    values = value if isinstance(value, list | tuple | set) else [value]
    if odd := [item for item in values if isinstance(item, Mapping | list | tuple)]:
        raise Error(f"{name} has {odd[0]!r:.60}, but it takes single values, such as -9999 or '?'.")
    return tuple(str(item) for item in values if item is not None)


def _value(name: str, value: Any) -> str:
    return _values(name, [value])[0]


def _radius(name: str, value: Any) -> float:
    if number(name, value) < 0:
        raise Error(f"{name} is {value}, but a distance is 0 or more.")
    return float(value)


def _horizon(name: str, value: Any) -> float | str:
    """A number in the time column's units, or the text of an interval, which fit turns into days."""
    if isinstance(value, timedelta):
        return f"{value.days} days {value.seconds}.{value.microseconds:06} seconds"
    if isinstance(value, str) and not re.fullmatch(r"[-+\d.e ]+", value):
        return value
    if number(name, value) <= 0:
        raise Error(f"{name} is {value}, but it must be a length of time above 0, such as '1 month'.")
    return float(value)


def probability(name: str, value: Any) -> float:
    if not 0 <= number(name, value) <= 1:
        raise Error(f"{name} is {value}, but it must be a probability from 0 to 1, such as 0.2.")
    return float(value)


def checked_coverage(value: Any) -> float | None:
    if value is not None and not 0 < number("coverage", value) < 1:
        raise Error(f"coverage is {value}, but it must lie between 0 and 1, as 0.9 does.")
    return None if value is None else float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise Error(f"{name} is {value!r}, but it must be true or false.")
    return value


def _power(name: str, value: Any) -> float:
    if number(name, value) < 1:
        raise Error(
            f"p is {value}, but a Minkowski distance needs p of 1 or more. Use 1 for Manhattan, 2 for Euclidean."
        )
    return float(value)


def _factors(word: str, example: str, zero_allowed: bool) -> Check:
    """The check for an option that is either one word or a number for each name."""

    def check(name: str, value: Any) -> str | dict[str, float]:
        if isinstance(value, str) and value.lower() == word:
            return word
        if not isinstance(value, Mapping):
            raise Error(f"{name} is {value!r}, but it must be {word!r} or names with numbers, such as {example}.")
        factors = {str(key): number(f"{name} of {key!r}", factor) for key, factor in value.items()}
        for key, factor in factors.items():
            if not (1 / MAX_MAGNITUDE <= factor <= MAX_MAGNITUDE or (zero_allowed and factor == 0)):
                least = "0 or more" if zero_allowed else "above 0"
                raise Error(f"{name} of {key!r} is {factor:g}, but it must be {least}, from 1e-100 to 1e100.")
        return factors

    return check


def _option(default: Any, check: Check, form: str, meaning: str) -> Any:
    """`form` is how a value is written: as "one" value, a list of "names", or "factors" by name."""
    return field(default=default, metadata={"check": check, "form": form, "help": meaning})


def _choice(meaning: str, *choices: str) -> Any:
    return _option(choices[0], one_of(*choices), "one", f"{meaning}: {', '.join(choices)}.")


@dataclass(frozen=True)
class Options:
    """What a user may say about a model. Build one with `checked`."""

    label: str = _option("", _name, "one", "The column to predict. Without one, the model only finds neighbours.")
    features: tuple[str, ...] | None = _option(
        None, _names, "names", "The columns to compare. By default all but the label, identifiers and empty columns."
    )
    exclude: tuple[str, ...] = _option((), _names, "names", "Columns that are not features.")
    id: str | None = _option(None, _name, "one", "The column that names an example in neighbour lists.")
    k: Any = _option(5, _k, "one", "The number of neighbours where a call gives none, auto, or all that are within.")
    metric: str = _option("euclidean", _name, "one", f"The distance: {', '.join(METRICS)} or a registered name.")
    p: float = _option(2.0, _power, "one", "The power of the minkowski metric, 1 or more.")
    scale: str = _choice("How numbers are put on one scale", "auto", "zscore", "robust", "minmax", "none")
    significance: Any = _option(
        None, _factors("auto", "{'age': 2}", True), "factors", "How much each feature counts (1 unless said), or auto."
    )
    categorical: tuple[str, ...] = _option((), _names, "names", "Further columns to compare as equal or different.")
    weights: str = _choice("A neighbour's vote", *WEIGHTS)
    class_weights: Any = _option(
        None, _factors("balanced", "{'Yes': 5}", False), "factors", "A factor on each class's votes, or balanced."
    )
    average: str = _choice("How regression combines values", "mean", "median")
    ties: str = _choice("Who votes when examples tie for the last place", *TIES)
    missing: str = _choice("What a missing number does", "auto", "null", "impute")
    missing_values: tuple[str, ...] = _option((), _values, "names", "Further values that mark a gap, such as -9999.")
    task: str = _choice("What the model does", "auto", "classify", "regress")
    objective: str | None = _option(
        None,
        _objective,
        "one",
        "What tuning improves: error, balanced_error, brier or auc for classes; mse or mae for regression.",
    )
    same: tuple[str, ...] = _option((), _names, "names", "Columns in which a neighbour must equal the query.")
    before: str | None = _option(None, _name, "one", "A date or number that must be lower in a neighbour.")
    within: float | None = _option(None, _radius, "one", "The greatest distance of a neighbour.")
    row_weights: str | None = _option(None, _name, "one", "The column with a factor on each example's vote.")
    positive: str | None = _option(None, _value, "one", "The class that threshold is for.")
    threshold: float | None = _option(None, probability, "one", "Answer positive from this probability up.")
    text: tuple[str, ...] = _option((), _names, "names", "Columns to compare by how much spelling they share.")
    sets: tuple[str, ...] = _option((), _names, "names", "Lists of integers to compare as sets, as lists of text are.")
    order_by: str | None = _option(
        None, _name, "one", "The time column. Evaluation, tuning and ranges then judge later rows by earlier ones."
    )
    horizon: Any = _option(
        None, _horizon, "one", "How far ahead the model is used, such as '1 month', or in the units of order_by."
    )

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Options:
        """Options from a user's values. None stands for an option that was not given."""
        checks = {option.name: option.metadata["check"] for option in fields(cls)}
        for name in given.keys() - checks:
            raise unknown("option", name, checks)
        values = {name: checks[name](name, value) for name, value in given.items() if value is not None}
        if values.get("k") == "all" and "within" not in values:
            raise Error("k is 'all', which means all within a distance. Add that distance, as in within := 50.")
        if ("positive" in values) != ("threshold" in values):
            raise Error("positive and threshold go together. Give both, as in positive := 'bad', threshold := 0.2.")
        if "horizon" in values and "order_by" not in values:
            raise Error("horizon is a length of time, so it needs the time column. Name it, as in order_by := 'sold'.")
        if values.get("metric", "").lower() in METRICS:
            values["metric"] = values["metric"].lower()
        if values.get("p", 2) != 2 and values.setdefault("metric", "minkowski") != "minkowski":
            raise Error(f"p is {values['p']:g}, but metric {values['metric']!r} has no p. Use the metric 'minkowski'.")
        return cls(**values)


NAMES = tuple(option.name for option in fields(Options))
# The options that say how rows are compared, and which of them may be neighbours. The others concern the vote.
SEARCH_NAMES = (
    *("features", "exclude", "id", "k", "metric", "p", "scale", "significance", "categorical", "missing"),
    *("missing_values", "same", "before", "within", "text", "sets"),
)
CLUSTER_NAMES = tuple(name for name in SEARCH_NAMES if name not in ("k", "before"))
IMPUTE_NAMES = ("k", "features", "exclude", "same", "categorical", "scale", "significance", "weights", "missing_values")


def checked_objective(task: str, given: object) -> str:
    objective: str = _objective("objective", given)
    if objective not in OBJECTIVES[task]:
        raise Error(
            f"The objective {objective!r} does not suit the task {task!r}. Choose from {', '.join(OBJECTIVES[task])}."
        )
    return objective
