"""Feature columns as one matrix of raw values: NaN for a missing number, a whole-number code for a category."""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa

from knnsql.errors import Error
from knnsql.model.definition import Feature
from knnsql.model.options import MAX_MAGNITUDE
from knnsql.neighbors.arrays import Column
from knnsql.neighbors.columns import category_key, category_keys, elements, is_list, is_number, numbers
from knnsql.parallel import Workers

UNSEEN = -1
_TRUTHS = dict.fromkeys(["1", "t", "y", "yes"], "true") | dict.fromkeys(["0", "f", "n", "no"], "false")
# Values that one NumPy call works on, so that the next call finds them in the cache.
CHUNK_VALUES = 1 << 17


def row_chunks(matrix: np.ndarray) -> list[slice]:
    rows = max(1, CHUNK_VALUES // matrix.shape[1])
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]


def _respelt(key: str, codes: dict[str | None, int], are_numbers: bool) -> int:
    """The code of a category that the examples hold in another type, as readers of files make one of the other."""
    if key in ("true", "false"):
        truths = {_TRUTHS.get(known.lower()): code for known, code in codes.items() if known}
        is_pair = None not in truths and len(truths) == sum(map(bool, codes))
        return truths.get(key, UNSEEN) if is_pair else UNSEEN
    if are_numbers:
        with suppress(ArithmeticError, ValueError):
            return codes.get(category_key(Decimal(key)) or key, UNSEEN)
    return codes.get(_TRUTHS.get(key.lower(), key), UNSEEN)


class Encoding:
    """Where each feature lies in the matrix, and the codes of the categories that the examples have."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = tuple(features)
        widths = [feature.width for feature in features]
        self.places = [slice(stop - width, stop) for width, stop in zip(widths, np.cumsum(widths), strict=True)]
        self.feature_of = np.repeat(np.arange(len(widths)), widths)
        self.codes: list[dict[str | None, int]] = [{} for _ in features]
        self.zones: list[str | None] = [None] * len(features)  # of timestamps with a time zone
        self.are_numbers = [False] * len(features)

    def spread(self, values: Sequence[object]) -> np.ndarray:
        """One value a feature, repeated for each of its places in the matrix."""
        return np.array(values)[self.feature_of]

    def matrix(self, columns: Sequence[Column]) -> np.ndarray:
        """Queries, in the order of the features. A category that no example has is UNSEEN."""
        matrix = np.empty((len(columns[0]), len(self.feature_of)))
        for j, column in enumerate(columns):
            self._fill(matrix, j, column, learn=False)
        return matrix

    def learn(self, columns: Sequence[Column], workers: Workers) -> np.ndarray:
        """Examples. Lists of FLOAT stay float32, which holds them exactly in half the memory."""
        categories = [j for j, feature in enumerate(self.features) if feature.kind == "category"]
        narrow = not categories and all(is_list(c.type) and pa.types.is_float32(c.type.value_type) for c in columns)
        chunks = [chunk for chunk in getattr(columns[0], "chunks", columns) if len(chunk)]
        if narrow and len(columns) == 1 and len(chunks) == 1:
            return self._values(0, chunks[0], learn=True)
        matrix = np.empty((len(columns[0]), len(self.feature_of)), np.float32 if narrow else np.float64)

        def fill_numbers(rows: slice) -> None:
            for j in set(range(len(columns))).difference(categories):
                self._fill(matrix[rows], j, columns[j][rows], learn=True)

        workers.map(fill_numbers, row_chunks(matrix))
        workers.map(lambda j: self._fill(matrix, j, columns[j], learn=True), categories)
        return matrix

    def _fill(self, matrix: np.ndarray, j: int, column: Column, learn: bool) -> None:
        start = 0
        for chunk in getattr(column, "chunks", [column]):
            matrix[start : start + len(chunk), self.places[j]] = self._values(j, chunk, learn)
            start += len(chunk)

    def _values(self, j: int, array: pa.Array, learn: bool) -> np.ndarray:
        feature, codes = self.features[j], self.codes[j]
        if feature.length:
            array = elements(array, feature)
        if learn:
            self.zones[j], self.are_numbers[j] = getattr(array.type, "tz", None), is_number(array.type)
        if feature.kind != "category":
            return numbers(array, feature, self.zones[j]).reshape(-1, feature.width)
        keys, places = category_keys(array, feature)
        found = [codes.setdefault(key, len(codes)) if learn else self._code(j, key) for key in keys]
        return np.array(found, np.float64)[places].reshape(-1, feature.width)

    def _code(self, j: int, key: str | None) -> int:
        codes = self.codes[j]
        return codes.get(key, UNSEEN) if key is None or key in codes else _respelt(key, codes, self.are_numbers[j])

    def missing(self, matrix: np.ndarray, workers: Workers | None = None) -> np.ndarray | None:
        """Which rows have a missing number, or None if none has. A number past the stated limit is an error."""

        def ordinary(rows: np.ndarray) -> bool:
            """One pass, which a NaN, an infinity or a number near the limit fails."""
            return float(np.einsum("ij,ij->", rows, rows)) < MAX_MAGNITUDE**2 / 2

        if workers:
            clean = all(workers.map(lambda rows: ordinary(matrix[rows]), row_chunks(matrix)))
        else:
            clean = not len(matrix) or ordinary(matrix)
        if clean:
            return None
        finite = np.isfinite(matrix)
        if matrix.dtype == np.float64 and len(large := np.argwhere(finite & (np.abs(matrix) > MAX_MAGNITUDE))):
            row, place = large[0]
            raise Error(
                f"{self.features[self.feature_of[place]].name!r} has the value {matrix[row, place]:g}, but numbers may "
                f"be at most {MAX_MAGNITUDE:g} in size. Rescale the column, or make such values NULL."
            )
        return None if finite.all() else ~finite.all(axis=1)
