"""How often 90% ranges hold the labels of new rows, beside what knn_evaluate says of them.

    python benchmarks/ranges.py --data FOLDER [--rows N] [--splits N] [--metrics METRIC ...] [--sets SET ...]
        [--no-copies]

The folder holds the public regression sets, as Parquet files named as in SETS. Each is split 70 to 30 at random. The
training rows are stored as they are, and then each from one to five times, so that no new row is one of the copies.
"""

import argparse
import itertools
import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import knnsql

# Each set's label.
SETS = {
    "california_housing": "median_house_value",
    "concrete": "compressive_strength",
    "ames": "Sale_Price",
    "diamonds": "price",
    "hotel_rates": "avg_price_per_room",
    "chicago": "ridership",
}
COVERAGE, TRAIN_FRACTION, MOST_COPIES = 0.9, 0.7, 5


def measured(table: pa.Table, label: str, metric: str, copied: bool, seed: int, most: int | None) -> list[float]:
    """The shares of new rows that are covered, above and below, and the coverage that knn_evaluate reports."""
    rng = np.random.default_rng(seed)
    training, new = np.split(rng.permutation(len(table)), [int(TRAIN_FRACTION * len(table))])
    training = training[:most]
    if copied:
        training = training.repeat(rng.integers(1, MOST_COPIES + 1, len(training)))
    with knnsql.connect() as con:
        knnsql.fit(con, "m", table.take(training), label=label, task="regress", metric=metric)
        con.register("new_rows", table.take(new[:most]).rename_columns({label: "truth"}))
        queries = [
            "SELECT avg((truth BETWEEN prediction_low AND prediction_high)::INT), "
            "avg((truth > prediction_high)::INT), avg((truth < prediction_low)::INT) "
            f"FROM knn_predict('new_rows', coverage := {COVERAGE})",
            f"SELECT value FROM knn_evaluate(coverage := {COVERAGE}) WHERE metric = 'coverage'",
        ]
        return [*con.execute(query).fetchall()[0] for query in queries]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--rows", type=int, help="the most training rows before copying, and the most new rows")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--metrics", nargs="+", default=["euclidean", "learned"])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--no-copies", action="store_true", help="store the training rows only as they are")
    given = parser.parse_args()
    logging.getLogger("knnsql").setLevel(logging.ERROR)
    print("| set | distance | copied | new rows | above | below | knn_evaluate |\n|---|---|---|--:|--:|--:|--:|")
    for name in given.sets:
        table = pq.read_table(given.data / f"{name}.parquet")
        for metric, copied in itertools.product(given.metrics, [False] if given.no_copies else [False, True]):
            figures = [measured(table, SETS[name], metric, copied, seed, given.rows) for seed in range(given.splits)]
            cells = " | ".join(f"{mean:.3f}" for mean in np.mean(figures, axis=0))
            print(f"| {name} | {metric} | {'yes' if copied else 'no'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
