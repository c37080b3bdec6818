"""Data frames and Arrow tables in a form that DuckDB can read, and read more than once."""

from typing import Any

import duckdb
import pyarrow as pa

from knnsql.errors import Error


def readable(source: Any) -> Any:
    if isinstance(source, duckdb.DuckDBPyRelation):
        return source.to_arrow_table()
    if isinstance(source, pa.RecordBatchReader):
        source = source.read_all()
    if not any(hasattr(type(source), mark) for mark in ("columns", "schema")):
        raise Error(
            f"The source is a {type(source).__name__}, but it must be a name, a path, "
            "or a pandas, Polars or Arrow table."
        )
    return with_readable_types(source)


def with_readable_types(source: Any) -> Any:
    """DuckDB has no sparse column and no 16-bit float."""
    if type(source).__module__.startswith("polars"):
        source = source.lazy().collect().to_arrow()
    if isinstance(source, pa.Table | pa.RecordBatch):
        return source.cast(pa.schema([field.with_type(_without_half_floats(field.type)) for field in source.schema]))
    if not hasattr(source, "iloc"):
        return source
    changes = {}
    for name, kind in source.dtypes.items():
        if str(getattr(kind, "categories", kind)).startswith(("interval", "period", "IntervalIndex", "PeriodIndex")):
            raise Error(f"DuckDB cannot read the pandas column {name!r}. Make it text with .astype(str), or drop it.")
        if str(kind).startswith("Sparse") or str(kind) == "float16":
            values = source[name].to_numpy()
            changes[name] = values.astype("float32") if values.dtype == "float16" else values
        elif "halffloat" in str(kind):
            changes[name] = source[name].astype(type(kind)(_without_half_floats(kind.pyarrow_dtype)))
    if changes:
        source = source.copy(deep=False)
        for name, values in changes.items():
            source[name] = values
    return source


def _without_half_floats(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_fixed_size_list(kind) and pa.types.is_float16(kind.value_type):
        return pa.list_(pa.float32(), kind.list_size)
    if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and pa.types.is_float16(kind.value_type):
        return pa.large_list(pa.float32())
    return pa.float32() if pa.types.is_float16(kind) else kind


def declared_categories(source: Any) -> list[str]:
    """The columns that a frame holds as categories. DuckDB would read one of numbers as plain numbers."""
    if hasattr(source, "iloc"):
        return [str(name) for name, kind in source.dtypes.items() if str(kind).startswith(("category", "dictionary<"))]
    if isinstance(source, pa.Table | pa.RecordBatch):
        return [field.name for field in source.schema if pa.types.is_dictionary(field.type)]
    return []
