"""Between Arrow and NumPy by their buffers. Arrow's own converters import pandas, which would double a small job."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

Column: TypeAlias = pa.Array | pa.ChunkedArray

_ARROW = {
    np.dtype(code): pa.from_numpy_dtype(np.dtype(code))
    for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
}
# NumPy's type for each of Arrow's integers and floats, by its id.
PLAIN = {kind.id: dtype for dtype, kind in _ARROW.items() if dtype.kind != "b"}


def combine_chunks(column: Column) -> pa.Array:
    """A column as one array."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def view(array: pa.Array, dtype: str | None = None) -> np.ndarray:
    """A fixed-width array's values, not copied. What lies under a NULL is arbitrary."""
    kind, size = array.type, len(array)
    item = PLAIN[kind.id] if dtype is None and kind.id in PLAIN else np.dtype(dtype or f"i{kind.byte_width}")
    return np.frombuffer(array.buffers()[1], item, size, array.offset * item.itemsize) if size else np.empty(0, item)


def flags(array: pa.Array) -> np.ndarray:
    """A boolean array's values."""
    return view(array.cast(pa.uint8())).view(bool)


def from_numpy(values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    """Numbers or booleans as an Arrow array, NULL where `valid` is false."""
    bitmap = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(_ARROW[values.dtype], len(values), [bitmap, pa.py_buffer(data)])


def from_texts(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(texts), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    )


def lists(offsets: np.ndarray, items: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(from_numpy(offsets.astype(np.int32)), items)


def struct(**fields: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def distinct_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix's distinct rows, in order of first appearance, and the place of each row among them."""
    width = matrix.shape[1] * matrix.itemsize
    rows = pa.Array.from_buffers(pa.binary(width), len(matrix), [None, pa.py_buffer(np.ascontiguousarray(matrix))])
    encoded = rows.dictionary_encode()
    distinct = np.frombuffer(encoded.dictionary.buffers()[1], matrix.dtype, len(encoded.dictionary) * matrix.shape[1])
    return distinct.reshape(-1, matrix.shape[1]).copy(), view(encoded.indices)
