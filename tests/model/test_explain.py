"""knn_explain."""

import datetime

import numpy as np
import pytest
import reference
from evaluating import fit, points
from pytest import approx
from small import column, fitted, one

import knnsql


@pytest.mark.parametrize("weights", ["uniform", "distance", "inverse_square"])
@pytest.mark.parametrize("ties", ["share", "all", "first"])
def test_voters_and_tally_are_those_of_the_rules(con, ties, weights):
    x, rng = points(twins=True)
    y = rng.integers(3, size=48)
    fit(con, x, y, ties=ties, weights=weights, class_weights={2: 4})
    for query in (2, 2), (2.5, 1), (9, 0.25):
        call = f"({query[0]}, {query[1]}, 5)"
        found, label, proba = one(con, f"knn_explain{call}, knn_classify{call}, knn_proba{call}")
        far = reference.distances(x, query, scale="zscore")
        expected = [
            (1 + (far < d * (1 - 1e-9)).sum(), row + 1, y[row], approx(d), approx(vote * (4 if y[row] == 2 else 1)))
            for row, d, vote in reference.voters(far, 5, ties, weights)
        ]
        assert [tuple(voter.values())[:5] for voter in found["voters"]] == expected
        assert (found["prediction"], found["voter_count"]) == (label, len(expected))
        assert found["votes"] == approx(
            {c: sum(v["vote"] for v in found["voters"] if v["label"] == c) for c in range(3)}
        )
        assert {c: votes / sum(found["votes"].values()) for c, votes in found["votes"].items()} == approx(proba)


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ("metric := 'euclidean'", [9 / 25, 16 / 25]),
        ("metric := 'manhattan', significance := {'a': 2}", [0.6, 0.4]),
        ("metric := 'chebyshev'", [0, 1]),
        ("metric := 'hamming'", [0.5, 0.5]),
        ("metric := 'cosine'", [(1 - 0.5**0.5) ** 2 / (2 - 2**0.5), 0.5 / (2 - 2**0.5)]),
    ],
)
def test_parts_of_a_distance(con, options, parts):
    fitted(con, "a, b, y", "(4, 4, 'p')", f"scale := 'none', {options}")
    assert list(one(con, "knn_explain(1, 0, 1).voters[1].parts").values()) == approx(parts)


def test_raw_values_keep_their_kind(con):
    rows = "('k1', 2.6, DATE '2024-02-29', TIMESTAMP '2024-01-01 10:00:00', '<b>\"x', [1, 2], NULL::TEXT, 1.5)"
    rows += ", ('k2', NULL, DATE '2000-01-01', TIMESTAMP '2000-01-01', 'z', [9, 9], 'u', 2.5)"
    fitted(con, 'id, "it\'s", day, "at", kind, pair, gap, y', rows, "missing := 'impute'")
    first, second = column(con, "knn_explain(ex) FROM ex")
    assert (first["prediction"], first["votes"], first["voters"][0]["id"]) == (1.5, None, "k1")
    assert first["voters"][0]["features"] == {
        "it's": 2.6,
        "day": datetime.date(2024, 2, 29),
        "at": datetime.datetime(2024, 1, 1, 10),
        "kind": '<b>"x',
        "pair": [1, 2],
        "gap": None,
    }
    assert second["voters"][0]["features"]["it's"] is None


def test_only_the_nearest_hundred_are_listed(con):
    fitted(con, "x, y", ", ".join(f"(1, {i % 7 / 10})" for i in range(250)), k=3)
    found, value = one(con, "knn_explain(2, 3), knn_regress(2, 3)")
    assert (found["voter_count"], found["prediction"]) == (250, value)
    assert value == approx(np.mean(np.arange(250) % 7 / 10))
    assert [(voter["id"], voter["vote"]) for voter in found["voters"]] == [(i + 1, 3 / 250) for i in range(100)]


def test_each_row_of_a_batch_gets_its_own(con):
    fitted(con, "x, y", "(1, 'a'), (5, 'b'), (6, 'b')")
    source = "FROM (VALUES (6, 2), (NULL, 1), (0, 1), (6, NULL), (6, 2)) t(x, k)"
    listed = column(con, f"list_transform(knn_explain(x, k).voters, lambda v: v.features.x) {source}")
    assert listed == [[6, 5], None, [1], None, [6, 5]]
    assert column(con, f"knn_explain(x, 1).prediction {source}") == ["b", None, "a", "b", "b"]
    assert one(con, "knn_explain(NULL::INT, 1)") is None


def test_raw_values_are_exact_and_text_stays_text(con):
    con.execute("""CREATE TABLE ex AS SELECT
        i / 7 AS x, DATE '1969-12-25' + i::INT AS "D d", TIMESTAMP '1969-12-31 23:59:59.999' + to_microseconds(i) AS t,
        ['null', '', '007', NULL][i % 4 + 1] AS kind, [i::FLOAT, 0.1::FLOAT] AS pair, i % 3 AS y FROM range(5000) r(i)
    """)
    knnsql.fit(con, "m", "ex", label="y", features=["x", "D d", "t", "kind", "pair"], k=1)
    own = """{'x': x, 'D d': "D d", 't': t, 'kind': kind, 'pair': pair::DOUBLE[]}"""
    assert one(con, f"count_if(knn_explain(ex).voters[1].features IS NOT DISTINCT FROM {own}) FROM ex") == 5000
    kinds = 'STRUCT(x DOUBLE, "D d" DATE, t TIMESTAMP, kind VARCHAR, pair DOUBLE[])'
    assert one(con, "typeof(knn_explain(ex).voters[1].features) FROM ex LIMIT 1") == kinds


def test_parts_are_named_and_a_registered_metric_has_none(con):
    fitted(con, '"Key", value, y', "(3, 4, 'p')", "scale := 'none'")
    assert one(con, "knn_explain(0, 0, 1).voters[1].parts") == approx({"Key": 9 / 25, "value": 16 / 25})
    knnsql.register_metric(con, "blocks", lambda a, b: np.abs(a[:, None] - b).sum(axis=2))
    knnsql.fit(con, "own", "ex", label="y", metric="blocks", scale="none")
    voter = one(con, "knn_explain(0, 0, 1, model := 'own').voters[1]")
    assert (voter["distance"], voter["parts"]) == (7, None)
