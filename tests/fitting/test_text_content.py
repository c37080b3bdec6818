"""Numbers, lists and dates that are stored as text are read or refused, and never dropped or compared as words."""

import datetime
import re

import pandas as pd
import pytest
from pytest import approx
from small import column, one, refit, refused

import knnsql

pytestmark = pytest.mark.usefixtures("empty_folder")


def examples(con, x, y="i % 2", rows=60):
    con.execute(f"CREATE OR REPLACE TABLE ex AS SELECT {x} AS x, i % 7 AS other, {y} AS y FROM range({rows}) t(i)")


@pytest.mark.parametrize("kind", ["VARCHAR", "JSON"])
@pytest.mark.parametrize("source", ["ex", "ex.parquet", "frame"])
def test_a_list_as_text_is_a_list(con, kind, source):
    examples(con, f"[i, 0.5]::VARCHAR::{kind}")
    con.execute("COPY ex TO 'ex.parquet'")
    source = con.table("ex").df() if source == "frame" else source
    found = knnsql.fit(con, "m", source, label="y", exclude=["other"])
    assert (found["features"], found["categories"]) == (["x"], [])
    for query in ("[62, 4.5]", "''[62. 4.5]''", "''[np.float64(62.0), 4.5e0]''"):
        assert one(con, f"distance FROM knn_neighbors('SELECT {query} AS x', k := 1)") == approx(5)


def test_lists_as_text_are_joined_and_scored(con):
    examples(con, "[i, 0]::VARCHAR", "i")
    assert one(con, "neighbor_y, distance FROM knn_join('SELECT [62, 4] AS x', 'ex')") == (59, 5)
    assert one(con, "neighbor_y FROM knn_join('SELECT ''[7, 1]'' AS x', 'SELECT x::INT[] AS x, y FROM ex')") == 7
    refit(con, "features := ['x']")
    pd.DataFrame({"x": ["[3.1, 0]", None], "n": [1, 2]}).to_csv("q.csv", index=False)
    knnsql.score(con, "q.csv", "out.parquet")
    assert column(con, "prediction FROM 'out.parquet'") == [3, None]


def test_a_cell_that_is_no_list_is_named(con):
    examples(con, "if(i = 5, 'pending', [i, 0]::VARCHAR)")
    refused(con, "CALL knn_fit('m', 'ex', label := 'y')", "'x'", "'pending'", "missing_values")
    assert refit(con, "missing_values := ['pending']")["examples_used"] == 59


@pytest.mark.parametrize(
    "form",
    [
        *(
            "{}, 0.5",
            "({}, 2)",
            "{} 0.5 3",
            "{};7",
            "{}|7",
            "{{{},2}}",
            "{},2,3",
            "[[{}, 1], [2, 3]]",
            "POINT({} 24.5)",
        ),
        *('{{"a": {}, "b": 2}}', "tensor([{}, 2.])", "1{}/80", "{}x40", "{}室2厅", "{}h 30m"),
    ],
)
def test_several_numbers_in_a_cell_are_refused(con, form):
    examples(con, f"format('{form}', i)")
    refused(con, "CALL knn_fit('m', 'ex', label := 'y')", "'x' is text, but mostly several numbers")


@pytest.mark.parametrize(
    "form", ["{}万", "{} руб.", "{}.8平米", "{},5 m2", "USD 1,{}00.50", "1 {}00 kr", "-{}°C", "${}"]
)
def test_an_amount_is_refused_with_a_cast_that_works(con, form):
    expected = {"{}.8平米": 1.8, "{},5 m2": 1.5, "USD 1,{}00.50": 1100.5, "1 {}00 kr": 1100, "-{}°C": -1}.get(form, 1)
    for x, y in [(f"format('{form}', i + 1)", "i % 2"), ("sin(i)", f"format('{form}', i + 1)")]:
        examples(con, x, y, rows=12 if y[0] == "f" else 9)
        with pytest.raises(knnsql.Error, match="is text, but mostly numbers") as error:
            knnsql.fit(con, "m", "ex", label="y")
        cast = re.search(r"try_cast\(.* AS DOUBLE\)", str(error.value))[0]
        assert one(con, f"{cast} FROM ex LIMIT 1") == expected


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        *(("-${}", -1), ("−{} °C", -1), ("(${})", -1), ("{}-", -1)),
        *(("$.{}", 0.1), (".{} kg", 0.1), ("Rs.{}", 1), ("{}.5e-3 g", 0.0015)),
    ],
)
def test_the_cast_keeps_the_sign_and_the_size(con, form, expected):
    examples(con, f"format('{form}', i + 1)", rows=9)
    with pytest.raises(knnsql.Error, match="is text, but mostly numbers") as error:
        knnsql.fit(con, "m", "ex", label="y")
    cast = re.search(r"try_cast\(.* AS DOUBLE\)", str(error.value))[0]
    assert one(con, f"{cast} FROM ex LIMIT 1") == expected


@pytest.mark.parametrize(
    "x",
    [
        "i * 7 || '万'",
        "i % 30 || if(i % 3 = 0, '万', '亿')",
        "if(i = 3, 'about 45', (i * 7)::VARCHAR)",
        "if(i = 3, '４５', (i * 7)::VARCHAR)",
        "if(i % 3 = 0, 'unknown', i || ' kg')",
    ],
)
def test_amounts_are_refused_whether_or_not_they_repeat(con, x):
    examples(con, x)
    refused(con, "CALL knn_fit('m', 'ex', label := 'y')", "'x' is text, but mostly numbers")
    refused(con, "FROM knn_join('ex', 'ex', exclude := ['y'])", "'x' is text, but mostly numbers")
    assert refit(con, "categorical := ['x']")["categories"] == ["x"]


