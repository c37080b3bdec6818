import uuid

import pytest

from .catalog_samples import samples  # noqa: F401


@pytest.fixture
def pg(writer):
    with writer.postgres() as con:
        yield con


@pytest.fixture
def table(pg):
    """The name of a new, empty table."""
    name = f"t{uuid.uuid4().hex}"
    pg.execute(f"CREATE TABLE {name} (n INT PRIMARY KEY)")
    return name
