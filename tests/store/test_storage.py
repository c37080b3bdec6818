"""Databases that a release wrote must open in every later one. Never regenerate a file in stored/: add another."""

import gzip
import math

import duckdb
import numpy as np
import pytest
from conftest import ROOT
from pytest import approx
from small import column, fitted, one, refused

import knnsql
from knnsql import api


def stored(version, folder, read_only=False):
    path = folder / "any name.duckdb"
    path.write_bytes(gzip.decompress((ROOT / f"tests/stored/format_{version}.duckdb.gz").read_bytes()))
    return knnsql.connect(path, read_only=read_only)


@pytest.mark.parametrize("read_only", [True, False])
def test_a_database_of_format_1(tmp_path, read_only):
    with stored(1, tmp_path, read_only) as con:
        # The default: (1, No), (2, No), (3, Yes), (7, No), (8, No), (9, No), with balanced classes and k = 3.
        assert one(con, "knn_proba({'x': 0})") == approx({"No": 2 / 7, "Yes": 5 / 7})
        # Manhattan, unscaled, 1/d. The first example is 1 day, one category of significance 2 and 1 in the list away;
        # the second is 9 days, no category and 6 in the list.
        row = "{'day': DATE '2026-01-02', 'zone': 90, 'v': [1, 0]}"
        assert one(con, f"knn_regress({row}, model := 'смесь')") == approx((10 / 4 + 30 / 15) / (1 / 4 + 1 / 15))


def test_a_new_fit_leaves_the_models_of_format_1_as_they_are(tmp_path):
    with stored(1, tmp_path) as con:
        before = con.execute("FROM knn_models").fetchall()
        con.execute("CALL knn_fit('new', 'SELECT 0 AS x, 1 AS y', label := 'y')")
        assert con.execute("FROM knn_models WHERE format_version = 1").fetchall() == [
            (*row, False, None) for row in before
        ]
        assert one(con, "knn_proba({'x': 0})") == approx({"No": 2 / 7, "Yes": 5 / 7})


@pytest.mark.parametrize("read_only", [True, False])
def test_a_database_of_format_2(tmp_path, read_only):
    def neighbors(model, row, k="NULL"):
        call = f"knn_neighbors('SELECT {row}', model := '{model}', k := {k})"
        return dict(con.execute(f"SELECT neighbor_id, distance FROM {call}").fetchall())

    with stored(2, tmp_path, read_only) as con:
        # x is 1, 2, 9 and -9999, which marks a gap. That takes the median, 2, and a flag. Manhattan, unscaled.
        assert neighbors("gaps", "5 AS x", 4) == {1: 4, 2: 3, 3: 4, 4: 4}
        assert neighbors("gaps", "-9999 AS x", 4) == {1: 2, 2: 1, 3: 8, 4: 0}
        # x is 0, 1, 2, 3 and 1000, whose interquartile range is 2. Only the last is 'b', which reaches the threshold.
        assert neighbors("robust", "-4 AS x", 1) == approx({1: 4 / (2 / 1.349)})
        assert one(con, "knn_classify(0, 5, model := 'robust'), knn_classify(0, 5, model := 'wary')") == ("a", "b")
        # Two of the four sales are in the north and before March: 100.5 with a weight of 1, and 200.5 with 3.
        row = "{'area': 55, 'district': 'north', 'sold': DATE '2026-03-01'}"
        assert one(con, f"knn_regress({row}, model := 'sales')") == approx((100.5 + 3 * 200.5) / 4)
        # No label, and all within 200 km. The shops 7, 8 and 9 are on the equator, at 0, 1 and 5 degrees east.
        assert neighbors("shops", "0 AS lat, 0 AS lon") == approx({7: 0, 8: 6371 * math.pi / 180})
        # 60 rows whose label is 'low' where x < 5. The distances are those that the model gave when it was stored.
        assert column(con, "knn_classify({'x': x, 'noise': 3}, model := 'learned') FROM unnest([1, 9]) t(x)") == [
            "low",
            "high",
        ]
        assert neighbors("learned", "1.05 AS x, 3 AS noise", 2) == approx({19: 0.009874495, 32: 0.023040544})


def test_every_kind_of_model_in_format_2_answers_as_it_did(tmp_path):
    """The table answers has what 0.3.1 said. The table of 'grown' got an extreme value after its fit."""
    with stored("2_all_options", tmp_path, read_only=True) as con:
        knnsql.register_metric(con, "own", lambda a, b: np.abs(a[:, None] - b).max(axis=2))
        models = column(con, "name FROM knn_models WHERE format_version = 2")
        assert len(models) == 11
        for model in models:
            query = f"SELECT prediction, distances FROM answers WHERE model = '{model}' ORDER BY id"
            predictions, distances = zip(*con.execute(query).fetchall(), strict=True)
            now = column(con, f"prediction FROM knn_predict('queries', model := '{model}') ORDER BY id")
            assert now == approx(list(map(type(now[0]), predictions))), model
            now = column(con, f"distance FROM knn_neighbors('queries', model := '{model}', k := 3) ORDER BY id, 1")
            assert now == approx(np.ravel(distances), rel=1e-9), model


