"""psql, as a user runs it."""

import os
import re
import signal
import subprocess
import time

import pytest
import trustme
from programs import ENDLESS, TOKEN, make_bank, serving

from .catalog_samples import PREDICTION, TABLES

pytestmark = pytest.mark.drivers


def started(server, *flags, password=TOKEN, options=""):
    address = f"host=127.0.0.1 port={server.pg_port} user=me dbname=anything {options}"
    environment = {"PATH": os.environ["PATH"], "PGPASSWORD": password, "LC_ALL": "C.UTF-8"}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = ["psql", "--no-psqlrc", "--no-align", "--quiet", "--set=ON_ERROR_STOP=1", *flags, address]
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def psql(server, script, *flags, status=0, **options):
    """What it printed, as lines, and its errors."""
    with started(server, *flags, **options) as process:
        output, errors = process.communicate(script, timeout=60)
    assert process.returncode == status, errors
    return output.splitlines(), errors


def rows(server, script, *flags, **options):
    return psql(server, script, "--tuples-only", *flags, **options)[0]


def test_a_wrong_password(samples):
    assert "password" in psql(samples, "", password="guess", status=2)[1]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (r"\dt", [f"main|{name}|table|knnsql" for name in TABLES]),
        (r"\dt archive.*", ["archive|old_loans|table|knnsql"]),
        (r"\dt+ lo*", ["main|loans|table|knnsql|permanent|duckdb||Money lent"]),
        (r"\dv", ["main|large_loans|view|knnsql"]),
        (r"\di by*", ["main|by_amount|index|knnsql|loans"]),
        (r"\dn", ["archive|knnsql", "main|knnsql"]),
        (r"\l", ["bank|knnsql|UTF8|C|C||libc|"]),
    ],
)
def test_lists(samples, command, expected):
    assert rows(samples, command) == expected


def test_lists_tables_and_views_together(samples):
    assert [row.split("|")[1] for row in rows(samples, r"\d+")] == sorted([*TABLES, "large_loans"])


def test_describes_a_table(samples):
    assert psql(samples, r"\d loans")[0] == [
        'Table "main.loans"',
        "Column|Type|Collation|Nullable|Default",
        "id|bigint||not null|",
        "branch|integer|||",
        "amount|numeric(9,2)|||100",
        "Paid On|timestamp with time zone|||",
        "rates|double precision[]|||",
        "Indexes:",
        '    "loans_id_pkey" PRIMARY KEY, art (id)',
        '    "by_amount" art (amount, "Paid On")',
        "Check constraints:",
        '    "loans_amount_check" CHECK ((amount > 0))',
        "Foreign-key constraints:",
        '    "loans_branch_id_fkey" FOREIGN KEY (branch) REFERENCES branches(id)',
    ]


def test_describes_more(samples):
    lines, _ = psql(samples, "\\d+ loans\n\\d branches\n\\d+ large_loans")
    assert "amount|numeric(9,2)|||100|plain|||In euros" in lines
    assert '    TABLE "loans" CONSTRAINT "loans_branch_id_fkey" FOREIGN KEY (branch) REFERENCES branches(id)' in lines
    assert "SELECT id, amount FROM loans WHERE (amount > 1000);" in lines


def test_predicts_with_variables(samples):
    assert rows(samples, PREDICTION.format(":age", ":income"), "--set=age=42", "--set=income=34") == ["Yes"]


def test_rolls_back_a_write(samples):
    count = "SELECT count(*) FROM pg_notes;"
    assert rows(samples, f"BEGIN; INSERT INTO pg_notes VALUES ('draft'); {count} ROLLBACK; {count}") == ["1", "0"]


def test_an_error_is_readable(samples):
    _, errors = psql(samples, "SELECT * FROM nowhere", status=3)
    assert "ERROR:  Catalog Error: Table with name nowhere does not exist" in errors


def test_a_warning_is_a_notice(writer):
    table = "CREATE TABLE unlabelled AS FROM (VALUES (1, 'a'), (2, 'b'), (3, NULL)) t(x, y)"
    fit = "CALL knn_fit('unlabelled', 'unlabelled', label := 'y', k := 1)"
    _, errors = psql(writer, f"{table}; {fit}; CALL knn_drop('unlabelled');")
    assert errors.startswith("WARNING:  1 ") and "have no 'y', and are left out" in errors


def test_an_interrupt_cancels_the_query(samples):
    with started(samples, "--echo-queries", "--command", ENDLESS) as process:
        assert process.stdout.readline().strip() == ENDLESS
        # psql echoes a query just before it sends it, so the first interrupt may come too soon.
        deadline = time.monotonic() + 20
        while process.poll() is None and time.monotonic() < deadline:
            process.send_signal(signal.SIGINT)
            time.sleep(0.2)
        process.kill()
        assert re.search("ERROR: .*cancelled", process.stderr.read())


@pytest.mark.slow
def test_over_tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    tls = "--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"
    with serving(make_bank(tmp_path / "bank.duckdb"), *tls) as server:
        options = f"sslmode=verify-full sslrootcert={tmp_path / 'authority.pem'}"
        assert rows(server, PREDICTION.format(25, 80), options=options) == ["No"]
