"""Text, sets and sparse vectors against a plain scan. What terms a text has is tested in test_terms.py."""

import math
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import knnsql
from knnsql.model import results
from knnsql.model.definition import Definition, Table
from knnsql.model.examples import Rows
from knnsql.model.model import Model
from knnsql.model.predictors import Batch
from knnsql.neighbors import terms
from knnsql.neighbors.features import Feature
from knnsql.options import Options
from knnsql.parallel import Workers
from knnsql.search import inverted

KINDS = {"name": "text", "tags": "set", "sparse": "sparse", "x": "number", "kind": "category"}
MIXES = [
    ["name"],
    ["tags"],
    ["sparse"],
    ["name", "tags"],
    ["name", "x"],
    ["tags", "kind"],
    ["x", "sparse"],
    ["name", "tags", "sparse", "x", "kind"],
]
WORKERS = Workers()


def random_table(rng, size, letters="abcde"):
    """Few letters and values, so that there are many duplicates, ties, blanks and rows that share nothing."""

    def name():
        words = ("".join(rng.choice(list(letters), rng.integers(1, 5))) for _ in range(rng.integers(4)))
        return None if rng.random() < 0.05 else " ".join(words)

    def vector():
        return [(key, float(rng.choice([-2, 0, 0.5, 1, 3]))) for key in rng.permutation(90)[: rng.integers(6)].tolist()]

    tags = [rng.choice(list(letters + "fghijkl"), rng.integers(4)).tolist() for _ in range(size)]
    return pa.table(
        {
            "name": pa.array([name() for _ in range(size)], pa.string()),
            "tags": pa.array(tags, pa.list_(pa.string())),
            "sparse": pa.array([vector() for _ in range(size)], pa.map_(pa.int64(), pa.float64())),
            "x": rng.integers(4, size=size) / 4,
            "kind": rng.choice(list("pq"), size),
            "group": rng.integers(3, size=size),
            "time": rng.integers(10, size=size),
            "y": rng.integers(3, size=size),
        }
    )


def terms_of(text):
    found = terms.of_texts(pa.array([text], pa.string()))
    return dict(zip(found.keys.tolist(), found.values.tolist(), strict=True))


def unit(vector):
    length = math.hypot(*vector.values())
    return {key: value / length for key, value in vector.items()} if length else {object(): 1.0}


def scan(examples, queries, features, metric, significance):
    """Every distance, or NaN where a zero vector has no cosine."""
    examples, queries = examples.to_pylist(), queries.to_pylist()
    having = Counter(key for row in examples for key in terms_of(row["name"]))

    def vectors(row):
        rarity = {key: math.log((1 + len(examples)) / (1 + having[key])) + 1 for key in terms_of(row["name"])}
        return {
            "name": unit({key: factor * rarity[key] for key, factor in terms_of(row["name"]).items()}),
            "tags": unit(dict.fromkeys(row["tags"], 1.0)),
            "sparse": dict(row["sparse"]),
            "x": {0: row["x"]},
            "kind": {row["kind"]: 1.0},
        }

    def square(a, b):
        return sum((a.get(key, 0) - b.get(key, 0)) ** 2 for key in a.keys() | b.keys())

    def distance(a, b):
        if metric == "euclidean":
            shares = {name: 1 if name in ("x", "sparse") else 0.5 for name in features}
            return sum(significance[name] * shares[name] * square(a[name], b[name]) for name in features) ** 0.5
        a, b = ({(n, k): significance[n] ** 0.5 * v for n in features for k, v in one[n].items()} for one in (a, b))
        if not any(a.values()) or not any(b.values()):
            return np.nan
        return value if (value := square(unit(a), unit(b)) / 2) > 1e-24 else 0.0

    own, others = [*map(vectors, queries)], [*map(vectors, examples)]
    return np.array([[distance(a, b) for b in others] for a in own])


def model_of(table, features, **given):
    options = Options.checked({"label": "y", "task": "classify", "features": features, **given})
    conditions = (Feature("group", "category"),) if options.same else ()
    conditions += (Feature("time", "number"),) if options.before else ()
    definition = Definition("m", Table("", "", "t"), tuple(Feature(n, KINDS[n]) for n in features), options, conditions)
    return Model.of(definition, Rows.read(definition, [table], len(table), {}, WORKERS), None, WORKERS)


def nearest(distances, k):
    """The examples up to the k-th place and all that tie there, in the order that they are listed."""
    order = sorted(np.flatnonzero(np.isfinite(distances)), key=lambda at: (round(distances[at], 11), at))
    return [at for at in order if distances[at] <= distances[order[:k][-1]] + 1e-11]


