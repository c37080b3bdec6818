"""What spreadsheets, pandas and other programs add to a table is not taken for data."""

import datetime
import json

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from test_files import CLEAN, ROWS, column, relation, rows, save, workbook

import knnsql
from knnsql import Error
from knnsql.store.files import wanted_kind

HEADER, *LINES = CLEAN.splitlines(keepends=True)
BODY = "".join(LINES)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "-,-,-,-\n" + BODY,
        HEADER + "\n--,----,,======\n" + BODY,
        HEADER + LINES[0] + HEADER + LINES[1] + "\ufeff" + HEADER + LINES[2],
        HEADER.replace("\n", ",\n") + BODY,
    ],
    ids=["dashes", "rule", "joined files", "separator after the header"],
)
def test_what_is_plainly_no_data_is_left_out(text):
    assert rows(text) == ROWS


def test_a_repeated_header_among_text():
    assert rows("a,b\nx,y\na,b\na,z\n") == [("x", "y"), ("a", "z")]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (HEADER + "-,EUR,,\n" + BODY, 2),
        (CLEAN + "\nSource: the bank,,,\n", 6),
        (HEADER + LINES[0] + "no,price,town,since\n" + LINES[1] + LINES[2], 3),
    ],
    ids=["units", "footnote", "second header"],
)
def test_a_row_of_words_is_asked_about(text, line):
    with pytest.raises(Error, match=f"f.csv, line {line} has only words.*--notes drop"):
        rows(text)
    assert rows(text, notes="drop") == ROWS
    assert len(rows(text, notes="keep")) == 4


def test_rows_that_only_resemble_notes_are_kept():
    assert rows("grade,age\nK,5\n1,6\n2,7\n")[0] == ("K", 5)
    assert rows("grade,y\n1,a\nK,b\n2,c\n")[1] == ("K", "b")
    assert rows("grade,y\nK,a\n1,b\n2,c\n", wanted={"grade": "text"})[0] == ("K", "a")
    assert rows("a,b\n1,2\n-,-\n") == [(1, 2), (None, None)]
    assert rows("0,1\n0,1\n2,3\n") == [(0, 1), (2, 3)]
    assert rows("size,x\nsmall,1\nlarge,9\naverage,2\n")[-1] == ("average", 2)


@pytest.mark.parametrize(
    "end", ["Subtotal,3\nc,4\nTotal,7\n", "c,4\nAverage,2.33\n", "c,4\nTotal,7\nMean,2.3\n"], ids=repr
)
def test_subtotals_and_means_are_asked_about(end):
    text = "name,x\na,1\nb,2\n" + end
    with pytest.raises(Error, match="--totals"):
        rows(text)
    assert rows(text, totals="drop") == [("a", 1), ("b", 2), ("c", 4)]


def test_a_short_year_that_could_be_in_either_century():
    with pytest.raises(Error, match="f.csv, line 3, column 'x' has '31-Jan-55'.*--century"):
        column("31-Jan-05", "31-Jan-55")
    written = ["31/01/05", "31/01/55", "31/01/75", "31/01/2055"]
    for century, years in {"1900": [2005, 1955, 1975, 2055], "2000": [2005, 2055, 1975, 2055]}.items():
        assert column(*written, century=century) == [datetime.date(year, 1, 31) for year in years]


def test_lists_of_numbers_as_programs_print_them():
    values = [-1.5, 2e-07]
    printed = [values, np.array(values), list(np.array(values)), json.dumps(values, indent=1)]
    assert column(*printed, "", "[1, NULL]", "[None,2.]") == [values] * 4 + [None, [1, None], [None, 2]]
    for text in ["[007, 1]", "[12345678901234567]", "[a, b]", "[0, 10)"]:
        assert column("[1, 2]", text) == ["[1, 2]", text]
    with pytest.raises(Error, match=r"f.csv, line 2, column 'x' has '\[0. 0. 0. \.\.\..*all of its numbers"):
        column(np.zeros(2000), wanted={"x": "list"})


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_a_list_feature_in_csv_examples_and_queries(output):
    duckdb.sql("FROM (VALUES ([0.0, 0.0], 'near'), ([9.0, 9.0], 'far')) t(v, y)").to_csv("train.csv")
    pd.DataFrame({"v": [[3.0, 4.0], np.array([9.0, 8.0])], "other": "[1,2]"}).to_csv("in.csv", index=False)
    con = knnsql.connect()
    knnsql.fit(con, "m", "train.csv", label="y", k=1)
    knnsql.score(con, "in.csv", output)
    for source in (f"'{output}'", "knn_predict('in.csv')"):
        found = con.sql(f"SELECT other, prediction, nearest_distance FROM {source}").fetchall()
        assert found == [("[1,2]", "near", 5), ("[1,2]", "far", 1)]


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


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("layout", ["columns", "index", "split", "table", "lists", "wrapped"])
def test_a_table_saved_as_one_json_object(layout, indent):
    columns = {"x": [34.125, None], "code": ["0042", "7"], "ok": [True, False], "v": [[1.5, 2], [3, 4]]}
    frame = pd.DataFrame(columns, index=[5, 2])
    if layout in ("lists", "wrapped"):
        wrapped = {"count": 2, "data": json.loads(frame.to_json(orient="records"))}
        text = json.dumps(columns if layout == "lists" else wrapped, indent=indent)
    else:
        text = frame.to_json(orient=layout, indent=indent)
    found = relation(save("f.json", text + "\n"), decimal=",").project("x, code, ok, v")
    assert found.fetchall() == list(zip(*columns.values(), strict=True))