def test_a_database_of_format_3(tmp_path):
    def neighbors(model, row):
        call = f"knn_neighbors($$SELECT {row}$$, model := '{model}', k := 2)"
        return dict(con.execute(f"SELECT neighbor_id, distance FROM {call}").fetchall())

    with stored(3, tmp_path, read_only=True) as con:
        # Of five names, Mill and Mills share three trigrams, the first of which weighs 1.5. They have 1 and 2 more.
        shared, own = (1.5**2 + 2) * (math.log(6 / 3) + 1) ** 2, (math.log(6 / 2) + 1) ** 2
        cosine = shared / math.sqrt((shared + own) * (shared + 2 * own))
        assert neighbors("texts", "'MILL.' AS name") == approx({1: 0, 2: math.sqrt(1 - cosine)})
        # The first two sets are [a, b] and [b], and the first and third vectors (3, 0) and (3, 4).
        assert neighbors("sets", "['b'] AS tags") == approx({2: 0, 1: math.sqrt(1 - 0.5**0.5)})
        assert neighbors("sparse", "MAP {'u': 6.0} AS counts") == approx({1: 3, 3: 5})
        # x is 0, 1, 2, 3 and 1000, so the scale auto is robust.
        assert neighbors("auto", "-4 AS x") == approx({1: 4 / (2 / 1.349), 2: 5 / (2 / 1.349)})


def test_a_database_of_format_4(tmp_path):
    with stored(4, tmp_path, read_only=True) as con:
        assert column(con, "name FROM knn_models WHERE frozen AND fitted_at IS NOT NULL") == ["frozen"]
        # y is day + 0.5 on days 0 to 99. It was raised by 1,000 after the model was frozen.
        answer = "knn_regress({{'day': 10}}, model := '{}')"
        assert one(con, f"{answer.format('timed')}, {answer.format('frozen')}") == (1010.5, 10.5)
        # A horizon of 20 days leaves four blocks to judge, each predicted by the day before it.
        scores = dict(con.execute("SELECT metric, value FROM knn_evaluate(model := 'frozen')").fetchall())
        assert (scores["rows"], scores["mae"]) == (80, 10.5)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_older_table_has_the_new_columns_only_while_it_has_a_new_row(tmp_path, version):
    with stored(version, tmp_path, read_only=True) as con:
        listed = api.models(con).to_pylist()
        assert {(model["frozen"], model["fitted_at"]) for model in listed} == {(False, None)}
    with knnsql.connect(tmp_path / "any name.duckdb") as con:
        before = con.execute("FROM knn_models").fetchall()
        refused(con, "CALL knn_fit('new', 'SELECT 0 AS x, 1 AS y', label := 'absent')", "absent")
        assert con.execute("FROM knn_models").fetchall() == before
        for model in listed:
            name, table = model["name"], model["examples_table"]
            con.execute("CALL knn_freeze(?, ?)", [name, f"{name} frozen"])
            query = "FROM knn_neighbors(?, k := 1, model := ?)"
            original, copy = (
                con.sql(query, params=[table, each]).to_arrow_table() for each in (name, f"{name} frozen")
            )
            assert str(copy.to_pylist()) == str(original.to_pylist())
            assert one(con, "format_version, fitted_at FROM knn_models WHERE frozen") == (4, None)
            con.execute("CALL knn_drop(?)", [f"{name} frozen"])
        assert con.execute("FROM knn_models").fetchall() == before


def test_a_newer_format_is_refused_and_left_untouched(tmp_path):
    path = tmp_path / "newer.duckdb"
    with knnsql.connect(path) as con:
        fitted(con, "x, y", "(0, 'a')")
        con.execute("UPDATE knn_models SET format_version = 99; ALTER TABLE knn_models ADD novelty INT")
        before = con.execute("FROM knn_models").fetchall()
        for sql in ("SELECT knn_classify(0, 1)", "CALL knn_drop('m')", "CALL knn_fit('n', 'ex', label := 'y')"):
            refused(con, sql, "format version 99", "Upgrade knnsql")
    with duckdb.connect(path) as con:
        assert con.execute("FROM knn_models").fetchall() == before


def test_a_data_file_is_not_taken_for_a_database(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n1,a\n")
    with pytest.raises(knnsql.Error, match="not a valid DuckDB database"):
        knnsql.connect(tmp_path / "rows.csv")


def test_somebody_elses_knn_models_is_left_alone(con):
    con.execute("CREATE TABLE knn_models AS SELECT 1 AS x, 2 AS y")
    refused(con, "CALL knn_fit('m', 'knn_models', label := 'y')", "not one that knnsql made")
    assert one(con, "* FROM knn_models") == (1, 2)
