"""Arrow columns as one matrix of raw values: NaN for a missing number, and a code for a category or a text."""

import re
import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from knnsql.errors import Error, listed
from knnsql.names import folded
from knnsql.native.kernel import Kernel, is_linker_loaded
from knnsql.neighbors import columns as convert
from knnsql.neighbors.arrays import Column, combine_chunks, view
from knnsql.neighbors.columns import BadList, category_key
from knnsql.neighbors.conditions import comparable, exact_times
from knnsql.neighbors.features import Condition, Feature, per_column
from knnsql.notices import RowWarning, warn_of_rows
from knnsql.options import MAX_MAGNITUDE
from knnsql.parallel import Workers
lazy from knnsql.neighbors.documents import Documents

# For each column: None for a number, or a category's texts in the order of their codes.
type Categories = Sequence[Sequence[str | None] | None]
UNSEEN = -1
_TRUTHS = dict.fromkeys(["1", "t", "y", "yes"], "true") | dict.fromkeys(["0", "f", "n", "no"], "false")
# Values that one NumPy call works on, so that the next call finds them in the cache.
CHUNK_VALUES = 1 << 17


def row_chunks(matrix: np.ndarray) -> list[slice]:
    rows = max(1, CHUNK_VALUES // matrix.shape[1])
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]


# NumPy lets go of the GIL for all but small arrays, and getting it back takes longer than such work on one batch does.
SMALL_ROWS = 200
COPIED_TYPES = {kind.id for kind in (pa.int32(), pa.int64(), pa.float32(), pa.float64())}


@partial(Kernel, holds_gil=True)
def _copy_column(values: np.ndarray, matrix: np.ndarray, j: int) -> None:
    for i in range(len(values)):
        matrix[i, j] = values[i]


@partial(Kernel, holds_gil=True)
def _count_unusual(values: np.ndarray) -> int:
    count = 0
    for i in range(len(values)):
        count += not abs(values[i]) <= MAX_MAGNITUDE
    return count


def _as_integer(key: str) -> str:
    """2.0 as 2. A data frame writes a column of integers that way once it has a gap."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key)


class Vocabulary:
    """The values that a category or a label has among the examples, each with its code."""

    def __init__(self, values: Iterable[object] = (), are_numbers: bool = False) -> None:
        self.codes: dict[str | None, int] = {}
        self.are_numbers = are_numbers
        for code, value in enumerate(values):
            self.codes.setdefault(category_key(value), code)

    def add(self, value: object) -> int:
        return self.codes.setdefault(category_key(value), len(self.codes))

    def code(self, value: Any) -> int:
        """A value's code, or UNSEEN. It may come in another type than the examples have, as files often give it."""
        if (code := self.codes.get(str(value) if type(value) is int else value)) is not None:
            return code
        key = category_key(value)
        if key is None or key in self.codes:
            return self.codes.get(key, UNSEEN)
        if self.are_numbers and (number := convert.as_decimal(key)) is not None:
            key = category_key(number) or key
        key = _as_integer(key)
        truth = _TRUTHS.get(key.lower(), key)
        return self.codes.get(key, self.codes.get(truth, self._other_spellings.get(key, UNSEEN)))

    @cached_property
    def _other_spellings(self) -> dict[str | None, int]:
        """Integers that the examples write with a fraction, and true and false if they are a pair such as Y and N."""
        keys = {key: code for key, code in self.codes.items() if key}
        truths = {_TRUTHS.get(key.lower()): code for key, code in keys.items()}
        is_pair = None not in truths and len(truths) == len(keys)
        return (truths if is_pair else {}) | {_as_integer(key): code for key, code in keys.items() if "." in key}

    @cached_property
    def _by_folded(self) -> dict[str, str]:
        return {folded(key): key for key in reversed(self.codes) if key}

    def advice(self, value: object) -> str:
        """What to check when a value is unseen. Every batch may ask, so it must not walk through the values."""
        if value is None:
            return "No example has a gap there, so a gap differs from them all. Fill it in, or add such examples."
        if similar := self._by_folded.get(folded(str(value))):
            return f"The examples have {similar!r}: write it in the same letter case."
        known = listed("NULL" if key is None else key for key in islice(self.codes, 5))
        if len(self.codes) > 5:
            known += f" and {len(self.codes) - 5:,} more"
        return f"Check its spelling, and how a missing value is written: the examples have {known}."


