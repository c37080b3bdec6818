"""Between Arrow and NumPy by their buffers. Arrow's own converters import pandas, which would double a small job."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

type Column = pa.Array | pa.ChunkedArray

_ARROW = {
    np.dtype(code): pa.from_numpy_dtype(np.dtype(code))
    for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
}
# NumPy's type for each of Arrow's integers and floats, by its id.
PLAIN = {kind.id: dtype for dtype, kind in _ARROW.items() if dtype.kind != "b"}
_UNVIEWED = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_usual: list[pa.DataType] = []


def combine_chunks(column: Column) -> pa.Array:
    """A column as one array. Unlike Arrow's own method, this does not copy a single chunk."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def _is_unusual(kind: pa.DataType) -> bool:
    if kind in _usual:  # Batch after batch has the same types, and comparing is far quicker than spelling them out.
        return False
    if "_view" in (text := str(kind)) or "extension<" in text:
        return True
    _usual[:] = kind, *_usual[:7]
    return False


def table_in_plain_layout(table: pa.Table) -> pa.Table:
    if not any(map(_is_unusual, table.schema.types)):
        return table
    return pa.table([in_plain_layout(combine_chunks(column)) for column in table.columns], table.schema.names)


def in_plain_layout(array: pa.Array) -> pa.Array:
    """An array without the view and extension types that DuckDB writes under some of its Arrow settings."""
    kind = array.type
    if not _is_unusual(kind):
        return array
    if pa.types.is_struct(kind):
        fields = [in_plain_layout(field) for field in array.flatten()]
        return pa.StructArray.from_arrays(fields, kind.names, mask=array.is_null())
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType | pa.FixedSizeListType):
        lengths = np.where(flags(array.is_valid()), view(array.value_lengths()), 0)
        offsets = from_numpy(starts_of(lengths))
        return pa.LargeListArray.from_arrays(offsets, in_plain_layout(array.flatten()), mask=array.is_null())
    if pa.types.is_dictionary(kind):
        return pa.DictionaryArray.from_arrays(array.indices, in_plain_layout(array.dictionary))
    if not isinstance(kind, pa.BaseExtensionType):
        return array.cast(_UNVIEWED[kind]) if kind in _UNVIEWED else array
    if kind.extension_name == "arrow.bool8":
        return array.storage.cast(pa.bool_())
    if kind.extension_name == "arrow.uuid":
        return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
    if getattr(kind, "type_name", "") == "hugeint":
        return array.storage.view(pa.decimal128(38))
    return in_plain_layout(array.storage)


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


def lists(offsets: np.ndarray, items: pa.Array, valid: np.ndarray | None = None) -> pa.Array:
    mask = None if valid is None or valid.all() else from_numpy(~valid)
    return pa.ListArray.from_arrays(from_numpy(offsets.astype(np.int32)), items, mask=mask)


def fields_of(array: pa.StructArray) -> list[pa.Array]:
    """With NULL where the struct is NULL. Where none is, this keeps the GIL, which Arrow's `flatten` does not."""
    return array.flatten() if array.null_count else list(map(array.field, range(array.type.num_fields)))


def struct(**fields: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def in_row_order(parts: Sequence[tuple[np.ndarray, pa.Array]], size: int, kind: pa.DataType) -> pa.Array:
    """One array from (rows, their values) pairs, with NULL in the rows that no pair has."""
    if not parts:
        return pa.nulls(size, kind)
    rows, values = parts[0]
    if len(parts) > 1:
        rows, values = np.concatenate([rows for rows, _ in parts]), pa.concat_arrays([values for _, values in parts])
    if len(rows) == size and (rows[1:] > rows[:-1]).all():
        return values
    source = np.full(size, -1)
    source[rows] = np.arange(len(rows))
    return values.take(from_numpy(source, source >= 0))


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of integers below 2^31. Sorting the keys with their rows packed in is several times quicker."""
    packed = (keys.astype(np.int64) << 32) | np.arange(len(keys))
    packed.sort()
    return packed.astype(np.int32)


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where each of some consecutive runs starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def gathered(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of the runs starts[i]:stops[i] once they are put together, and where each of their items is now."""
    offsets = starts_of(sizes := stops - starts)
    return offsets, np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)


def count_repeats(matrix: np.ndarray) -> int:
    """How many rows have the hash of an earlier one. For a few thousand it is far quicker than `distinct_rows`."""
    bits = matrix.astype(np.float64, copy=False).view(np.uint64)
    hashes = np.sort((bits ^ bits >> 32) @ np.cumprod(np.full(bits.shape[1], 0x9E3779B97F4A7C15, np.uint64)))
    return int(np.count_nonzero(hashes[1:] == hashes[:-1]))


def distinct_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix's distinct rows, in order of first appearance, and the index of each row among them."""
    width = matrix.shape[1] * matrix.itemsize
    rows = pa.Array.from_buffers(pa.binary(width), len(matrix), [None, pa.py_buffer(np.ascontiguousarray(matrix))])
    encoded = rows.dictionary_encode()
    distinct = np.frombuffer(encoded.dictionary.buffers()[1], matrix.dtype, len(encoded.dictionary) * matrix.shape[1])
    return distinct.reshape(-1, matrix.shape[1]).copy(), view(encoded.indices)
