"""Long numbers, date orders and decimal marks, at any depth of a file and across the files of one input."""

import datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scoring import fitted
from test_files import relation, rows, save

from knnsql import Error, fit
from knnsql.batch.job import score
from knnsql.store import files, tables

LONG = 2**53 + 1


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(*texts, extension="csv"):
    for i, text in enumerate(texts):
        save(f"in/{i}.{extension}", text)
    return "in/"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (LONG, 1.234, [LONG, Decimal("1.234")]),
        (f"[{LONG}, 1.5]", "null", [[str(LONG), "1.5"], None]),
        (f'{{"n?": {10**25 + 1}, "f": 0.5}}', "null", [{"n?": str(10**25 + 1), "f": 0.5}, None]),
        (f'[{{"n": [-{LONG}]}}]', '[{"n": [0.5]}]', [[{"n": [f"-{LONG}"]}], [{"n": ["0.5"]}]]),
        ("[1e20, 7]", "[Infinity]", [[1e20, 7], [float("inf")]]),
    ],
)
def test_a_long_whole_number_in_json_keeps_its_digits(first, second, expected):
    found = rows(f'{{"x": {first}}}\n{{"x": {second}}}\n', "f.jsonl", decimal=",")
    assert [value for (value,) in found] == expected


def test_a_list_feature_is_double_whatever_its_digits():
    assert rows(f'{{"x": [{LONG}, 1.5]}}', "f.jsonl", {"x": "list"}) == [([float(LONG), 1.5],)]


def test_a_long_whole_number_with_thousands_marks_keeps_its_digits():
    assert rows(f"id;x\n1;{LONG:,}\n2;1.5\n") == [(1, LONG), (2, Decimal("1.5"))]


@pytest.mark.parametrize(
    "text",
    ['[{"x": 1e400}]', '[{"x": -1e4000}]', '[{"x": [1, 1e400]}]', '[{"x": {"y": 1e400}}]', '{"x": [1e400], "y": [1]}'],
)
def test_a_json_number_beyond_any_double_is_refused(text):
    with pytest.raises(Error, match="f.json.*1e400.*1e100"):
        rows(text, "f.json")


def test_a_json_number_beyond_any_double_is_carried_as_text():
    assert rows('[{"a": 1, "x": 1e400, "y": [1e400]}]', "f.json", {"a": "number"}) == [(1, "1e400", ["1e400"])]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([LONG, "0.1"], [LONG, Decimal("0.1")]),
        ([f"{LONG}\n0.25", "0.1"], [LONG, Decimal("0.25"), Decimal("0.1")]),
        ([LONG, "1e-30"], [str(LONG), "1e-30"]),
        ([7, "0.1"], [7.0, 0.1]),
    ],
)
def test_another_files_fractions_round_no_whole_number(values, expected):
    assert relation(folder(*(f"x\n{value}\n" for value in values))).fetchall() == [(value,) for value in expected]


def test_typed_files_are_united_without_rounding():
    pq.write_table(pa.table({"x": [LONG], "small": [1], "v": [[LONG]], "s": [{"n": LONG}]}), "a.parquet")
    pq.write_table(pa.table({"x": [0.1], "small": [0.5], "v": [[0.5]], "s": [{"n": 0.5}]}), "b.parquet")
    assert relation("*.parquet").fetchall() == [
        (LONG, 1.0, f"[{LONG}]", f"{{'n': {LONG}}}"),
        (Decimal("0.1"), 0.5, "[0.5]", "{'n': 0.5}"),
    ]


def test_scoring_rounds_no_carried_number():
    con, inputs = fitted(), folder(f"x,n\n1,{LONG}\n", "x,n\n2,0.5\n")
    score(con, inputs, "out.parquet")
    assert con.sql("SELECT n FROM 'out.parquet'").fetchall() == [(LONG,), (Decimal("0.5"),)]
    with pytest.raises(Error, match=f"0.csv, column 'n' has '{LONG}', which would be rounded"):
        score(con, inputs, "out/")
    assert con.sql("SELECT n FROM 'out/0.parquet'").fetchall() == [(LONG,)]


