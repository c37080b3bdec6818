"""Decimal marks and date orders: shown by the data, or else asked about."""

import datetime
import json
import os
import random

import pyarrow.parquet as pq
import pytest
from sample_files import column, relation, rows, save, save_parts
from scoring import fitted

from knnsql import Error, fit, score

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_numbers_round_trip_in_either_convention():
    generator = random.Random(0)
    values = [round(generator.uniform(-1, 1) * 10 ** generator.randint(0, 9), 3) for _ in range(300)]
    english = [f"{value:,}" for value in values]
    assert column(*english) == values
    assert column(*(text.translate(str.maketrans(",.-", ".,−")) for text in english), delimiter=";") == values


@pytest.mark.parametrize(("value", "delimiter"), [("34.500", ";"), ("34.500", "\t"), ("34,500", ",")])
def test_a_mark_that_could_be_either_is_asked_about(value, delimiter):
    with pytest.raises(Error, match=f"f.csv, line 3, column 'x' has '{value}', .* 34.5 or 34500.*--decimal"):
        column("7", value, delimiter=delimiter)
    assert column("7", value, delimiter=delimiter, decimal=value[2]) == [7, 34.5]
    assert column("7", value, delimiter=delimiter, decimal=".,".replace(value[2], "")) == [7, 34500]


def test_other_cells_settle_the_mark():
    assert rows("a;b\n34.500;2,5\n") == [(34500, 2.5)]
    assert rows("a;b\n34.500;2.5\n") == [(34.5, 2.5)]
    assert rows("a,b\n34.500,x\n") == [(34.5, "x")]
    assert rows('a,b\n"1,2",2.5\n') == [("1,2", 2.5)]


def test_day_or_month_first_is_asked_about():
    with pytest.raises(Error, match="f.csv, line 3, column 'x' has '01/02/2024'.*--date-format"):
        column("03/03/2024", "01/02/2024")
    assert column("01/02/2024", date_format="dmy") == [datetime.date(2024, 2, 1)]
    assert column("1/2/24 3:04 PM", date_format="mdy") == [datetime.datetime(2024, 1, 2, 15, 4)]
    assert column("20240102", date_format="%Y%m%d") == [datetime.date(2024, 1, 2)]


def test_times_and_zones_are_kept():
    assert column("2024-01-02", "2024-01-02T10:30:00")[1] == datetime.datetime(2024, 1, 2, 10, 30)
    save("f.csv", "at\n1970-01-01T02:00:00+02:00\n")
    assert relation("f.csv").project('epoch("at")').fetchall() == [(0,)]


def test_a_short_year_that_could_be_in_either_century():
    with pytest.raises(Error, match="f.csv, line 3, column 'x' has '31-Jan-55'.*--century"):
        column("31-Jan-05", "31-Jan-55")
    written = ["31/01/05", "31/01/55", "31/01/75", "31/01/2055"]
    for century, years in {"1900": [2005, 1955, 1975, 2055], "2000": [2005, 2055, 1975, 2055]}.items():
        assert column(*written, century=century) == [datetime.date(year, 1, 31) for year in years]


@pytest.mark.parametrize(("clear", "day"), [("13/02/2024", (2, 1)), ("02/13/2024", (1, 2))])
@pytest.mark.parametrize("step", [1, -1])
def test_one_file_shows_the_date_order_of_another(clear, day, step):
    found = relation(save_parts(*[f"Day\n{clear}\n", "day\n01/02/2024\n"][::step])).fetchall()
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
        relation(save_parts(*texts))


@pytest.mark.parametrize(("clear", "value"), [("2,5", 1234), ("2.5", 1.234)])
def test_one_file_shows_the_decimal_mark_of_another(clear, value):
    assert relation(save_parts("id;x\n1;1.234\n", f"id;x\n2;{clear}\n")).fetchall() == [(1, value), (2, 2.5)]


def test_a_point_is_not_assumed_beside_a_file_with_decimal_commas():
    inputs = save_parts("x,n\n1,1.234\n", 'x,n\n2,"2,5"\n')
    with pytest.raises(Error, match="0.csv, line 2, column 'n' has '1.234'.*1.csv has decimal commas.*--decimal"):
        relation(inputs)
    assert relation(inputs, decimal=",").fetchall() == [(1, 1234), (2, 2.5)]
    assert relation(inputs, decimal=".").fetchall() == [(1, 1.234), (2, 2.5)]
    assert relation(inputs, {"x": "number"}).fetchall() == [(1, "1.234"), (2, "2,5")]


