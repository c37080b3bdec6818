"""No client reads the database's own files or breaks its lock."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest
from programs import make_bank, run, serving

from .clients import refused

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can enforce this")


def is_locked(path):
    opening = "import duckdb, sys; duckdb.connect(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", opening, path], capture_output=True, text=True)
    return "Could not set lock" in done.stderr


@pytest.mark.parametrize(
    "function", ["read_blob", "read_text", "read_csv", "read_parquet", "read_duckdb", "knn_predict"]
)
@pytest.mark.slow
def test_the_database_and_its_log_cannot_be_read(reader, writer, home, function):
    # After other tests' large writes, the first commit may checkpoint, which deletes the log.
    for _ in range(2):
        writer.rows("CREATE OR REPLACE TABLE in_the_log AS SELECT 1")
    assert (home / "write.duckdb.wal").exists()
    for server, name in (reader, "read.duckdb"), (writer, "write.duckdb"), (writer, "write.duckdb.wal"):
        refused(server, f"FROM {function}('{home / name}')", "DENIED|already attached")


@pytest.mark.slow
def test_no_thread_can_read_them_and_the_lock_holds(reader, writer, home):
    for server, path in (reader, home / "read.duckdb"), (writer, home / "write.duckdb"):
        refused(server, " UNION ALL ".join([f"SELECT md5(content) FROM read_blob('{path}')"] * 16), "DENIED")
        refused(server, f"FROM glob('{path}.tmp/*')", "DENIED")
        for own in (path, f"{path}.wal"):
            refused(server, f"COPY borrowers TO '{own}' (FORMAT csv, USE_TMP_FILE false)", "read-only|belongs to")
        assert is_locked(path)


@pytest.mark.slow
def test_a_database_in_an_allowed_folder_is_protected_too(tmp_path):
    path = make_bank(tmp_path / "bank.duckdb")
    (tmp_path / "hard").hardlink_to(path)
    (tmp_path / "soft").symlink_to(tmp_path)
    with serving(path, "--write", "--allow-dir", tmp_path) as server:
        for name in ("bank.duckdb", "hard", "soft/bank.duckdb"):
            refused(server, f"FROM read_blob('{tmp_path / name}')", "DENIED")
        assert server.rows(f"SELECT count(*) FROM '{tmp_path}/applicants.csv'") == [(2,)]
        assert "holds the database" in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--write"], ["--allow-dir", "."]])
def test_without_landlock_the_server_starts_only_for_trusted_clients(tmp_path, flags):
    # The server runs a metrics file as it starts. This one makes Landlock's system call an unknown one.
    patch = tmp_path / "patch.py"
    patch.write_text("from knnsql.service import database_files as d\nd._CREATE_RULESET = 9999\ndef m(a, b): ...")
    path = make_bank(tmp_path / "bank.duckdb")
    done = run("serve", "--db", path, "--port", 0, "--metrics", patch, *flags, status=1)
    assert "--trust-clients" in done.stderr and "Serving" not in done.stdout
    with serving(path, "--metrics", patch, "--trust-clients", *flags) as server:
        assert "clients can read the database's file" in server.log.read_text()
        assert server.rows(f"SELECT octet_length(content) FROM read_blob('{path}')") == [(path.stat().st_size,)]
        assert is_locked(path)


@pytest.mark.slow
def test_checkpoints_work_beside_writers(tmp_path):
    with serving(tmp_path / "new.duckdb", "--write") as server, ThreadPoolExecutor(2) as pool:
        server.rows("CREATE TABLE small (n INT); CREATE TABLE large (text VARCHAR)")
        inserts = pool.map(server.rows, ["INSERT INTO small VALUES (1)"] * 200)
        for _ in range(5):
            server.rows("INSERT INTO large SELECT md5(range::VARCHAR) FROM range(100000); FORCE CHECKPOINT")
        assert len(list(inserts)) == 200
    with duckdb.connect(tmp_path / "new.duckdb") as con:
        assert con.sql("SELECT count(*), (SELECT count(*) FROM large) FROM small").fetchall() == [(200, 500_000)]
