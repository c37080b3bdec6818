"""SQLAlchemy's own PostgreSQL dialect, and pandas through it."""

import pandas as pd
import psycopg
import pytest
import sqlalchemy as sa
from programs import TOKEN

from .catalog_samples import PREDICTION, TABLES


def engine_of(server, password=TOKEN):
    return sa.create_engine(f"postgresql+psycopg://me:{password}@127.0.0.1:{server.pg_port}/anything")


@pytest.fixture(scope="module")
def engine(samples):
    yield (engine := engine_of(samples))
    engine.dispose()


def test_a_wrong_password(samples):
    with pytest.raises(sa.exc.OperationalError, match="password"):
        engine_of(samples, "guess").connect()


def test_lists_schemas_tables_and_views(engine):
    inspector = sa.inspect(engine)
    assert (inspector.default_schema_name, engine.dialect.server_version_info) == ("main", (15, 0))
    assert inspector.get_schema_names() == ["archive", "main"]
    assert sorted(inspector.get_table_names()) == TABLES
    assert inspector.get_table_names("archive") == ["old_loans"]
    assert inspector.get_view_names() == ["large_loans"]
    assert inspector.get_view_definition("large_loans").startswith("SELECT id, amount FROM loans")
    assert not inspector.has_table("old_loans")


def test_reflects_a_table(engine):
    loans = sa.Table("loans", sa.MetaData(), autoload_with=engine)
    assert [(one.name, str(one.type.compile(engine.dialect)), one.nullable) for one in loans.c] == [
        ("id", "BIGINT", False),
        ("branch", "INTEGER", True),
        ("amount", "NUMERIC(9, 2)", True),
        ("Paid On", "TIMESTAMP WITH TIME ZONE", True),
        ("rates", "DOUBLE PRECISION[]", True),
    ]
    assert (loans.comment, loans.c.amount.comment) == ("Money lent", "In euros")
    assert loans.c.amount.server_default.arg.text == "100"
    assert loans.primary_key.columns.keys() == ["id"]
    assert [key.target_fullname for key in loans.c.branch.foreign_keys] == ["branches.id"]
    assert [(index.name, index.columns.keys()) for index in loans.indexes] == [("by_amount", ["amount", "Paid On"])]


def test_lists_constraints(engine):
    inspector = sa.inspect(engine)
    assert inspector.get_pk_constraint("old_loans", "archive")["constrained_columns"] == ["year", "id"]
    assert [one["column_names"] for one in inspector.get_unique_constraints("branches")] == [["city"]]
    assert [one["sqltext"] for one in inspector.get_check_constraints("loans")] == ["amount > 0"]


def test_predicts_with_parameters(engine):
    frame = pd.read_sql(sa.text(PREDICTION.format(":age", ":income")), engine, params={"age": 42, "income": 34})
    assert frame.to_dict("list") == {"overdue": ["Yes"]}


def test_a_frame_comes_back_as_it_was_written(writer):
    frame = pd.DataFrame({"n": [1, 2], "x": [0.1, None], "word": ["it's", "pg_catalog.pg_class"], "yes": [True, False]})
    frame["seen"] = pd.to_datetime(["2024-02-29 12:00", "1999-12-31 23:59"])
    engine = engine_of(writer)
    for _ in range(2):
        frame.to_sql("from_pandas", engine, if_exists="replace", index=False)
    pd.testing.assert_frame_equal(pd.read_sql("from_pandas", engine), frame)
    engine.dispose()


def test_rolls_back_a_write(engine):
    count = sa.text("SELECT count(*) FROM pg_notes")
    with engine.connect() as con:
        con.execute(sa.text("INSERT INTO pg_notes VALUES (:note)"), {"note": "draft"})
        assert con.scalar(count) == 1
        con.rollback()
        assert con.scalar(count) == 0


def test_an_error_is_readable(engine):
    with engine.connect() as con, pytest.raises(sa.exc.ProgrammingError, match="nowhere does not exist"):
        con.execute(sa.text("SELECT * FROM nowhere"))


def test_only_the_savepoint_of_connecting_is_let_through(engine, pg):
    with engine.connect() as con, pytest.raises(sa.exc.NotSupportedError, match="no savepoints"):
        con.begin_nested()
    with pytest.raises(psycopg.NotSupportedError, match="no savepoints"), pg.transaction(), pg.transaction():
        pg.execute("SELECT 1")


@pytest.mark.parametrize("form", [str, sa.text])
def test_pandas_streams_a_result_in_chunks(engine, form):
    with engine.connect().execution_options(stream_results=True) as con:
        chunks = pd.read_sql(form("SELECT range AS n FROM range(5)"), con, chunksize=2)
        assert [chunk["n"].tolist() for chunk in chunks] == [[0, 1], [2, 3], [4]]


def test_a_key_takes_its_numbers_from_a_sequence(writer):
    key = sa.Column("id", sa.Integer, sa.Sequence("visit_numbers"), primary_key=True)
    visits, engine = sa.Table("visits", sa.MetaData(), key), engine_of(writer)
    with engine.begin() as con:
        visits.create(con)
        assert [con.execute(visits.insert()).inserted_primary_key for _ in range(2)] == [(1,), (2,)]
    engine.dispose()
