"""Weights, row weights, the threshold and conditions, in prediction, evaluation, tuning and explanations.

Each answer is compared with a loop over the examples that may vote.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import reference

import knnsql
from knnsql.options import WEIGHTS

SIZE, K = 70, 4


class Case(NamedTuple):
    x: np.ndarray
    columns: dict
    options: dict

    def voters(self, row, among, k=K, weights=None):
        """Those of one row, among some rows. Rows past SIZE are queries."""
        options, columns = self.options, self.columns
        far = reference.distances(self.x[:SIZE], self.x[row], categories=range(3 * ("categorical" in options)))
        among = among & (far <= options.get("within", np.inf))
        if "same" in options:
            among &= columns["town"][:SIZE] == columns["town"][row]
        if "before" in options:
            among &= columns["day"][:SIZE] < columns["day"][row]
        row_weights = columns["w"][:SIZE] if "row_weights" in options else None
        return reference.voters(
            np.where(among, far, np.inf), k, options["ties"], weights or options["weights"], row_weights
        )

    def answer(self, row, voters):
        """The prediction, its confidence or spread, the nearest distance, and label_proba or the residual."""
        options, y = self.options, self.columns["y"]
        if not voters:
            return [np.nan] * 4
        if options["task"] == "regress":
            value, spread = reference.regress(voters, y, options["average"])
            return [value, spread, voters[0][1], y[row] - value]
        winner, parts = reference.classify(
            voters, y, options["ties"], None, options.get("positive"), options.get("threshold")
        )
        return [winner, parts.get(winner, 0), voters[0][1], parts.get(y[row], 0)]

    @property
    def row_weights(self):
        return self.columns["w"][:SIZE] if "row_weights" in self.options else np.ones(SIZE)

    def held_out(self, among, **how):
        """`among` gives the rows that may judge a row. A row of weight 0 is no example."""
        return np.array(
            [self.answer(i, self.row_weights[i] and self.voters(i, among(i), **how)) for i in range(SIZE)], float
        )

    def score(self, answers):
        """The error or the mean squared error."""
        scored = ~np.isnan(answers[:, 0])
        errors = answers[:, 0] - self.columns["y"][:SIZE]
        losses = errors**2 if self.options["task"] == "regress" else errors != 0
        return np.average(losses[scored], weights=self.row_weights[scored])

    @property
    def selected(self):
        return f"prediction, {'spread' if self.options['task'] == 'regress' else 'confidence'}, nearest_distance"

    @property
    def fit_column(self):
        return "residual" if self.options["task"] == "regress" else "label_proba"


def made(con, task, weights, kind):
    """Under 'categories', most pairs of rows share nothing, and so tie at the greatest distance."""
    rng, size = np.random.default_rng([0, WEIGHTS.index(weights), len(task), len(kind)]), SIZE + 15
    x = rng.integers({"categories": 90}.get(kind, 3), size=(size, 3))
    x[:12] = x[12:24]
    columns = {
        "y": rng.integers(3, size=size) if task == "classify" else rng.integers(1, 99, size) / 4,
        "w": rng.choice([0, 0.5, 1, 3], size, p=[0.1, 0.3, 0.3, 0.3]),
        "town": rng.integers(3, size=size),
        "day": rng.integers(10, size=size),
        "family": np.where(np.arange(size) < 20, 0, rng.integers(1, 25, size)),
    }
    options = {"task": task, "weights": weights, "ties": str(rng.choice(["share", "share", "all", "first"]))}
    options |= {"ties": "share"} if kind == "categories" else {}  # under 'first' they are listed one by one
    options |= {"row_weights": "w"} if WEIGHTS.index(weights) % 3 != 1 else {}
    if task == "regress":
        options["average"] = "mean" if kind == "categories" else str(rng.choice(["mean", "median"]))
    elif rng.integers(2):
        options |= {"positive": 1, "threshold": 0.25}
    if kind == "categories":
        options["categorical"] = ["a", "b", "c"]
    if kind == "conditions":
        conditions = [("same", ["town"]), ("before", "day"), ("within", 1.5)]
        options |= dict(conditions[at] for at in rng.choice(3, 2))
    table = pa.table({"n": np.arange(size), **dict(zip("abc", x.T, strict=True)), **columns})
    for name, part in [("ex", table[:SIZE]), ("qs", table[SIZE:])]:
        con.from_arrow(part).query("made", f"CREATE OR REPLACE TABLE {name} AS FROM made")
    knnsql.fit(con, "m", "ex", label="y", id="n", features=list("abc"), scale="none", k=K, replace=True, **options)
    return Case(x, columns, options)


@pytest.fixture(scope="module")
def shared():
    with knnsql.connect() as con:
        yield con


# Each weighting meets each kind of table, under one task or the other.
CASES = [
    (("classify", "regress")[(i + j) % 2], weights, kind)
    for i, weights in enumerate(WEIGHTS)
    for j, kind in enumerate(["grid", "categories", "conditions"])
]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, shared):
    return made(shared, *request.param)


def agrees(con, sql, expected):
    np.testing.assert_allclose(np.array(con.execute(sql).fetchall(), float), expected, rtol=1e-7, atol=1e-6)


def scores(con, arguments=""):
    return dict(con.execute(f"SELECT metric, value FROM knn_evaluate({arguments}) WHERE label IS NULL").fetchall())


def test_prediction_and_explanation(shared, case):
    voters = {row: case.voters(row, np.ones(SIZE, bool)) for row in range(SIZE, len(case.x))}
    answers = np.array([case.answer(*pair) for pair in voters.items()])
    agrees(shared, f"SELECT {case.selected} FROM knn_predict('qs')", answers[:, :3])
    explained = shared.execute("SELECT knn_explain(qs) FROM qs").fetchall()
    for (found,), expected, answer in zip(explained, voters.values(), answers, strict=True):
        if not expected:
            assert found is None
            continue
        assert found["prediction"] == pytest.approx(answer[0])
        assert found["voter_count"] == len(expected)
        assert {v["id"]: v["vote"] for v in found["voters"]} == pytest.approx({row: v for row, _, v in expected})


@pytest.mark.parametrize("group_by", ["n", "family"])
def test_leave_one_out(shared, case, group_by):
    groups = case.columns["family"][:SIZE] if group_by == "family" else np.arange(SIZE)
    answers = case.held_out(lambda row: groups != groups[row])
    arguments = "group_by := 'family'" * (group_by == "family")
    agrees(shared, f"SELECT {case.selected}, {case.fit_column} FROM knn_cross_predict({arguments})", answers)
    found, scored = scores(shared, arguments), ~np.isnan(answers[:, 0])
    assert (found["rows"], found["unscored"]) == (scored.sum(), SIZE - scored.sum())
    assert found.get("mse", found.get("error")) == pytest.approx(case.score(answers))
    if case.options["task"] == "regress":
        relative = np.abs(answers[:, 3] / case.columns["y"][:SIZE])
        assert found["mape"] == pytest.approx(np.average(relative[scored], weights=case.row_weights[scored]))


def test_tuning(shared, case):
    tuned = shared.execute("SELECT k, weights, score FROM knn_tune(max_k := 5) WHERE k IN (1, 5)").fetchall()
    assert {weights for _, weights, _ in tuned} == set(
        WEIGHTS if case.options["weights"] in WEIGHTS[3:] else WEIGHTS[:3]
    )
    for k, weights, score in tuned[::2] + tuned[-1:]:
        answers = case.held_out(lambda row: np.arange(SIZE) != row, k=k, weights=weights)
        assert score == pytest.approx(case.score(answers)), (k, weights)


def test_folds_in_order_are_judged_by_earlier_folds(shared, case):
    day = case.columns["day"][:SIZE]
    arguments = "folds := 2" + ", order_by := 'day'" * ("before" not in case.options)
    sql = f"SELECT {case.selected}, {case.fit_column} FROM knn_cross_predict({arguments})"
    cut = shared.execute(f"SELECT min(day) FROM knn_cross_predict({arguments}) WHERE prediction NOT NULL").fetchall()[
        0
    ][0]
    assert 3 <= cut <= 7
    answers = case.held_out(lambda row: (day < cut) & (day[row] >= cut))
    agrees(shared, sql, answers)
    found = scores(shared, arguments)
    assert found.get("mse", found.get("error")) == pytest.approx(case.score(answers))