def test_unique_numbers_with_a_mark_for_gaps_are_a_feature(con):
    examples(con, "if(i = 3, '?', (i * 7)::VARCHAR)")
    found = refit(con, "missing_values := ['?']")
    assert (found["features"], found["categories"]) == (["x", "other"], [])


@pytest.mark.parametrize("x", ["12 * (i % 20) || ' months'", "i % 3 + 3 || 'G'", "i % 3 || '/4'", "'A' || i % 30"])
def test_a_few_values_that_repeat_stay_a_category(con, x):
    examples(con, x)
    assert refit(con)["categories"] == ["x"]


@pytest.mark.parametrize(
    "x",
    [
        *("'Company ' || i", "format('{:06d}', i * 97)", "(i + 1)::VARCHAR", "md5(i::VARCHAR)"),
        *("'555-123-' || 1000 + i", "'10.0.0.' || i", "i + 1 || ' Main Street'", "'INV-2024-' || i"),
    ],
)
def test_identifiers_with_digits_are_still_left_out(con, x):
    examples(con, x)
    assert refit(con)["features"] == ["other"]


@pytest.mark.parametrize(
    ("text", "order"),
    [("23.04.21", "dmy"), ("23-04-21", "dmy"), ("04.23.21", "mdy"), ("2021年4月23日", None), ("2021년 4월 23일", None)],
)
def test_more_spellings_of_a_date(con, tmp_path, text, order):
    (tmp_path / "f.csv").write_text(f"x,day,y\n1,{text},a\n", "utf-8")
    knnsql.fit(con, "m", "f.csv", label="y", before="day", reading={"date_format": order})
    assert one(con, "day FROM m_examples") == datetime.date(2021, 4, 23)


@pytest.mark.parametrize("options", ["", ", before := 'x'", ", reading := {'date_format': 'mdy'}"])
def test_dates_that_cannot_be_read_name_the_option(con, options):
    examples(con, "strftime(DATE '2021-04-01' + i::INT, '%d.%m.%y')")
    con.execute("COPY ex TO 'f.csv'")
    refused(con, f"CALL knn_fit('m', 'f.csv', label := 'y'{options})", "'x' is text, but mostly dates", "--date-format")


@pytest.mark.parametrize("odd", ["LARGE", "large.", "ｌａｒｇｅ"])
def test_a_second_spelling_of_a_category_or_a_class_is_named(con, odd):
    sizes = f"['{odd}', 'large', 'small'][if(i = 0, 1, 2 + i % 2)]"
    examples(con, sizes, sizes)
    assert sum(repr(odd) in warning and "'large'" in warning for warning in refit(con)["warnings"]) == 2


@pytest.mark.parametrize(
    "form", ["10{0:02d} AB", "10{0:02d}XK", "{0}-{1}", "{0} – {1}", "{0} to {1} years", "${0}k-${1}k", "{0}.5-{1}.5"]
)
def test_postcodes_and_bands_are_categories(con, form):
    examples(con, f"format('{form}', i % 40, i % 40 + 7)", rows=200)
    assert refit(con)["categories"] == ["x"]


@pytest.mark.parametrize("x", ["1000 + i || ' KG'", "1000 + i || 'MB'", "i % 6 || '-' || i % 5"])
def test_units_are_no_postcodes_and_scores_no_bands(con, x):
    examples(con, x)
    refused(con, "CALL knn_fit('m', 'ex', label := 'y')", "'x' is text, but mostly")


@pytest.mark.parametrize(
    ("form", "expected"),
    [("５{}", 51), ("－１，２０{}．５", -1201.5), ("３２{}万", 321), ("٤{} kg", 41), ("5:3{}", 5 * 3600 + 31 * 60)],
)
def test_the_cast_reads_other_digits_and_times(con, form, expected):
    examples(con, f"format('{form}', i + 1)", rows=9)
    with pytest.raises(knnsql.Error, match="is text, but mostly (numbers|times)") as error:
        knnsql.fit(con, "m", "ex", label="y")
    cast = re.search(r"as in (.* AS (DOUBLE|INTERVAL\))\))", str(error.value))[1]
    assert one(con, f"{cast} FROM ex LIMIT 1") == expected


@pytest.mark.parametrize(("stored", "given"), [("dates", "serials"), ("serials", "dates")])
def test_dates_never_meet_a_spreadsheets_serial_numbers(con, stored, given):
    for name, x in {"dates": "DATE '2023-07-16' + i::INT", "serials": "45123 + i"}.items():
        examples(con, x)
        con.execute(f"COPY ex TO '{name}.csv'")
    refused(con, f"FROM knn_join('{given}.csv', '{stored}.csv', features := ['x'])", "'x'", "DATE", "BIGINT")
    knnsql.fit(con, "m", f"{stored}.csv", label="y", features=["x"])
    with pytest.raises(knnsql.Error, match=r"column 'x' has .* but the model needs a"):
        knnsql.score(con, f"{given}.csv", "out.parquet")
