"""Which variants of DB-VAE run on which data set."""

import pytest

from dbvae_lib.analyses import plan


@pytest.mark.slow
def test_largest_datasets_run_one_form_and_the_others_select_on_validation(study, data, monkeypatch):
    monkeypatch.setattr(plan, "LARGEST_DATASETS", ("large",))
    uses = {name: plan.ALL_USES[name] for name in ("N = 5", plan.LARGEST_DATASETS_FORM)}
    runs, selected = plan.select_use(study(datasets={"large": data, "small": data}), uses)
    scores = runs.results("validation")["ndcg@100"]
    assert scores["large"].index.tolist() == [plan.LARGEST_DATASETS_FORM]
    assert scores["small"].nunique() == 2
    assert selected == {"large": uses[plan.LARGEST_DATASETS_FORM], "small": uses[scores["small"].idxmax()]}
