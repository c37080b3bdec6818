"""Whole processes of a newly installed knnsql, on their first run and on later ones, beside a scikit-learn script.

python benchmarks/first_run.py --knnsql ENVIRONMENT/bin/knnsql --data FOLDER
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import workloads
from timing import timings

SCRIPT = """
import sys
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

x, queries = pd.read_parquet(sys.argv[1]), pd.read_parquet(sys.argv[2])
y, texts = x.pop("label"), list(x.select_dtypes(exclude="number"))
if "learned" in sys.argv:
    from sklearn.ensemble import HistGradientBoostingClassifier
    x, queries = (rows.astype(dict.fromkeys(texts, "category")) for rows in (x, queries))
    model = HistGradientBoostingClassifier()
else:
    from sklearn.neighbors import KNeighborsClassifier
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer((one_hot, texts), remainder=StandardScaler())
    model = make_pipeline(columns, KNeighborsClassifier(n_jobs=-1))
queries.assign(prediction=model.fit(x, y).predict(queries)).to_parquet("theirs.parquet")
"""
RACES = {
    "200k × 4, 200k queries": ("narrow",),
    "60k × 40, 12k queries": ("wide",),
    "Adult, 24k examples": ("adult",),
    "the same, learned, beside boosting": ("adult", "--metric", "learned"),
}
OTHERS = {
    "a regression": "score narrow_q.parquet -o out.parquet --train values.parquet --label label",
    "a haversine join": "join places.parquet places.parquet -o out.parquet",
    "cosine on lists": "score lists_q.parquet -o out.parquet --train lists.parquet --label label --metric cosine",
    "an evaluation": "evaluate --train narrow.parquet --label label",
    "outliers": "outliers narrow_q.parquet --features f0,f1,f2,f3 -o out.parquet",
    "imputation": "impute holes.parquet -o out.parquet",
}


def write_files(folder, data):
    def made_up(n, d, m, **more):
        return workloads.Workload("", n, d, m, workloads.clustered, **more).data()

    rng, adult = np.random.default_rng(0), pq.read_table(data / "adult_train.parquet")
    tables = {
        "adult": adult[:24_000],
        "adult_q": adult[24_000:].drop_columns("label"),
        "values": made_up(200_000, 4, 2, options={"task": "regress"}).examples,
        "places": pa.table({name: rng.uniform(30, 60, 200_000) for name in ("lat", "lon")}),
        "holes": pa.table({name: pa.array(rng.random(25_000), mask=rng.random(25_000) < 0.1) for name in "abcdef"}),
    }
    shapes = {"narrow": (200_000, 4, 200_000), "wide": (60_000, 40, 12_000), "lists": (30_000, 128, 5_000)}
    for name, shape in shapes.items():
        made = made_up(*shape, as_list=name == "lists")
        tables |= {name: made.examples, f"{name}_q": made.queries}
    for name, table in tables.items():
        pq.write_table(table, folder / f"{name}.parquet")


def seconds(command, folder, runs):
    """Of consecutive runs that start with an empty home and an empty cache."""
    with tempfile.TemporaryDirectory() as home:
        environment = {"PATH": os.environ["PATH"], "HOME": home, "NUMBA_CACHE_DIR": home}
        return timings(
            lambda: subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True), runs
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--knnsql", type=Path, required=True, metavar="PROGRAM")
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="which has adult_train.parquet")
    options, ratios = parser.parse_args(), []
    knnsql = options.knnsql.absolute()
    print(
        "| job | first run | later runs | a pandas and scikit-learn script | first | later |\n|---|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), options.data)
        for job, (name, *flags) in RACES.items():
            examples, queries = f"{name}.parquet", f"{name}_q.parquet"
            command = [knnsql, "score", queries, "-o", "out.parquet", "--train", examples, "--label", "label", *flags]
            first, *later = seconds(command, folder, 3)
            ours, theirs = (
                min(later),
                min(seconds([sys.executable, "-c", SCRIPT, examples, queries, *flags], folder, 2)),
            )
            ratios.append(theirs / first)
            print(
                f"| {job} | {first:.2f} s | {ours:.2f} s | {theirs:.2f} s | {ratios[-1]:.1f}× | {theirs / ours:.1f}× |"
            )
        for job, arguments in OTHERS.items():
            first, later = seconds([knnsql, *arguments.split()], folder, 2)
            print(f"| {job} | {first:.2f} s | {later:.2f} s | | | |")
    print(f"\nFirst runs in the geometric mean: {statistics.geometric_mean(ratios):.1f}×")


if __name__ == "__main__":
    main()
