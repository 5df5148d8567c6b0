"""irspack's side of peers.py, run in an environment of its own: JOB DIRECTORY REPEATS."""

import sys
from collections.abc import Callable
from pathlib import Path

import jax
from irspack import DenseSLIMRecommender, EvaluatorWithColdUser, MultVAERecommender
from scipy import sparse
from timing import measure_seconds

job, directory, repeats = sys.argv[1:]
train, inputs, targets = (
    sparse.csr_matrix(sparse.load_npz(Path(directory, f"{name}.npz"))) for name in ("train", "inputs", "targets")
)


def make_multvae_epoch() -> Callable[[], object]:
    trainer = MultVAERecommender(train, dim_z=200, enc_hidden_dims=600, minibatch_size=500)._create_trainer()

    def run_epoch() -> None:
        trainer.run_epoch()
        jax.block_until_ready(trainer.params)

    return run_epoch


def make_ease_fit() -> Callable[[], object]:
    return lambda: DenseSLIMRecommender(train, reg=500).learn()


def make_evaluation() -> Callable[[], object]:
    model, evaluator = make_ease_fit()(), EvaluatorWithColdUser(inputs, targets, cutoff=100)
    return lambda: evaluator.get_scores(model, [20, 100])


FACTORIES = {"multvae_epoch": make_multvae_epoch, "ease_fit": make_ease_fit, "evaluation": make_evaluation}
print(measure_seconds(FACTORIES[job](), int(repeats)))
