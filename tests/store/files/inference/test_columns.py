"""The type that a column of text gets."""

import json

import duckdb
import numpy as np
import pandas as pd
import pytest
from sample_files import column, read, rows, save

import knnsql
from knnsql import Error
from knnsql.store.files import looks_like_number, wanted_kind

pytestmark = pytest.mark.usefixtures("empty_folder")


@pytest.mark.parametrize(
    "values",
    [
        ["7", "0042"],
        ["Yes", "No"],
        ["True", "False"],
        ["NA", "DE"],
        ["1_000", "0x10"],
        ["+4930123456", "+4930654321"],
        ["123456789012345678901234", "1"],
        ["192.168.100.200", "10.100.100.100"],
        ["2024-02-30", "2024-01-01"],
        ["#1", "'x'"],
        ["1.2.10", "1.3.11"],
    ],
)
def test_text_stays_as_it_is(values):
    assert column(*values) == values


def test_what_a_model_wants_settles_doubts():
    text = "age,zip,version,day\nNA,007,1.10,01/02/2024\n"
    assert rows(text, wanted={"AGE": "number", "zip": "number", "version": "text"}) == [(None, 7, "1.10", "01/02/2024")]
    with pytest.raises(Error, match="f.csv, line 3, column 'x' has 'about 3'"):
        column("2", "about 3", wanted={"x": "number"})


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


def test_what_a_column_of_each_type_wants():
    kinds = {
        "number": ["UTINYINT", "INTEGER", "DECIMAL(9,2)"],
        "list": ["FLOAT[3]", "DECIMAL(9,2)[]"],
        "date": ["DATE", "TIMESTAMP WITH TIME ZONE"],
        "text": ["VARCHAR", "ENUM('a', 'b')"],
        "unused": ["INTERVAL", "VARCHAR[]", "DOUBLE[][]"],
    }
    assert {kind: set(map(wanted_kind, types)) for kind, types in kinds.items()} == {kind: {kind} for kind in kinds}


@pytest.mark.usefixtures("tiny_model")
def test_the_readers_casts_pass_over_cells_that_hold_no_number(con):
    save("a.csv", 'id,a,b,c\n1,NA,"", \n2,3,4,5\n')
    assert read(con, "a.csv") == [(1, None, None, None), (2, 3, 4, 5)]


@pytest.mark.parametrize(
    ("cells", "values"),
    [("1 0 NA", [1, 0, None]), ("Yes No NA", ["Yes", "No", None]), ("TRUE false NA", [True, False, None])],
)
def test_a_boolean_feature_may_be_spelled_as_in_a_table(cells, values):
    assert list(map(repr, column(*cells.split(), wanted={"x": "boolean"}))) == list(map(repr, values))


def test_what_looks_like_a_number():
    numbers = [
        "7",
        " -1.5 ",
        "1,234.5",
        "1.234,5",
        "1 234",
        "0042",
        "1e-5",
        "$900.00",
        "-$5",
        "$-5",
        "12%",
        "5 €",
        "(5)",
        "３４．５",
    ]
    others = ["", "-", "$", "NA", "inf", "3+", "1.2.3", "192.168.100.200", "2024-01-02", "A1", "10-20", "[1]"]
    assert list(filter(looks_like_number, numbers + others)) == numbers
