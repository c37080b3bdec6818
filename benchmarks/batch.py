"""The scoring job as a whole process: its speed, its memory, many small files, and being killed.

python benchmarks/batch.py [speed] [memory] [files] [kills] [cluster] [--shrink FACTOR]
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

KNNSQL = str(Path(sys.executable).with_name("knnsql"))
FEATURES = ["a", "b", "c", "d"]

# The same job by hand: z-scores, five neighbours, a vote, and the same three columns.
PEER = """
import sys
import numpy as np, pyarrow as pa, pyarrow.parquet as pq
from pykdtree.kdtree import KDTree

def matrix(table):
    return np.column_stack([table[name].to_numpy() for name in "abcd"])

examples = pq.read_table(sys.argv[1])
x, y = matrix(examples), examples["y"].to_numpy()
mean, deviation = x.mean(0), x.std(0)
tree, writer = KDTree((x - mean) / deviation), None
for batch in pq.ParquetFile(sys.argv[2]).iter_batches(250_000):
    distance, index = tree.query((matrix(batch) - mean) / deviation, k=5)
    share = y[index].mean(1)
    added = {"prediction": (share > 0.5).astype(y.dtype), "confidence": np.maximum(share, 1 - share)}
    table = pa.table({**dict(zip(batch.schema.names, batch.columns)), **added, "nearest_distance": distance[:, 0]})
    writer = writer or pq.ParquetWriter(sys.argv[3], table.schema)
    writer.write_table(table)
writer.close()
"""

COPY_FILES = """
import os, sys, duckdb
con = duckdb.connect()
os.mkdir(sys.argv[2])
for name in os.listdir(sys.argv[1]):
    con.execute(f"COPY (FROM '{sys.argv[1]}/{name}') TO '{sys.argv[2]}/{name}'")
"""

# A child's peak memory starts at its parent's, so a small process stands between this one and the job.
MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def points(rng: np.random.Generator, count: int) -> pa.Table:
    centres = np.random.default_rng(0).normal(scale=4, size=(20, len(FEATURES)))
    return pa.table(list((centres[rng.integers(20, size=count)] + rng.normal(size=(count, 4))).T), FEATURES)


def save_queries(path: str, count: int) -> None:
    rng = np.random.default_rng(2)
    with pq.ParquetWriter(path, points(rng, 1).schema, use_dictionary=False) as writer:
        for start in range(0, count, 250_000):
            writer.write_table(points(rng, min(250_000, count - start)))


def save_folder(source: str, folder: str, files: int) -> None:
    table = pq.read_table(source)
    each = len(table) // files
    os.mkdir(folder)
    for i in range(files):
        pq.write_table(table.slice(i * each, each), f"{folder}/{i:05}.parquet")


def measure(*command: str) -> tuple[float, float]:
    """A command's seconds and its peak megabytes."""
    seconds, peak = subprocess.check_output([sys.executable, "-c", MEASURE, *command], text=True).split()
    return float(seconds), int(peak) / (2**20 if sys.platform == "darwin" else 2**10)


def scoring(source: str, output: str, *flags: str) -> list[str]:
    return [KNNSQL, "score", source, "-o", output, "--db", "model.duckdb", "--quiet", *flags]


def differing(left: str, right: str) -> int:
    """Rows, by position, whose predictions differ."""
    pairs = f"FROM '{left}' AS l POSITIONAL JOIN '{right}' AS r"
    return duckdb.sql(
        f"SELECT count(*) {pairs} WHERE (l.a, l.prediction) IS DISTINCT FROM (r.a, r.prediction)"
    ).fetchall()[0][0]


def speed(rows: int) -> list[tuple[str, str]]:
    ours = min(measure(*scoring("queries.parquet", "ours.parquet"))[0] for _ in range(2))
    peer, _ = measure(sys.executable, "-c", PEER, "examples.parquet", "queries.parquet", "peer.parquet")
    assert differing("ours.parquet", "peer.parquet") == 0
    return [
        (f"knnsql score, {rows:,} rows", f"{ours:.2f} s"),
        ("pyarrow and pykdtree, with the same predictions", f"{peer:.2f} s, {peer / ours:.1f}x as long"),
    ]