class Encoding:
    """Where each column lies in the matrix, and the codes of the categories that the examples have."""

    def __init__(self, features: Sequence[Feature], marks: Sequence[str] = ()) -> None:
        self.features, self.marks = tuple(features), marks
        stops = np.cumsum([feature.width for feature in features]).tolist()
        self.slices = [slice(stop - feature.width, stop) for feature, stop in zip(features, stops, strict=True)]
        self.feature_of = per_column(features, range(len(features)))
        self._is_plain = [f.kind == "number" and f.width == 1 and not f.length and not marks for f in features]
        self.vocabularies = [Vocabulary() for _ in features]
        self.documents = {j: Documents(feature) for j, feature in enumerate(features) if feature.has_terms}
        self.zones: list[str | None] = [None] * len(features)  # of timestamps with a time zone
        self._types = [pa.null()] * len(features)  # of the examples

    def copy(self) -> Encoding:
        """One that can learn more categories without changing this one."""
        other = Encoding(self.features, self.marks)
        for own, theirs in zip(self.vocabularies, other.vocabularies, strict=True):
            theirs.codes = own.codes.copy()
        other.documents = self.documents.copy()
        return other

    def categories(self) -> list[list[str | None] | None]:
        """For each column of the matrix, the text of each code, or None if it holds numbers."""
        keys = [list(vocabulary.codes) for vocabulary in self.vocabularies]
        for j, documents in self.documents.items():
            keys[j] = list(map(str, documents.hashes.tolist()))
        return [keys[j] if self.features[j].is_coded else None for j in self.feature_of]

    def transform(self, columns: Sequence[Column], warns: bool = True) -> np.ndarray:
        """The matrix of some queries. A category that no example has is UNSEEN.

        The codes of texts, sets and sparse vectors hold while this very matrix lives, so keep it beside any copy.
        """
        matrix = np.empty((len(columns[0]), len(self.feature_of)))
        is_large = len(matrix) > SMALL_ROWS and is_linker_loaded()
        for j, column in enumerate(columns):
            if j in self.documents:
                matrix[:, self.slices[j].start] = self.documents[j].query_codes(self._unmarked(column), matrix)
                continue
            is_copied = is_large and self._is_plain[j] and isinstance(column, pa.Array) and len(column) == len(matrix)
            if is_copied and column.type.id in COPIED_TYPES and not column.null_count:
                _copy_column.native(view(column), matrix, self.slices[j].start)
                continue
            unseen = self._fill(matrix, j, column, learn=False)
            if unseen and warns:
                name, rows = self.features[j].name, (matrix[:, self.slices[j]] == UNSEEN).any(axis=1).sum()
                shown = "NULL" if unseen[0] is None else repr(unseen[0])
                fact = f"{name!r} has a category that no example has, such as {shown},"
                advice, is_feature = self.vocabularies[j].advice(unseen[0]), not isinstance(self.features[j], Condition)
                if is_feature and isinstance(unseen[0], str) and len(unseen[0].split()) > 1:
                    advice += " To compare such values by their spelling, name the column in text."
                warn_of_rows(RowWarning(fact, int(rows), advice), ("unseen", name))
        return matrix

    def fit_transform(self, columns: Sequence[Column], workers: Workers) -> np.ndarray:
        """The matrix of some examples. Lists of FLOAT stay float32, which holds them exactly in half the memory."""
        coded = [j for j, feature in enumerate(self.features) if feature.is_coded]
        floats = (convert.is_list(c.type) and pa.types.is_float32(c.type.value_type) for c in columns)
        narrow = not coded and all(floats)
        chunks = [chunk for chunk in getattr(columns[0], "chunks", columns) if len(chunk)]
        if narrow and len(columns) == 1 and len(chunks) == 1:
            return self._values(0, chunks[0], learn=True)[0]
        matrix = np.empty((len(columns[0]), len(self.feature_of)), np.float32 if narrow else np.float64)

        numbers = [j for j in range(len(columns)) if j not in coded]

        def fill_numbers(rows: slice) -> None:
            for j in numbers:
                self._fill(matrix[rows], j, columns[j][rows], True, rows.start)

        def fill_codes(j: int) -> None:
            if j in self.documents:
                self.documents[j], codes = self.documents[j].with_examples(self._unmarked(columns[j]))
                matrix[:, self.slices[j].start] = codes
            else:
                self._fill(matrix, j, columns[j], learn=True)

        workers.map(fill_numbers, row_chunks(matrix))
        workers.map(fill_codes, coded)
        return matrix

    def _unmarked(self, column: Column) -> pa.Array:
        return convert.without_marks(combine_chunks(column), self.marks)

    def _fill(self, matrix: np.ndarray, j: int, column: Column, learn: bool, first_row: int = 0) -> list[object]:
        """Write one column into the matrix. Returns the unseen values."""
        start, unseen = 0, []
        for chunk in getattr(column, "chunks", [column]):
            try:
                matrix[start : start + len(chunk), self.slices[j]], more = self._values(j, chunk, learn)
            except BadList as error:
                raise BadList(str(error), first_row + start + error.row) from None
            start += len(chunk)
            unseen += more
        return unseen

    def _values(self, j: int, array: pa.Array, learn: bool) -> tuple[np.ndarray, list[object]]:
        feature, vocabulary = self.features[j], self.vocabularies[j]
        array = convert.without_marks(array, self.marks)
        if feature.length:
            array = convert.without_marks(convert.elements(array, feature), self.marks)
        if learn:
            self.zones[j], vocabulary.are_numbers = getattr(array.type, "tz", None), convert.is_number(array.type)
            self._types[j] = array.type
        if isinstance(feature, Condition):
            array = comparable(array, feature, self._types[j])
        if feature.kind != "category":
            array = convert.parsed_numbers(array) if self.marks and feature.kind == "number" else array
            read = exact_times if isinstance(feature, Condition) else convert.numbers
            return read(array, feature, self.zones[j]).reshape(-1, feature.width), []
        values, index = convert.distinct_values(array, feature)
        codes = np.array(list(map(vocabulary.add if learn else vocabulary.code, values)), np.float64)
        unseen = [values[at] for at in np.flatnonzero(codes == UNSEEN)[:1]]
        return codes[index].reshape(-1, feature.width), unseen

    def gaps(self, matrix: np.ndarray, workers: Workers | None = None) -> np.ndarray | None:
        """Whether each row has a missing number in each feature, or None if none has. A huge number is an error."""

        def is_ordinary(rows: np.ndarray) -> bool:
            """One pass, which a NaN, an infinity or a number near the limit fails."""
            if not workers and len(rows) > SMALL_ROWS and is_linker_loaded():
                return not _count_unusual.native(rows.reshape(-1))
            return float(np.einsum("ij,ij->", rows, rows)) < MAX_MAGNITUDE**2 / 2

        if workers:
            all_ordinary = all(workers.map(is_ordinary, [matrix[rows] for rows in row_chunks(matrix)]))
        else:
            all_ordinary = is_ordinary(matrix)
        if all_ordinary:
            return None
        finite = np.isfinite(matrix)
        if matrix.dtype == np.float64 and len(large := np.argwhere(finite & (np.abs(matrix) > MAX_MAGNITUDE))):
            row, column = large[0]
            raise Error(
                f"{self.features[self.feature_of[column]].name!r} has the value {matrix[row, column]:g}, but numbers "
                f"may be at most {MAX_MAGNITUDE:g} in size. Rescale the column, or make such values NULL."
            )
        return None if finite.all() else np.logical_or.reduceat(~finite, [at.start for at in self.slices], axis=1)


def content_order(matrix: np.ndarray, categories: Categories, *more: np.ndarray) -> np.ndarray:
    """The rows in order of a hash of their values, which neither their own order nor their categories' codes change."""
    keys = np.zeros(len(matrix), np.uint64)
    for column, texts in zip([*matrix.T, *more], [*categories, *[None] * len(more)], strict=True):
        if texts is not None:
            column = np.array([*(zlib.crc32(ascii(text).encode()) for text in texts), -1])[column.astype(np.intp)]
        keys ^= np.where(np.isnan(column), np.nan, column.astype(np.float64) + 0.0).view(np.uint64)
        keys ^= keys >> np.uint64(32)
        keys *= np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, as in Fibonacci hashing
    return np.argsort(keys)
