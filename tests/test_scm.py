"""The causal model, on synthetic data with planted causes."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from tiny import DEEP, sets

import dbvae_lib as dv
from dbvae_lib.data.splitting import make_full_train_split
from dbvae_lib.evaluation.metrics import compute_mean_popularity
from dbvae_lib.scm import MatchScorer, compute_mean_match
from dbvae_lib.utils.device import CPU
from dbvae_lib.utils.sparse import CSR, get_entry_rows


def standardize(values):
    return (values - values.mean(axis=-1, keepdims=True)) / values.std(axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def planted():
    random, n_users, n_items = np.random.default_rng(0), 1500, 200
    category, favourite = np.arange(n_items) % 5, random.integers(5, size=n_users)
    alpha, beta = random.uniform(0.1, 1.2, n_items), random.uniform(0.3, 1.5, n_items)
    by_match = alpha * standardize((category == favourite[:, None]).astype(float))
    s_p = standardize(random.normal(size=n_items))
    by_popularity = beta * s_p
    clicks = np.argsort(-(by_match + by_popularity + random.gumbel(size=by_match.shape)), axis=1)[:, :20]
    log = pd.DataFrame({"user": np.repeat(np.arange(n_users), 20), "item": clicks.ravel()})
    split = make_full_train_split(dv.read(log, pd.DataFrame({"item": range(n_items), "category": category})))
    items = split.item_ids.astype(int)
    causes = {"alpha": alpha[items], "beta": beta[items], "m": by_match[:, items], "b": by_popularity[items]}
    return SimpleNamespace(split=split, s_p=s_p[items], scm=dv.SCM().fit(split, progress=False), **causes)


def test_extraction_separates_the_planted_causes(planted):
    def compute_popularity_fraction(clicks):
        return (planted.b[clicks.indices] > planted.m[get_entry_rows(clicks), clicks.indices]).mean()

    popular, matching = map(compute_popularity_fraction, dv.extract(planted.split.train, planted.split))
    base_rate = compute_popularity_fraction(planted.split.train)
    assert popular > base_rate + 0.25
    assert matching < base_rate - 0.25


def test_fitted_products_correlate_with_the_planted_ones(planted):
    # Given the S_p that made the data. One counted from the clicks already holds beta, which leaves little to estimate.
    catalogue = replace(planted.split.catalogue, popularity=np.exp(planted.s_p))
    fitted = dv.SCM().fit(replace(planted.split, catalogue=catalogue), progress=False).posteriors
    assert np.corrcoef(fitted["w alpha"], planted.alpha)[0, 1] > 0.5
    assert np.corrcoef(fitted["w beta"], planted.beta)[0, 1] > 0.5


def test_with_counted_popularity_the_fitted_causes_correlate_with_the_planted_ones(planted):
    fitted, s_p = planted.scm.posteriors, standardize(np.log(planted.split.catalogue.popularity))
    assert np.corrcoef(fitted["w alpha"], planted.alpha)[0, 1] > 0.5
    assert np.corrcoef(fitted["w beta"] * s_p, planted.b)[0, 1] > 0.9


@pytest.mark.parametrize("candidates", [0, 80])
def test_each_intervention_removes_its_cause(planted, candidates):
    split, scm = planted.split, dv.SCM(candidates=candidates).fit(planted.split, progress=False)
    assert scm.curve["validation"].max() == pytest.approx(planted.scm.curve["validation"].max(), abs=0.05)
    factual, no_match, no_popularity = (scm.counterfactuals(do, 10) for do in ([], ["M"], ["B"]))
    assert not factual.multiply(split.train).nnz
    popularity = [
        compute_mean_popularity(lists, split.catalogue.popularity).mean() for lists in (factual, no_popularity)
    ]
    match = [compute_mean_match(lists, split.train, split.catalogue).mean() for lists in (factual, no_match)]
    assert popularity[1] < 0.8 * popularity[0]
    assert match[1] < 0.5 * match[0]


def test_match_score_is_standardised_over_the_catalogue(split):
    categories = split.catalogue.categories.toarray()
    expected = standardize(split.train.toarray() @ categories @ categories.T + 1e-9 * np.arange(60))
    varies = np.ptp(split.train @ categories, axis=1) > 0
    actual = MatchScorer(split.train, split.catalogue, CPU)(torch.arange(len(varies)), torch.tensor([7, 2]))
    np.testing.assert_allclose(actual, expected[:, [7, 2]] * varies[:, None], atol=1e-4)


def test_mean_match_averages_the_scores_of_each_list(split):
    train, catalogue = split.train, split.catalogue
    lists = np.random.default_rng(0).random(train.shape) < 0.1
    lists[0] = False
    scores = MatchScorer(train, catalogue, CPU)(torch.arange(len(lists))).numpy()
    expected = (scores * lists).sum(axis=1) / np.maximum(lists.sum(axis=1), 1)
    np.testing.assert_allclose(compute_mean_match(CSR(lists.astype(np.float32)), train, catalogue), expected, atol=1e-4)


def test_printed_form_stays_near_uniform_and_logits_form_does_not(planted):
    uniform, printed = -np.log(len(planted.split.item_ids)), dv.SCM(form="printed").fit(planted.split, progress=False)
    assert printed.curve["validation"].max() < uniform + 0.1
    assert planted.scm.curve["validation"].max() > uniform + 0.4


@pytest.mark.slow
def test_a_first_epoch_of_many_steps_ends_above_the_uniform_likelihood(monkeypatch):
    monkeypatch.setattr("dbvae_lib.scm.BATCH_MEAN_USERS", 50_000)
    user_count, item_count = 100_000, 100  # with the mean of all users, the log-likelihood ends 0.4 below uniform
    users = np.repeat(np.arange(user_count), 8)
    clicks = (np.random.default_rng(0).random(len(users)) ** 3 * item_count).astype(int)
    items = pd.DataFrame({"item": range(item_count), "category": np.arange(item_count) % 5})
    split = make_full_train_split(dv.read(pd.DataFrame({"user": users, "item": clicks}).drop_duplicates(), items))
    assert dv.SCM(max_epochs=1).fit(split, progress=False).curve["validation"].item() > -np.log(item_count)


def test_counterfactuals_are_new_items_and_survive_saving(planted, tmp_path):
    train, lists = planted.split.train, planted.scm.counterfactuals(["M", "B"], 120)
    assert lists.shape == train.shape
    assert set(lists.sum(axis=1)) == {120}
    assert not lists.multiply(train).nnz
    np.testing.assert_array_equal(
        planted.scm.get_top_items(["B", "M"], 120)[:, :100], planted.scm.get_top_items(["M", "B"])
    )
    planted.scm.save(tmp_path)
    assert sets(dv.load_model(tmp_path).counterfactuals(["M", "B"], 120)) == sets(lists)
    with pytest.raises(ValueError, match='may hold "M" and "B"'):
        planted.scm.counterfactuals(["C"])


@pytest.mark.parametrize("use", ["inputs and targets", "targets"])
@pytest.mark.slow
def test_each_intervention_augments_its_set(split, use):
    model = dv.DBVAE(**DEEP, counterfactuals=5, counterfactual_weight=0.5, counterfactual_use=use)
    scm = model.fit(split, progress=False).submodels["scm"].fit(split, progress=False)
    data, factual = model.make_training_sets(split), [split.train, *dv.extract(split.train, split)]
    for factual_set, do, inputs, targets in zip(factual, [["M", "B"], ["M"], ["B"]], *data, strict=True):
        np.testing.assert_array_equal(targets.toarray(), (factual_set + 0.5 * scm.counterfactuals(do, 5)).toarray())
        assert sets(inputs) == sets(factual_set if use == "targets" else targets)


def test_predictions_draw_from_the_posteriors(split):
    drawn, means = (dv.SCM(draws=draws, max_epochs=2).fit(split, progress=False) for draws in (True, False))
    assert (
        drawn.posteriors.equals(means.posteriors) and (drawn.get_top_items([], 10) != means.get_top_items([], 10)).any()
    )
    with torch.no_grad():
        for variable in (drawn.network.alpha, drawn.network.beta):
            variable.log_variance.fill_(-100)
    np.testing.assert_array_equal(drawn.get_top_items([], 101)[:, :10], means.get_top_items([], 10))


@pytest.mark.slow
def test_counterfactual_training_can_fine_tune_the_trained_model(split, study, fits):
    continued = partial(dv.DBVAE, counterfactuals=5, counterfactual_start="trained")
    factual, model = (study().fitted(factory, "tiny") for factory in (dv.DBVAE, continued))
    assert sorted(fits) == ["DBVAE", "DBVAE", "SCM"]  # the first is not trained again
    scratch = study().fitted(partial(dv.DBVAE, counterfactuals=5), "tiny")
    near, far = (np.abs(other.score(split.train) - factual.score(split.train)).mean() for other in (model, scratch))
    assert 0 < near < far / 2
