"""`dv.audit` and `dv.rerank` on generated lists of 100, from a CSV file: python benchmarks/audits.py USERS"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.csv
from timing import get_peak_gb, measure_seconds, save_rows

import dbvae_lib as dv
from dbvae_lib.data.synthetic import generate_tables

N_ITEMS, LENGTH = 20_000, 100


def write_inputs(n_users: int, directory: Path) -> None:
    log, items = generate_tables(n_users, N_ITEMS, 50 * n_users, 19)
    random = np.random.default_rng(0)
    is_later = random.random(len(log)) < 0.2
    for name, table in {"log": log[~is_later], "later": log[is_later], "items": items}.items():
        table.to_parquet(directory / f"{name}.parquet")
    columns = {
        "user": np.arange(n_users).repeat(LENGTH),
        "item": random.permuted(random.integers(1, 30, (n_users, LENGTH)).cumsum(axis=1), axis=1).ravel(),
        "score": -np.sort(-random.random((n_users, LENGTH), np.float32)).ravel(),
    }
    pyarrow.csv.write_csv(pa.table(columns), directory / "lists.csv")


def time_calls(n_users: int, directory: Path) -> None:
    data, later = dv.read(directory / "log.parquet", directory / "items.parquet"), dv.read(directory / "later.parquet")
    for call in (dv.audit, dv.rerank):
        elapsed = measure_seconds(partial(call, directory / "lists.csv", data, later))
        row = {"call": call.__name__, "users": n_users, "s": elapsed, "peak GB so far": get_peak_gb()}
        save_rows("audits", [row], ["call", "users"])


if len(sys.argv) > 2:
    write_inputs(int(sys.argv[1]), Path(sys.argv[2]))
else:
    with TemporaryDirectory() as input_directory:
        subprocess.check_call([sys.executable, *sys.argv, input_directory])  # so that its memory does not count
        time_calls(int(sys.argv[1]), Path(input_directory))
