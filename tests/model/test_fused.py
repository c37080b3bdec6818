"""The one native call for search and vote gives what a plain scan does."""

import numpy as np
import pyarrow as pa
import pytest
import reference
from pytest import approx
from small import column, refused

import knnsql
from knnsql import api
from knnsql.model import fused
from knnsql.parallel import Workers

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fusing(monkeypatch):
    monkeypatch.setattr(fused, "COMPILED_AFTER", 0)
    monkeypatch.setattr("knnsql.search.index.QUICK_SECONDS", 1.0)
    monkeypatch.setenv("KNNSQL_FILTER", "tree")


@pytest.mark.parametrize(("task", "levels"), [("classify", 0), ("classify", 12), ("regress", 12)])
def test_fused_answers_are_those_of_a_scan(con, task, levels):
    rng = np.random.default_rng(0)
    x, y, queries = rng.normal(size=(3000, 2)), rng.integers(3, size=3000), rng.normal(size=(9000, 2))
    x = np.round(x * levels) / levels if levels else x
    queries[-7, 0] = np.nan
    knnsql.fit(con, "m", pa.table([*x.T, y], ["a", "b", "y"]), label="y", task=task, weights="distance")
    con.from_arrow(pa.table(list(queries.T), ["a", "b"])).create("q")
    got = con.execute("SELECT COLUMNS(* EXCLUDE (a, b)) FROM knn_predict('q')").fetchall()
    assert api.snapshot(con).predictor(Workers()).fused.on_tree and got[-7] == (None, None, None)
    for row in [*range(8700, 8990), 8999]:
        voters = reference.voters(reference.distances(x, queries[row], scale="zscore"), 5, weights="distance")
        label, shares = reference.classify(voters, y)
        expected = (label, shares[label]) if task == "classify" else reference.regress(voters, y)
        assert got[row] == approx((*expected, voters[0][1]))


def tables(con, levels=0, classes=3, **options):
    """Classes that follow the first feature loosely, so that some votes are clear and some are close."""
    rng = np.random.default_rng(1)
    x, queries = rng.normal(size=(3000, 3)), rng.normal(size=(7000, 3))
    x, queries = (np.round(rows * levels) / levels if levels else rows for rows in (x, queries))
    y = np.digitize(x[:, 0] + rng.normal(size=3000) * 0.3, np.linspace(-1, 1, classes + 1)[1:-1])
    knnsql.fit(con, "m", pa.table([*x.T, y], ["a", "b", "c", "y"]), label="y", scale="none", **options)
    con.from_arrow(pa.table([*queries.T, np.arange(7000)], ["a", "b", "c", "n"])).create("q")
    return x, y, queries


@pytest.mark.parametrize("ties", ["share", "all"])
@pytest.mark.parametrize(("levels", "classes", "k"), [(0, 2, 4), (0, 5, 5), (0, 3, 300), (12, 2, 6), (3, 3, 2)])
def test_a_clear_win_is_the_winner_of_the_whole_vote(con, ties, levels, classes, k):
    x, y, queries = tables(con, levels, classes, ties=ties)
    got = column(con, f"knn_classify(a, b, c, {k}) FROM q")
    # On the coarsest grid most votes are close, so clear wins are soon given up.
    assert api.snapshot(con).predictor(Workers()).fused.on_tree.seeks_clear_wins == (levels != 3)
    for row in range(6700, 7000):
        assert got[row] == reference.classify(reference.voters(reference.distances(x, queries[row]), k, ties), y)[0]


@pytest.mark.parametrize(
    "options",
    [{"class_weights": {"0": 5.0}}, {"within": 0.15}, {"positive": 0, "threshold": 0.2}, {"missing": "impute"}],
)
def test_options_that_can_overturn_a_majority_still_do(con, options):
    tables(con, **options)
    # A k that differs from row to row is never fused.
    got, unfused = (column(con, f"knn_classify(a, b, c, {k}) FROM q") for k in (5, "5 + (n % 2000 = 0)::INT"))
    assert [*np.delete(got, slice(None, None, 2000))] == [*np.delete(unfused, slice(None, None, 2000))]


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_later_batches_may_differ_from_the_first(con, threads):
    x, y, queries = tables(con)
    con.execute(f"SET threads = {threads}")
    con.execute("UPDATE q SET a = NULL WHERE n = 2100; UPDATE q SET b = 'nan' WHERE n = 4200")
    select = "knn_classify(c, a, b, 3 + (n >= 6500)::INT * 6), knn_regress(q, 3), knn_regress(b + 0, a + 0, c + 0, 3)"
    got = con.execute(f"SELECT {select} FROM q").fetchall()
    assert got[2100] == got[4200] == (None, None, None)
    for row in range(2050, 7000, 23):
        far, turned = reference.distances(x, queries[row]), reference.distances(x, queries[row, [1, 0, 2]])
        label = reference.classify(reference.voters(far, 3 if row < 6500 else 9), y)[0]
        means = (reference.regress(reference.voters(one, 3), y)[0] for one in (far, turned))
        assert got[row] == approx((label, *means))


def test_a_whole_batch_with_no_k_leaves_the_later_ones_theirs(con):
    x, y, queries = tables(con)
    column(con, "knn_classify(a, b, c, 5) FROM q")
    # An UPDATE leaves the old value under each NULL.
    con.execute("CREATE TABLE r AS SELECT *, 5 AS k FROM q; UPDATE r SET k = NULL WHERE n < 2048")
    got = column(con, "knn_classify(a, b, c, k) FROM r")
    assert got.count(None) == 2048
    assert got[5000] == reference.classify(reference.voters(reference.distances(x, queries[5000]), 5), y)[0]


def test_a_huge_number_in_a_later_batch_is_refused(con):
    tables(con)
    refused(con, "SELECT sum(knn_classify(if(n = 5000, 1e200, a), b, c, 3)) FROM q", "'a' has the value 1e+200")


def test_a_kernel_that_is_not_stored_is_looked_for_once(con, monkeypatch):
    tables(con)
    column(con, "knn_classify(a, b, c, 5) FROM q")
    loaded = api.snapshot(con).predictor(Workers()).fused.on_tree
    on_tree, asked = fused.FusedTree(loaded.index, loaded.tree, loaded.ballots, loaded._prepared.rules, 1), []
    monkeypatch.setattr(on_tree._kernel, "load", lambda _, may_compile: asked.append(may_compile) or may_compile)
    assert [on_tree.load(may_compile) for may_compile in (False, False, True, False)] == [False, False, True, True]
    assert asked == [False, True]
