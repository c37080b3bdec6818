"""Connections, threads, forks and memory."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest
from small import fitted, one, refit

import knnsql
from knnsql import api
from knnsql.parallel import Workers

pytestmark = pytest.mark.slow

MANY_LABELS = """
import knnsql
QUERY = "SELECT count(*) FROM ex WHERE knn_classify(x + 0.25, 1) = y"
def many_labels():
    con = knnsql.connect()
    con.execute("CREATE TABLE ex AS SELECT range AS x, 'L' || range AS y FROM range(200000)")
    con.execute("CALL knn_fit('m', 'ex', label := 'y', k := 1)")
    print(con.execute(QUERY).fetchall()[0][0], flush=True)
    return con
"""
PEAK_MB = """
print(next(int(line.split()[1]) // 1024 for line in open('/proc/self/status') if line.startswith('VmHWM')))
"""


def python(*scripts, **environment):
    # Without a __file__, DuckDB takes this for a prompt and prints progress bars.
    code = "\n".join(["__file__ = 'script.py'", *map(textwrap.dedent, scripts)])
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code]
    run = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=240)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout.split()


@pytest.mark.parametrize("width", [2, 64])
def test_a_small_job_imports_neither_numba_nor_pandas(width):
    columns = ", ".join(f"hash(range, {j}) / 1e18 AS f{j}" for j in range(width))
    assert python(f"""
        import sys, knnsql
        con = knnsql.connect()
        con.execute("CREATE TABLE ex AS SELECT {columns}, 'c' || range % 3 AS y FROM range(10000)")
        knnsql.fit(con, 'm', 'ex', label='y')
        print(*con.execute("SELECT count(knn_classify(q, 5)) FROM (FROM ex LIMIT 1000) q").fetchall()[0])
        print(*{{'numba', 'pandas'}} & set(sys.modules))
    """) == ["1000"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_does_not_grow_with_labels_or_ties():
    right, tied, peak = python(
        MANY_LABELS,
        """
        con = many_labels()
        import logging; logging.disable()  # the category is unseen on purpose
        con.execute("CALL knn_fit('town', 'ex', label := 'x', features := ['y'], categorical := ['y'])")
        print(con.execute("SELECT avg(knn_regress('unseen', 5, model := 'town')) FROM range(20000)").fetchall()[0][0])
        """,
        PEAK_MB,
    )
    assert (right, float(tied)) == ("200000", pytest.approx(99999.5)) and int(peak) < 1000


@pytest.mark.parametrize("options", ["", "ties := 'all'", "weights := 'distance'"])
def test_very_many_equal_points(con, options):
    con.execute("CREATE TABLE ex AS SELECT range % 2 AS x, if(range % 8 = 0, 'a', 'b') AS y FROM range(200000)")
    refit(con, options)
    assert one(con, "knn_proba(0, 5)['a']") == pytest.approx(0.25)
    assert one(con, "count(*) FROM ex WHERE knn_classify(x, 5) = 'b'") == 200000


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_and_then_a_fork():
    script = """
        import os
        from concurrent.futures import ThreadPoolExecutor
        con = many_labels()
        def query(_):
            cursor = con.cursor()
            knnsql.register(cursor)
            return cursor.execute(QUERY).fetchall()[0][0]
        print(*ThreadPoolExecutor(4).map(query, range(4)), flush=True)
        if not os.fork():
            many_labels()
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert python(MANY_LABELS, script) == ["200000"] * 6


def test_the_registering_cursor_may_go_away():
    con = duckdb.connect()
    cursor = con.cursor()
    knnsql.register(cursor)
    fitted(cursor, "x, y", "(0,'a'), (10,'b')")
    cursor.close()
    del cursor
    gc.collect()
    knnsql.register(con)
    knnsql.register(con)
    assert one(con, "knn_classify(4, 1)") == "a"


def test_register_restores_what_a_rollback_removed():
    con = duckdb.connect()
    con.execute("BEGIN")
    knnsql.register(con)
    con.execute("ROLLBACK")
    knnsql.register(con)
    assert one(con, "knn_distance([0], [2])") == 2


def test_eight_readers_beside_a_writer_then_another_process_opens_the_file(tmp_path):
    path = tmp_path / "bank.duckdb"
    con = knnsql.connect(path)
    con.execute(
        "CREATE TABLE ex AS SELECT 0::DOUBLE AS x, 0 AS y; CREATE TABLE q AS SELECT range + 1e6 AS x FROM range(5000)"
    )
    refit(con)
    done = threading.Event()

    def read(_):
        cursor, seen = con.cursor(), []
        knnsql.register(cursor)
        while not done.is_set() or not seen:
            # Each version's newest example is the nearest to every query.
            low, high = one(cursor, "min(least(knn_classify(x, 1), knn_regress(q))), max(knn_classify(x, 1)) FROM q")
            assert low == high
            seen.append(high)
        return seen

    with ThreadPoolExecutor(8) as pool:
        readers = [pool.submit(read, i) for i in range(8)]
        try:
            for version in range(1, 40):
                con.execute(f"INSERT INTO ex VALUES ({version}, {version})")
                assert one(con, "knn_classify(1e6, 1)") == version
        finally:
            done.set()
    assert all(reader.result() == sorted(reader.result()) for reader in readers)
    con.close()
    assert python(f"import duckdb; print(len(duckdb.connect(r'{path}').sql('FROM ex').fetchall()))") == ["40"]


def test_closing_frees_the_index_without_the_garbage_collector():
    import weakref

    con = knnsql.connect()
    fitted(con, "x, y", "(0,'a'), (10,'b')")
    assert one(con, "knn_classify(4, 1)") == "a"
    index = weakref.ref(api.snapshot(con).index(Workers()))
    gc.disable()
    try:
        con.close()
        assert index() is None
    finally:
        gc.enable()


def test_an_interrupt_ends_the_statement_and_not_the_connection(con):
    searching = threading.Event()

    def slow(a, b):
        searching.set()
        return abs(a - b.T)

    knnsql.register_metric(con, "slow", slow)
    con.execute("CREATE TABLE ex AS SELECT range AS x, range AS y FROM range(100000)")
    refit(con, "metric := 'slow'")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(one, con, "sum(knn_regress(range, 1)) FROM range(1000000000)")
        searching.wait()
        api.interrupt(con)
        assert "nterrupt" in str(running.exception())
    assert one(con, "knn_regress(7, 1)") == 7


@pytest.mark.skipif(sys.platform == "win32", reason="sends itself SIGINT")
def test_ctrl_c_stops_a_fit_on_any_of_duckdbs_threads_and_stores_nothing():
    assert python("""
        import os, signal, threading, time, knnsql
        from knnsql import api
        from knnsql.fitting import defaults

        def until_stopped(model, workers):
            threads.add(threading.current_thread() is threading.main_thread())
            os.kill(os.getpid(), signal.SIGINT)
            stopped.append(workers.stop.wait(20))
            return model

        con, threads, stopped, defaults.with_task = knnsql.connect(), set(), [], until_stopped
        con.execute("SET threads = 4; CREATE TABLE t AS SELECT random() AS x, 'a' AS y FROM range(100)")
        while len(stopped) < 3:  # On the main thread, KeyboardInterrupt comes before anything is added.
            try:
                con.execute("CALL knn_fit('m', 't', label := 'y')").fetchall()
            except BaseException:
                time.sleep(0.01)
        print(all(stopped), len(api.models(con)))
    """) == ["True", "0"]
