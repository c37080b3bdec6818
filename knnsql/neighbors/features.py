"""A column that distance or eligibility is worked out from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

# The kinds whose values are compared by their terms, and what messages call them.
TERM_KINDS = {"text": "text", "set": "a set", "sparse": "a sparse vector"}


@dataclass(frozen=True)
class Feature:
    name: str
    kind: Literal["number", "date", "category", "text", "set", "sparse"]
    length: int | None = None  # of a list column
    scale: str = "none"  # "auto" is zscore or robust, whichever suits the examples as they are
    # What a missing number does: it voids its row, takes the median, or takes the median and sets a flag.
    missing: Literal["null", "impute", "flag"] = "null"

    @property
    def width(self) -> int:
        return self.length or 1

    @property
    def has_terms(self) -> bool:
        return self.kind in TERM_KINDS

    @property
    def is_coded(self) -> bool:
        """Whether a matrix holds codes for its values, and not the values themselves."""
        return self.kind == "category" or self.has_terms

    @property
    def described(self) -> str:
        return TERM_KINDS.get(self.kind, f"a {self.kind}")


class Condition(Feature):
    """A column of `same` or `before`, as the matrix holds it. A time takes two floats, so that it is exact."""

    @property
    def width(self) -> int:
        return 1 if self.kind == "category" else 2


# For reading a column that is no feature.
ANY_NUMBER, ANY_CATEGORY = Feature("", "number"), Feature("", "category")


def per_column(features: Sequence[Feature], values: Any) -> np.ndarray:
    """One value for each feature, repeated for each of its columns in a matrix."""
    return np.repeat(values, [feature.width for feature in features])
