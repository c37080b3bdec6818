"""The shell, typed at in a real terminal."""

import time

import duckdb
import pexpect
import pyte
import pytest
from programs import ENDLESS, KNNSQL, blocks_run_by, environment, make_bank, run

pytestmark = pytest.mark.slow

UP, TAB, CTRL_C, CTRL_D = "\x1b[A", "\t", "\x03", "\x04"


class Terminal:
    def __init__(self, folder, *arguments):
        self.screen = pyte.Screen(100, 150)
        self.stream = pyte.ByteStream(self.screen)
        variables = environment(HOME=str(folder), TERM="xterm")
        self.child = pexpect.spawn(
            KNNSQL[0], [*KNNSQL[1:], *arguments], env=variables, cwd=folder, dimensions=(150, 100)
        )
        self.screen.write_process_input = self.child.send

    def lines(self):
        return [line.rstrip() for line in self.screen.display if line.strip()]

    def wait(self, is_there):
        deadline = time.monotonic() + 60
        while not (self.lines() and is_there(self.lines())):
            assert time.monotonic() < deadline, "\n".join(self.lines())
            try:
                self.stream.feed(self.child.read_nonblocking(65536, 0.05))
            except pexpect.TIMEOUT:
                continue

    def type(self, keys="", see=""):
        """Press keys, and wait until the screen has the text and a fresh prompt under it."""
        self.child.send(keys)
        self.wait(lambda lines: see in "\n".join(lines) and lines[-1] == "knnsql>")

    def leave(self, keys=CTRL_D):
        self.child.send(keys)
        self.child.expect(pexpect.EOF)
        return self.child.wait()


@pytest.fixture
def terminal(tmp_path):
    make_bank(tmp_path / "bank.duckdb")
    opened = []

    def start(*arguments):
        opened.append(Terminal(tmp_path, "shell", *arguments))
        opened[-1].type()
        return opened[-1]

    yield start
    for terminal in opened:
        terminal.child.close(force=True)


def test_statements_over_several_lines_with_colour_timing_and_history(terminal, tmp_path):
    [documented] = blocks_run_by(__file__, "cli.md")
    shell = terminal(*documented.split()[2:])
    shell.child.send("SELECT 'a;\r")
    shell.wait(lambda lines: lines[-1] == "   ...>")
    shell.type("' IS NULL, id || knn_classify(age, income, 3) -- ;\rFROM applicants;\r", see="101Yes")
    assert shell.lines()[-2].endswith(" s")
    row = next(row for row, line in enumerate(shell.screen.display) if line.startswith("knnsql> SELECT"))
    assert shell.screen.buffer[row][len("knnsql> ")].fg != "default"
    shell.type("DELETE FROM applicants WHERE id = 102 RETURNING age * 4;\r", see="100")
    assert shell.leave() == 0
    with duckdb.connect(tmp_path / "bank.duckdb") as con:
        assert con.execute("SELECT id FROM applicants").fetchall() == [(101,)]

    again = terminal()
    again.child.send(UP)
    again.wait(lambda lines: lines[-1].startswith("knnsql> DELETE FROM applicants"))
    assert (tmp_path / ".knnsql_history").stat().st_mode & 0o077 == 0


def test_completion_of_functions_tables_and_columns(terminal):
    shell = terminal("--db", "bank.duckdb")
    shell.type('CREATE TABLE fresh AS SELECT 6 * 7 AS "net pay"; SELECT 5 * 11;\r', see="55")
    for keys, completed in [
        ("SELECT knn_cla", "SELECT knn_classify"),
        ("(age, inc", "(age, income"),
        (", 3), net", ', 3), "net pay"'),
        (" FROM fresh, appl", " FROM fresh, applicants"),
    ]:
        shell.child.send(keys + TAB)
        shell.wait(lambda lines, completed=completed: any(line.endswith(completed) for line in lines))
    shell.type(";\r", see="42")


def test_an_error_or_ctrl_c_ends_the_statement_and_not_the_shell(terminal):
    shell = terminal("--train", "borrowers.csv", "--label", "overdue")
    shell.type("SELECT knn_classify(42, 34, 7);\r", see="6 usable")
    shell.type("SELECT half a statem" + CTRL_C, see="half a statem")
    shell.child.send(f"SELECT 3 * 111; {ENDLESS}; SELECT 7 * 111;\r")
    shell.wait(lambda lines: any("333" in line for line in lines))
    time.sleep(0.2)
    shell.type(CTRL_C, see="Stopped.")
    shell.type(".format csv\r.nonsense\r", see="There is no command")
    shell.type("SELECT knn_classify(25, 80, 3) AS a, 2 AS b;\r", see="No,2")
    assert not any("777" in line or "Traceback" in line for line in shell.lines())
    assert shell.leave(".quit\r") == 0


def test_redirected_input_is_run_as_a_script():
    assert run("shell", "--format", "csv", input="CREATE TABLE t AS SELECT 1 AS a;\nFROM t;\n").stdout == "a\n1\n"
    assert "nothing" in run("shell", input="FROM nothing;", status=1).stderr


def test_redirected_input_may_have_a_byte_order_mark_but_no_open_transaction(tmp_path):
    assert run("shell", "--format", "csv", input="\ufeffSELECT 1 AS a;").stdout == "a\n1\n"
    done = run("shell", "--db", tmp_path / "new.duckdb", input="BEGIN; CREATE TABLE t (a INT);", status=1)
    assert "no COMMIT" in done.stderr


def test_help_columns_and_leaving_with_a_transaction_open(terminal, tmp_path):
    shell = terminal("--db", "bank.duckdb")
    shell.type("help\r", see=".schema TABLE")
    shell.type(".schema borrowers\r", see="overdue")
    shell.type("BEGIN; DELETE FROM applicants RETURNING id * 3; -- both\r", see="306")
    shell.type(CTRL_D, see="A transaction is open")
    shell.type("COMMIT; BEGIN; DELETE FROM borrowers RETURNING age * 11;\r", see="440")
    assert shell.leave(".quit\r.quit\r") == 0
    with duckdb.connect(tmp_path / "bank.duckdb") as con:
        assert [len(con.table(name).fetchall()) for name in ("applicants", "borrowers")] == [0, 6]


def test_the_greeting_says_that_nothing_is_saved_beside_a_trained_model(terminal):
    shell = terminal("--db", "bank.duckdb", "--train", "borrowers", "--label", "overdue")
    assert "nothing is saved" in shell.lines()[0]


def test_files_of_sql_and_of_results_help_and_a_wide_row(terminal, tmp_path):
    fit = "FROM knn_fit('second', 'borrowers', label := 'overdue');"
    (tmp_path / "my fit.sql").write_text(fit)
    shell = terminal("--db", "bank.duckdb")
    shell.type(".read my fit.sql\r", see="examples_used")
    assert ["features", "[age,", "income]"] in [line.split() for line in shell.lines()]
    shell.type(".output a.csv\rSELECT 7 AS n; SELECT 8 * 111;\r", see="888")
    assert (tmp_path / "a.csv").read_text() == "n\n7\n"
    shell.type(".output a.csv\rFROM 'a.csv';\r", see="is an input")
    shell.type(".output\r.help knn_fit\r", see="class_weights")
    shell.type("FROM range(20000);\r", see="9999")
