"""This library and its fastest peers, side by side: python benchmarks/peers.py [WORD...], where the words select rows.

Both sides get the same matrices, the same network, batches of 500 users and every core.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from scipy import sparse
from splits import drop_validation, list_precisions, load_split
from timing import measure_seconds, save_rows

import dbvae_lib as dv

BENCHMARK_DIRECTORY = Path(__file__).parent
# Each peer may need an older Python than ours: PEER_PYTHON names it.
PEERS = {
    "irspack": ["irspack==0.5.2", "jax==0.10.2", "dm-haiku==0.0.17", "optax==0.2.9", "flax==0.12.8"],
    "cornac": ["cornac==3.0.1", "torch==2.13.0"],
}


def time_peer(name: str, job: str, split: dv.Split, repeats: int) -> float:
    python = BENCHMARK_DIRECTORY / ".envs" / name / "bin" / "python"
    if not python.exists():
        subprocess.run([os.environ.get("PEER_PYTHON", sys.executable), "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[name]], check=True, stdout=subprocess.DEVNULL)
    with TemporaryDirectory() as directory:
        matrices = {"train": split.train, "inputs": split.validation.inputs, "targets": split.validation.targets}
        for part, matrix in matrices.items():
            sparse.save_npz(Path(directory, part), matrix)
        return float(
            subprocess.check_output(
                [python, BENCHMARK_DIRECTORY / f"peer_{name}.py", job, directory, str(repeats)]
            ).split()[-1]
        )


def time_epoch(cls: Any, split: dv.Split, repeats: int, precision: str) -> float:
    model = cls(batch_size=500, max_epochs=repeats + 1, precision=precision)
    return model.fit(drop_validation(split), device="cpu", progress=False).curve["seconds"][1:].median()


def time_to_accuracy(split: dv.Split, repeats: int, precision: Any) -> float:
    """The training seconds until validation NDCG@100 is 0.41, as a median over seeds."""
    times = []
    for seed in range(repeats):
        curve = dv.VAE(seed=seed, max_epochs=60, precision=precision).fit(split, device="cpu", progress=False).curve
        times.append(curve["seconds"].cumsum()[curve["validation"] >= 0.41].min())
    return sorted(times)[repeats // 2]


def time_ease_fit(split: dv.Split, repeats: int, precision: str) -> float:
    return measure_seconds(lambda: dv.EASE().fit(split, device="cpu"), repeats)


def time_evaluation(split: dv.Split, repeats: int, precision: str) -> float:
    return measure_seconds(partial(dv.evaluate, dv.EASE().fit(split, device="cpu"), split.validation), repeats)


DATA: dict[str, Callable[[], dv.Split]] = {
    "ml-1m": partial(load_split, "ml-1m"),
    "ml-20m, 2,000 users": partial(load_split, "ml-20m", 2000),
}
ML_1M, ML_20M = DATA
OURS: dict[str, Callable[[dv.Split, int, str], float]] = {
    "multvae_epoch": partial(time_epoch, dv.MultVAE),
    "recvae_epoch": partial(time_epoch, dv.RecVAE),
    "time_to_accuracy": time_to_accuracy,
    "ease_fit": time_ease_fit,
    "evaluation": time_evaluation,
}
ROWS = [
    ("multvae_epoch", ML_1M, "irspack", 15),
    ("multvae_epoch", ML_20M, "irspack", 7),
    ("recvae_epoch", ML_1M, "cornac", 5),
    ("recvae_epoch", ML_20M, "cornac", 3),
    ("time_to_accuracy", ML_1M, "cornac", 3),
    ("ease_fit", ML_1M, "irspack", 7),
    ("evaluation", ML_1M, "irspack", 25),
]

for job, data, name, repeats in ROWS:
    if all(word in f"{job} {data}" for word in sys.argv[1:]):
        split = DATA[data]()
        peer_seconds = time_peer(name, job, split, repeats)
        for precision in ["float32"] if job in ("ease_fit", "evaluation") else list_precisions():
            ours = OURS[job](split, repeats, precision)
            row = {
                "job": job,
                "data": data,
                "precision": precision,
                "peer": name,
                "peer s": peer_seconds,
                "our s": ours,
            }
            save_rows("peers", [row | {"ratio": peer_seconds / ours}], ["job", "data", "precision"])
