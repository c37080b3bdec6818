"""Finding the header, and naming the columns."""

import pandas as pd
import pyarrow.parquet as pq
import pytest
from sample_files import FORMS, ROWS, relation, rows, save, workbook

import knnsql
from knnsql import Error

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_header_line_and_delimiter():
    assert rows("1,2\n3,4\n", header_line="0") == [(1, 2), (3, 4)]
    assert rows(",money,\nid,in,out\n1,2,3\n", header_line="2") == [(1, 2, 3)]
    assert rows("x\n1,5\n2,5\n", delimiter=";") == [(1.5,), (2.5,)]


def test_an_unnamed_index_is_no_title():
    assert rows(",label\na,cat\nb,dog\n") == [("a", "cat"), ("b", "dog")]


def test_the_index_that_pandas_writes_is_no_feature():
    pd.DataFrame({"x": [1.0, 9.0], "y": ["a", "b"]}, index=[700, 3]).to_csv("train.csv")
    pd.DataFrame({"x": [4.0]}, index=[3]).to_csv("in.csv")
    con = knnsql.connect()
    assert knnsql.fit(con, "m", "train.csv", label="y", k=1)["features"] == ["x"]
    knnsql.score(con, "in.csv", "out.parquet")
    assert pq.read_table("out.parquet", columns=["row_id", "prediction"]).to_pylist() == [
        {"row_id": 3, "prediction": "a"}
    ]
    assert relation(save("f.csv", "1,2\n"), header_line="0").columns == ["column0", "column1"]


@pytest.mark.parametrize(("header", "row"), [("id,x", "{},1"), ("name,x", "n{},1"), ("name", "n{}")])
@pytest.mark.parametrize("count", [2, 40])
def test_a_first_table_is_not_taken_for_export_details(header, row, count):
    first = "".join(f"{row.format(i)}\n" for i in range(count))
    text = f"{header}\n{first}\n{header},y,z\n" + f"{row.format(0)},2,3\n" * 1000
    with pytest.raises(Error, match=f"line {count + 3} starts a second table, below {count + 1} rows"):
        rows(text)
    assert len(rows(text, header_line=str(count + 3))) == 1000


def test_a_long_first_table_with_other_names_is_refused_in_a_sheet_too():
    table = [["a", "b"], *([i, i] for i in range(20)), [], ["x", "y", "z"], [1, 2, 3], [4, 5, 6]]
    with pytest.raises(Error, match="row 23 starts a second table"):
        relation(workbook({"Data": table}))


def test_a_title_is_not_taken_for_the_header_above_names_that_hold_a_number():
    with pytest.raises(Error, match="row 2 looks like values.*--header-line 2"):
        relation(workbook({"Data": [["Prices"], ["land", "code", 2020], ["Peru", "PE", 1.5]]}))


def test_rows_above_the_header_are_counted_in_a_warning(caplog):
    assert rows(FORMS["export details"]) == ROWS
    assert "f.csv: left out 3 rows above the column names in line 5" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "30, Clerk, 1000, College, Rent, North, high\n41, Nurse, 2500, School, Own, South, low\n",
        "Clerk,North,$900.00\nNurse,South,$941.00\n",
        "2024-01-02,Clerk,North\n2024-01-03,Nurse,South\n",
        "Clerk,North,high\nNurse,North,low\nClerk,South,low\n",
    ],
    ids=["few numbers", "amounts", "dates", "words"],
)
def test_a_file_without_a_header_is_asked_about(text):
    with pytest.raises(Error, match="line 1 looks like values.*--header-line 0"):
        rows(text)
    assert len(rows(text, header_line="0")) == text.count("\n")


@pytest.mark.parametrize("header", ["land,1990,2000", "0,1,2", "land,2024-01-01,2024-02-01"])
def test_years_positions_and_days_can_be_names(header):
    assert relation(save("f.csv", f"{header}\n7,8,9\n")).columns == header.split(",")
