"""One-to-one matching under Mahalanobis distance: beside R's MatchIt, at a large size, and where rows crowd."""

import argparse
import logging
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
from speed import machine

import knnsql

FEATURES = [f"x{j}" for j in range(6)]
JOIN = f"""
SELECT id, neighbor_id
FROM knn_join('treated', 'controls', features := {FEATURES}, metric := 'mahalanobis', one_to_one := true)
"""
# It prints the seconds that matching took, and then the id of each treated row's control.
MATCHIT = f"""
library(MatchIt)
rows <- read.csv(commandArgs(TRUE)[1])
seconds <- system.time(
    found <- matchit(treat ~ {" + ".join(FEATURES)}, rows, distance = "mahalanobis", m.order = "closest")
)[["elapsed"]]
cat(seconds, rows$id[as.integer(found$match.matrix[, 1])], sep = "\\n")
"""
# The features of the treated and of the controls, from normal values.
USUAL = "{} + 0.25", "{}"
CROWDS = {
    "the treated lie at the controls' edge": ("{} + 1.5", "{}"),
    "the treated are nearly equal": ("{} / 100", "{}"),
    "the treated are equal": ("0 * abs({})", "{}"),
    "the controls have 64 different values": ("{}", "({} > 0)::INT"),
}


def create(con, treated, controls, shape=USUAL):
    rng = np.random.default_rng(0)
    ids = {"treated": np.arange(treated), "controls": treated + np.arange(controls)}
    for (name, own), value in zip(ids.items(), shape, strict=True):
        normal = pa.table({"id": own} | {feature: rng.normal(size=len(own)) for feature in FEATURES})
        columns = ", ".join(f"{value.format(feature)} AS {feature}" for feature in FEATURES)
        con.execute(f"DROP TABLE IF EXISTS {name}")
        con.from_arrow(normal).project(f"id, {columns}").create(name)


def match(con):
    """The seconds that it takes, with the index's build, and the pairs."""
    began = time.perf_counter()
    pairs = con.sql(JOIN).to_arrow_table()
    return time.perf_counter() - began, pairs


def warm_up(con):
    create(con, 10_000, 50_000)
    match(con)


def race(rows, rscript):
    treated = rows // 5
    with knnsql.connect() as con, tempfile.TemporaryDirectory() as folder:
        warm_up(con)
        create(con, treated, rows - treated)
        seconds, pairs = match(con)
        data, script = Path(folder, "rows.csv"), Path(folder, "match.R")
        con.sql("SELECT *, 1 AS treat FROM treated UNION ALL SELECT *, 0 FROM controls").write_csv(str(data))
        script.write_text(MATCHIT)
        peer_seconds, *theirs = map(float, subprocess.check_output([rscript, script, data]).split())
    # MatchIt pools the covariances of both groups, so a few pairs differ.
    same = np.mean(pairs["neighbor_id"].to_numpy() == theirs)
    print("\n| treated | controls | knnsql | MatchIt | speed-up | same pairs |\n|--:|--:|--:|--:|--:|--:|")
    print(
        f"| {treated:,} | {rows - treated:,} | {seconds:.2f} s | {peer_seconds:.2f} s "
        f"| {peer_seconds / seconds:.1f}× | {same:.1%} |"
    )


def seconds_and_megabytes(treated, shape):
    logging.getLogger("knnsql").setLevel("ERROR")
    with knnsql.connect() as con:
        warm_up(con)
        create(con, treated, 10 * treated, shape)
        seconds, pairs = match(con)
    assert len(np.unique(pairs["neighbor_id"].drop_null())) == treated
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def among_ten_times_as_many(treated, shapes):
    """Each in a process of its own, whose peak includes DuckDB's copy of the tables."""
    print("\n| data | treated | controls | time | peak memory |\n|---|--:|--:|--:|--:|")
    for name, shape in shapes.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(seconds_and_megabytes, treated, shape).result()
        print(f"| {name} | {treated:,} | {10 * treated:,} | {seconds:.2f} s | {peak:,.0f} MB |", flush=True)


def main(argv):
    parts = ["race", "large", "crowds"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rscript", default="Rscript", metavar="PROGRAM", help="of an R that has MatchIt")
    parser.add_argument("--race-rows", type=int, default=100_000, metavar="N", help="in all; a fifth are treated")
    parser.add_argument("--large-rows", type=int, default=1_000_000, metavar="N", help="matched among 10 N")
    parser.add_argument("--crowd-rows", type=int, default=10_000, metavar="N", help="matched among 10 N")
    options = parser.parse_args(argv)
    print(machine())
    if "race" in options.only:
        race(options.race_rows, options.rscript)
    if "large" in options.only:
        among_ten_times_as_many(options.large_rows, {"the groups overlap": USUAL})
    if "crowds" in options.only:
        among_ten_times_as_many(options.crowd_rows, CROWDS)


if __name__ == "__main__":
    main(sys.argv[1:])