@pytest.mark.parametrize(
    ("features", "metric"),
    [(mix, metric) for mix in MIXES for metric in ("euclidean", "cosine") if metric != "cosine" or "kind" not in mix],
    ids=str,
)
def test_neighbours_and_votes_agree_with_a_plain_scan(features, metric):
    rng = np.random.default_rng([MIXES.index(features), len(metric)])
    examples, queries = random_table(rng, 120), random_table(rng, 25, "abcdez")
    significance = {name: float(rng.choice([0.25, 1, 3])) for name in features}
    distances, y = scan(examples, queries, features, metric, significance), np.array(examples["y"])
    own, other = ({name: np.array(table[name]) for name in ("group", "time")} for table in (queries, examples))
    is_same, is_before = own["group"][:, None] == other["group"], own["time"][:, None] > other["time"]
    for given, is_eligible in [
        ({}, True),
        ({"same": ["group"]}, is_same),
        ({"same": ["group"], "before": "time"}, is_same & is_before),
        ({"within": 0.777}, distances <= 0.777),
    ]:
        model = model_of(examples, features, metric=metric, significance=significance, ties="all", **given)
        eligible = np.where(is_eligible, distances, np.nan)
        for k in (1, 4, 30):
            batch = Batch(model.matrix(queries), np.array([k]))
            tied, cut = (results.neighbors(model, batch, WORKERS, ties).to_pylist() for ties in (True, False))
            shares = results.proba(model, batch, WORKERS).to_pylist()
            for row, with_ties, first_k, share in zip(eligible, tied, cut, shares, strict=True):
                expected = nearest(row, k)
                for found, wanted in ((with_ties or [], expected), (first_k or [], expected[:k])):
                    assert [model.examples.table_rows(one["example"]) for one in found] == wanted
                    assert [one["distance"] for one in found] == pytest.approx(row[wanted], abs=1e-12)
                if expected:
                    assert [*dict(share).values()] == pytest.approx(
                        np.bincount(y[expected], minlength=3) / len(expected)
                    )


def test_a_search_that_fills_its_buffer_goes_on(monkeypatch):
    examples = random_table(np.random.default_rng(0), 60)
    distances = scan(examples, examples, ["name"], "euclidean", {"name": 1})
    monkeypatch.setattr(inverted, "MOST_CANDIDATES", 10)
    monkeypatch.setattr(inverted, "_search", lambda _, *given, search=inverted._search: search.function(*given))
    model = model_of(examples, ["name"])
    found = results.neighbors(model, Batch(model.matrix(examples), np.array([3])), WORKERS, with_ties=True)
    assert [[one["example"] for one in row] for row in found.to_pylist()] == [nearest(row, 3) for row in distances]


@pytest.mark.parametrize("features", [["name"], ["name", "x"]], ids=str)
def test_a_large_group_is_excluded(con, features):
    table = random_table(np.random.default_rng(1), 220).append_column("row", pa.array(range(220)))
    con.from_arrow(table).create("t")
    knnsql.fit(con, "m", "t", features=features, text=["name"], id="group", scale="none")
    found = con.sql(
        "SELECT list(distance ORDER BY rank) FROM knn_neighbors('t', 3, exclude_self := true) GROUP BY row ORDER BY row"
    )
    distances, group = scan(table, table[:40], features, "euclidean", {"name": 1, "x": 1}), np.array(table["group"])
    distances[group[:40, None] == group] = np.inf
    assert np.array([row for (row,) in found.fetchall()[:40]]) == pytest.approx(np.sort(distances)[:, :3])


def test_a_model_keeps_nothing_of_its_queries_and_can_be_pickled():
    rng = np.random.default_rng(2)
    examples, queries = random_table(rng, 50), random_table(rng, 20, "abxyz")
    model = model_of(examples, ["name", "tags", "sparse"])
    size, matrix = len(pickle.dumps(model)), model.matrix(queries)
    found = results.neighbors(model, Batch(matrix, np.array([2])), WORKERS)
    assert all(documents._batches for documents in model.encoding.documents.values())
    del matrix
    assert not any(documents._batches for documents in model.encoding.documents.values())
    assert len(pickle.dumps(model)) == size
    copy = pickle.loads(pickle.dumps(model))
    assert results.neighbors(copy, Batch(copy.matrix(queries), np.array([2])), WORKERS) == found


def test_rows_that_share_no_term_are_counted_and_not_listed():
    names = pa.table({"name": [f"a{number}" for number in range(300)], "y": np.arange(300) % 3})
    model, listed = model_of(names, ["name"]), []
    batch = Batch(model.matrix(pa.table({"name": ["zzz", None]})), np.array([5]))
    model.predictor(WORKERS).map(lambda _, voters: listed.append(voters), batch, WORKERS)
    assert [voters.counts.tolist() for voters in listed] == [[100] * 6]
    assert [*listed[0].distance] == [1] * 6
