"""The examples of the manual's page, with a free port in place of 5432."""

import re
import shutil
import subprocess

import pytest
from programs import ROOT, TOKEN, blocks_run_by, run, started


@pytest.mark.drivers
def test_the_manual_s_examples(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KNNSQL_TOKEN", TOKEN)
    commands, psql, python = blocks_run_by(__file__, "postgres.md")
    fit, serve = (line.split()[1:] for line in commands.replace("5432", "0").splitlines())
    run(*fit)
    with started(*serve, "--port", 0, KNNSQL_TOKEN=TOKEN) as process:
        port = re.search(r":(\d+)/bank", process.stdout.readline())[1]
        assert subprocess.check_output(psql.replace("5432", port), shell=True, text=True) == "Yes\n"
        exec(python.replace("5432", port), {})
        assert capsys.readouterr().out == "Yes\n"
