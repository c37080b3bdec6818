"""The learned distance against scikit-learn's default gradient boosting, through knnsql.fit and SQL.

    python benchmarks/accuracy.py FOLDER [--parts PART ...] [--seeds N ...] [--sets SET ...] [--chart docs/accuracy.svg]

The folder holds the public data sets that docs/learned.md lists, as Parquet files named as in SETS and MORE_SETS.

    loss     test loss (Brier score or squared error) over boosting's, with each set shuffled and split 70 to 30
    times    wall-clock time to fit, to predict the test rows, and to predict them again, beside boosting's
    classes  sets of three classes or more, against k := 'auto', significance := 'auto'
    growth   the time to fit 50,000 and a million made-up rows
"""

import argparse
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import knnsql

# Each set's label.
SETS = {
    "adult_train": "label",
    "german_credit": "label",
    "credit_scoring": "Status",
    "churn": "churn",
    "california_housing": "median_house_value",
    "concrete": "compressive_strength",
    "ames": "Sale_Price",
    "diamonds": "price",
}
MORE_SETS = {"letter": "label", "penguins": "species", "optdigits_train": "label", "pendigits_train": "label"}
PARTS = ["loss", "times", "classes", "growth"]


class Problem(NamedTuple):
    """The label is the column y: a value, or a class's code."""

    training: pd.DataFrame
    test: pd.DataFrame
    classes: int  # 0 for regression

    @classmethod
    def of(cls, table: pd.DataFrame, label: str, seed: int) -> Problem:
        table = table.sample(frac=1, random_state=seed).reset_index(drop=True)
        y, n, classes = table.pop(label), int(0.7 * len(table)), 0
        if label == "label" or not pd.api.types.is_numeric_dtype(y):
            # The commonest class comes first, so that of two the rarer is the positive one.
            order = y.value_counts().index
            y, classes = order.get_indexer(y), len(order)
        table = table.astype({name: "category" for name in table if not pd.api.types.is_numeric_dtype(table[name])})
        table = table.rename(columns={"y": "y_"}).assign(y=y)
        return cls(table[:n], table[n:], classes)

    def loss(self, predictions: np.ndarray) -> float:
        """The squared error, or the Brier score as knn_evaluate defines it."""
        if not self.classes:
            return float(np.mean((predictions[:, 0] - self.test.y.to_numpy()) ** 2))
        squares = ((predictions - np.eye(self.classes)[self.test.y]) ** 2).sum(axis=1)
        return float(squares.mean() / (2 if self.classes == 2 else 1))


# Predicts a problem's test rows: a column for each class's probability, or one of values.
Predict = Callable[[], np.ndarray]


def fit_knnsql(problem: Problem, **options: Any) -> Predict:
    con, (training, test, classes) = knnsql.connect(), problem
    features, task = list(training.columns.drop("y")), "classify" if classes else "regress"
    # With 'impute' a plain model answers a test row that has a gap where no example has one.
    missing = "impute" if (test.isna().any() & ~training.isna().any()).any() else "auto"
    knnsql.fit(con, "m", training, label="y", features=features, task=task, missing=missing, **options)
    con.register("test", pa.Table.from_pandas(test, preserve_index=False))
    shares = ", ".join(f"coalesce(answer['{code}'], 0) AS p{code}" for code in range(classes))
    function = "knn_proba" if classes else "knn_regress"
    sql = f"SELECT {shares or 'answer'} FROM (SELECT {function}(test) AS answer FROM test)"
    return lambda: np.column_stack(list(con.execute(sql).fetchnumpy().values()))


def fit_boosting(problem: Problem) -> Predict:
    kind = HistGradientBoostingClassifier if problem.classes else HistGradientBoostingRegressor
    model, rows = kind(random_state=0).fit(problem.training.drop(columns="y"), problem.training.y), problem.test
    rows = rows.drop(columns="y")
    return lambda: model.predict_proba(rows) if problem.classes else model.predict(rows)[:, None]


fit_learned = partial(fit_knnsql, metric="learned")


def made_up(rows: int) -> Problem:
    """Ten numbers and a category. The label has a curve, an interaction and noise."""
    rng, size = np.random.default_rng(0), rows + 1000
    table = pd.DataFrame(rng.normal(size=(size, 10)), columns=list("abcdefghij"))
    table["kind"] = pd.Categorical.from_codes(codes := rng.integers(8, size=size), list("ABCDEFGH"))
    table["y"] = np.sin(2 * table.a) + table.b * table.c + codes / 4 + rng.normal(size=size) / 2
    return Problem(table[:rows], table[rows:], 0)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def geometric_mean(ratios: Any) -> Any:
    return np.exp(np.log(ratios).mean(axis=0))


def losses(read: Callable[[str, int], Problem], names: list[str], seeds: list[int]) -> np.ndarray:
    """A row for each set and one for their mean: the default model at the first seed, then the learned one at each."""
    print(f"\n{'loss over boosting':20}{'default':>9}{'learned':>9}")
    print(f"{'seed':20}" + "".join(f"{seed:9}" for seed in [seeds[0], *seeds]))
    rows = []
    for name in names:
        row = []
        for seed in seeds:
            problem = read(name, seed)
            theirs = problem.loss(fit_boosting(problem)())
            row += [problem.loss(fit(problem)()) / theirs for fit in [fit_knnsql] * (not row) + [fit_learned]]
        rows.append(row)
        print(f"{name:20}" + "".join(f"{ratio:9.3f}" for ratio in row), flush=True)
    rows.append(geometric_mean(rows))
    print(f"{'geometric mean':20}" + "".join(f"{ratio:9.3f}" for ratio in rows[-1]))
    return np.array(rows)


