"""Tuning against GridSearchCV, leave-one-out against predicting and, with --data, what the two 'auto's gain.

    python benchmarks/evaluation.py [--shrink FACTOR] [--data FOLDER] [--only speed|accuracy]

The folder holds public data sets as Parquet files, named as in SETS. Each is split as published where it has a test
file, and otherwise at random. Timings are the best of three, after a run that loads the kernels.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from timing import timings

import knnsql
from knnsql.store.quoting import literal

# Each set's label. A name stands for NAME.parquet, or for NAME_train.parquet and NAME_test.parquet.
SETS = {
    "california_housing": "median_house_value",
    "penguins": "species",
    "penguins with ten noise columns": "species",
    "german_credit": "label",
    "adult": "label",
    "letter": "label",
    "pendigits": "label",
    "optdigits": "label",
}


def seconds(work, repeats=3):
    work()
    return min(timings(work, repeats))


def table(header, rows):
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def fitted(rows, width):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, width))
    y = (x[:, 0] * x[:, 1] + rng.normal(size=rows) / 2 > 0).astype(int)
    con = knnsql.connect()
    knnsql.fit(con, "m", pa.table({**{f"x{j}": x[:, j] for j in range(width)}, "y": y}), label="y", scale="none")
    return con, x, y


def inverse_square(distances):
    return 1 / distances**2


def tuning(rows, width):
    from sklearn.model_selection import GridSearchCV
    from sklearn.neighbors import KNeighborsClassifier

    con, x, y = fitted(rows, width)
    ours = seconds(lambda: con.execute("FROM knn_tune(max_k := 30)").fetchall())
    for name, weights in ("1 weighting", ["uniform"]), ("3 weightings", ["uniform", "distance", inverse_square]):
        search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": range(1, 31), "weights": weights}, n_jobs=-1)
        theirs = seconds(lambda search=search: search.fit(x, y), repeats=1)
        yield f"{rows:,} × {width}", f"{ours:.3f} s", name, f"{theirs:.2f} s", f"{theirs / ours:.1f}"


def leaving(rows):
    con, _, _ = fitted(rows, 2)
    predicting = seconds(lambda: con.execute("SELECT sum(knn_classify(x0, x1, 5)) FROM m_examples").fetchall())
    judging = seconds(lambda: con.execute("FROM knn_evaluate(k := 5)").fetchall())
    yield f"{rows:,} × 2", f"{judging:.2f} s", f"{predicting:.2f} s", f"{judging / predicting:.2f}"


def split(folder, name, shrink):
    """A connection with the tables train and test."""
    con, stem, rng = knnsql.connect(), folder / name.split()[0], np.random.default_rng(0)
    if Path(f"{stem}_test.parquet").exists():
        parts = [con.sql(f"FROM {literal(f'{stem}_{part}.parquet')}").to_arrow_table() for part in ("train", "test")]
    else:
        rows = con.sql(f"FROM {literal(f'{stem}.parquet')}").to_arrow_table()
        for j in range(10 if "noise" in name else 0):
            rows = rows.append_column(f"noise{j}", pa.array(rng.normal(size=len(rows))))
        parts = [rows.take(np.sort(part)) for part in np.split(rng.permutation(len(rows)), [len(rows) * 7 // 10])]
    for table_name, part in zip(("train", "test"), parts, strict=True):
        con.from_arrow(part.slice(0, max(200, int(len(part) / shrink)))).create(table_name)
    return con


def figures(con):
    return dict(con.execute("SELECT metric, value FROM knn_evaluate(test := 'test') WHERE label IS NULL").fetchall())


def significance(folder, shrink):
    for name, label in SETS.items():
        con = split(folder, name, shrink)
        knnsql.fit(con, "m", "train", label=label, k=10)
        plain, began = figures(con), time.perf_counter()
        knnsql.fit(con, "m", "train", label=label, k=10, significance="auto", replace=True)
        took, learnt = time.perf_counter() - began, figures(con)
        metric = "r2" if "r2" in plain else "accuracy"
        noise = "" if metric == "r2" else f"{math.sqrt(plain['error'] * plain['accuracy'] / plain['rows']):.4f}"
        yield name, metric, f"{plain[metric]:.4f}", f"{learnt[metric]:.4f}", noise, f"{took:.1f} s"


def rare_class(folder, shrink):
    con = split(folder, "adult", shrink)
    for part in ("train", "test"):
        con.execute(f"""
            DELETE FROM {part} WHERE rowid IN (
                SELECT rowid FROM {part} WHERE label = '>50K' ORDER BY hash(rowid)
                OFFSET (SELECT count(*) * 3 // 97 FROM {part} WHERE label <> '>50K')
            )""")
    for k in (1, 5, "auto"):
        found = knnsql.fit(con, "m", "train", label="label", k=k, class_weights="balanced", replace=True)
        scores = figures(con)
        yield k, found["k"], found["weights"], f"{scores['auc']:.4f}", f"{scores['balanced_error']:.4f}"


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shrink", type=float, default=1, help="divide the sizes by this")
    parser.add_argument("--data", type=Path, help="the folder of public data sets")
    parser.add_argument("--only", choices=["speed", "accuracy"])
    given = parser.parse_args(argv)
    if given.only == "accuracy" and not given.data:
        parser.error("--only accuracy needs --data")
    if given.only != "accuracy":
        header = ["examples", "knn_tune: 30 k, 3 weightings", "GridSearchCV: 30 k, 5 folds", "its time", "times faster"]
        table(header, (row for width in (2, 8) for row in tuning(max(100, int(10_000 / given.shrink)), width)))
        table(["examples", "leave-one-out", "predicting them", "ratio"], leaving(int(1_000_000 / given.shrink)))
    if given.data and given.only != "speed":
        header = ["set, k = 10", "score on unseen rows", "default", "significance := 'auto'", "standard error", "fit"]
        table(header, significance(given.data, given.shrink))
        header = ["Adult at 3%, balanced: k asked", "k", "weights", "AUC", "balanced error"]
        table(header, rare_class(given.data, given.shrink))


if __name__ == "__main__":
    main(sys.argv[1:])
