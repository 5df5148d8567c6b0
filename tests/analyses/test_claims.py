"""The verdicts on the paper's claims."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import dbvae_lib as dv
from dbvae_lib.analyses import claims
from dbvae_lib.evaluation.groups import group_by_history_length
from dbvae_lib.evaluation.significance import Difference


class LeastPopular(dv.MostPopular):
    def predict(self, inputs):
        return -super().predict(inputs)


@pytest.mark.parametrize(
    ("value", "standard_error", "reported", "direction", "size"),
    [
        (0.008, 0.002, 0.076, "supported", "smaller"),
        (0.002, 0.002, 0.012, "inconclusive", "smaller"),
        (0.108, 0.005, 0.012, "supported", "larger"),
        (0.04, 0.005, 0.04, "supported", "as reported"),
        (0.02, 0.015, 0.04, "inconclusive", "as reported"),
        (-0.015, 0.002, np.nan, "contradicted", ""),
        (0, 0, np.nan, "inconclusive", ""),
        (0.5, np.nan, 0.04, "inconclusive", ""),
        (np.nan, np.nan, 0.04, "not run", ""),
    ],
)
def test_direction_and_size_are_separate_verdicts(value, standard_error, reported, direction, size):
    measured = [Difference(value, standard_error, 100)]
    assert claims.decide_directions(measured) == [direction]
    assert claims.decide_sizes(measured, [reported]) == [size]


def test_holm_family_includes_hypotheses_that_were_not_run():
    marginal, null, missing = Difference(-0.021, 0.01, 1000), Difference(0, 0.01, 1000), Difference(*[np.nan] * 3)
    assert claims.decide_directions([marginal]) == ["contradicted"]
    assert claims.decide_directions([marginal, null]) == ["inconclusive"] * 2
    assert claims.decide_directions([marginal, missing]) == ["inconclusive", "not run"]


def test_each_hypothesis_is_in_one_family():
    for is_sparse in (False, True):
        applicable = [claim for claim in claims.CLAIMS if claim.is_sparse in (None, is_sparse)]
        comparisons = [(frozenset(pair), metric) for claim in applicable for *pair, metric in claim.hypotheses]
        assert len(set(comparisons)) == len(comparisons) == 22


def test_a_claim_gets_its_worst_verdicts():
    directions = ["supported", "inconclusive", "not run", "contradicted"]
    sizes = ["", "as reported", "larger", "smaller"]
    tests = pd.DataFrame({"dataset": "d", "claim": "c", "direction": directions, "size": sizes, "collapsed": False})
    for count in range(1, 5):
        verdict = claims.summarize_verdicts(tests[:count]).iloc[0]
        assert verdict.tolist() == [directions[count - 1], sizes[count - 1], False]


def test_recall_of_the_sparsest_users_and_its_difference_from_the_others():
    users = pd.DataFrame({"inputs": range(17), "targets": [0] + [1] * 16, "recall@20": [np.nan, 1, 0.5] + [0.25] * 14})
    report = dv.Report(None, None, users)
    assert np.nanmean(claims.compute_user_values(report, claims.SPARSEST_RECALL)) == pytest.approx(0.75)
    assert np.nanmean(claims.compute_user_values(report, claims.SPARSEST_RECALL_GAP)) == pytest.approx(0.5)


def test_a_collapsed_model_keeps_its_direction_and_is_marked(study):
    tiny_study = study()
    runs = tiny_study.run({"DB-VAE": partial(dv.EASE, l2=20), "DB-VAE(CD)": LeastPopular})
    tests = claims.evaluate_claims(tiny_study, runs)
    verdicts = claims.summarize_verdicts(tests).loc["tiny"]
    assert list(verdicts.index) == ["Counterfactual data hurts on dense data", "It helps the sparsest users most"]
    assert verdicts.iloc[0].tolist() == ["supported", "", True]
    assert claims.make_verdict_table(claims.summarize_verdicts(tests)).cells.iloc[0, 0] == "supported*"
    assert "is supported: DB-VAE \N{MINUS SIGN} DB-VAE(CD) is +0." in claims.describe_verdicts(tests, "tiny")


def test_an_end_of_the_sweep_is_named_as_a_model(study):
    tiny_study = study()
    runs = tiny_study.run({"DB-VAE": LeastPopular, "k = 0.1": partial(dv.EASE, l2=20), "k = 0.9": LeastPopular})
    description = claims.describe_verdicts(claims.evaluate_claims(tiny_study, runs), "tiny")
    assert "is contradicted: DB-VAE \N{MINUS SIGN} DB-VAE(k = 0.1) is -0." in description


def test_other_rows_change_no_verdict(study):
    tiny_study = study()
    runs = tiny_study.run({"DB-VAE": partial(dv.EASE, l2=20), "Backbone": dv.MostPopular})
    others = tiny_study.run({f"other {l2}": partial(dv.EASE, l2=l2) for l2 in range(1, 6)})
    alone = claims.evaluate_claims(tiny_study, runs)
    assert len(alone) == 4
    pd.testing.assert_frame_equal(claims.evaluate_claims(tiny_study, runs | others), alone)


def test_size_groups_are_equal_ordered_and_without_users_who_have_no_target():
    users = pd.DataFrame({"inputs": [9, 1, 2, 2, 7], "targets": [2, 0, 1, 1, 1]})
    assert group_by_history_length(users, 2).to_dict() == {0: 2, 2: 1, 3: 1, 4: 2}
