"""What the tests of the batch job share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import knnsql

KNNSQL = str(Path(sys.executable).with_name("knnsql"))
TRAIN = ["--train", "train.csv", "--label", "y", "--k", "1"]
EXAMPLES = "x,y\n2.5,a\n3,b\n"


def fitted(con=None):
    """A connection with the model m, fitted on train.csv in the current folder."""
    Path("train.csv").write_text(EXAMPLES)
    con = con or knnsql.connect()
    knnsql.fit(con, "m", "train.csv", label="y", k=1)
    return con


def nearest(values):
    """The label of the nearer of the two examples."""
    return ["a" if value < 2.75 else "b" for value in values]


def save_parquet(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=50_000)


def save_folder(files, rows):
    """Files in/00.parquet and so on. Returns all their values."""
    values = np.random.default_rng(0).uniform(2, 4, (files, rows))
    for i, x in enumerate(values):
        save_parquet(f"in/{i:02}.parquet", x=x)
    return values.ravel()


def run(*arguments, **settings):
    return subprocess.run([KNNSQL, *arguments], capture_output=True, text=True, timeout=120, **settings)


def start(*arguments):
    return subprocess.Popen([KNNSQL, *arguments], stderr=subprocess.PIPE, text=True)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def files_in(folder):
    """Every file below a folder, hidden ones too."""
    return sorted(os.path.relpath(os.path.join(at, name), folder) for at, _, names in os.walk(folder) for name in names)
