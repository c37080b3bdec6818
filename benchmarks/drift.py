"""How often knn_drift raises a false alarm, how often it finds real drift, and what it adds to a batch job.

    python benchmarks/drift.py [alarms] [power] [cost] [--samples N] [--most-rows N] [--job-rows N] [--cases CASE ...]

Each table of examples is drawn anew for every ten samples, since an unlucky one would fail all of its samples.
"""

import argparse
import logging
import tempfile
import time
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import knnsql
from knnsql.evaluation.drift import DriftCounts, Reference

NUMBERS = list("abcdef")
# The number of examples, and the options of fit.
CASES = {
    "numbers": (2_000, {"label": "class", "features": NUMBERS}),
    "regression": (2_000, {"label": "value", "features": NUMBERS}),
    "small": (40, {"label": "value", "features": [*"ab", "town"]}),
    "mixed": (1_000, {"label": "class", "features": [*"ab", "gappy", "town", "shop"], "categorical": ["shop"]}),
    "categories": (500, {"label": "value", "features": ["town", "rooms"]}),
    "sets": (1_000, {"label": "class", "features": ["a", "tags"], "sets": ["tags"]}),
    "no_label": (1_000, {"features": NUMBERS}),
    "dated": (2_000, {"label": "trend", "features": [*"abc", "day"], "order_by": "day"}),
    "learned": (1_000, {"label": "class", "features": [*NUMBERS, "town"], "metric": "learned"}),
    "learned_value": (1_000, {"label": "value", "features": [*NUMBERS, "town"], "metric": "learned"}),
}


def draw(rng, size, shift=0.0, correlation=0.9, days=(0, 720)):
    x = rng.normal(size=(6, size))
    x[1] = correlation * x[0] + (1 - correlation**2) ** 0.5 * x[1]
    x[2] += shift
    town, day = rng.choice(5, size, p=[0.5, 0.3, 0.15, 0.04, 0.01]), rng.integers(*days, size, np.int32)
    value = x[0] + x[2] * x[3] + town / 2 + rng.normal(size=size)
    tags = pa.FixedSizeListArray.from_arrays(rng.zipf(1.5, 3 * size), 3).cast(pa.list_(pa.int64()))
    others = {
        "town": np.array(list("VWXYZ"))[town],
        "shop": rng.integers(700, size=size),
        "rooms": rng.integers(1, 4, size),
        "gappy": pa.array(x[4], mask=rng.random(size) < 0.1),
        "tags": tags,
        "day": pa.array(day + 19_000, pa.date32()),
    }
    labels = {"value": value, "trend": value + day / 100, "class": np.where(value > 1, "yes", "no")}
    return pa.table(dict(zip(NUMBERS, x, strict=True)) | others | labels)


def marked(case, sizes, **change):
    """For a sample of each size, from the month after the examples, the names that are marked as drifted."""
    (examples, options), rng = CASES[case], np.random.default_rng(0)
    with knnsql.connect() as con:
        for i, size in enumerate(rng.permutation(sizes)):
            if i % 10 == 0:
                knnsql.fit(con, "m", draw(rng, examples), replace=True, **options)
            con.register("new_rows", draw(rng, size, days=(720, 750), **change))
            yield [
                name for (name,) in con.execute("SELECT feature FROM knn_drift('new_rows') WHERE drifted").fetchall()
            ]


def alarms(given):
    print("| same population | samples with anything marked | what |\n|---|--:|---|")
    for case in given.cases:
        found = list(marked(case, np.geomspace(30, given.most_rows, given.samples).astype(int)))
        names = ", ".join(sorted({*names for names in found}))
        print(f"| {case} | {sum(map(bool, found))} of {len(found)} | {names} |", flush=True)


def power(given):
    print("| 500 rows | shift of half a deviation found | reversed correlation found |\n|---|--:|--:|")
    sizes = [500] * given.samples
    for case in (case for case in given.cases if "c" in CASES[case][1]["features"]):
        shifted = sum("c" in names for names in marked(case, sizes, shift=0.5))
        turned = sum("(rows)" in names for names in marked(case, sizes, correlation=-0.9))
        print(f"| {case} | {shifted} of {len(sizes)} | {turned} of {len(sizes)} |", flush=True)


def job_seconds(folder, options, with_drift):
    """The processor's time and the clock's for a job, with the loading of its examples."""
    nothing = mock.Mock(**{"count.return_value": DriftCounts()})
    with (
        knnsql.connect() as con,
        nullcontext() if with_drift else mock.patch.object(Reference, "of", lambda *_: nothing),
    ):
        began = time.process_time(), time.perf_counter()
        knnsql.fit(con, "m", f"{folder}/examples.parquet", label="class", **options)
        knnsql.score(con, f"{folder}/rows.parquet", f"{folder}/scored.parquet")
        return time.process_time() - began[0], time.perf_counter() - began[1]


def cost(given):
    print("| job | CPU without | CPU with | added | clock: added |\n|---|--:|--:|--:|--:|")
    rng = np.random.default_rng(0)
    for features in (NUMBERS[:4], [*"abc", "town"], [*"abc", "day"]):
        with tempfile.TemporaryDirectory() as folder:
            pq.write_table(draw(rng, 100_000).select([*features, "class"]), f"{folder}/examples.parquet")
            pq.write_table(
                draw(rng, given.job_rows).select(features), f"{folder}/rows.parquet", use_dictionary=["town"]
            )
            # The first round compiles.
            rounds = [[job_seconds(folder, {"features": features}, on) for on in (False, True)] for _ in range(4)][1:]
        without, with_drift = np.median(rounds, axis=0)
        cpu, clock = with_drift / without - 1
        cells = f"{without[0]:.2f} s | {with_drift[0]:.2f} s | {cpu:.0%} | {clock:.0%}"
        print(f"| {given.job_rows:,} rows of {', '.join(features)} | {cells} |", flush=True)


def main() -> None:
    parts = {"alarms": alarms, "power": power, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--most-rows", type=int, default=100_000)
    parser.add_argument("--job-rows", type=int, default=2_000_000)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given = parser.parse_args()
    logging.getLogger("knnsql").setLevel(logging.ERROR)
    for name in given.parts or parts:
        parts[name](given)


if __name__ == "__main__":
    main()
