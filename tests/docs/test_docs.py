"""Every example in the README and the manual runs and prints what it shows, and the manual covers the product.

A text block that comes straight after an example is its output, or an excerpt: those lines must be printed, in that
order. Spacing and a table's rules are not compared, and a line of … stands for what is left out. SQL is shown as
`knnsql query` prints it into a pipe. A block under `<!-- run by TEST -->` is left to that test.
"""

import dataclasses
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT
from shell_examples import run_shell
from small import column

from knnsql.cli import printing
from knnsql.options import METRICS, WEIGHTS, Options
from knnsql.store import statements

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- run by (\S+) -->\n)?^```(\w*)\n(.*?)^```$(?:\n+```text\n(.*?)^```$)?", re.S | re.M)
RULES = re.compile(r"[\u2500-\u257f]|^[- ]+$|^ *(?:…|\.{3})$")


def page_text(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def lines_of(text):
    return [" ".join(words) for line in text.splitlines() if (words := RULES.sub(" ", line).split())]


def is_excerpt(shown, printed):
    rest = iter(lines_of(printed))
    return all(line in rest for line in lines_of(shown))


def run_sql(con, script):
    for statement in con.extract_statements(script):
        relation = con.sql(statements.bare(statement.query))
        if statements.gives_rows(statement):
            printing.show(relation, "table")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_examples_run_and_print_what_is_shown(con, page, tmp_path, monkeypatch, capsys):
    for folder in ("data", "sql"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "120")
    names = {}
    for runner, language, code, shown in BLOCK.findall(page.read_text("utf-8")):
        if runner:
            assert (ROOT / runner).exists()
            continue
        if language == "sql":
            run_sql(con, code)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            print(run_shell(code))
        else:
            assert language == "text", f"{page.name} has a block in {language!r}, which no test runs"
            continue
        printed = capsys.readouterr().out
        assert is_excerpt(shown, printed), f"{code}\nprints\n\n{printed}\nbut {page.name} shows\n\n{shown}"


def test_a_wrong_output_is_noticed():
    [(_, _, _, shown)] = BLOCK.findall("```sql\nFROM t\n```\n\n```text\nx  y\n-  -\n1  a\n…\n3  c\n```\n")
    assert is_excerpt(shown, " x y\n 1 a\n 2 b\n 3 c\n")
    assert not is_excerpt(shown, "x y\n1 a\n3 d\n")
    assert not is_excerpt(shown, "x y\n3 c\n1 a\n")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    def exists(target, anchor):
        path = page.parent / target if target else page
        if not (anchor and path.exists()):
            return path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
        return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8")))
    assert [link for link in links if not exists(*link)] == []


def test_every_page_is_listed_in_the_readme():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_every_function_is_in_the_sql_reference(con):
    functions = column(con, "DISTINCT function_name FROM duckdb_functions() WHERE function_name ~ 'knn_[a-z].*'")
    assert len(functions) > 8 and [name for name in functions if f"{name}(" not in page_text("sql.md")] == []


def test_every_option_is_documented():
    names = [*(option.name for option in dataclasses.fields(Options)), *METRICS, *WEIGHTS]
    assert [name for name in names if f"`{name}`" not in page_text("options.md")] == []


def test_the_architecture_names_only_files_that_exist():
    paths = re.findall(r"`([\w/]+\.(?:py|sql))`", page_text("architecture.md"))
    assert (
        paths and [path for path in paths if not (ROOT / path).exists() and not (ROOT / "knnsql" / path).exists()] == []
    )
