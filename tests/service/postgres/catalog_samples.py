"""A database with one of everything that the catalog lists."""

import pytest
from programs import make_bank, serving

import knnsql

SCHEMA = """
CREATE TABLE branches (id INT PRIMARY KEY, city TEXT NOT NULL UNIQUE);
CREATE TABLE loans (
    id BIGINT PRIMARY KEY, branch INT REFERENCES branches (id), amount DECIMAL(9, 2) DEFAULT 100 CHECK (amount > 0),
    "Paid On" TIMESTAMPTZ, rates DOUBLE[]
);
CREATE INDEX by_amount ON loans (amount, "Paid On");
COMMENT ON TABLE loans IS 'Money lent';
COMMENT ON COLUMN loans.amount IS 'In euros';
CREATE VIEW large_loans AS SELECT id, amount FROM loans WHERE amount > 1000;
CREATE TABLE pg_notes (note TEXT);
CREATE SCHEMA archive;
CREATE TABLE archive.old_loans (id INT, year INT, PRIMARY KEY (year, id));
"""
TABLES = ["applicants", "borrowers", "branches", "knn_models", "loans", "pg_notes"]
# The age and the income are to be filled in.
PREDICTION = "SELECT knn_classify({}, {}, 3, model := 'risk') AS overdue"


@pytest.fixture(scope="package")
def samples(tmp_path_factory):
    """A server that allows writes. Tests roll theirs back."""
    path = make_bank(tmp_path_factory.mktemp("samples") / "bank.duckdb")
    with knnsql.connect(str(path)) as con:
        con.execute(SCHEMA)
    with serving(path, "--write") as server:
        yield server
