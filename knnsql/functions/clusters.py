"""knn_clusters: a source's rows, each with its DBSCAN cluster. They are compared as a join would compare them."""

from typing import Any

import numpy as np
import pyarrow as pa

from knnsql.errors import Error
from knnsql.fitting import defaults
from knnsql.functions.binding import ANSWER, KEPT, Binder, ColumnsOf, Kinds, rows_of, with_columns
from knnsql.functions.comparison import Comparison
from knnsql.functions.join import codes_of, collected
from knnsql.functions.statement import Statement
from knnsql.functions.tables import check_names
from knnsql.neighbors.arrays import from_numpy
from knnsql.options import CLUSTER_NAMES, Options, number
from knnsql.store.checksums import NUMBER, numbered
from knnsql.store.quoting import Sql
lazy from knnsql.unsupervised.clusters import NOISE, clusters, numbered_by_first_row

COLUMNS = ("cluster", "cluster_size")


def _checked_min_rows(value: Any) -> int:
    count = 1 if value is None else number("min_rows", value)
    if count < 1 or count % 1:
        raise Error(f"min_rows is {value}, but it counts rows, the row itself included. Give an integer, 1 or more.")
    return int(count)


def bind_clusters(statement: Statement, given: dict[str, Any]) -> Binder[Sql]:
    named = {name: given[name] for name in CLUSTER_NAMES}
    defaults.check_without_label(named)
    options, min_rows = Options.checked(named), _checked_min_rows(given["min_rows"])
    if (radius := options.within) is None:
        raise Error(
            "knn_clusters needs the greatest distance at which two rows belong together. Add it, as in within := 0.5, "
            "or 0 for equal rows."
        )
    source = statement.source_sql(given["source"], given["reading"], codes_of(options), None)
    kinds: Kinds = yield ColumnsOf(source)
    check_names(kinds, COLUMNS)
    comparison = Comparison(statement, given, named, kinds, kinds)
    collector = collected(
        statement, comparison.with_coordinates(KEPT), comparison.kinds, comparison.inputs, options.sets
    )

    def prepare(table: pa.Table | None) -> dict[str, pa.Array]:
        if table is None:
            return {}
        model = comparison.model(given["source"], table.combine_chunks(), "the source")
        # A row that is no example, as for a gap, has only itself within reach.
        cluster = np.arange(len(table)) if min_rows == 1 else np.full(len(table), NOISE)
        if min_rows <= len(examples := model.examples):
            found = clusters(model.metric, examples.matrix, radius, min_rows, statement.workers)
            rows = examples.table_rows(np.arange(len(examples)))
            cluster[rows] = np.where(found == NOISE, NOISE, rows[found])
        columns = numbered_by_first_row(cluster)
        return {name: from_numpy(column, column > 0) for name, column in zip(COLUMNS, columns, strict=True)}

    ready = collector.then(prepare)
    answer = statement.per_row("cluster", rows_of(ready), NUMBER, after=ready)
    return with_columns(numbered(source), answer, {name: t"{ANSWER}.{name:id}" for name in COLUMNS}, is_kept=True)
