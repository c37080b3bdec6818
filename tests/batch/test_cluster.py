"""The job on Dask gives the rows of the local job. Everything here stays on loopback."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import psutil
import pyarrow.parquet as pq
import pytest
from scoring import KNNSQL, TRAIN, files_in, nearest, run, save_folder, wait_for

import knnsql
from knnsql.batch import cluster

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tiny_model")]

# Loaded by every Python process of a job. It notes, and stops, any use of an address that is not loopback.
WATCH = """
import sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        with open({log!r}, "a") as log:
            print(arguments[1][0], file=log)
        if arguments[1][0] not in ("127.0.0.1", "::1"):
            raise PermissionError(arguments[1])

sys.addaudithook(watch)
"""


@pytest.fixture
def watched(tmp_path):
    """An environment whose processes may use loopback only."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(WATCH.format(log=str(tmp_path / "addresses")))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    yield {**os.environ, "PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{ROOT}", "PATH": path}
    assert set((tmp_path / "addresses").read_text().split()) - {"::1"} == {"127.0.0.1"}


@pytest.fixture(scope="module")
def client():
    with cluster._local_cluster(2) as local, distributed.Client(local, set_as_default=False) as client:
        yield client


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("output", ["out/", "out.parquet"])
def test_the_rows_are_the_same_when_a_worker_is_killed(con, client, monkeypatch, output):
    monkeypatch.setattr(cluster, "CHUNK_ROWS", 50_000)
    client.wait_for_workers(2)
    values = save_folder(6, 120_000)
    options = {"proba": True, "neighbors": True}
    here = knnsql.score(con, "in", "here.parquet", **options)
    victim = min(client.run(os.getpid).values())
    with ThreadPoolExecutor() as pool:
        job = pool.submit(knnsql.score, con, "in", output, cluster=client.scheduler.address, **options)
        wait_for(lambda: job.done() or len([name for name in files_in(".") if name.endswith(".partial")]) > 2)
        assert not job.done(), job.result()
        os.kill(victim, signal.SIGKILL)
        there = job.result()

    assert pq.read_table(output) == pq.read_table("here.parquet")
    assert pq.read_table(output)["prediction"].to_pylist() == nearest(values)
    assert [there[name] for name in ("rows", "out_of_range")] == [here[name] for name in ("rows", "out_of_range")]
    assert not [name for name in files_in(".") if name.endswith(".partial")]
    assert not any(client.run(lambda dask_worker: [n for n in dask_worker.plugins if "knnsql" in n]).values())


def test_bad_files_and_reruns_are_as_in_the_local_job(con, client):
    save_folder(3, 10)
    Path("in/cut.parquet").write_text("PAR1")
    with pytest.raises(knnsql.Error, match="1 of 4 inputs.*cut.parquet"):
        knnsql.score(con, "in", "out/", cluster=client.scheduler.address)
    os.remove("in/cut.parquet")
    assert knnsql.score(con, "in", "out/")["skipped"] == 3


def test_a_frozen_model_outlives_its_table(con, client):
    con.execute("CALL knn_freeze('m', 'old'); ALTER TABLE m_examples RENAME TO rows_to_score")
    knnsql.score(con, "rows_to_score", "out.parquet", model="old", cluster=client.scheduler.address)
    assert pq.read_table("out.parquet")["prediction"].to_pylist() == ["a", "b"]


def test_a_table_and_text_files_into_one_output(con, client):
    Path("a.csv").write_text("Title\nx,code\n3,7\n")
    Path("b.csv").write_text("x,code\n2.6,0042\n")
    knnsql.score(con, "*[ab].csv", "out.csv", cluster=client.scheduler.address)
    assert [line.split(",")[:3] for line in Path("out.csv").read_text().split()[1:]] == [
        ["3.0", "7", "b"],
        ["2.6", "0042", "a"],
    ]
    knnsql.score(con, "m_examples", "out.parquet", cluster=client.scheduler.address)
    assert pq.read_table("out.parquet")["prediction"].to_pylist() == ["a", "b"]


@pytest.mark.parametrize("output", ["out/", "out.parquet"])
def test_the_workers_warnings_reach_the_summary(con, client, output):
    save_folder(2, 10)
    Path("in/titled.csv").write_text("Title\nx,n\n3,7\n")
    summary = knnsql.score(con, "in", output, cluster=client.scheduler.address)
    assert sum("titled.csv: left out 1 row above" in message for message in summary["warnings"]) == 1


