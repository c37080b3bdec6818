"""The values of a text, a set or a sparse vector, which a matrix holds as codes. A document is one value's terms."""

import itertools
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from knnsql.errors import Error
from knnsql.neighbors import terms
from knnsql.neighbors.arrays import flags, from_numpy, gathered, starts_of, view
from knnsql.neighbors.columns import is_list, is_number, is_text, shown_value
from knnsql.neighbors.features import Feature
from knnsql.neighbors.terms import Terms, mixed
from knnsql.options import MAX_MAGNITUDE

# A code is a batch's number times this, plus a position in that batch. The examples are batch 0.
BATCH = 1 << 28
# With more batches than this, a code would not be exact as a float.
BATCHES = (1 << 53) // BATCH
_numbers = itertools.count()


def _blanks(count: int) -> Terms:
    return Terms(np.zeros(count + 1, np.int64), np.empty(0, np.uint64), np.empty(0))


def _take(documents: Terms, rows: np.ndarray) -> Terms:
    offsets, at = gathered(documents.offsets[rows], documents.offsets[rows + 1])
    return Terms(offsets, documents.keys[at], documents.values[at])


def _joined(parts: Sequence[Terms]) -> Terms:
    offsets, keys, values = zip(*parts, strict=True)
    return Terms(starts_of(np.concatenate([*map(np.diff, offsets)])), np.concatenate(keys), np.concatenate(values))


def _hashes(documents: Terms) -> np.ndarray:
    """64 bits by which equal documents are known."""
    each = mixed(mixed(documents.keys) + documents.values.view(np.uint64))
    return np.diff(np.cumulative_sum(each, include_initial=True)[documents.offsets])


def _holds_numbers(kind: pa.DataType) -> bool:
    return is_number(kind) or pa.types.is_null(kind)


def _read(array: pa.Array, feature: Feature) -> tuple[Terms, np.ndarray]:
    """Some documents, and the one that each row has. Every term has a value."""
    kind, index = array.type, np.arange(len(array))
    if array.null_count == len(array):
        found = _blanks(len(array))
    elif feature.kind == "text" and not pa.types.is_nested(kind):
        encoded = (array if is_text(kind) else array.cast(pa.string())).dictionary_encode(null_encoding="encode")
        found, index = terms.of_texts(encoded.dictionary), view(encoded.indices)
    elif feature.kind == "set" and is_list(kind) and not pa.types.is_map(kind):
        found = terms.of_sets(array)
    elif feature.kind == "sparse" and pa.types.is_map(kind) and _holds_numbers(kind.item_type):
        found = terms.of_maps(array)
    else:
        wanted = {
            "text": "one text",
            "set": "a list, such as ['a', 'b']",
            "sparse": "a MAP to numbers, such as MAP {'a': 1.5}",
        }
        raise Error(
            f"{feature.name!r} is {feature.described}, but it was given {shown_value(array)}. "
            f"Pass {wanted[feature.kind]}."
        )
    return found._replace(values=found.values if len(found.values) else np.ones(len(found.keys))), index


def _gaps(array: pa.Array, feature: Feature, found: Terms) -> np.ndarray:
    """The rows of a sparse vector that are missing, as a list is when it or one of its numbers is."""
    is_finite = np.isfinite(found.values)
    if len(large := found.values[is_finite & (np.abs(found.values) > MAX_MAGNITUDE)]):
        raise Error(
            f"{feature.name!r} has the value {large[0]:g}, but numbers may be at most {MAX_MAGNITUDE:g} in size. "
            "Rescale the column."
        )
    found.values[~is_finite] = 0.0
    return (np.diff(starts_of(~is_finite)[found.offsets]) > 0) | flags(array.is_null())


class Documents:
    """The distinct documents of one feature's examples. Those of queries are kept only as long as their matrix is."""

    def __init__(self, feature: Feature, examples: Terms | None = None, hashes: np.ndarray | None = None) -> None:
        self.feature, self.examples = feature, examples or _blanks(0)
        self.hashes = np.empty(0, np.uint64) if hashes is None else hashes
        self._batches: dict[int, Terms] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Documents, (self.feature, self.examples, self.hashes)

    @cached_property
    def _by_hash(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.hashes)
        return self.hashes[order], order

    def _coded(self, array: pa.Array, first: int) -> tuple[np.ndarray, Terms, np.ndarray]:
        """Each row's code. Then the documents that no example has, whose codes start at `first`, and their hashes."""
        found, index = _read(array, self.feature)
        gaps = None
        if self.feature.kind == "sparse":
            gaps = _gaps(array, self.feature, found := found._replace(values=found.values.copy()))
        hashes, (known, order) = _hashes(found), self._by_hash
        codes = np.full(len(hashes), -1.0)
        if len(known):
            at = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
            codes = np.where(known[at] == hashes, order[at], codes)
        unseen = np.flatnonzero(codes < 0)
        number = view(from_numpy(hashes[unseen]).dictionary_encode().indices)  # in order of first appearance
        codes[unseen] = number + float(first)
        new = unseen[np.diff(np.maximum.accumulate(number), prepend=-1) > 0]
        if gaps is not None and self.feature.missing == "null":
            codes[gaps] = np.nan
        return codes[index], found if len(new) == len(hashes) else _take(found, new), hashes[new]

    def with_examples(self, array: pa.Array) -> tuple[Documents, np.ndarray]:
        """These documents and those of some more examples, and the codes of those examples."""
        codes, new, hashes = self._coded(array, len(self.hashes))
        examples = _joined([self.examples, new]) if len(self.hashes) else new
        return Documents(self.feature, examples, np.r_[self.hashes, hashes]), codes

    def query_codes(self, array: pa.Array, matrix: np.ndarray) -> np.ndarray:
        """The codes of some queries, which hold until the matrix that they are for is freed."""
        number = next(n for count in _numbers if (n := 1 + count % (BATCHES - 1)) not in self._batches)
        codes, self._batches[number], _ = self._coded(array, number * BATCH)
        weakref.finalize(matrix, self._batches.pop, number)
        return codes

    def of(self, codes: np.ndarray) -> Terms:
        """The document that each code stands for."""
        batch, position = np.divmod(codes.astype(np.int64), BATCH)
        numbers = np.unique(batch).tolist() or [0]
        parts = [_take(self._batches[n] if n else self.examples, position[batch == n]) for n in numbers]
        return parts[0] if len(parts) == 1 else _take(_joined(parts), np.argsort(np.argsort(batch, stable=True)))

    @cached_property
    def vocabulary(self) -> tuple[np.ndarray, np.ndarray]:
        """The examples' distinct keys in ascending order, and the place among them of each of their documents' keys."""
        encoded = from_numpy(self.examples.keys).dictionary_encode()
        keys, place = np.unique(view(encoded.dictionary), return_inverse=True)
        return keys, place.astype(np.int32)[view(encoded.indices)]

    def are_unrelated(self, codes: np.ndarray) -> np.ndarray:
        """Whether each code's document shares no term with any example, as a blank does."""
        found = self.of(codes)
        is_known = self.places(found.keys) < len(self.vocabulary[0])
        return np.diff(starts_of(is_known)[found.offsets]) == 0

    def places(self, keys: np.ndarray) -> np.ndarray:
        """The place of each key in the vocabulary. That of a key which no example has is the vocabulary's size."""
        known, encoded = self.vocabulary[0], from_numpy(keys).dictionary_encode()
        place = np.searchsorted(known, distinct := view(encoded.dictionary))
        if len(known):
            place[known.take(place, mode="clip") != distinct] = len(known)
        return place[view(encoded.indices)]
