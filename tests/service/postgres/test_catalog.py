"""Which queries are rewritten, and what the catalog then says."""

import duckdb
import pytest

from knnsql.service.postgres import catalog, catalog_definitions

from .catalog_samples import TABLES


@pytest.mark.parametrize(
    "text",
    [
        "",
        "select  1 -- as it was written",
        "SELECT 'pg_catalog.pg_class', $$'x'::regclass$$, $1 /* FROM pg_class */",
        "SELECT version(), format_type(1, 2), current_setting('threads')",
        "SELECT  pg_typeof([1, 2])",
        "SELECT  1 AS pg_class, 2 AS regclass, 3 AS pg_catalog",
        "SELECT  * FROM pg_notes",
        "SELECT  pg_class, pg_type FROM loans",
        "SELECT  * FROM loans AS pg_class",
        "SELECT  pg_catalog.id FROM loans AS pg_catalog",
        "SELECT  * FROM main.pg_class",
        "SELECT  * FROM 'pg_class'",
        'SELECT  * FROM "pg_class.csv"',
        "SELECT  * FROM pg__tables",
        "WITH pg_class AS (SELECT  1) SELECT * FROM pg_class",
        "SELECT  * FROM pg_class JOIN loans ON oid = id",
        "SELECT  * FROM pg_class, read_csv('names.csv')",
        "SELECT  * FROM information_schema.tables",
        "INSERT  INTO names SELECT relname FROM pg_class",
        "CREATE  TABLE names AS SELECT relname FROM pg_catalog.pg_class",
        "WITH gone AS (DELETE FROM pg_class RETURNING *) SELECT  * FROM gone",
        "SELECT  * INTO names FROM pg_class",
        "SELECT  FROM pg_class WHERE ((",
        "SELECT  'unfinished FROM pg_class",
        "SELECT  " + "(" * 2000 + "1" + ")" * 2000 + " FROM pg_class",
        "SELECT  " + "to_regclass(" * 25 + "1" + ")" * 25,
    ],
    ids=lambda text: text[:60],
)
def test_any_other_text_is_left_as_it_is(text):
    assert catalog.rewritten(text) == text


def test_a_users_query_is_not_parsed(monkeypatch):
    monkeypatch.delattr(catalog, "_translated")
    text = "SELECT 'pg_catalog.pg_class' FROM pg_notes"
    assert catalog.rewritten(text) is text


@pytest.fixture(scope="module")
def con():
    with duckdb.connect() as con:
        con.execute("""
            CREATE TABLE "Odd Name" (n INT PRIMARY KEY); CREATE SCHEMA other; CREATE TABLE other.t (n INT);
            CREATE TEMP TABLE passing (n INT); ATTACH ':memory:' AS side; CREATE TABLE side.hidden (n INT)""")
        yield con


def answer(con, text, *values):
    return con.execute(catalog.rewritten(text), values).fetchall()


@pytest.mark.parametrize("name", [name for name in catalog_definitions.VIEWS if "__" not in name])
def test_every_relation_can_be_read(con, name):
    relation = con.sql(catalog.rewritten(f"SELECT * FROM pg_catalog.{name}"))
    empty_here = {"pg_attrdef", "pg_description", "pg_sequence", "pg_views", *catalog_definitions.EMPTY}
    assert bool(relation.fetchall()) != (name in empty_here)


