"""The one native call for search and vote gives what a plain scan does."""

import numpy as np
import pyarrow as pa
import pytest
import reference
from pytest import approx

import knnsql
from knnsql import api
from knnsql.model import predictors
from knnsql.parallel import Workers


@pytest.mark.slow
@pytest.mark.parametrize(("task", "levels"), [("classify", 0), ("classify", 12), ("regress", 12)])
def test_fused_answers_are_those_of_a_scan(con, monkeypatch, task, levels):
    monkeypatch.setattr(predictors, "FUSED_AFTER", 0)
    monkeypatch.setattr("knnsql.search.index.QUICK_SECONDS", 1.0)
    monkeypatch.setenv("KNNSQL_FILTER", "tree")
    rng = np.random.default_rng(0)
    x, y, queries = rng.normal(size=(3000, 2)), rng.integers(3, size=3000), rng.normal(size=(9000, 2))
    x = np.round(x * levels) / levels if levels else x
    queries[-7, 0] = np.nan
    knnsql.fit(con, "m", pa.table([*x.T, y], ["a", "b", "y"]), label="y", task=task, weights="distance")
    con.from_arrow(pa.table(list(queries.T), ["a", "b"])).create("q")
    got = con.execute("SELECT COLUMNS(* EXCLUDE (a, b)) FROM knn_predict('q')").fetchall()
    assert api.snapshot(con).predictor(Workers())._fused._call and got[-7] == (None, None, None)
    for row in [*range(8700, 8990), 8999]:
        voters = reference.voters(reference.distances(x, queries[row], scale="zscore"), 5, weights="distance")
        label, shares = reference.classify(voters, y)
        expected = (label, shares[label]) if task == "classify" else reference.regress(voters, y)
        assert got[row] == approx((*expected, voters[0][1]))
