"""An Arrow column as the imputer's numbers, and what the imputer finds as values of that column again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnsql.neighbors import columns as convert
from knnsql.neighbors.arrays import flags, from_numpy, view
from knnsql.neighbors.coordinates import degree_pairs, is_coordinate
from knnsql.neighbors.encoding import Encoding
from knnsql.neighbors.features import ANY_CATEGORY, ANY_NUMBER, Feature
from knnsql.search.neighbors import TIE


class Fillable(NamedTuple):
    feature: Feature
    array: pa.Array
    values: np.ndarray  # a row for each element of a list, or just one, with NaN for no usable value
    is_gap: np.ndarray  # infinity is no usable value, but it is no gap either
    categories: pa.Array | None = None  # the value of each code

    @classmethod
    def of(cls, feature: Feature, array: pa.Array, marks: tuple[str, ...]) -> Fillable:
        kind, whole = array.type, array
        if feature.kind == "category":
            array = convert.elements(array, feature) if feature.length else array
            codes, categories = sorted_codes(convert.without_marks(array, marks))
            values = codes.reshape(-1, feature.width).T
            return cls(feature, whole, values, np.isnan(values).any(axis=0), categories)
        encoding = Encoding([feature], marks)
        encoding.zones[0] = getattr(kind, "tz", None)
        matrix = encoding.transform([array])
        encoding.gaps(matrix)  # refuses a huge number
        is_temporal = pa.types.is_temporal(kind)
        is_gap = flags(convert.without_marks(array, marks).is_null()) if is_temporal else np.isnan(matrix).any(axis=1)
        return cls(feature, array, np.where(np.isfinite(matrix), matrix, np.nan).T, is_gap)

    def integers(self, is_integer: bool) -> Fillable:
        """A column of integers as codes in their order, since a float cannot hold every one. Any other as it is."""
        if self.categories is not None:
            return self
        is_text, known = convert.is_text(self.array.type), np.flatnonzero(~np.isnan(self.values[0]))
        if not (is_integer or (is_text and not (self.values % 1 > 0).any())):  # text is numbers, but for its marks
            return self
        there, codes = self.array.take(from_numpy(known)), np.full(self.values.shape, np.nan)
        ranks = view(pc.rank(from_numpy(self.values[0, known]) if is_text else there, tiebreaker="dense")) - 1
        codes[0, known] = ranks
        return self._replace(values=codes, categories=there.take(from_numpy(np.unique(ranks, return_index=True)[1])))

    def circle(self, names: Sequence[str]) -> tuple[float, float] | None:
        """The two ends that meet, if the column is a time of day or a longitude. `names` are the table's columns."""
        if pa.types.is_time(self.array.type):
            return 0.0, 1.0
        name, low, high = self.feature.name, np.nanmin(self.values), np.nanmax(self.values)
        is_paired = any(name == longitude for _, longitude in degree_pairs(names))
        # With no latitude beside it, a name such as long_return is no longitude.
        if not (is_paired or (is_coordinate(name) and degree_pairs(["latitude", name]))):
            return None
        if -180 <= low < 0 and high <= 180:
            return -180.0, 180.0
        return (0.0, 360.0) if low >= 0 and high <= 360 else None

    def decoded(self, found: np.ndarray) -> pa.Array:
        """NULL for NaN. SQL casts the rest to the column's own type."""
        valid, kind = ~np.isnan(found), self.array.type
        found = np.where(valid, found, 0)
        if self.categories is not None:
            return self.categories.take(from_numpy(found.astype(np.int64), valid))
        if pa.types.is_date(kind):
            return from_numpy(_rounded(found / convert.DAY).astype(np.int32), valid).view(pa.date32())
        if pa.types.is_timestamp(kind):
            return from_numpy(_rounded(found).astype(np.int64), valid).view(pa.timestamp("us", kind.tz))
        if pa.types.is_temporal(kind):
            microseconds = _rounded(found * convert.DAY).astype(np.int64)
            if pa.types.is_time(kind):  # A mean just before midnight may round to it.
                return from_numpy(microseconds % int(convert.DAY), valid).view(pa.time64("us"))
            return from_numpy(microseconds, valid).view(pa.duration("us"))
        if convert.is_text(kind):
            return from_numpy(found, valid).cast(pa.string())
        return from_numpy(found, valid)


def _rounded(values: np.ndarray) -> np.ndarray:
    """A half goes away from zero, as in SQL, even if the mean fell just short of it."""
    fractions, integers = np.modf(values)
    return integers + np.sign(values) * (np.abs(fractions) >= 0.5 - TIE)


def sorted_codes(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each row's category as a code in sort order, or NaN. Of a category's spellings, the first stands for it."""
    values, index = convert.distinct_values(array, ANY_CATEGORY)
    rows = np.empty(len(values), np.int64)
    rows[index] = np.arange(len(index))
    distinct = array.take(from_numpy(rows))
    is_enum = pa.types.is_dictionary(array.type)
    keys, firsts, codes = dict[str, int](), list[int](), np.full(len(values), np.nan)
    sortable = distinct.indices if is_enum else distinct
    if pa.types.is_interval(array.type):  # Arrow cannot sort these
        sortable = from_numpy(convert.numbers(distinct, ANY_NUMBER))
    for at in view(pc.sort_indices(sortable)).tolist():
        if (key := convert.category_key(values[at])) is not None:
            if key not in keys:
                keys[key] = len(firsts)
                firsts.append(at)
            codes[at] = keys[key]
    categories = distinct.take(from_numpy(np.array(firsts, np.int64)))
    return codes[index], categories.dictionary_decode() if is_enum else categories