def times(problems: dict[str, Problem]) -> None:
    print(f"\n{'':20}{'fit, s':>26}{'first prediction, ms':>26}{'next prediction, ms':>26}")
    print(f"{'times':20}" + f"{'learned':>10}{'boosting':>10}{'ratio':>6}" * 3)
    for name, problem in problems.items():
        found = []
        for fit in fit_learned, fit_boosting:
            predict, seconds = timed(partial(fit, problem))
            found.append([seconds, 1e3 * timed(predict)[1], 1e3 * min(timed(predict)[1] for _ in range(3))])
        cells = (f"{ours:10.2f}{theirs:10.2f}{ours / theirs:6.1f}" for ours, theirs in zip(*found, strict=True))
        print(f"{name:20}{''.join(cells)}", flush=True)


def many_classes(problems: dict[str, list[Problem]]) -> None:
    """The means over each set's splits."""
    print(f"\n{'':20}{'Brier score':>20}{'error':>20}\n{'classes':20}" + f"{'learned':>10}{'auto':>10}" * 2)
    for name, splits in problems.items():
        scores = []
        for problem in splits:
            found = fit_learned(problem)(), fit_knnsql(problem, k="auto", significance="auto")()
            errors = (np.mean(shares.argmax(axis=1) != problem.test.y) for shares in found)
            scores.append([*map(problem.loss, found), *errors])
        print(f"{name:20}" + "{:10.4f}{:10.4f}{:10.2%}{:10.2%}".format(*np.mean(scores, axis=0)), flush=True)


def growth() -> None:
    few, many = (timed(partial(fit_learned, made_up(rows)))[1] for rows in (50_000, 1_000_000))
    print(f"\nA fit takes {few:.1f} s on 50,000 rows and {many:.1f} s on a million: {many / few:.1f} times as long.")


def draw(names: list[str], ratios: np.ndarray, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "font.sans-serif": ["Arial", "DejaVu Sans"]}
    )
    figure = Figure(figsize=(7.2, 3.9), layout="constrained", facecolor="white")
    axes, places, learned = figure.subplots(), np.r_[: len(names), len(names) + 0.4], ratios[:, 1:]
    middle, splits = geometric_mean(learned.T), learned.shape[1]
    axes.axvline(1, color="#1d2733", linewidth=1, label="gradient boosting")
    axes.plot(ratios[:, 0], places, "s", color="#8a94a0", label="default k-NN")
    axes.hlines(places, learned.min(axis=1), learned.max(axis=1), color="#9cc3e4", linewidth=3)
    spread = f", mean and range of {splits} splits" * (splits > 1)
    axes.plot(middle, places, "o", color="#1f6fb2", label=f"metric := 'learned'{spread}")
    for place, value in zip(places, middle, strict=True):
        axes.text(0.01, place, f"{value:.2f}", color="#1f6fb2", va="center", transform=axes.get_yaxis_transform())
    axes.set(xscale="log", xlabel="test loss over that of scikit-learn's HistGradientBoosting; lower is better")
    ticks = [0.5, 0.7, 1, 1.5, 2, 3, 5, 10]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set(xlim=(ratios.min() / 1.25, ratios.max() * 1.1), ylim=(places[-1] + 0.7, -0.7))
    axes.set_yticks(places, [*(name.removesuffix("_train").replace("_", " ") for name in names), "geometric mean"])
    axes.get_yticklabels()[-1].set_fontweight("bold")
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e7eaee")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, columnspacing=1, handletextpad=0.3)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    labels = SETS | MORE_SETS
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the splits; times uses the first")
    parser.add_argument("--sets", nargs="+", choices=labels, default=list(labels), metavar="SET")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the losses")
    given = parser.parse_args()
    names, more = ([name for name in sets if name in given.sets] for sets in (SETS, MORE_SETS))
    if absent := [name for name in given.sets if not (given.folder / f"{name}.parquet").exists()]:
        parser.error(f"{given.folder} has no {absent[0]}.parquet. Add it, or name the others with --sets.")
    if given.chart and not (names and "loss" in given.parts):
        parser.error(f"--chart needs the part loss, and one of the sets {', '.join(SETS)}.")
    logging.getLogger("knnsql").setLevel(logging.ERROR)

    def read(name: str, seed: int = given.seeds[0]) -> Problem:
        return Problem.of(pd.read_parquet(given.folder / f"{name}.parquet"), labels[name], seed)

    if names and "loss" in given.parts:
        ratios = losses(read, names, given.seeds)
        if given.chart:
            draw(names, ratios, given.chart)
    if {"times", "growth"} & set(given.parts):
        for fit in fit_learned, fit_boosting:
            fit(made_up(20_000))()  # loads the compiled kernels
    if names and "times" in given.parts:
        times({name: read(name) for name in names})
    if more and "classes" in given.parts:
        many_classes({name: [read(name, seed) for seed in given.seeds] for name in more})
    if "growth" in given.parts:
        growth()


if __name__ == "__main__":
    main()
