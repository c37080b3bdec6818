"""The example project, built by real dbt."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from programs import ROOT, blocks_run_by, environment

pytestmark = pytest.mark.dbt


def bash(script, folder):
    offline = {"DO_NOT_TRACK": "1", "DBT_SEND_ANONYMOUS_USAGE_STATS": "false", "DBT_VERSION_CHECK": "false"}
    variables = environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **offline)
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_builds_and_builds_again_on_new_examples(tmp_path):
    project = tmp_path / "docs" / "dbt-example"
    shutil.copytree(ROOT / "docs" / "dbt-example", project, ignore=shutil.ignore_patterns("*.duckdb", "target", "logs"))
    [script] = blocks_run_by(__file__, "dbt.md")
    # The first three borrowers are nearest to 101 and vote Yes, No, Yes. The other three are nearest to 102.
    assert bash(script, tmp_path).splitlines()[-2:] == [f"101,42,34,Yes,{2 / 3}", "102,25,80,No,0.0"]

    # By age alone, the nearest to 25 are now 25, 25 and 24, and the nearest to 42 are still 40, 44 and 45.
    with (project / "seeds" / "borrowers.csv").open("a") as seed:
        seed.write("7,25,1,Yes\n8,25,2,Yes\n")
    (project / "mine.py").write_text("def by_age(a, b):\n    return abs(a[:, None, 0] - b[None, :, 0])\n")
    with (project / "profiles.yml").open("a") as profile:
        profile.write("          config: {metrics: mine.py}\n")
    history = project / "models" / "history.sql"
    history.write_text(history.read_text().replace("replace :=", "metric := 'by_age', replace :="))
    bash("dbt build", project)
    with duckdb.connect(project / "bank.duckdb") as con:
        assert con.execute("SELECT id, overdue FROM decisions ORDER BY id").fetchall() == [(101, "Yes"), (102, "Yes")]
