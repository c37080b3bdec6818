"""Examples grouped by their value in a column, such as the id, so that a query can exclude those with its own."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from knnsql.neighbors.arrays import flags, view
from knnsql.neighbors.columns import distinct_values, is_number
from knnsql.neighbors.encoding import UNSEEN, Vocabulary
from knnsql.neighbors.entries import Groups
from knnsql.neighbors.features import Feature

_ID = Feature("id", "category")


def _is_plain_integer(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind)) and kind != pa.uint64()


class Ids:
    """Each NULL is a group of its own, which no query's value finds."""

    def __init__(self, column: pa.Array) -> None:
        self.integers: np.ndarray | None = None
        valid = flags(column.is_valid())
        if _is_plain_integer(column.type):
            self.integers, codes = np.unique(view(column)[valid].astype(np.int64), return_inverse=True)
        else:
            values, index = distinct_values(column.drop_null(), _ID)
            self._vocabulary = Vocabulary(are_numbers=is_number(column.type))
            codes = np.array(list(map(self._vocabulary.add, values)))[index]
        self.group_of = codes.max(initial=-1) + np.cumsum(~valid)
        self.group_of[valid] = codes
        self.groups = Groups(self.group_of)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        assert self.integers is not None
        return Vocabulary(self.integers.tolist(), are_numbers=True)

    def find(self, ids: pa.Array) -> np.ndarray:
        """The group of each id, matched as a category is, or -1."""
        if self.integers is not None and len(self.integers) and _is_plain_integer(ids.type):
            found = np.minimum(np.searchsorted(self.integers, view(ids)), len(self.integers) - 1)
            return np.where((self.integers[found] == view(ids)) & flags(ids.is_valid()), found, -1)
        values, index = distinct_values(ids, _ID)
        return np.array([UNSEEN if value is None else self._vocabulary.code(value) for value in values])[index]