def memory(rows: int) -> list[tuple[str, str]]:
    _, small = measure(*scoring("queries.parquet", "ours.parquet"))
    save_queries("large.parquet", 10 * rows)
    seconds, large = measure(*scoring("large.parquet", "ours.parquet"))
    os.remove("large.parquet")
    os.remove("ours.parquet")
    return [
        (f"Peak memory, {rows:,} rows", f"{small:.0f} MB"),
        (f"Peak memory, {10 * rows:,} rows ({seconds:.0f} s)", f"{large:.0f} MB, {large / small:.2f}x"),
    ]


def files(rows: int) -> list[tuple[str, str]]:
    count = max(rows // 5_000, 4)
    save_queries("one.parquet", count * 500)
    save_folder("one.parquet", "small", count)
    one, _ = measure(*scoring("one.parquet", "ours.parquet"))
    many, _ = measure(*scoring("small", "small_out/"))
    again, _ = measure(*scoring("small", "small_out/"))
    copying, _ = measure(sys.executable, "-c", COPY_FILES, "small", "small_copy")
    assert differing("ours.parquet", "small_out/*.parquet") == 0
    return [
        (f"A folder of {count:,} files of 500 rows", f"{many:.2f} s"),
        ("The same rows in one file", f"{one:.2f} s"),
        ("DuckDB copying those files", f"{copying:.2f} s"),
        ("A rerun that skips them all", f"{again:.2f} s"),
    ]


def kills(rows: int) -> list[tuple[str, str]]:
    save_queries("one.parquet", rows // 5)
    save_folder("one.parquet", "parts", 40)
    seconds, _ = measure(*scoring("parts", "unbroken/"))
    chance, midway = random.Random(0), 0
    for _ in range(20):
        shutil.rmtree("killed", ignore_errors=True)
        process = subprocess.Popen(scoring("parts", "killed/"))
        time.sleep(chance.uniform(0.2, 1) * seconds)
        process.kill()
        process.wait()
        done = {path: path.stat().st_mtime_ns for path in Path("killed").glob("*.parquet")}
        midway += 0 < len(done) < 40
        subprocess.run(scoring("parts", "killed/"), check=True)
        assert all(path.stat().st_mtime_ns == then for path, then in done.items()), "a finished output was redone"
        assert sorted(os.listdir("killed")) == sorted(os.listdir("unbroken"))
        assert all(pq.read_table(f"killed/{n}") == pq.read_table(f"unbroken/{n}") for n in os.listdir("unbroken"))
    return [(f"20 kills, {midway} of them between outputs", "no partial output, nothing redone, the same rows")]


def cluster(rows: int) -> list[tuple[str, str]]:
    save_queries("few.parquet", rows // 50)
    save_folder("few.parquet", "few", 20)
    save_folder("queries.parquet", "many", 20)
    fixed, _ = measure(*scoring("few", "few_out/", "--cluster", "local"))
    whole, _ = measure(*scoring("many", "many_out/", "--cluster", "local"))
    each = (whole - fixed) * (os.cpu_count() or 1) / (0.98 * rows)
    return [
        (f"--cluster local, {rows // 50:,} rows: mostly start-up and the index", f"{fixed:.2f} s"),
        (f"--cluster local, {rows:,} rows", f"{whole:.2f} s, {each * 1e6:.2f} core-seconds per million rows"),
    ]


PARTS = {part.__name__: part for part in (speed, memory, files, kills, cluster)}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
    parser.add_argument("--shrink", type=float, default=1, help="divide the sizes by this")
    arguments = parser.parse_args(argv)
    parts = [PARTS[name] for name in arguments.parts or PARTS]
    examples, rows = int(1e6 / arguments.shrink), int(1e7 / arguments.shrink)

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        rng = np.random.default_rng(1)
        table = points(rng, examples)
        labels = (table["a"].to_numpy() + rng.normal(size=examples) > 0).astype(np.int32)
        pq.write_table(table.append_column("y", pa.array(labels)), "examples.parquet")
        measure(KNNSQL, "fit", "examples.parquet", "--label", "y", "--db", "model.duckdb", "--quiet")
        save_queries("queries.parquet", rows)
        save_queries("warm.parquet", rows // 20)
        measure(*scoring("warm.parquet", "ours.parquet"))  # Compiles the kernels, once.
        print(f"| {examples:,} examples of 4 features, k = 5 | Result |\n|---|---|")
        for part in parts:
            for what, result in part(rows):
                print(f"| {what} | {result} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
