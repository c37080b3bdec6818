"""CSV files as people save them give the rows of the clean file, or a message that names the cause."""

import csv
import gzip
import random

import duckdb
import pytest
from sample_files import CLEAN, FORMS, ROWS, read, relation, rows, save, texts

import knnsql
from knnsql import Error
from knnsql.store.files import ReadOptions, select

pytestmark = pytest.mark.usefixtures("empty_folder")


@pytest.mark.parametrize("form", FORMS)
def test_a_form_of_csv_gives_the_clean_rows(form):
    found = relation(save("f.csv", FORMS[form]))
    assert found.columns == ["id", "rate", "city", "joined"]
    assert found.fetchall() == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("f.csv", "city\nKöln €\n"), ("f.json", '[{"city": "Köln €"}]')])
def test_another_encoding_needs_its_flag(encoding, name, text):
    with pytest.raises(Error, match=f"{name}.*--encoding"):
        rows(text.encode(encoding), name)
    assert rows(text.encode(encoding), name, encoding=encoding) == [("Köln €",)]


def test_a_late_byte_that_is_not_utf8_names_the_flag():
    with pytest.raises(Error, match="f.csv.*--encoding"):
        rows(b"a,b\n" + b"1,x\n" * 20_000 + b"2,\xe9\n")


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


def test_an_empty_line_in_a_single_column_is_a_missing_value():
    assert rows("x\n1\n\n2\n\n\n") == [(1,), (None,), (2,)]


def test_reading_leaves_a_transaction_alive():
    con = duckdb.connect()
    con.execute("BEGIN")
    assert con.sql(select(con, save("f.csv", FORMS["mixed line ends"]))).fetchall() == ROWS


@pytest.mark.parametrize("separator", " \t,;")
def test_row_names_from_r_are_named_as_the_cause(separator):
    header, body = '"x" "y"\n'.replace(" ", separator), '"1" 1.5 "a"\n"2" NA "b"\n'.replace(" ", separator)
    with pytest.raises(Error, match="f.csv has 3 cells in its rows, but 2 names.*write.table.*col.names = NA"):
        rows(header + body)
    assert rows('""' + separator + header + body) == [(1, 1.5, "a"), (2, None, "b")]


def test_too_many_columns_are_refused_from_the_header():
    with pytest.raises(knnsql.Error, match="20,000 columns, but the limit is 10,000"):
        texts(",".join(f"x{i}" for i in range(20_000)) + "\n1,2\n")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "id;x\n1;34,500\n", "--decimal"),
        ("a.csv", "city\nParis\nPortland, OR\nAustin, TX\n", "--delimiter"),
        ("a.csv", "Report,Q1 2024\nage,income\n1,2\n3,4\n", "--header-line"),
        ("a.csv", "Report,Q1 2024\nid,age,income\n1,2,3\n3,4,5\n", "--header-line"),
        ("a.json", '[{"a":1},{"a":2},', "cut short"),
    ],
)
@pytest.mark.usefixtures("tiny_model")
def test_a_file_in_doubt_is_asked_about(con, name, text, cause):
    with pytest.raises(Error, match=cause):
        read(con, save(name, text))


@pytest.mark.parametrize(
    "text",
    [
        'mpg  hp   name\n 18.0   130\t"ford torino"\n9.5 165  \t"buick"\n',
        "mpg\thp\tname\n18.0\t\t130\tford\n9.5\t165\tbuick\n",
    ],
)
def test_columns_parted_by_runs_of_spaces_and_tabs(text):
    with pytest.raises(Error, match="3 columns parted by runs of spaces or tabs.*--delimiter whitespace"):
        rows(text)
    assert [row[:2] for row in rows(text, delimiter="whitespace")] == [(18, 130), (9.5, 165)]


@pytest.mark.parametrize("name", ["f.arff", "f.txt"])
def test_arff_is_refused_with_a_way_out(name):
    with pytest.raises(Error, match="is an ARFF file.*@data by one line of column names"):
        rows("% Weather\n@relation w\n\n@ATTRIBUTE x numeric\n@attribute y {a,b}\n@data\n1,a\n", name)


def test_options_come_from_a_dict():
    assert ReadOptions.of(None) == ReadOptions.of({}) == ReadOptions.of(ReadOptions()) == ReadOptions()
    given = {"header_line": 0, "century": 1900, "decimal": ",", "sheet": None}
    assert ReadOptions.of(given) == ReadOptions(header_line="0", century="1900", decimal=",")
    with pytest.raises(Error, match="no reading option 'decimals'. Did you mean 'decimal'"):
        ReadOptions.of({"decimals": ","})
    with pytest.raises(Error, match="reading is ',', but it must be names with values"):
        ReadOptions.of(",")
