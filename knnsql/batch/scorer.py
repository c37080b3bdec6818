"""A model with a job's settings: from a batch of rows to the same rows with their predictions."""

import hashlib
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from knnsql.batch.counts import Counts
from knnsql.batch.settings import Settings
from knnsql.errors import Error
from knnsql.evaluation.drift import DriftCounts, Reference, empty_table, ranges
from knnsql.model import results
from knnsql.model.model import Model, check_label, match_inputs
from knnsql.model.predictors import Batch
from knnsql.names import find
from knnsql.neighbors.arrays import combine_chunks, struct
from knnsql.neighbors.encoding import UNSEEN
from knnsql.notices import RowWarnings
from knnsql.options import MAX_K
from knnsql.parallel import Workers
from knnsql.store.files import wanted_kind
from knnsql.store.quoting import Sql, sql
lazy from knnsql.evaluation.calibration import calibrate

BATCH_ROWS, BATCH_VALUES = 1 << 18, 1 << 22


class Scorer:
    """It can be pickled, and the copy builds its own index."""

    def __init__(self, con: DuckDBPyConnection, model: Model, settings: Settings, for_csv: bool) -> None:
        self.model, self.settings, self.for_csv = model, settings, for_csv
        check_label(model.definition)
        self.ks, self.calibration = model.ks(settings.k), None
        if settings.coverage is not None:
            k = None if settings.k is None else int(self.ks[0])
            threads = con.execute("SELECT current_setting('threads')").fetchall()[0][0]
            self.calibration = calibrate(model, k, settings.coverage, Workers(threads))
        self.wanted = {name: wanted_kind(model.rows.types[name]) for name in model.definition.input_names}
        self.classes = classes_of(con, model) if model.has_classes else None
        names = [*results.prediction_fields(model.definition, bool(self.calibration)), *self._proba_names()]
        if settings.neighbors:
            names.append("neighbors")
        self.added = [settings.prefix + name for name in names]
        label_type = model.rows.types[model.options.label]
        self.types = {self.added[0]: label_type} if model.has_classes else {}
        self.types |= {settings.prefix + "plausible": f"{label_type}[]"} if "plausible" in names else {}
        self.identity = _identity(model)

    def _proba_names(self) -> list[str]:
        name = self.model.definition.name
        if not self.settings.proba:
            return []
        if not self.model.has_classes:
            raise Error(f"--proba needs classes, but model {name!r} predicts a number. Fit it with --task classify.")
        labels = self.model.labels.texts
        if len(labels) > results.DENSE_LABELS:
            raise Error(
                f"--proba adds a column for each of at most {results.DENSE_LABELS:,} labels, but model {name!r} has "
                f"{len(labels):,}. Use --neighbors, or knn_proba in SQL."
            )
        return [f"proba_{label}" for label in labels.to_pylist()]

    def check_columns(self, source: str, names: list[str]) -> None:
        match_inputs(self.model.definition, names, source)
        for added in self.added:
            if existing := find(added, names):
                raise Error(
                    f"{source} already has a column {existing!r}, which the job would add. "
                    "Give the added columns other names, as with --prefix knn_."
                )

    def batch_rows(self, columns: int) -> int:
        """Large, for the search's sake, but smaller as rows get wider."""
        listed = 3 * min(int(self.ks[0]), MAX_K) if self.settings.neighbors else 0
        width = columns + len(self.model.encoding.feature_of) + len(self.added) + listed
        return max(1, min(BATCH_ROWS, BATCH_VALUES // width))

    def score(self, table: pa.Table, workers: Workers) -> tuple[pa.Table, Counts]:
        inputs = [table[name] for name in match_inputs(self.model.definition, table.schema.names)]
        with RowWarnings().collecting() as warnings:
            batch = Batch(self.model.encode(inputs), self.ks)
        columns = results.predict(self.model, batch, workers, self.calibration, self.settings.proba)
        added = list((columns if self.classes is None else results.with_labels(columns, self.classes)).values())
        if self.settings.neighbors:
            added.append(self._neighbors(batch, workers))
        drift = Reference.of(self.model, self.ks[0], workers).count(inputs, batch.matrix, workers, columns)
        counts = Counts(len(table), added[0].null_count, warnings=warnings, drift=drift)
        self._count_unseen(batch.matrix, counts)
        return pa.Table.from_arrays([*table.columns, *added], [*table.schema.names, *self.added]), counts

    def drift(self, counts: DriftCounts, workers: Workers) -> list[dict[str, Any]]:
        """The rows of knn_drift, from the counts of the batches that were scored."""
        if not counts.rows:
            return empty_table(self.model.definition)
        return Reference.of(self.model, self.ks[0], workers).table(counts)

    def _neighbors(self, batch: Batch, workers: Workers) -> pa.Array:
        found = results.neighbors(self.model, batch, workers)
        _, distance, example = found.values.flatten()
        ids, labels = (column.take(example) for column in (self.model.example_ids, self.model.example_labels))
        ids, labels = (one.cast(pa.string()) if pa.types.is_dictionary(one.type) else one for one in (ids, labels))
        return pa.ListArray.from_arrays(
            found.offsets, struct(id=ids, label=labels, distance=distance), mask=found.is_null()
        )

    def _count_unseen(self, matrix: np.ndarray, counts: Counts) -> None:
        for feature, at, (least, most) in zip(
            self.model.definition.features, self.model.encoding.slices, ranges(self.model), strict=False
        ):
            values = matrix[:, at]
            if feature.kind == "category":
                counts.unseen_categories[feature.name] = int(np.count_nonzero(values == UNSEEN))
            elif not feature.has_terms:
                counts.out_of_range[feature.name] = int(np.isfinite(values[(values < least) | (values > most)]).sum())


def classes_of(con: DuckDBPyConnection, model: Model) -> pa.Array:
    """The classes in the label's own type. The model holds those of the rarer types, such as dates, as text."""
    classes, label_type = model.labels.classes, model.rows.types[model.options.label]
    if not pa.types.is_string(classes.type) or label_type.startswith(("VARCHAR", "ENUM")):
        return classes
    query = sql(t"SELECT unnest({classes.to_pylist()})::{Sql(label_type)}")
    return combine_chunks(con.sql(query).to_arrow_table()[0])


def _identity(model: Model) -> dict[str, Any]:
    """What an auditor needs to tell one version of a model from another."""
    definition = model.definition
    described = {
        **asdict(definition.options),
        "table": f"{definition.table.schema}.{definition.table.name}",
        "features": [asdict(feature) for feature in definition.features],
        "learned": definition.learned and hashlib.sha256(definition.learned.encode()).hexdigest(),
    }
    return {
        "model": definition.name,
        "definition": described,
        "examples": len(model.examples),
        "examples_hash": model.rows.fingerprint,
    }
