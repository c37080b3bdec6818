"""Files as people save them give the rows of the clean file, or a message that names the cause."""

import csv
import datetime
import gzip
import json
import os
import random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from knnsql import Error
from knnsql.store.files import ReadOptions, cells, is_path, select

CLEAN = "id,rate,city,joined\n1,2.6,Zürich,2024-01-02\n2,1234.5,Köln,2023-03-25\n3,,Paris,2022-11-05\n"
ROWS = [
    (1, 2.6, "Zürich", datetime.date(2024, 1, 2)),
    (2, 1234.5, "Köln", datetime.date(2023, 3, 25)),
    (3, None, "Paris", datetime.date(2022, 11, 5)),
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def relation(path, wanted=None, **options):
    con = duckdb.connect()
    return con.sql(f"FROM query($${select(con, path, ReadOptions(**options), wanted)}$$)")


def rows(content, name="f.csv", wanted=None, **options):
    return relation(save(name, content), wanted, **options).fetchall()


def column(*values, delimiter=",", **options):
    lines = [f'{i}{delimiter}"{value}"' for i, value in enumerate(values)]
    return [value for _, value in rows("\n".join([f"id{delimiter}x", *lines]), **options)]


def dated(pattern):
    text = CLEAN
    for *_, day in ROWS:
        text = text.replace(day.isoformat(), day.strftime(pattern))
    return text


FORMS = {
    "clean": CLEAN,
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\u202f234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "sep line": "\ufeffsep=;\r\n" + EUROPEAN,
    "title": "Borrowers\n\n" + CLEAN,
    "padded title": "Borrowers;;;\n;;;\n" + EUROPEAN,
    "export details": "Report\nExported by,finance\nPage,1\n\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n2", "\n\n,,,\n  \n2") + ",,,\n\n",
    "empty column": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "spaces around quotes": "".join('"' + line.replace(",", '" , "') + '" \n' for line in CLEAN.splitlines()),
    "NA": CLEAN.replace(",,", ",NA,"),
    "n/a": CLEAN.replace(",,", ",n/a,"),
    "spreadsheet error": CLEAN.replace(",,", ",#DIV/0!,"),
    "exponents": CLEAN.replace("1234.5", "1.2345E+03"),
    **{p: dated(p) for p in ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%d-%b-%y", '"%B %d, %Y"']},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_of_csv_gives_the_clean_rows(form):
    found = relation(save("f.csv", FORMS[form]))
    assert found.columns == ["id", "rate", "city", "joined"]
    assert found.fetchall() == ROWS


@pytest.mark.parametrize("name", ["F.CSV", "f.csv.gz", "F.CSV.GZ", "a [1]/it's*.txt"])
def test_names_and_compression(name):
    assert rows(gzip.compress(CLEAN.encode()) if name.lower().endswith("gz") else CLEAN, name) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("f.csv", "city\nKöln €\n"), ("f.json", '[{"city": "Köln €"}]')])
def test_another_encoding_needs_its_flag(encoding, name, text):
    with pytest.raises(Error, match=f"{name}.*--encoding"):
        rows(text.encode(encoding), name)
    assert rows(text.encode(encoding), name, encoding=encoding) == [("Köln €",)]


def test_a_late_byte_that_is_not_utf8_names_the_flag():
    with pytest.raises(Error, match="f.csv.*--encoding"):
        rows(b"a,b\n" + b"1,x\n" * 20_000 + b"2,\xe9\n")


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


@pytest.mark.parametrize("seed", range(25))
def test_awkward_text_comes_back_as_the_csv_module_wrote_it(seed):
    generator = random.Random(seed)

    def word():
        return (
            "w" + "".join(generator.choices(['"', ",", ";", "\t", "\n", "\r\n", "'", "\\", "é", " ", "#"], k=3)) + "w"
        )

    width = generator.randint(2, 4)
    names = [generator.choice(["name", "two\nlines", "a, b"]) + str(i) for i in range(width)]
    table = [tuple(word() for _ in names) for _ in range(generator.choice([1, 3, 100]))]
    with open("f.csv", "w", newline="", encoding="utf-8") as file:
        ending = generator.choice(["\n", "\r\n"])
        csv.writer(file, delimiter=generator.choice(",;\t"), lineterminator=ending).writerows([names, *table])
    found = relation("f.csv")
    assert (found.columns, found.fetchall()) == (names, table)