@pytest.mark.parametrize("output", ["out/", "out.parquet"])
def test_a_worker_that_does_not_share_the_output_folder_is_named(con, client, monkeypatch, output):
    # Such a worker finds none of the files that the job makes there.
    monkeypatch.setattr(Path, "touch", lambda path: None)
    save_folder(2, 10)
    with pytest.raises(knnsql.Error, match=r"The worker tcp://127.0.0.1:\d+ cannot see the folder of out"):
        knnsql.score(con, "in", output, cluster=client.scheduler.address)
    assert not [name for name in files_in(".") if name.startswith("out")]


def test_a_late_worker_with_another_version_is_named(con, monkeypatch):
    register = distributed.Client.register_plugin

    def then_replace_the_worker(client, *arguments, **options):
        register(client, *arguments, **options)
        client.restart_workers(list(client.nthreads()))
        client.run(exec, "import knnsql; knnsql.__version__ = '0.0.1'", {})

    monkeypatch.setattr(distributed.Client, "register_plugin", then_replace_the_worker)
    with cluster._local_cluster(1) as local, pytest.raises(knnsql.Error, match="The worker tcp://.* has knnsql 0.0.1"):
        knnsql.score(con, "train.csv", "out.csv", cluster=local.scheduler_address)


def test_a_scheduler_that_does_not_answer(con, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    address = f"tcp://127.0.0.1:{free_port()}"
    with pytest.raises(knnsql.Error, match=f"No Dask scheduler answers at {address}"):
        knnsql.score(con, "train.csv", "out.csv", cluster=address)
    assert files_in(".") == ["train.csv"]


def test_a_cluster_that_goes_away_ends_the_job(con):
    save_folder(20, 50_000)
    with ThreadPoolExecutor() as pool:
        with cluster._local_cluster(1) as local:
            job = pool.submit(knnsql.score, con, "in", "out/", cluster=local.scheduler_address)
            wait_for(lambda: job.done() or os.path.exists("out/00.parquet"))
        with pytest.raises(knnsql.Error, match="The cluster was lost"):
            job.result(60)
    assert all(len(pq.read_table(path)) == 50_000 for path in Path("out").glob("*.parquet"))


def test_a_local_cluster_stays_on_loopback(con, watched):
    values = save_folder(2, 10)
    done = run("score", "in", *TRAIN, "-o", "out/", "--cluster", "local", env=watched)
    assert done.returncode == 0 and done.stderr.count("\n") == 1, done.stderr
    assert pq.read_table("out")["prediction"].to_pylist() == nearest(values)


def test_the_documented_scheduler_and_workers(con, watched):
    shutil.copytree(ROOT / "data", "data")
    [block] = re.findall(r"test_cluster.py -->\n```sh\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)
    script = subprocess.Popen(["bash", "-ec", block.replace("8786", str(free_port()))], env=watched, process_group=0)
    try:
        assert script.wait(90) == 0
    finally:
        os.killpg(script.pid, signal.SIGKILL)
    assert len(pq.read_table("scored")) == len(Path("data/applicants.csv").read_text().splitlines()) - 1


def test_one_input_shows_the_decimal_mark_of_another(con, client):
    for name, x in zip("abc", ["2,5", "1.234", "3"], strict=True):
        Path(f"{name}.csv").write_text(f"id;x\n1;{x}\n")
    knnsql.score(con, "?.csv", "out.parquet", cluster=client.scheduler.address)
    assert pq.read_table("out.parquet")["x"].to_pylist() == [2.5, 1234, 3]


@pytest.mark.parametrize("moment", ["starting", "scoring"])
def test_ctrl_c_ends_a_local_cluster_quietly(con, moment):
    def has_come():
        if moment == "starting":
            return len(psutil.Process(job.pid).children()) > 1
        return sum(name.endswith(".partial") for name in files_in(".")) > 1

    save_folder(1, 3_000_000)
    command = [KNNSQL, "score", "in", *TRAIN, "-o", "out.parquet", "--neighbors", "--cluster", "local"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as job:
        wait_for(has_come)
        os.killpg(job.pid, signal.SIGINT)
        # The pipe closes only when the workers have gone too.
        assert job.communicate(timeout=30)[1] == "Stopped.\n"
    assert job.returncode == 130
    assert not os.path.exists("out.parquet")
