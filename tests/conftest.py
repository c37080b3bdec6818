import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from programs import write_samples
from scoring import fitted

import knnsql

ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
os.environ.pop("KNNSQL_DB", None)


@pytest.fixture
def con():
    with knnsql.connect() as connection:
        yield connection


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with the two sample files in it."""
    monkeypatch.chdir(write_samples(tmp_path))
    return tmp_path


@pytest.fixture
def bank(con):
    """The sample borrowers and applicants, with the model 'risk' on raw ages and incomes."""
    con.execute(f"CREATE TABLE borrowers AS FROM read_csv('{ROOT}/data/borrowers.csv', types = {{'overdue': VARCHAR}})")
    con.execute(f"CREATE TABLE applicants AS FROM '{ROOT}/data/applicants.csv'")
    knnsql.fit(con, "risk", "borrowers", label="overdue", scale="none")
    return con


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """The working folder, with nothing in it."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tiny_model(con, tmp_path, monkeypatch):
    """`con` has the model m, fitted on train.csv in the working folder."""
    monkeypatch.chdir(tmp_path)
    fitted(con)
