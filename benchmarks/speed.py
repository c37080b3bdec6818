"""knnsql through SQL beside the fastest exact peer, on the same cores in one run."""

import argparse
import importlib.metadata
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import peers
import workloads

import knnsql
from knnsql.store.quoting import literal

PACKAGES = [
    "knnsql",
    "duckdb",
    "numba",
    "numpy",
    "pykdtree",
    "scipy",
    "scikit-learn",
    "scikit-learn-intelex",
    "faiss-cpu",
]


def timed(function):
    # Some peers' threads spin for a while after their work, which would be charged to the next runner.
    time.sleep(0.2)
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def loaded(data):
    """A new database with the two tables, and so with no index."""
    con = knnsql.connect()
    for name in ("examples", "queries"):
        con.from_arrow(getattr(data, name)).create(name)
    return con


def fit_statement(workload):
    # Heavy tails would otherwise be scaled robustly, and the peers are given z-scores.
    options = {"scale": "zscore" if workload.scaled else None} | workload.options
    options = "".join(f", {name} := {literal(value)}" for name, value in options.items())
    return f"CALL knn_fit('m', 'examples', label := 'label'{options})"


def call(function, workload, data):
    features = ", ".join(f'"{name}"' for name in data.queries.column_names)
    return f"{function}({features if data.queries.num_columns <= 16 else 'queries'}, {workload.k})"


def through_sql(workload, data, select=None):
    """Seconds for fit and the statement, fetched, and its result."""
    select = (
        select or f"SELECT {call('knn_regress' if workload.regress else 'knn_classify', workload, data)} FROM queries"
    )
    with loaded(data) as con:
        return timed(lambda: con.execute(fit_statement(workload)).fetchall() and con.sql(select).to_arrow_table())


def check_exact(workload, data):
    """The fast path's distances for the last few queries, against a float64 scan."""
    found = through_sql(workload, data, f"SELECT distance FROM knn_neighbors('queries', k := {workload.k})")[1]
    exact = workloads.Data(
        data.examples, data.queries, data.x.astype(float), data.y, data.q[-3:].astype(float), data.numbers
    )
    x, q = peers.scaled(workload, exact)
    true = np.array([np.sort(np.linalg.norm(x - row, peers.power(workload), axis=1))[: workload.k] for row in q])
    true = true**2 / 2 if workload.options.get("metric") == "cosine" else true
    np.testing.assert_allclose(found["distance"][-true.size :].to_numpy(), true.ravel(), rtol=1e-7, atol=1e-12)


def contenders(workload, data):
    """The peers that a trial on some of the queries does not show to be far behind."""
    (x, q), estimates = peers.scaled(workload, data), {}
    for name, build in peers.able(workload, data).items():
        began = time.perf_counter()
        search = build(x, workload.k, peers.power(workload))
        building, count, seconds = time.perf_counter() - began, 16, 0.0
        while seconds < 0.1 and count < 4 * len(q):
            count, began = 4 * count, time.perf_counter()
            search(q[:count])
            seconds = time.perf_counter() - began
        estimates[name] = building + seconds * len(q) / min(count, len(q))
    best = min(estimates.values())
    return {name: build for name, build in peers.able(workload, data).items() if estimates[name] < 1.7 * best}


def race(workload, shrink, rounds):
    data = workload.data(shrink)
    check_exact(workload, data)
    through_sql(workload, data)  # so that the compile cache is warm
    ours, rivals = [], {name: (build, []) for name, build in contenders(workload, data).items()}
    for _ in range(rounds):
        ours.append(through_sql(workload, data))
        for build, runs in rivals.values():
            runs.append(timed(lambda build=build: peers.predict(build, workload, data)))
    seconds, table = min(ours, key=lambda run: run[0])
    peer, (peer_seconds, expected) = min(
        ((name, run) for name, (_, runs) in rivals.items() for run in runs), key=lambda entry: entry[1][0]
    )
    got = table[0].to_numpy()
    if not workload.regress:
        got = np.searchsorted(np.unique(data.examples["label"].to_numpy()), got)
    return seconds, peer, peer_seconds, np.isclose(got, expected, rtol=1e-6).mean()


def short(count):
    return f"{count // 10**6}M" if count >= 10**6 else f"{round(count / 1000)}k"


def chart(rows, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 0.32 * len(rows) + 0.9), layout="constrained")
    bars = axes.barh([name for name, _ in rows][::-1], [ratio for _, ratio in rows][::-1], color="#2b6cb0")
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("times faster than the fastest exact peer (the line)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "processor unknown")
    return f"{name}, {os.cpu_count()} cores; " + ", ".join(f"{p} {importlib.metadata.version(p)}" for p in PACKAGES)


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", action="store_true", help="run the other sizes and distributions instead")
    parser.add_argument("--fresh", action="store_true", help="run the shapes that nothing was tuned on instead")
    parser.add_argument("--data", metavar="FOLDER", help="add letter and Adult from this folder")
    parser.add_argument("--only", type=int, nargs="+", metavar="ROW", help="run only these rows, counted from 1")
    parser.add_argument("--shrink", type=int, default=1, metavar="FACTOR")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", metavar="FILE")
    options = parser.parse_args(argv)
    chosen = (workloads.OTHER if options.other else workloads.FRESH if options.fresh else workloads.MAIN) + (
        workloads.public(options.data) if options.data else []
    )
    print(machine(), "\n\n| examples × features | queries | data | knnsql | fastest peer | speed-up | same answer |")
    print("|---|--:|---|--:|---|--:|--:|")
    rows = []
    for workload in [chosen[row - 1] for row in options.only] if options.only else chosen:
        seconds, peer, peer_seconds, agreement = race(workload, options.shrink, options.rounds)
        size, ratio = f"{short(workload.n)} × {workload.d}", peer_seconds / seconds
        print(
            f"| {size} | {short(workload.m)} | {workload.name} | {seconds:.3f} s | {peer} {peer_seconds:.2f} s "
            f"| {ratio:.1f}× | {agreement:.2%} |",
            flush=True,
        )
        if not isinstance(workload, workloads.Public):
            rows.append((f"{size}, {workload.name}", ratio))
    if rows:
        print(f"\nGeometric mean on the generated data: {statistics.geometric_mean(ratio for _, ratio in rows):.1f}×")
    if options.chart:
        chart(rows, options.chart)


if __name__ == "__main__":
    main(sys.argv[1:])