def test_scoring_assumes_no_point_beside_a_file_with_decimal_commas():
    with pytest.raises(Error, match="0.csv, line 2, column 'x' has '1.234'.*--decimal"):
        score(fitted(), save_parts("id,x\n1,1.234\n", 'id,x\n2,"2,5"\n'), "out.parquet")


def test_fitting_assumes_no_point_beside_a_file_with_decimal_commas():
    with pytest.raises(Error, match="0.csv, line 2, column 'x' has '1.234'.*--decimal"):
        fit(fitted(), "other", save_parts("x,y\n1.234,a\n", 'x,y\n"2,5",b\n'), label="y", task="classify")


def test_scoring_into_one_file_settles_its_inputs_together():
    con, inputs = fitted(), save_parts("id;x\n1;1.234\n", "id;x\n2;2,5\n")
    score(con, inputs, "out.parquet")
    assert con.sql("SELECT x, prediction FROM 'out.parquet'").fetchall() == [(1234, "b"), (2.5, "a")]
    with pytest.raises(Error, match="1 of 2 inputs.*0.csv.*--decimal"):
        score(con, inputs, "out/")


def test_scoring_takes_the_date_order_from_another_input():
    con = fitted()
    fit(con, "days", save("days.csv", "day,y\n2024-01-02,January\n2024-02-01,February\n"), label="y", k=1)
    score(con, save_parts("day\n01/02/2024\n", "day\n13/02/2024\n"), "out.parquet", model="days")
    assert pq.read_table("out.parquet")["prediction"].to_pylist() == ["February", "February"]


@pytest.mark.parametrize("other", ["192.168.100.200", "555.123.456"])
def test_a_column_of_text_is_no_evidence_of_the_mark(other):
    expected = [(1.234, other), (2.5, other)]
    assert rows(f"x,other\n1.234,{other}\n2.500,{other}\n") == expected
    assert rows(json.dumps([{"x": x, "other": other} for x in ("1.234", "2.500")]), "f.json") == expected
    with pytest.raises(Error, match="column 'x' has '1.234'.*--decimal"):
        rows(f"x;other\n1.234;{other}\n")


def test_a_column_of_numbers_is_evidence_of_the_mark():
    assert rows("x;y;n;ip\n1.200;62,5;1.234.567;192.168.100.200\n") == [(1200, 62.5, 1234567, "192.168.100.200")]


@pytest.mark.parametrize(
    ("name", "text"), [("f.csv", 'x,tags\n1.234,"1,2"\n'), ("f.json", '[{"x": "1.234", "tags": "1,2"}]')]
)
def test_evidence_against_the_point_is_asked_about_between_commas_and_in_json(name, text, caplog):
    with pytest.raises(Error, match=r"'1.234'.*has decimal commas.*--decimal.*reading := \{'decimal': '.'\}"):
        rows(text, name)
    assert rows(text, name, decimal=".") == [(1.234, "1,2")]
    assert rows(text, name, decimal=",") == [(1234, 1.2)]
    assert rows(text, name, {"x": "number"}) == [(1.234, "1,2")]
    assert "the point in 1.234 is read as decimal" in caplog.text


def test_an_unused_column_that_can_only_be_numbers_is_evidence():
    with pytest.raises(Error, match="'1.234'.*--decimal"):
        rows('x,price\n1.234,"1.234,5"\n', wanted={"x": "number"})


@pytest.mark.parametrize("output", ["out/", "out.parquet"])
def test_scoring_compares_the_marks_of_all_inputs(output):
    con, inputs = fitted(), save_parts('id,x\n1,"1.234,5"\n', "id,x\n2,1.234\n")
    with pytest.raises(Error, match="1.csv, line 2, column 'x' has '1.234'.*0.csv has decimal commas"):
        score(con, inputs, output)
    assert not os.path.exists("out/1.parquet")
    score(con, inputs, output, reading={"decimal": ","})
    assert pq.read_table(output)["x"].to_pylist() == [1234.5, 1234]
