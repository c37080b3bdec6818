"""Listing schemas, tables and keys."""

import pyarrow as pa

from ..clients import MAIN_QUERY, ask


def test_tables_and_columns_are_listed(reader):
    with reader.connect() as con:
        [catalog] = con.adbc_get_objects().read_all().to_pylist()
    [schema] = catalog["catalog_db_schemas"]
    tables = {table["table_name"]: table["table_columns"] for table in schema["db_schema_tables"]}
    assert (catalog["catalog_name"], schema["db_schema_name"]) == ("read", "main")
    assert [column["column_name"] for column in tables["applicants"]] == ["id", "age", "income"]


def test_views_and_table_details(writer):
    writer.rows("CREATE VIEW young AS SELECT id FROM applicants WHERE age < 30")
    with writer.connect() as con:
        assert con.adbc_get_table_types() == ["TABLE", "VIEW"]
        assert con.adbc_get_table_schema("borrowers").types == [pa.int64()] * 3 + [pa.string()]
        [views] = con.adbc_get_objects(table_types_filter=["VIEW"]).read_all().to_pylist()
        assert [view["table_name"] for view in views["catalog_db_schemas"][0]["db_schema_tables"]] == ["young"]
        with con.cursor() as cursor:
            assert cursor.adbc_execute_schema(MAIN_QUERY).types == [pa.int64(), pa.string()]


def test_a_table_s_schema_has_its_not_null_columns_and_the_types_that_are_sent(writer):
    writer.rows("CREATE TABLE strict (id INT PRIMARY KEY, a INT NOT NULL, b INT, mood ENUM('sad'))")
    with writer.connect() as con:
        schema = con.adbc_get_table_schema("strict")
    assert [field.nullable for field in schema] == [False, False, True, True]
    assert schema.field("mood").type == pa.string()


def test_keys(writer):
    writer.rows("CREATE TABLE people (id INT PRIMARY KEY); CREATE TABLE loans (owner INT REFERENCES people (id))")
    link = "pk_table_name", "pk_column_name", "fk_table_name", "fk_column_name"
    expected = [("people", "id", "loans", "owner")]
    assert ask(writer, "CommandGetPrimaryKeys", "column_name", "key_sequence", table="people") == [("id", 1)]
    assert ask(writer, "CommandGetImportedKeys", *link, table="loans") == expected
    assert ask(writer, "CommandGetExportedKeys", *link, table="people") == expected
    assert ask(writer, "CommandGetExportedKeys", *link, table="loans") == []
    assert ask(writer, "CommandGetCrossReference", *link, pk_table="people", fk_table="loans") == expected
    assert ask(writer, "CommandGetTables", "table_name", table_pattern="peo%") == [("people",)]
