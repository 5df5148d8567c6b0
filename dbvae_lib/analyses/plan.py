"""Which variants of DB-VAE run on which data set: the uses of counterfactual data, and the sweep over k."""

from collections.abc import Mapping
from functools import partial, reduce
from operator import or_

from dbvae_lib.dbvae import DBVAE
from dbvae_lib.study.profiles import LARGEST_DATASETS
from dbvae_lib.study.runs import Runs
from dbvae_lib.study.study import Study

type Uses = Mapping[str, partial[DBVAE]]

_printed_form = partial(DBVAE, counterfactuals=100)
_logits_form = partial(_printed_form, scm_form="logits")
_targets_only = partial(_logits_form, counterfactual_use="targets")
LARGEST_DATASETS_FORM = "N = 100, Eq. 16 with logits, fold-in"  # validation selects it on ML-1M and AliShop-7C
# The paper's N = 100 as a plain union. Continued training is not among them: validation stops it after one epoch.
PAPER_FORMS: Uses = {
    "N = 100, Eq. 16 as printed": _printed_form,
    "N = 100, Eq. 16 with logits": _logits_form,
    "N = 100, Eq. 16 as printed, fold-in": partial(_printed_form, counterfactual_fold_in=True),
    LARGEST_DATASETS_FORM: partial(_logits_form, counterfactual_fold_in=True),
}
ALL_USES: Uses = {
    **PAPER_FORMS,
    "N = 100, going on from DB-VAE": partial(_printed_form, counterfactual_start="trained"),
    "N = 5": partial(_logits_form, counterfactuals=5),
    "N = 100, targets only, weight 0.1": partial(_targets_only, counterfactual_weight=0.1),
    "N = 5, targets only, weight 0.3": partial(_targets_only, counterfactuals=5, counterfactual_weight=0.3),
}

SWEEP_ROWS = {f"k = {k}": k for k in DBVAE.ranges["k"]}
SHORT_SWEEP_KS = {"ml-20m": (0.1, 0.3, 0.5, 0.7, 0.9), "amazon-book": (0.1, 0.4, 0.7, 0.9)}


def exclude_largest(study: Study) -> Study:
    """Return `study` without ML-20M and Amazon-book, on which the additional rows are not run."""
    return study.only(label for label in study.labels if label not in LARGEST_DATASETS)


def run_sweep(study: Study, seeds: int | None = None) -> Runs:
    """Run DB-VAE at each k of `SWEEP_ROWS`. The largest data sets have only their `SHORT_SWEEP_KS`."""
    sweeps = []
    for label in study.labels:
        ks = SHORT_SWEEP_KS.get(label, SWEEP_ROWS.values())
        models = {name: partial(DBVAE, k=k) for name, k in SWEEP_ROWS.items() if k in ks}
        sweeps.append(study.only(label).run(models, seeds))
    return reduce(or_, sweeps)


def select_use(study: Study, uses: Uses) -> tuple[Runs, dict[str, partial[DBVAE]]]:
    """Return the first seed's run of each use, and for each data set the use with the best validation NDCG@100.

    On the largest data sets, only `LARGEST_DATASETS_FORM` is run.
    """
    common = {LARGEST_DATASETS_FORM: PAPER_FORMS[LARGEST_DATASETS_FORM]}
    others = {name: use for name, use in uses.items() if name not in common}
    runs = study.run(common, seeds=1) | exclude_largest(study).run(others, seeds=1)
    return runs, {dataset: uses[name] for dataset, name in runs.select_best(uses).items()}
