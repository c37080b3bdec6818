"""What a command that fails leaves behind, and how it says so."""

from pathlib import Path

import duckdb
import pytest

import knnsql
from knnsql.cli import printing
from knnsql.cli.command import command

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def same_logging(monkeypatch):
    monkeypatch.setattr(printing, "print_notes", lambda quiet: None)


@pytest.mark.usefixtures("same_logging")
@pytest.mark.parametrize("failure", [knnsql.Error, KeyboardInterrupt])
@pytest.mark.parametrize("earlier", ["", "CREATE MACRO kept() AS 1;"])
def test_a_new_database_stays_only_if_something_was_committed(failure, earlier):
    @command("")
    def failing(run):
        con = run.connect(write=True, create=True)
        con.execute(f"{earlier} BEGIN; CREATE TABLE t AS SELECT hash(range) FROM range(700000)")
        raise failure

    with pytest.raises(failure):
        failing(db="new.duckdb", wait=0, quiet=True)
    assert [path.name for path in Path().glob("new*")] == ["new.duckdb"] * bool(earlier)


def test_running_out_of_memory_is_told_in_one_line(capsys):
    printing.complain(duckdb.OutOfMemoryException("Out of Memory Error: no room.\n\nPossible solutions:\n* a\n* b"))
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: There is not enough memory (no room).")
