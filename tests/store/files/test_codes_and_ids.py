"""Codes and ids keep their spellings, so that distinct keys stay distinct."""

import pytest
from scoring import fitted
from test_values_kept import read, save

import knnsql
from knnsql import Error
from knnsql.store import files, tables


@pytest.fixture
def con(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fitted()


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
def test_a_code_with_an_e_is_told_from_a_number(con, cells, values):
    save("a.csv", "sku,x,y\n" + "".join(f"{cell},{i},a\n" for i, cell in enumerate(cells.split())))
    assert [row[0] for row in read(con, "a.csv")] == values
    knnsql.fit(con, "codes", "a.csv", label="y", features=["x"])
    assert con.sql("SELECT list(sku) FROM codes_examples").fetchall() == [(values,)]


def test_appending_makes_no_whole_number_of_a_code(con):
    con.execute("CREATE TABLE t(sku BIGINT, size DOUBLE)")
    select = tables.select_to_append(con, "t", [save("a.csv", "sku,size\n7,1E5\n")], files.ReadOptions())
    assert con.sql(select).fetchall() == [(7, 100_000)]
    with pytest.raises(Error, match="'sku'.*'1E5'"):
        tables.select_to_append(con, "t", [save("a.csv", "sku,size\n1E5,7\n")], files.ReadOptions())


@pytest.mark.parametrize(("column", "options"), [("ID", {}), ("sku", {"id": "sku"})])
@pytest.mark.parametrize(
    "ids", [["1.1", "1.10", "2.5"], ["1", "1.0"], ["+5", "5"], ["1e5", "12e345"], [1.5, 2.25], [1, 20]], ids=str
)
@pytest.mark.parametrize("apart", [False, True])
def test_an_id_keeps_its_spelling(con, column, options, ids, apart):
    lines = [f"{each},{i},a\n" for i, each in enumerate(ids)]
    for i, text in enumerate(lines if apart else ["".join(lines)]):
        save(f"in/{i}.csv", f"{column},x,y\n{text}")
    knnsql.fit(con, "ids", "in/", label="y", **options)
    assert con.sql(f"SELECT list({column}) FROM ids_examples").fetchall() == [(ids,)]


def test_a_column_called_id_keeps_its_spelling_unless_it_is_a_feature(con):
    save("a.csv", "id,x,y\n1.1,1,a\n1.10,3,b\n")
    assert [row[0] for row in read(con, "a.csv")] == ["1.1", "1.10"]
    assert con.sql("SELECT id FROM knn_predict('a.csv')").fetchall() == [("1.1",), ("1.10",)]
    knnsql.fit(con, "pipes", "a.csv", label="y", features=["id"])
    assert con.sql("SELECT id FROM pipes_examples").fetchall() == [(1.1,), (1.1,)]
