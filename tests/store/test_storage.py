"""Databases that a release wrote must open in every later one. Never regenerate a file in stored/: add another."""

import gzip

import duckdb
import pytest
from conftest import ROOT
from pytest import approx
from small import fitted, one, refused

import knnsql


@pytest.mark.parametrize("read_only", [True, False])
def test_a_database_of_format_1(tmp_path, read_only):
    path = tmp_path / "any name.duckdb"
    path.write_bytes(gzip.decompress((ROOT / "tests/stored/format_1.duckdb.gz").read_bytes()))
    with knnsql.connect(path, read_only=read_only) as con:
        # The default: (1, No), (2, No), (3, Yes), (7, No), (8, No), (9, No), with balanced classes and k = 3.
        assert one(con, "knn_proba({'x': 0})") == approx({"No": 2 / 7, "Yes": 5 / 7})
        # Manhattan, unscaled, 1/d. The first example is 1 day, one category of significance 2 and 1 in the list away;
        # the second is 9 days, no category and 6 in the list.
        row = "{'day': DATE '2026-01-02', 'zone': 90, 'v': [1, 0]}"
        assert one(con, f"knn_regress({row}, model := 'смесь')") == approx((10 / 4 + 30 / 15) / (1 / 4 + 1 / 15))


def test_a_newer_format_is_refused_and_left_untouched(tmp_path):
    path = tmp_path / "newer.duckdb"
    with knnsql.connect(path) as con:
        fitted(con, "x, y", "(0, 'a')")
        con.execute("UPDATE knn_models SET format_version = 3; ALTER TABLE knn_models ADD novelty INT")
        before = con.execute("FROM knn_models").fetchall()
        for sql in ("SELECT knn_classify(0, 1)", "CALL knn_drop('m')", "CALL knn_fit('n', 'ex', label := 'y')"):
            refused(con, sql, "format version 3", "Upgrade knnsql")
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
