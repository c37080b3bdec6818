"""Several files as one table."""

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_files import relation, save, save_parts

import knnsql
from knnsql import Error

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_files_are_united_by_name_without_bending():
    save("in/a.csv", "x,code\n3,7\n")
    save("in/b.csv", "CODE;X ;more\n0042;2,6;u\n")
    pq.write_table(pa.table({"x": pa.array([0.5], pa.float32())}), "in/c.parquet")
    pq.write_table(pa.table({"x": [16_777_217]}), "in/d.parquet")
    save("in/_SUCCESS", "")
    expected = [(3, "7", None), (2.6, "0042", "u"), (0.5, None, None), (16_777_217, None, None)]
    assert relation("in").fetchall() == relation("in/*").fetchall() == expected
    assert relation("in/*.parquet").fetchall() == [(0.5,), (16_777_217,)]


@pytest.mark.usefixtures("tiny_model")
def test_fit_refuses_a_file_that_misspells_a_column(con):
    save("in/a.csv", "income,y\n1,a\n2,b\n")
    save("in/b.csv", "incom,y\n3,a\n")
    with pytest.raises(Error, match=r"'incom'.*'income'|'income'.*'incom'"):
        knnsql.fit(con, "n", "in/", label="y", k=1, features=["income"])


@pytest.mark.usefixtures("tiny_model")
def test_a_file_that_lacks_a_category_feature_is_refused(con):
    knnsql.fit(con, "c", pa.table({"x": [1, 5], "city": ["A", "B"], "y": ["a", "b"]}), label="y", k=1)
    save_parts("x,city\n1,A\n", "x\n2\n")
    with pytest.raises(duckdb.Error, match="no column 'city' in in/1.csv"):
        con.sql("FROM knn_predict('in/', model := 'c')").fetchall()


def test_a_file_that_lacks_another_column_is_warned_of(caplog):
    assert relation(save_parts("x,city\n1,A\n", "x\n2\n", "x\n3\n")).fetchall() == [(1, "A"), (2, None), (3, None)]
    assert "in/1.csv and 1 more have no 'city'" in caplog.text
