"""Codes and ids keep their spellings, so that distinct keys stay distinct."""

import pytest
from programs import run
from sample_files import column, read, save

import knnsql
from knnsql import score

CODES = "code,grade\n250.1,3.1\n250.10,3.10\n7,4\n"

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_codes_and_classes_keep_their_spellings():
    con = knnsql.connect()
    knnsql.fit(con, "m", save("in.csv", CODES), label="grade", categorical=["code"], task="classify", k=1)
    save("q.csv", "code\n250.10\n250.1\n7\n")
    found = con.sql("SELECT prediction, nearest_distance FROM knn_predict('q.csv')").fetchall()
    assert found == [("3.10", 0), ("3.1", 0), ("4", 0)]
    train = "--train", "in.csv", "--label", "grade", "--categorical", "code", "--task", "classify"
    done = run("query", "SELECT knn_classify(code, 1) AS g FROM q", "--table", "q.csv", *train, "--format", "csv")
    assert done.stdout == "g\n3.10\n3.1\n4\n"


def test_whole_number_codes_and_classes_stay_numbers():
    con = knnsql.connect()
    save("in.csv", "code,y\n10,1\n20,2\n30,NA\n")
    con.execute("CALL knn_fit('m', 'in.csv', label := 'y', categorical := ['code'], task := 'classify')")
    assert con.sql("FROM m_examples").fetchall() == [(10, 1), (20, 2), (30, None)]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1E5 10E4 2E3", ["1E5", "10E4", "2E3"]),
        ("12E3 7", ["12E3", "7"]),
        ("1.5e-3 1e-05 2.1E+07", [0.0015, 0.00001, 21_000_000]),
        ("1E5 2E-3", [100_000, 0.002]),
        ("1E5 2.5", [100_000, 2.5]),
    ],
)
@pytest.mark.usefixtures("tiny_model")
def test_a_code_with_an_e_is_told_from_a_number(con, cells, values):
    save("a.csv", "sku,x,y\n" + "".join(f"{cell},{i},a\n" for i, cell in enumerate(cells.split())))
    assert [row[0] for row in read(con, "a.csv")] == values
    knnsql.fit(con, "codes", "a.csv", label="y", features=["x"])
    assert con.sql("SELECT list(sku) FROM codes_examples").fetchall() == [(values,)]


@pytest.mark.parametrize(("column", "options"), [("ID", {}), ("sku", {"id": "sku"})])
@pytest.mark.parametrize(
    "ids", [["1.1", "1.10", "2.5"], ["1", "1.0"], ["+5", "5"], ["1e5", "12e345"], [1.5, 2.25], [1, 20]], ids=str
)
@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.usefixtures("tiny_model")
def test_an_id_keeps_its_spelling(con, column, options, ids, apart):
    lines = [f"{each},{i},a\n" for i, each in enumerate(ids)]
    for i, text in enumerate(lines if apart else ["".join(lines)]):
        save(f"in/{i}.csv", f"{column},x,y\n{text}")
    knnsql.fit(con, "ids", "in/", label="y", **options)
    assert con.sql(f"SELECT list({column}) FROM ids_examples").fetchall() == [(ids,)]


@pytest.mark.usefixtures("tiny_model")
def test_a_column_called_id_keeps_its_spelling_unless_it_is_a_feature(con):
    save("a.csv", "id,x,y\n1.1,1,a\n1.10,3,b\n")
    assert [row[0] for row in read(con, "a.csv")] == ["1.1", "1.10"]
    assert con.sql("SELECT id FROM knn_predict('a.csv')").fetchall() == [("1.1",), ("1.10",)]
    knnsql.fit(con, "pipes", "a.csv", label="y", features=["id"])
    assert con.sql("SELECT id FROM pipes_examples").fetchall() == [(1.1,), (1.1,)]


@pytest.mark.parametrize(
    ("separator", "codes"), [(",", ["1,10", "1,1"]), (";", ["1,10", "1,1"]), (",", ["1.10", "1.1"])]
)
@pytest.mark.usefixtures("tiny_model")
def test_an_unused_column_keeps_its_codes_apart(con, separator, codes):
    save("a.csv", f"x{separator}code\n" + "".join(f'{i}{separator}"{code}"\n' for i, code in enumerate(codes)))
    for output in ("o.parquet", "o.jsonl"):
        score(con, "a.csv", output)
    for source in ("knn_predict('a.csv')", "'o.parquet'", "'o.jsonl'"):
        assert con.sql(f"SELECT list(code) FROM {source}").fetchall() == [(codes,)]


def test_quoted_lists_between_commas_stay_apart():
    assert column("1,10", "1,1") == ["1,10", "1,1"]
    assert column("1,10", "1,25") == [1.1, 1.25]
