"""The analyses behind the notebooks. Each name loads on first use."""

lazy from dbvae_lib.analyses.claims import (
    describe_verdicts,
    evaluate_claims,
    make_hypothesis_table,
    make_verdict_table,
    summarize_verdicts,
)
lazy from dbvae_lib.analyses.feedback_loop import simulate_feedback, simulate_retraining
lazy from dbvae_lib.analyses.octiles import evaluate_octiles
lazy from dbvae_lib.analyses.plan import ALL_USES, PAPER_FORMS, SWEEP_ROWS, exclude_largest, run_sweep, select_use

__all__ = [
    "ALL_USES",
    "PAPER_FORMS",
    "SWEEP_ROWS",
    "describe_verdicts",
    "evaluate_claims",
    "evaluate_octiles",
    "exclude_largest",
    "make_hypothesis_table",
    "make_verdict_table",
    "run_sweep",
    "select_use",
    "simulate_feedback",
    "simulate_retraining",
    "summarize_verdicts",
]
