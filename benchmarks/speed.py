"""knnsql through SQL beside the fastest exact peer, on the same cores in one run."""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import workloads
from timing import timed, versions

import knnsql
from knnsql.store.quoting import literal

HERE = Path(__file__).parent
# How many answers of each timed statement are compared with a plain scan.
CHECKED = 60


class Peers:
    """peers.py, in a process of another Python."""

    def __init__(self, python):
        self.process = subprocess.Popen([python, HERE / "peers.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.versions = pickle.load(self.process.stdout)

    def ask(self, request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)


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


def answers_of(workload, data, table):
    """A statement's answers as the peers give them: values, or class codes."""
    got = table[0].to_numpy()
    return got if workload.regress else np.searchsorted(np.unique(data.examples["label"].to_numpy()), got)


def race(workload, peers, shrink, rounds):
    data = workload.data(shrink)
    problem, checked = workload.problem(data), np.linspace(0, len(data.q) - 1, CHECKED).astype(int)
    exact, ours, theirs = problem.exact(checked), [], []
    through_sql(workload, data)  # so that the compile cache is warm
    peers.ask(problem)
    for _ in range(rounds):
        seconds, table = through_sql(workload, data)
        got = answers_of(workload, data, table)
        np.testing.assert_allclose(got[checked], exact, rtol=1e-7, atol=1e-12)
        ours.append(seconds)
        theirs += peers.ask("run")
    peer_seconds, expected, peer = min(theirs, key=lambda run: run[0])
    return min(ours), peer, peer_seconds, np.isclose(got, expected, rtol=1e-6).mean()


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
    return f"{name}, {os.process_cpu_count()} cores; " + versions("knnsql", "duckdb", "numba", "numpy")


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", action="store_true", help="run the other sizes and distributions instead")
    parser.add_argument("--fresh", action="store_true", help="run the shapes that nothing was tuned on instead")
    parser.add_argument("--data", metavar="FOLDER", help="add letter and Adult from this folder")
    parser.add_argument("--only", type=int, nargs="+", metavar="ROW", help="run only these rows, counted from 1")
    parser.add_argument("--shrink", type=int, default=1, metavar="FACTOR")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", metavar="FILE")
    parser.add_argument("--peers", metavar="PYTHON", default=HERE.parent / ".venv/peers/bin/python")
    options = parser.parse_args(argv)
    peers = Peers(options.peers)
    chosen = (workloads.OTHER if options.other else workloads.FRESH if options.fresh else workloads.MAIN) + (
        workloads.public(options.data) if options.data else []
    )
    print(machine(), peers.versions, sep=", ", end="\n\n")
    print("| examples × features | queries | data | knnsql | fastest peer | speed-up | same answer |")
    print("|---|--:|---|--:|---|--:|--:|")
    rows = []
    for workload in [chosen[row - 1] for row in options.only] if options.only else chosen:
        seconds, peer, peer_seconds, agreement = race(workload, peers, options.shrink, options.rounds)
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
