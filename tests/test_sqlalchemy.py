"""knnsql:// engines, as SQLAlchemy, pandas and JupySQL use them."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat
import pandas as pd
import pytest
import sqlalchemy as sa
from programs import ROOT, write_samples
from sqlalchemy import orm, text

import knnsql

FIT = "knn_fit('size', 'boxes', label := 'name', k := 1, replace := true)"
PREDICT = sa.select(sa.func.knn_classify(6))


class Base(orm.DeclarativeBase):
    pass


class Box(Base):
    __tablename__ = "boxes"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    width: orm.Mapped[float]
    name: orm.Mapped[str]


@pytest.fixture
def engine(tmp_path):
    """With the model 'size', for which a width of 6 is large."""
    engine = sa.create_engine(f"knnsql:///{tmp_path}/boxes.duckdb")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add_all([Box(width=1, name="small"), Box(width=9, name="large")])
        session.commit()
        session.execute(text(f"CALL {FIT}"))
    yield engine
    engine.dispose()


def test_pandas_writes_fits_and_reads():
    engine = sa.create_engine("knnsql://")
    pd.DataFrame({"width": [1, 9], "name": ["small", "large"]}).to_sql("boxes", engine, index=False)
    for _ in range(2):
        assert pd.read_sql(f"FROM {FIT}", engine)["examples_used"].tolist() == [2]
    scored = pd.read_sql("FROM knn_predict('SELECT unnest([2, 7]) AS width')", engine)
    assert scored["prediction"].tolist() == ["small", "large"]
    assert pd.read_sql(text("SELECT knn_classify(:w) AS name"), engine, params={"w": 3})["name"][0] == "small"
    assert pd.read_sql("boxes", engine)["width"].tolist() == [1, 9]
    engine.dispose()


def test_a_session_predicts_from_its_own_examples_until_it_rolls_back(engine):
    with orm.Session(engine) as session, engine.connect() as other:
        session.add(Box(width=5, name="medium"))
        session.flush()
        assert (session.scalar(PREDICT), other.scalar(PREDICT)) == ("medium", "large")
        session.rollback()
        assert session.scalar(PREDICT) == "large"
        session.add(Box(width=5, name="medium"))
        session.commit()
        assert other.scalar(PREDICT) == "large"  # its transaction is older
        other.rollback()
        assert other.scalar(PREDICT) == "medium"


def test_models_change_inside_a_transaction_that_has_only_read(engine):
    with engine.connect() as con:
        assert con.scalar(PREDICT) == "large"
        con.execute(text("CALL knn_fit('other', :rows, label := 'name', k := 1)"), {"rows": "FROM boxes LIMIT 1"})
        assert con.scalar(text("SELECT count(*) FROM other_examples")) == 1
        con.execute(text("CALL knn_use('other')"))
        assert con.scalar(PREDICT) == "small"
        with pytest.raises(sa.exc.DBAPIError, match="no model 'absent'"):
            con.execute(text("CALL knn_drop('absent')"))
        con.exec_driver_sql(f"CALL knn_drop('other'); CALL {FIT}; CALL knn_use('size')")
        con.execute(sa.delete(Box))
        con.rollback()
        assert con.scalar(PREDICT) == "large"


@pytest.mark.parametrize(
    "write",
    [
        lambda con, sql: con.execute(text(sql)),
        lambda con, sql: con.connection.cursor().execute(sql),
        lambda con, sql: con.connection.execute(sql),
        lambda con, sql: con.connection.cursor().sql(sql),
    ],
    ids=["SQLAlchemy", "cursor", "DuckDB", "DuckDB's cursor"],
)
def test_a_change_to_a_model_never_commits_other_changes(engine, write):
    with engine.connect() as con:
        con.begin()
        write(con, "DELETE FROM boxes")
        with pytest.raises(sa.exc.DBAPIError, match="COMMIT first"):
            con.execute(text("CALL knn_drop('size')"))
        con.rollback()
        assert con.scalar(PREDICT) == "large"


@pytest.mark.parametrize("read", ["all", "first"])
def test_a_rollback_undoes_an_append_through_the_cursor(engine, read):
    with engine.connect() as con:
        assert "large" in getattr(con.scalars(PREDICT), read)()
        con.connection.cursor().append("boxes", pd.DataFrame({"id": [7], "width": [6], "name": ["new"]}))
        con.execute(text("CALL knn_use('size')"))
        con.rollback()
        assert con.scalar(text("SELECT count(*) FROM boxes")) == 2


def test_a_write_through_an_earlier_relation_is_not_committed(engine):
    with engine.connect() as con:
        boxes = con.connection.table("boxes")
        assert con.scalar(PREDICT) == "large"
        boxes.insert([7, 6, "new"])
        with pytest.raises(sa.exc.DBAPIError, match="COMMIT first"):
            con.execute(text("CALL knn_use('size')"))
        con.rollback()
        assert con.scalar(text("SELECT count(*) FROM boxes")) == 2


@pytest.mark.parametrize("query", ["SELECT 0", "FROM range(1000000)"])
def test_a_bulk_insert_follows_a_result_that_was_partly_read(engine, query):
    with engine.begin() as con:
        pd.DataFrame({"n": [0]}).to_sql("many", con, index=False)
        assert con.scalar(text(query)) == 0
        con.execute(sa.table("many", sa.column("n")).insert(), [{"n": 1}] * 10_000)
        assert con.scalar(text(query)) == 0
        pd.DataFrame({"n": [1] * 10_000}).to_sql("more", con, index=False)
    assert pd.read_sql("SELECT sum(n) FROM (FROM many UNION ALL FROM more)", engine).iloc[0, 0] == 20_000


def test_each_of_many_threads_keeps_its_database_in_memory():
    engine, together = sa.create_engine("knnsql://"), threading.Barrier(8, timeout=60)

    def work(n):
        with engine.begin() as con:
            con.execute(text("CREATE TABLE own AS SELECT :n AS n"), {"n": n})
        together.wait()
        with engine.connect() as con:
            return con.scalar(text("SELECT knn_distance([0], [n]) FROM own"))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))
    engine.dispose()


def test_the_manuals_filter_for_alembic_leaves_the_models_alone(engine):
    page, names, stored = (ROOT / "docs" / "sqlalchemy.md").read_text("utf-8"), {}, sa.inspect(engine).get_table_names()
    [code] = re.findall(r"```python\n(def include_object.*?)```", page, re.DOTALL)
    exec(code, names)
    # Alembic passes each stored table beside the metadata's table of that name, and drops one that passes with none.
    passed = [
        name for name in stored if names["include_object"](None, name, "table", True, Base.metadata.tables.get(name))
    ]
    assert "knn_models" in stored and passed == ["boxes"]


def test_extensions_are_preloaded():
    with sa.create_engine("knnsql://", connect_args={"preload_extensions": ["json"]}).connect() as con:
        assert con.scalar(text("SELECT knn_distance([0], [2])")) == 2
    with pytest.raises(sa.exc.DBAPIError, match="absent"):
        sa.create_engine("knnsql://", connect_args={"preload_extensions": ["absent"]}).connect()


@pytest.mark.parametrize(
    ("sql", "start"),
    [
        ("SELECT knn_classify(6, model := 'sise')", "There is no model 'sise'. Did you mean 'size'?"),
        ("FROM knn_predict('boxes', kk := 1)", "knn_predict takes 'source', and the options 'k',"),
        ("SELECT knn_classify(6, 1 + i // 299999 * 9) FROM range(300000) t(i)", "k is 10, but model 'size' has 2"),
    ],
)
@pytest.mark.slow
def test_errors_are_in_our_words(engine, sql, start):
    with engine.connect() as con, pytest.raises(sa.exc.DBAPIError) as raised:
        con.execute(text(sql)).all()
    assert str(raised.value).startswith(start) and "At:" not in str(raised.value)


def test_each_pooled_connection_has_the_functions(engine):
    with engine.connect() as first, engine.connect() as second, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda con: con.scalar(PREDICT), [first, second])) == ["large", "large"]
        first.invalidate()
        assert second.scalar(PREDICT) == "large"


def test_the_python_interface_can_open_the_same_file(engine):
    with knnsql.connect(engine.url.database) as con:
        knnsql.fit(con, "size", pd.DataFrame({"width": [0], "name": ["any"]}), label="name", k=1, replace=True)
    assert pd.read_sql(PREDICT, engine).iloc[0, 0] == "any"


def test_the_url_takes_duckdbs_settings(engine):
    engine.dispose()
    reader = sa.create_engine(f"{engine.url}?access_mode=read_only&threads=1")
    with reader.connect() as con:
        assert (con.scalar(PREDICT), con.scalar(text("SELECT current_setting('threads')"))) == ("large", 1)
        with pytest.raises(sa.exc.DBAPIError, match="is read-only"):
            con.execute(text(f"CALL {FIT}"))
    reader.dispose()


@pytest.mark.slow
def test_jupysql_in_a_kernel(tmp_path, monkeypatch):
    for variable in ("HOME", "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setenv("PLOOMBER_STATS_ENABLED", "false")
    monkeypatch.setenv("PLOOMBER_VERSION_CHECK_DISABLED", "true")
    (tmp_path / "data").mkdir()
    write_samples(tmp_path / "data")
    page = (ROOT / "docs" / "sqlalchemy.md").read_text("utf-8")
    start, fit, predict = re.findall(r"<!-- run by tests/test_sqlalchemy.py -->\n```python\n(.*?)```", page, re.DOTALL)
    cells = [start, fit, fit, predict, "%sql SELECT knn_classify(1, 2, model := 'rusk')"]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])

    resources = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=60, allow_errors=True, resources=resources).execute()

    *_, refitted, predicted, failed = (cell.outputs for cell in notebook.cells)
    assert "examples_used" in refitted[-1].data["text/html"]
    assert re.findall(r"<td>(\w+)</td>", predicted[-1].data["text/html"]) == ["101", "Yes", "102", "No"]
    assert "Did you mean 'risk'?" in str(failed) and "UDF" not in str(failed)
