"""knn_classify, knn_regress and knn_proba in Spark SQL: Arrow UDFs over a broadcast snapshot of one model."""

import copy
import pickle
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection
lazy from pyspark import TaskContext, cloudpickle
lazy from pyspark.sql import SparkSession
lazy from pyspark.sql.pandas.types import from_arrow_type

from knnsql import __version__, api
from knnsql.batch.scorer import classes_of
from knnsql.errors import Error, counted, listed, require
from knnsql.model import results
from knnsql.model.definition import Definition
from knnsql.model.model import Model, match_inputs
from knnsql.model.predictors import Batch
from knnsql.neighbors.arrays import in_plain_layout
from knnsql.neighbors.columns import is_dated, is_number
from knnsql.notices import Notices
from knnsql.parallel import Workers

functions = require("pyspark.sql.functions", "spark")

# Spark has no unsigned integers.
_SIGNED = {pa.uint8(): pa.int16(), pa.uint16(): pa.int32(), pa.uint32(): pa.int64(), pa.uint64(): pa.decimal128(20)}


def register(spark: SparkSession, con: DuckDBPyConnection, model: str | None = None) -> None:
    """Add the three functions to a Spark session, for this model or the default, as the connection sees it now.

    They need the connection no more. Register again to use newer examples or another model.
    """
    if not isinstance(spark, SparkSession):
        raise Error(
            f"spark is a {type(spark).__module__}.{type(spark).__name__}, but it must be a classic SparkSession. "
            "One of Spark Connect cannot broadcast a model, so run this on the driver, as with spark-submit."
        )
    snapshot = api.snapshot(con, model)
    classes = _spark_classes(con, snapshot)
    broadcast = spark.sparkContext.broadcast(_Packed(snapshot, classes))
    for name, answer, kind in (
        ("knn_classify", _Served.classify, classes.type),
        ("knn_regress", _Served.regress, results.REAL),
        ("knn_proba", _Served.proba, pa.map_(classes.type, results.REAL)),
    ):
        spark.udf.register(name, functions.arrow_udf(_function(broadcast, answer), from_arrow_type(kind)))


def _spark_classes(con: DuckDBPyConnection, model: Model) -> pa.Array:
    """The classes in Spark's type for the label, or as text if it has none."""
    classes = in_plain_layout(classes_of(con, model))
    kind = classes.type
    if pa.types.is_timestamp(kind):
        is_exact = kind.unit != "ns" or not pc.any(pc.not_equal(pc.nanosecond(classes), 0)).as_py()
        return classes.cast(pa.timestamp("us", kind.tz)) if is_exact else model.labels.texts
    if is_number(kind) or is_dated(kind) or kind in (pa.bool_(), pa.binary(), pa.large_binary()):
        return classes.cast(_SIGNED.get(kind, kind))
    return model.labels.texts


class _Served:
    """A model in one of Spark's Python workers. Its first answer builds the index, and each warning is logged once."""

    def __init__(self, model: Model, classes: pa.Array) -> None:
        self.model, self.classes, self.notices = model, classes, Notices()
        # With these labels, probabilities are always a map, whose keys are the classes and not their texts.
        self.keys = copy.copy(model.labels)
        self.keys.texts, self.keys.field_names = classes, None

    def answer(self, answer: _Answer, given: Sequence[pa.Array], k: pa.Array | None) -> pa.Array:
        """Unless k is named, it is the last of several arguments."""
        if k is None and len(given) > 1:
            given, k = given[:-1], given[-1]
        columns, task = _inputs(self.model.definition, given, k is not None), TaskContext.get()
        workers = Workers(max(1, int(task.cpus())) if task else 1)
        with self.notices.collecting():
            _, batch = self.model.asked(columns, k, workers)
            return answer(self, batch, workers)

    def classify(self, batch: Batch, workers: Workers) -> pa.Array:
        return self.classes.take(self.model.predictor(workers, has_classes=True).predictions(batch, workers))

    def regress(self, batch: Batch, workers: Workers) -> pa.Array:
        return results.regress(self.model, batch, workers)

    def proba(self, batch: Batch, workers: Workers) -> pa.Array:
        predictor, kind = self.model.predictor(workers, has_classes=True), pa.map_(self.classes.type, results.REAL)
        return predictor.answer(lambda *votes: results.probability_map(self.keys, *votes), kind, batch, workers)


type _Answer = Callable[[_Served, Batch, Workers], pa.Array]


def _function(broadcast: Any, answer: _Answer) -> Callable[..., pa.Array]:
    """What each task is sent. Spark tells from the annotations that it is a scalar UDF."""

    def call(*given: pa.Array, **named: pa.Array) -> pa.Array:
        k = named.pop("k", None)
        if named or not given:
            raise Error(
                f"The call gives {listed(named) or 'no features'}, but in Spark a knn function takes only the "
                "features or a struct, and k. Choose the model in knnsql.spark.register."
            )
        return broadcast.value.answer(answer, given, k)

    return call


def _inputs(definition: Definition, given: Sequence[pa.Array], has_k: bool) -> list[pa.Array]:
    """A column for each input. Spark does not pass on the arguments' names, so only a struct's fields go by name."""
    wanted = definition.feature_names
    if len(given) == 1 and isinstance(row := given[0], pa.StructArray):
        names = row.type.names
        if names != [f"col{i + 1}" for i in range(len(names))] or set(definition.input_names) <= set(names):
            return [pc.struct_field(row, [names.index(name)]) for name in match_inputs(definition, names, "the struct")]
        given = row.flatten()
    if others := [name for name in definition.input_names if name not in wanted]:
        raise Error(f"Model {definition.name!r} also needs {listed(others)}. Give a row that has them, as struct(*).")
    if len(given) != len(wanted):
        raise Error(
            f"Model {definition.name!r} has {counted(len(wanted), 'feature')} ({listed(wanted)}), but the call gives "
            f"{len(given)}{' and then k' if has_k else ''}. Give each feature and then k, or struct(*)."
        )
    return [given[wanted.index(name)] for name in definition.input_names]


class _Packed:
    """A broadcast's value, which a worker unpickles as a `_Served`.

    Spark would use plain pickle, which cannot send a metric that is defined in a script or a notebook.
    """

    def __init__(self, model: Model, classes: pa.Array) -> None:
        self.payload = cloudpickle.dumps((model, classes))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (__version__, uuid.uuid4(), self.payload)


# A worker forgets a broadcast whenever it runs a task that does not use it, so the latest model is also kept here.
_latest: dict[uuid.UUID, _Served] = {}


def _unpacked(version: str, key: uuid.UUID, payload: bytes) -> _Served:
    if version != __version__:
        cause = f"A Spark worker has knnsql {__version__}, but the driver has {version}"
        raise Error(f"{cause}. Install the same version on every machine.")
    if key not in _latest:
        _latest.clear()
        _latest[key] = _Served(*pickle.loads(payload))
    return _latest[key]