def test_json_records_stay_records():
    assert rows('{"v": [1, 2]}', "f.json") == [([1, 2],)]
    assert rows('{"a": [1], "b": [2]}\n{"a": [3], "b": [4]}\n', "f.json") == [([1], [2]), ([3], [4])]
    assert rows('{"a": [1, 2], "b": [3, 4]}', "f.jsonl") == [([1, 2], [3, 4])]
    assert rows('{"id": 1, "orders": [{"n": 2}]}', "f.json") == [(1, [{"n": 2}])]


def test_a_formula_that_was_never_calculated_is_named():
    book = openpyxl.Workbook()
    for name, cell in {"Sums": "=A2*2", "Plain": None}.items():
        sheet = book.create_sheet(name)
        sheet.append(["a", "b"])
        sheet.append([1, cell])
    book.save("f.xlsx")
    with pytest.raises(Error, match="f.xlsx, cell B2 has a formula with no saved value"):
        relation("f.xlsx", sheet="Sums")
    assert relation("f.xlsx", sheet="Plain").fetchall() == [(1, None)]


def test_a_formula_gives_its_saved_value():
    with xlsxwriter.Workbook("f.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "b"])
        sheet.write_formula(1, 0, "=1+1", value=2)
    assert relation("f.xlsx").fetchall() == [(2, None)]


def test_an_archive_is_not_blamed_on_its_encoding():
    pd.DataFrame({"a": [1]}).to_csv("f.csv.zip")
    with pytest.raises(Error, match="f.csv.zip is packed.*Unpack it"):
        relation("f.csv.zip")


def test_what_a_column_of_each_type_wants():
    kinds = {
        "number": ["UTINYINT", "INTEGER", "DECIMAL(9,2)"],
        "list": ["FLOAT[3]", "DECIMAL(9,2)[]"],
        "date": ["DATE", "TIMESTAMP WITH TIME ZONE"],
        "text": ["VARCHAR", "ENUM('a', 'b')"],
        "unused": ["INTERVAL", "VARCHAR[]", "DOUBLE[][]"],
    }
    assert {kind: set(map(wanted_kind, types)) for kind, types in kinds.items()} == {kind: {kind} for kind in kinds}


@pytest.mark.parametrize(
    ("end", "row"),
    [
        ([["Source: the bank"]], 4),
        ([["* estimated"], ["Confidential"]], 4),
        ([["All amounts are rounded"]], 4),
        ([[], ["Confidential"]], 5),
    ],
)
def test_a_footnote_in_a_column_of_text_is_asked_about(end, row):
    table = [["name", "x", "y"], ["Ada Lee", 1, 2], ["Bo", 2, 5], *end]
    save("f.csv", "".join(",".join(map(str, [*cells, "", "", ""][:3])) + "\n" for cells in table))
    for path in (workbook({"Data": table}), "f.csv"):
        with pytest.raises(Error, match=f"{path}, (row|line) {row} has only words.*--notes drop"):
            relation(path, {"name": "text"})
        assert relation(path, notes="drop").fetchall() == [("Ada Lee", 1, 2), ("Bo", 2, 5)]
        assert relation(path, notes="keep").fetchall()[-1] == (end[-1][0], None, None)


def test_a_last_name_of_three_words_is_a_row():
    save("f.csv", "land,x\nFrance,1\nSpain,2\nUnited Arab Emirates,\n")
    assert relation("f.csv", {"land": "text"}).fetchall()[-1] == ("United Arab Emirates", None)


def test_a_last_row_with_only_a_name_is_a_row():
    assert rows("name,x,y\nAda,1,2\nBo,2,5\nCy Young,,\n")[-1] == ("Cy Young", None, None)
    assert rows("name,x,y\nAda,1,2\n\nBo,2,5\n\nCy,,\n")[-1] == ("Cy", None, None)
    assert rows("name,x,y\nAda,1,2\nCy,,\nSource: the bank,,\n", notes="drop")[-1] == ("Cy", None, None)


@pytest.mark.parametrize("separator", " \t,;")
def test_row_names_from_r_are_named_as_the_cause(separator):
    header, body = '"x" "y"\n'.replace(" ", separator), '"1" 1.5 "a"\n"2" NA "b"\n'.replace(" ", separator)
    with pytest.raises(Error, match="f.csv has 3 cells in its rows, but 2 names.*write.table.*col.names = NA"):
        rows(header + body)
    assert rows('""' + separator + header + body) == [(1, 1.5, "a"), (2, None, "b")]