@pytest.mark.parametrize("texts", [[f"x\n{LONG}\n0.5\n"], [f"x\n{LONG}\n", "x\n0.5\n"]])
def test_appending_rounds_no_whole_number(texts):
    con = duckdb.connect()
    con.execute("CREATE TABLE t(x BIGINT)")
    with pytest.raises(Error, match=f"would change or reject the new value '{LONG}'"):
        tables.select_to_append(con, "t", [folder(*texts)], files.ReadOptions())


@pytest.mark.parametrize(("clear", "day"), [("13/02/2024", (2, 1)), ("02/13/2024", (1, 2))])
@pytest.mark.parametrize("step", [1, -1])
def test_one_file_shows_the_date_order_of_another(clear, day, step):
    found = relation(folder(*[f"Day\n{clear}\n", "day\n01/02/2024\n"][::step])).fetchall()
    assert found[::step] == [(datetime.date(2024, 2, 13),), (datetime.date(2024, *day),)]


@pytest.mark.parametrize(
    "texts",
    [
        ["d\n01/02/2024\n", "d\n13/02/2024\n", "d\n02/13/2024\n"],
        ["d\n01/02/2024\n", "other\n13/02/2024\n"],
        ["d,x\n01/02/2024,1\n", "d;x\n13/02/2024;1\n"],
    ],
    ids=["disagreeing", "another column", "another separator"],
)
def test_a_date_order_that_no_like_file_settles_is_asked_about(texts):
    with pytest.raises(Error, match="0.csv, line 2.*--date-format"):
        relation(folder(*texts))


@pytest.mark.parametrize(("clear", "value"), [("2,5", 1234), ("2.5", 1.234)])
def test_one_file_shows_the_decimal_mark_of_another(clear, value):
    assert relation(folder("id;x\n1;1.234\n", f"id;x\n2;{clear}\n")).fetchall() == [(1, value), (2, 2.5)]


def test_a_point_is_not_assumed_beside_a_file_with_decimal_commas():
    inputs = folder("x,n\n1,1.234\n", 'x,n\n2,"2,5"\n')
    with pytest.raises(Error, match="0.csv, column 'n' has '1.234'.*1.csv has decimal commas.*--decimal"):
        relation(inputs)
    assert relation(inputs, decimal=",").fetchall() == [(1, 1234), (2, 2.5)]
    assert relation(inputs, decimal=".").fetchall() == [(1, 1.234), (2, 2.5)]
    assert relation(inputs, {"x": "number"}).fetchall() == [(1, "1.234"), (2, "2,5")]


def test_scoring_assumes_no_point_beside_a_file_with_decimal_commas():
    with pytest.raises(Error, match="0.csv, column 'x' has '1.234'.*--decimal"):
        score(fitted(), folder("id,x\n1,1.234\n", 'id,x\n2,"2,5"\n'), "out.parquet")


def test_fitting_assumes_no_point_beside_a_file_with_decimal_commas():
    with pytest.raises(Error, match="0.csv, column 'x' has '1.234'.*--decimal"):
        fit(fitted(), "other", folder("x,y\n1.234,a\n", 'x,y\n"2,5",b\n'), label="y", task="classify")


def test_scoring_into_one_file_settles_its_inputs_together():
    con, inputs = fitted(), folder("id;x\n1;1.234\n", "id;x\n2;2,5\n")
    score(con, inputs, "out.parquet")
    assert con.sql("SELECT x, prediction FROM 'out.parquet'").fetchall() == [(1234, "b"), (2.5, "a")]
    with pytest.raises(Error, match="1 of 2 inputs.*0.csv.*--decimal"):
        score(con, inputs, "out/")


def test_scoring_takes_the_date_order_from_another_input():
    con = fitted()
    fit(con, "days", save("days.csv", "day,y\n2024-01-02,January\n2024-02-01,February\n"), label="y", k=1)
    score(con, folder("day\n01/02/2024\n", "day\n13/02/2024\n"), "out.parquet", model="days")
    assert pq.read_table("out.parquet")["prediction"].to_pylist() == ["February", "February"]
