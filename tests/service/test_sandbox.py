"""The files and the memory that clients can use."""

import pytest
from programs import APPLICANTS, make_bank, serving

from .clients import refused


def test_files_in_an_allowed_folder_are_read_and_written(reader, writer, home):
    assert reader.rows(f"SELECT prediction FROM knn_predict('{home}/open/in.csv')") == [("Yes",), ("No",)]
    assert reader.rows(f"SELECT prediction FROM knn_predict('{home}/open/in.xlsx')") == [("Yes",)]
    writer.rows(f"COPY applicants TO '{home}/open/saved.csv'")
    assert (home / "open" / "saved.csv").read_text() == APPLICANTS


@pytest.mark.parametrize(
    "sql",
    [
        "FROM read_csv('{home}/open-not/in.csv')",
        "FROM read_text('{home}/open/../open-not/in.csv')",
        "FROM glob('{home}/*')",
        "FROM knn_predict('{home}/open-not/in.csv')",
        "FROM knn_predict('{home}/open-not/in.xlsx')",
        "FROM knn_predict('{home}/open/../open-not/in.xlsx')",
        "FROM knn_predict('{home}/open/link.csv')",
        "FROM knn_neighbors('{home}/open-not/*.csv')",
        "CALL knn_fit('outside', '{home}/open-not/in.csv', label := 'age')",
        "COPY borrowers TO '{home}/open-not/out.csv'",
        "FROM knn_evaluate(per := '(SELECT count(*) FROM read_csv(''{home}/open-not/in.csv''))')",
    ],
)
def test_no_other_file_is_reached(writer, home, sql):
    refused(writer, sql.format(home=home), "--allow-dir")


def test_per_is_one_expression_on_a_read_only_server(reader):
    assert reader.rows("SELECT segment, value FROM knn_evaluate(per := 'id > 0') WHERE metric = 'rows'") == [(True, 6)]
    refused(reader, "FROM knn_evaluate(per := 'id; SET threads = 1')", "one expression")


@pytest.mark.slow
def test_by_default_not_even_the_databases_own_file_is_reached(tmp_path, home):
    path = make_bank(tmp_path / "bank.duckdb")
    with serving(path) as server:
        for sql in (f"FROM read_blob('{path}')", f"FROM knn_predict('{home}/open/in.csv')"):
            refused(server, sql, "--allow-dir")


@pytest.mark.slow
def test_a_query_spills_only_to_a_folder_that_is_given(tmp_path):
    large = "CREATE TEMP TABLE t AS SELECT md5(range::VARCHAR) FROM range(3000000); SELECT count(*) FROM t"
    path = make_bank(tmp_path / "bank.duckdb")
    with serving(path, "--write", "--memory-limit", "64MB") as server:
        refused(server, large, "--memory-limit.*--spill-dir", "53000")
    (tmp_path / "spill").mkdir()
    with serving(path, "--memory-limit", "64MB", "--spill-dir", tmp_path / "spill") as server:
        assert server.rows(large) == [(3_000_000,)]
