"""The learned distance against scikit-learn's default gradient boosting: test loss, and processor time.

    python benchmarks/accuracy.py --data FOLDER [--seed N] [SET ...]

The folder holds public data sets as Parquet files, named as in SETS or MORE_SETS. Each is shuffled by the seed and
split 70 to 30. The loss is the Brier score or the squared error. Times are taken after a run that loads the kernels.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from knnsql.evaluation.learning import learn
from knnsql.parallel import Workers
from knnsql.search.index import Index
from knnsql.search.space import space_of

# Each set's label. MORE_SETS have three classes or more, and run only when they are named.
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


def fit_knnsql(features, y, classes):
    """A function from rows to their predictions: class probabilities, or one column of values."""
    categories = [list(c.cat.categories) + [None] if c.dtype == "category" else None for _, c in features.items()]

    def encode(rows):
        columns = (c.cat.codes % (len(c.cat.categories) + 1) if c.dtype == "category" else c for _, c in rows.items())
        return np.column_stack([column.to_numpy(float) for column in columns])

    workers, matrix = Workers(), encode(features)
    distance, k = learn(matrix, categories, y, classes, workers)
    transform = distance.bind(categories)
    index, labels = Index(space_of(transform(matrix))), targets(y, classes).T.copy()

    def predict(rows):
        votes = []
        for _, (offsets, point, d) in index.search(transform(encode(rows)), k, workers):
            weights = np.exp(np.repeat(d[offsets[:-1]], np.diff(offsets)) - d)
            totals = np.add.reduceat(weights * labels.take(point, axis=1), offsets[:-1], axis=1)
            votes.append((totals / np.add.reduceat(weights, offsets[:-1])).T)
        return np.vstack(votes)

    return predict


def fit_boosting(features, y, classes):
    if classes:
        return HistGradientBoostingClassifier(random_state=0).fit(features, y).predict_proba
    model = HistGradientBoostingRegressor(random_state=0).fit(features, y)
    return lambda rows: model.predict(rows)[:, None]


def targets(y, classes):
    return np.eye(classes)[y] if classes else y[:, None]


def split(table, label, seed):
    """(training features, training labels, number of classes or 0), (test features, test labels)."""
    table = table.sample(frac=1, random_state=seed)
    y, n, classes = table.pop(label), int(0.7 * len(table)), 0
    if pd.api.types.is_numeric_dtype(y) and label != "label":
        y = y.to_numpy(float)
    else:
        # The commonest class comes first, so that of two the rarer is the positive one.
        order = y.value_counts().index
        y, classes = order.get_indexer(y), len(order)
    table = table.astype({name: "category" for name in table if not pd.api.types.is_numeric_dtype(table[name])})
    return (table[:n], y[:n], classes), (table[n:], y[n:])


def measure(fit, training, test):
    """The test loss, and the seconds to fit and to predict."""
    began = time.process_time()
    predict = fit(*training)
    fitted = time.process_time()
    predictions = predict(test[0])
    ended = time.process_time()
    return np.mean((predictions - targets(test[1], training[2])) ** 2), fitted - began, ended - fitted


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("sets", nargs="*", metavar="SET")
    arguments, labels = parser.parse_args(), SETS | MORE_SETS
    if unknown := set(arguments.sets) - set(labels):
        parser.error(f"there is no set {min(unknown)!r}. Choose from {', '.join(labels)}.")

    rng = np.random.default_rng(0)
    warm_up = pd.DataFrame(rng.normal(size=(3000, 20))).rename(columns=str)
    for fit in (fit_knnsql, fit_boosting):
        measure(fit, *split(warm_up.assign(y=warm_up["0"] * warm_up["1"]), "y", 0))

    print(f"{'':20}{'loss over':>10}{'fit, s':>22}{'predict, ms':>26}")
    print(f"{'set':20}{'boosting':>10}" + f"{'knnsql':>10}{'boosting':>10}{'ratio':>6}" * 2)
    ratios = []
    for name in arguments.sets or SETS:
        parts = split(pd.read_parquet(arguments.data / f"{name}.parquet"), labels[name], arguments.seed)
        ours, theirs = measure(fit_knnsql, *parts), measure(fit_boosting, *parts)
        ratios.append(ours[0] / theirs[0])
        fit_times = f"{ours[1]:10.2f}{theirs[1]:10.2f}{ours[1] / theirs[1]:6.1f}"
        predict_times = f"{1e3 * ours[2]:10.1f}{1e3 * theirs[2]:10.1f}{ours[2] / theirs[2]:6.1f}"
        print(f"{name:20}{ratios[-1]:10.3f}{fit_times}{predict_times}", flush=True)
    print(f"{'geometric mean':20}{np.exp(np.mean(np.log(ratios))):10.3f}")


if __name__ == "__main__":
    main()
