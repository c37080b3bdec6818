"""Every example in the README and the manual runs, and the manual covers the product."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT
from small import column

from knnsql.options import Options

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "".join(page.read_text("utf-8") for page in PAGES[1:])
BLOCK = re.compile(r"(?:<!-- run by (\S+) -->\n)?^```(\w*)\n(.*?)^```$", re.S | re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_examples_run(con, page, tmp_path, monkeypatch):
    for folder in ("data", "sql"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {}
    for runner, language, code in BLOCK.findall(page.read_text("utf-8")):
        if runner:
            assert (ROOT / runner).exists()
        elif language == "sql":
            for statement in con.extract_statements(code):
                con.execute(statement).fetchall()
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            run = subprocess.run(["bash", "-e", "-c", code], capture_output=True, text=True)
            assert run.returncode == 0, code + run.stderr
        else:
            assert language == "text", f"{page.name} has a block in {language!r}, which no test runs"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_is_listed_in_the_readme():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_every_function_and_option_is_documented(con):
    functions = column(con, "DISTINCT function_name FROM duckdb_functions() WHERE function_name ~ 'knn_[a-z].*'")
    assert len(functions) > 8 and [name for name in functions if f"{name}(" not in MANUAL] == []
    page = (ROOT / "docs/options.md").read_text("utf-8")
    assert [option.name for option in dataclasses.fields(Options) if f"`{option.name}`" not in page] == []