def test_a_wide_file_and_many_partitions():
    names = ",".join(f"p{i}" for i in range(1000))
    assert rows(f"{names}\n{names.replace('p', '')}\n") == [tuple(range(1000))]
    for i in range(100):
        os.makedirs(f"in/n={i}")
        pq.write_table(pa.table({"x": [i]}), f"in/n={i}/part.parquet")
    assert relation("in").fetchall() == [(i, i) for i in sorted(range(100), key=str)]


def test_whole_numbers_keep_every_digit():
    assert column("9007199254740993", "-9223372036854775807") == [9007199254740993, -9223372036854775807]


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


@pytest.mark.parametrize("label", ["Total", "Grand total:", ""])
def test_a_totals_row_is_asked_about(label):
    text = f"name,x\na,1\nb,2\nc,4\n{label},7\n,\n"
    with pytest.raises(Error, match="f.csv, line 5 looks like a row of totals.*--totals"):
        rows(text)
    assert rows(text, totals="drop") == [("a", 1), ("b", 2), ("c", 4)]
    assert len(rows(text, totals="keep")) == 4


def test_a_category_called_total_is_no_totals_row():
    assert len(rows("loss,x\ntotal,1\npartial,2\ntotal,3\n")) == 3


def test_a_row_of_another_width_is_named():
    text = "x,y\n1,a\n2,b\n3,a,9\n4,b,9\n5,a,9\n6\n"
    with pytest.raises(Error, match="f.csv, line 4 has 3 cells, but the header has 2.*--ragged"):
        rows(text)
    assert rows(text, ragged="skip") == [(1, "a"), (2, "b")]
    assert rows(text, ragged="pad")[1::2] == [(2, "b", None), (4, "b", 9), (6, None, None)]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("f.csv", "", "is empty"),
        ("f.csv", 'a,b\n1,"x\n2,y\n', "line 2 has a quote"),
        ("f.csv", "a,b\n" + "1,2\n" * 5000 + "3\n", "line 5002 has 1 cell"),
        ("f.csv", "name\nAda\nDoe, J\n", "line 3 has 2 cells"),
        ("f.csv", "5.1,3.5,a\n4.9,3.0,b\n", "line 1 looks like values.*--header-line 0"),
        ("f.csv", "who,money,\nid,in,out\n1,2,3\n", "--header-line 2"),
        ("f.csv", "a,A\n1,2\n", "columns 1 and 2"),
        ("f.csv.gz", gzip.compress(CLEAN.encode())[:-20], "cut short"),
        ("f.parquet", b"PAR1" + bytes(50), "cut short"),
        ("f.xlsx", b"PK", "cut short"),
        ("f.json", "[]", "is empty"),
        ("f.json", "[1, 2]", "array of objects"),
        ("f.jsonl", '{"a": 1}\n{"a":\n', "Malformed JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_the_cause(name, content, words):
    with pytest.raises(Error, match=f"{name}.*{words}"):
        rows(content, name)


def test_header_line_and_delimiter():
    assert rows("1,2\n3,4\n", header_line="0") == [(1, 2), (3, 4)]
    assert rows(",money,\nid,in,out\n1,2,3\n", header_line="2") == [(1, 2, 3)]
    assert rows("x\n1,5\n2,5\n", delimiter=";") == [(1.5,), (2.5,)]


def test_an_unnamed_index_is_no_title():
    assert rows(",label\na,cat\nb,dog\n") == [("a", "cat"), ("b", "dog")]


def test_an_empty_line_in_a_single_column_is_a_missing_value():
    assert rows("x\n1\n\n2\n\n\n") == [(1,), (None,), (2,)]


def test_what_a_model_wants_settles_doubts():
    text = "age,zip,version,day\nNA,007,1.10,01/02/2024\n"
    assert rows(text, wanted={"AGE": "number", "zip": "number", "version": "text"}) == [(None, 7, "1.10", "01/02/2024")]
    with pytest.raises(Error, match="f.csv, line 3, column 'x' has 'about 3'"):
        column("2", "about 3", wanted={"x": "number"})


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_json_strings_are_typed_like_cells(start):
    records = [{"a": "1", "b": "0042", "c": {"d": "01-02-03"}}, {"A": 2.6, "b": "7"}, {"a": "n/a", "late": True}]
    expected = [(1, "0042", {"d": "01-02-03"}, None), (2.6, "7", None, None), (None, None, None, True)]
    assert rows(start + json.dumps(records), "f.json") == expected
    assert rows(start + "\n".join(map(json.dumps, records)), "f.jsonl") == expected


def workbook(sheets, merge=None):
    with xlsxwriter.Workbook("f.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        for name, table in sheets.items():
            sheet = book.add_worksheet(name)
            if merge:
                sheet.merge_range(*merge, "")
            for i, row in enumerate(table):
                sheet.write_row(i, 1, row)
    return "f.xlsx"


def test_a_sheet_with_a_title_beside_a_sheet_of_notes():
    table = [["Borrowers"], [], ["id", "rate ", "city", "joined"], *ROWS[:2], [], ["3", "n/a", *ROWS[2][2:]]]
    assert relation(workbook({"Notes": [["Read me"]], "Data": table})).fetchall() == ROWS


def test_a_sheet_keeps_its_numbers_and_codes():
    table = [["x", "code"], [34.125, "0042"], [1e-12, 7.125], [0.123456789012345, None]]
    expected = [(34.125, "0042"), (1e-12, "7.125"), (0.123456789012345, "7.125")]
    assert relation(workbook({"Data": table}, merge=(2, 2, 3, 2)), decimal=",").fetchall() == expected


def test_two_tables_need_a_sheet():
    workbook({"Old": [["a", "b"], [1, 2]], "New": [["a", "b"], [3, 4]]})
    with pytest.raises(Error, match="'Old', 'New'.*--sheet"):
        relation("f.xlsx")
    with pytest.raises(Error, match="Did you mean 'New'"):
        relation("f.xlsx", sheet="Neww")
    assert relation("f.xlsx", sheet="new").fetchall() == relation("f.xlsx", sheet="2").fetchall() == [(3, 4)]


def test_many_rows_read_by_python_go_through_a_scratch_file(monkeypatch):
    monkeypatch.setattr(cells, "_INLINE_CELLS", 8)
    assert rows("Title\n" + CLEAN) == ROWS


def test_files_are_united_by_name_without_bending():
    save("in/a.csv", "x,code\n3,7\n")
    save("in/b.csv", "CODE;X ;more\n0042;2,6;u\n")
    pq.write_table(pa.table({"x": pa.array([0.5], pa.float32())}), "in/c.parquet")
    pq.write_table(pa.table({"x": [16_777_217]}), "in/d.parquet")
    save("in/_SUCCESS", "")
    expected = [(3, "7", None), (2.6, "0042", "u"), (0.5, None, None), (16_777_217, None, None)]
    assert relation("in").fetchall() == relation("in/*").fetchall() == expected
    assert relation("in/*.parquet").fetchall() == [(0.5,), (16_777_217,)]


def test_hive_folders_become_columns():
    for i, folder in enumerate(["year=2024/shop=007", "year=2024/shop=12", "year=2025/shop=a%2Fb"]):
        save(f"in/{folder}/part.csv", f"x\n{i}\n")
    assert relation("in/").fetchall() == [(0, 2024, "007"), (1, 2024, "12"), (2, 2025, "a/b")]


def test_reading_leaves_a_transaction_alive():
    con = duckdb.connect()
    con.execute("BEGIN")
    assert con.sql(select(con, save("f.csv", FORMS["mixed line ends"]))).fetchall() == ROWS


def test_a_confined_connection_reads_only_what_duckdb_allows(tmp_path):
    os.rename(workbook({"Data": [["a", "b"], [1, 2]]}), "secret.xlsx")
    save("open/title.csv", "Title\n" + CLEAN)
    os.makedirs("open/links")
    os.symlink(tmp_path / "secret.xlsx", "open/links/link.xlsx")
    con = duckdb.connect()
    con.execute(f"SET allowed_directories = ['{tmp_path}/open']; SET enable_external_access = false")
    assert con.sql(select(con, "open/title.csv")).fetchall() == ROWS
    for path in ["secret.xlsx", "absent.csv", "open/../secret.xlsx", "open/links/link.xlsx", "open", "*.xlsx"]:
        with pytest.raises(Error, match="Permission denied"):
            select(con, path)


def test_paths_are_told_from_table_names():
    assert all(map(is_path, ["a.CSV", "a.json.gz", "in/", "*"]))
    assert not any(map(is_path, ["borrowers", "main.borrowers", '"a/b"']))
