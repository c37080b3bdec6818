"""A model with a job's settings: from a batch of rows to the same rows with their predictions."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from knnsql.batch.counts import Counts
from knnsql.batch.settings import Settings
from knnsql.errors import Error
from knnsql.functions.tables import wanted_features
from knnsql.model import results, vote
from knnsql.model.ballots import Voters
from knnsql.model.model import Model, match_features
from knnsql.model.predictor import Listing
from knnsql.names import find
from knnsql.neighbors.arrays import combine_chunks, from_numpy
from knnsql.neighbors.encoding import UNSEEN
from knnsql.parallel import Workers
from knnsql.store.quoting import literal

BATCH_ROWS, BATCH_VALUES = 1 << 18, 1 << 22


class Scorer:
    """It can be pickled, and the copy builds its own index."""

    def __init__(self, con: DuckDBPyConnection, model: Model, settings: Settings, for_csv: bool) -> None:
        self.model, self.settings, self.for_csv = model, settings, for_csv
        self.task: Listing = "classify" if model.options.task == "classify" else "regress"
        self.ks = model.ks(settings.k)
        self.wanted = wanted_features(model.definition, dict(model.types))
        self.labels = _labels(con, model) if self.task == "classify" else None
        self.voted = results.predicted_columns(self.task) + (self._proba_names() if settings.proba else [])
        self.added = [settings.prefix + name for name in self.voted + ["neighbors"] * settings.neighbors]
        self.types = {self.added[0]: model.label_type} if self.task == "classify" else {}
        examples = model.examples.matrix
        self.bounds = [
            (np.fmin.reduce(examples[:, at]), np.fmax.reduce(examples[:, at])) for at in model.encoding.places
        ]
        self.identity = _identity(model)

    def _proba_names(self) -> list[str]:
        name = self.model.definition.name
        if self.task == "regress":
            raise Error(f"--proba needs classes, but model {name!r} predicts a number. Fit it with --task classify.")
        labels = self.model.examples.class_texts
        if len(labels) > results.DENSE_LABELS:
            raise Error(
                f"--proba adds a column for each of at most {results.DENSE_LABELS:,} labels, but model {name!r} has "
                f"{len(labels):,}. Use --neighbors, or knn_proba in SQL."
            )
        return [f"proba_{label}" for label in labels.to_pylist()]

    def check_columns(self, source: str, names: list[str]) -> None:
        match_features(self.model.definition, names, source)
        for added in self.added:
            if taken := find(added, names):
                raise Error(
                    f"{source} already has a column {taken!r}, which the job would add. "
                    "Give the added columns other names, as with --prefix knn_."
                )

    def batch_rows(self, columns: int) -> int:
        """Large, for the search's sake, but smaller as rows get wider."""
        listed = 3 * int(self.ks[0]) * self.settings.neighbors
        width = columns + len(self.model.encoding.feature_of) + len(self.added) + listed
        return max(1, min(BATCH_ROWS, BATCH_VALUES // width))

    def score(self, table: pa.Table, workers: Workers) -> tuple[pa.Table, Counts]:
        matrix = self.model.ready(workers).matrix(table)
        added = self._vote(matrix, workers)
        if self.settings.neighbors:
            added.append(self._neighbours(matrix, workers))
        counts = Counts(len(table), added[0].null_count)
        self._count_drift(matrix, counts)
        return pa.Table.from_arrays([*table.columns, *added], [*table.schema.names, *self.added]), counts

    def _vote(self, matrix: np.ndarray, workers: Workers) -> list[pa.Array]:
        """The prediction and the probabilities come from one search."""
        predictor, examples = self.model.predictor, self.model.examples

        def result(voters: Voters, ks: np.ndarray) -> pa.Array:
            tally = predictor.tally(self.task, voters, ks)
            parts = vote.probabilities(voters, tally, len(examples.classes)).T if self.settings.proba else ()
            return pa.StructArray.from_arrays([from_numpy(column) for column in (*tally[:3], *parts)], self.voted)

        types = [pa.int32() if self.task == "classify" else pa.float64()] + [pa.float64()] * (len(self.voted) - 1)
        kind = pa.struct(zip(self.voted, types, strict=True))
        prediction, *rest = predictor.answer(matrix, self.ks, self.task, result, kind, workers).flatten()
        return [prediction if self.labels is None else self.labels.take(prediction), *rest]

    def _neighbours(self, matrix: np.ndarray, workers: Workers) -> pa.Array:
        def own(type_: pa.DataType) -> pa.DataType:
            return pa.string() if pa.types.is_dictionary(type_) else type_

        id_type = pa.int64() if self.model.ids is None else own(self.model.ids.type)
        fields = {"id": id_type, "label": own(self.model.examples.label.type), "distance": pa.float64()}
        return results.neighbours(self.model, matrix, self.ks, workers).cast(pa.list_(pa.struct(fields)))

    def _count_drift(self, matrix: np.ndarray, counts: Counts) -> None:
        encoding = self.model.encoding
        for feature, at, (least, most) in zip(encoding.features, encoding.places, self.bounds, strict=True):
            values = matrix[:, at]
            if feature.kind == "category":
                counts.unseen_categories[feature.name] = int(np.count_nonzero(values == UNSEEN))
            else:
                counts.out_of_range[feature.name] = int(np.isfinite(values[(values < least) | (values > most)]).sum())


def _labels(con: DuckDBPyConnection, model: Model) -> pa.Array:
    """The classes in the label's own type. The model holds those of the rarer types, such as dates, as text."""
    classes = model.examples.classes
    if not pa.types.is_string(classes.type) or model.label_type.startswith(("VARCHAR", "ENUM")):
        return classes
    return combine_chunks(
        con.sql(f"SELECT unnest({literal(classes.to_pylist())})::{model.label_type}").to_arrow_table()[0]
    )


def _identity(model: Model) -> dict[str, Any]:
    """What an auditor needs to tell one version of a model from another."""
    definition = model.definition
    described = {
        **asdict(definition.options),
        "table": f"{definition.table.schema}.{definition.table.name}",
        "features": [asdict(feature) for feature in definition.features],
    }
    return {
        "model": definition.name,
        "definition": described,
        "examples": len(model.examples),
        "examples_hash": model.fingerprint,
    }