@pytest.mark.parametrize(
    "value", ["pg_catalog.pg_class", "it's", "a\\nb\\", "$1 ?", "x::regclass -- y", "{a,b}", "é\n"]
)
def test_strings_and_parameters_keep_their_values(con, value):
    constant = "'" + value.replace("'", "''") + "'"
    query = f"SELECT $2, {constant}, pg_get_expr({constant}, 0), $1 FROM pg_namespace WHERE nspname = 'main'"
    assert answer(con, query, 1, value) == [(value, value, value, 1)]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT relname FROM pg_class WHERE relkind = 'r' ORDER BY 1", ["Odd Name", "t"]),
        ("SELECT datname FROM pg_database", ["memory"]),
        ("SELECT oid::regclass FROM pg_class WHERE relkind = 'r' ORDER BY relname", ['"Odd Name"', "other.t"]),
        ("SELECT attname FROM pg_attribute WHERE attrelid = 'other.t'::regclass", ["n"]),
        ("""SELECT 'main."Odd Name"'::pg_catalog.regclass::text""", ['"Odd Name"']),
        ("SELECT to_regclass('t')", [None]),
        ("SELECT 'integer'::regtype::oid", [23]),
        ("SELECT typname FROM pg_type WHERE typname ~ 'nt8' ORDER BY 1", ["_int8", "int8"]),
        ("SELECT nspname FROM pg_namespace WHERE nspname OPERATOR(pg_catalog.!~*) '^[MP]'", ["other"]),
        (r"SELECT typname FROM pg_type WHERE typname LIKE '\_uu%'", ["_uuid"]),
        (r"SELECT typname FROM pg_type WHERE typname NOT LIKE '\_%' AND typname LIKE '%uuid'", ["uuid"]),
        ("SELECT typname FROM pg_type WHERE oid = ANY ('{16,17}'::oid[]) ORDER BY 1", ["bool", "bytea"]),
        ("SELECT nspname FROM pg_namespace WHERE nspname <> ALL ('{main,other}')", ["pg_catalog"]),
        ("SELECT nspname FROM pg_namespace WHERE oid = ANY (SELECT typnamespace FROM pg_type)", ["pg_catalog"]),
        ("SELECT indkey[0] FROM pg_index", [1]),
        ("SELECT count(*) FROM pg_trigger", [0]),
        ("SELECT tgname, pg_get_triggerdef(oid) FROM pg_trigger", []),
        ("WITH own AS (SELECT nspname FROM pg_namespace) SELECT max(nspname) FROM own", ["pg_catalog"]),
        ("SELECT rolname FROM pg_roles UNION SELECT datname FROM pg_database ORDER BY 1", ["knnsql", "memory"]),
    ],
)
def test_postgresqls_sql_means_the_same(con, query, expected):
    assert [row[0] for row in answer(con, query)] == expected


def test_a_columns_type_is_the_one_that_it_is_sent_as(pg):
    kinds = """
        BOOL; BLOB; TINYINT; UTINYINT; INT2; USMALLINT; INT; UINTEGER; BIGINT; UBIGINT; HUGEINT; UHUGEINT; BIGNUM;
        FLOAT; DOUBLE; DECIMAL(20,3); TEXT; JSON; DATE; TIME; TIME_NS; TIMETZ; TIMESTAMP; TIMESTAMP_S; TIMESTAMP_NS;
        TIMESTAMPTZ; INTERVAL; UUID; BIT; ENUM('a[]'); MAP(INT,INT[]); INT[]; FLOAT[3]; INT[][]; INT[2][2]; JSON[];
        DECIMAL(4,1)[]; ENUM('a')[]; STRUCT(a INT[]); STRUCT(a INT)[]; UNION(a INT); TEXT COLLATE NOCASE"""
    kinds = kinds.split(";")
    with pg.transaction(force_rollback=True):
        pg.execute(f"CREATE TABLE kinds ({', '.join(f'c{at} {kind}' for at, kind in enumerate(kinds))})")
        sent = pg.execute("FROM kinds").pgresult
        listed = pg.execute(
            "SELECT atttypid, atttypmod FROM pg_attribute WHERE attrelid = 'kinds'::regclass ORDER BY attnum"
        )
        assert listed.fetchall() == [(sent.ftype(at), sent.fmod(at)) for at in range(len(kinds))]


def test_psycopg_lists_tables_and_columns(samples):
    with samples.postgres() as con:
        tables = con.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s ORDER BY 1", ["main"])
        assert [name for (name,) in tables] == TABLES
        columns = con.execute(
            "SELECT attname, format_type(atttypid, atttypmod), attnotnull FROM pg_catalog.pg_attribute "
            "WHERE attrelid = %s::regclass AND attnum > 0 ORDER BY attnum",
            ["branches"],
        )
        assert [column.name for column in columns.description] == ["attname", "format_type", "attnotnull"]
        assert columns.fetchall() == [("id", "integer", True), ("city", "text", True)]


def test_a_read_only_server_lists_only_its_database(reader):
    with reader.postgres() as con:
        assert con.execute("SELECT datname FROM pg_database").fetchall() == [("read",)]
        tables = con.execute("SELECT relname FROM pg_class WHERE relkind IN ('r', 'v', 'S') ORDER BY 1").fetchall()
        assert tables == [("applicants",), ("borrowers",), ("knn_models",)]
