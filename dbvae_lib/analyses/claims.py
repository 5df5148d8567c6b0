"""The paper's claims as differences between two rows of a study, each with a verdict on its direction and its size.

A claim's hypotheses on one data set are one Holm family. The families are fixed here, so a verdict does not depend on
the other rows of a table, and every notebook reports the same one.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from dbvae_lib.analyses.plan import SWEEP_ROWS
from dbvae_lib.baselines.popular import MostPopular
from dbvae_lib.data.splitting import Split
from dbvae_lib.evaluation.groups import group_by_history_length
from dbvae_lib.evaluation.metrics import format_metric_label
from dbvae_lib.evaluation.report import Report
from dbvae_lib.evaluation.significance import (
    ACCURACY_METRICS,
    SIGNIFICANCE_LEVEL,
    Difference,
    adjust_holm,
    estimate_difference,
    get_values_by_seed,
)
from dbvae_lib.reporting import Table, format_differences, published
from dbvae_lib.reporting.tables import NOT_RUN
from dbvae_lib.study.runs import Runs
from dbvae_lib.study.study import Study

# A claim requires all its hypotheses, so it gets the first of these verdicts that any of them has.
DIRECTIONS = ["contradicted", "not run", "inconclusive", "supported"]
SIZES = ["smaller", "larger", "as reported", ""]  # "" if the paper reports no value
SPARSEST_RECALL, SPARSEST_RECALL_GAP = "Recall@20 of octile 1", "Recall@20 of octile 1 minus the rest"

type Hypothesis = tuple[str, str, str]  # the row that is claimed to be higher, the lower row, and the metric


class Claim(NamedTuple):
    name: str
    higher: Sequence[str]
    lower: Sequence[str]
    metrics: Sequence[str] = ACCURACY_METRICS
    is_sparse: bool | None = None  # the data sets that it applies to; None is all

    @property
    def hypotheses(self) -> list[Hypothesis]:
        return list(product(self.higher, self.lower, self.metrics))


# "(our test)" marks our operationalisation: the paper has no backbone row, and measures neither bias.
CLAIMS = [
    Claim("DB-VAE beats each baseline", ["DB-VAE"], ["Mult-VAE", "RecVAE", "MACR(VAE)", "DecRS(VAE)"]),
    Claim("Debiasing improves the backbone (our test)", ["DB-VAE"], ["Backbone"]),
    Claim("Both biases fall (our test)", ["Backbone"], ["DB-VAE"], ["popularity_lift@20", "miscalibration@20"]),
    Claim("Removing both biases beats removing one", ["DB-VAE"], ["DB-VAE(P)", "DB-VAE(M)"]),
    Claim("Counterfactual data hurts on dense data", ["DB-VAE"], ["DB-VAE(CD)"], is_sparse=False),
    Claim("Counterfactual data helps on sparse data", ["DB-VAE(CD)"], ["DB-VAE"], is_sparse=True),
    Claim("It helps the sparsest users most", ["DB-VAE(CD)"], ["DB-VAE"], [SPARSEST_RECALL, SPARSEST_RECALL_GAP]),
    Claim("Accuracy peaks at the paper's k", ["DB-VAE"], ["k = 0.1", "k = 0.9"], ["recall@20"]),
]
_PAPER_RESULTS = published.TABLE_2.combine_first(published.TABLE_3).stack()
_COLUMNS = ["dataset", "claim", "higher", "lower", "metric", "paper", "ours", "low", "high", "direction", "size"]


def evaluate_claims(study: Study, runs: Runs) -> pd.DataFrame:
    """Test each claim whose rows were all requested in `runs`.

    Args:
        study: The study that produced `runs`.
        runs: Rows under the names that `CLAIMS` uses.

    Returns:
        A row per data set and hypothesis: the paper's difference, ours with its 95% confidence interval, the verdicts
        "direction" and "size", and whether one of the two models has "collapsed".
    """
    row_names = {name for _, name in runs.asked}
    claims = [claim for claim in CLAIMS if {*claim.higher, *claim.lower} <= row_names]
    densities = study.analyse(_compute_density, analysis_name="density")
    runs |= study.run({"Most popular": MostPopular})
    reports, rows = runs.reports(), []
    for density, claim in product(densities.itertuples(), claims):
        if claim.is_sparse not in (None, density.density < published.MAX_SPARSE_DENSITY):
            continue
        dataset, hypotheses = density.dataset, claim.hypotheses
        measured = [
            _measure_difference(reports.get((dataset, higher)), reports.get((dataset, lower)), metric)
            for higher, lower, metric in hypotheses
        ]
        reported = [_get_paper_difference(dataset, *hypothesis) for hypothesis in hypotheses]
        verdicts = zip(decide_directions(measured), decide_sizes(measured, reported), strict=True)
        for hypothesis, paper, ours, verdict in zip(hypotheses, reported, measured, verdicts, strict=True):
            has_collapsed = any(runs.has_collapsed((dataset, name), "DB-VAE") for name in hypothesis[:2])
            rows.append([dataset, claim.name, *hypothesis, paper, ours.value, *ours.interval, *verdict, has_collapsed])
    return pd.DataFrame(rows, columns=[*_COLUMNS, "collapsed"])


def _compute_density(split: Split) -> pd.DataFrame:
    return pd.DataFrame({"density": [split.train.nnz / np.prod(split.train.shape)]})


def _measure_difference(higher: Report | None, lower: Report | None, metric: str) -> Difference:
    if higher is None or lower is None:
        return Difference(np.nan, np.nan, np.nan)
    return estimate_difference(compute_user_values(higher, metric), compute_user_values(lower, metric))


def _get_paper_difference(dataset: str, higher: str, lower: str, metric: str) -> float:
    high, low = (_PAPER_RESULTS.get((dataset, name, f"paper {metric}"), np.nan) for name in (higher, lower))
    return high - low


def compute_user_values(report: Report, metric: str) -> np.ndarray:
    """Return an array of shape (seeds, users) whose NaN-mean is `metric`."""
    if metric not in (SPARSEST_RECALL, SPARSEST_RECALL_GAP):
        return get_values_by_seed(report, metric)
    recall = get_values_by_seed(report, "recall@20")
    groups = group_by_history_length(report.per_user).reindex(report.per_user.index)
    is_sparsest = (groups == 1).to_numpy()
    if metric == SPARSEST_RECALL:
        return np.where(is_sparsest, recall, np.nan)
    # Contrast weights of the two groups. They sum to 0, so centering reduces the variance and keeps the mean.
    share = is_sparsest.sum() / groups.count()
    weights = np.where(is_sparsest, 1 / share, -1 / (1 - share))
    return weights * (recall - np.nanmean(recall, axis=1, keepdims=True))


def _compare_with_expected(measured: Sequence[Difference], expected: Sequence[float]) -> np.ndarray:
    """Return 1 or -1 for each difference that is significantly above or below `expected`, and otherwise 0.

    A test that cannot be made counts with p = 1, so that the family keeps its size.
    """
    pairs = list(zip(measured, expected, strict=True))
    p_values = np.nan_to_num([ours.compute_p_value(value) for ours, value in pairs], nan=1)
    signs = np.nan_to_num(np.sign([ours.value - value for ours, value in pairs]))
    return (signs * (adjust_holm(p_values) < SIGNIFICANCE_LEVEL)).astype(int)


def decide_directions(measured: Sequence[Difference]) -> list[str]:
    """Test one claim's differences against 0."""
    labels = {1: "supported", -1: "contradicted", 0: "inconclusive"}
    signs = _compare_with_expected(measured, [0] * len(measured))
    return ["not run" if np.isnan(ours.value) else labels[sign] for ours, sign in zip(measured, signs, strict=True)]


def decide_sizes(measured: Sequence[Difference], reported: Sequence[float]) -> list[str]:
    """Test one claim's differences against the paper's, which are NaN where it reports none."""
    labels, signs = {1: "larger", -1: "smaller", 0: "as reported"}, _compare_with_expected(measured, reported)
    return [
        "" if np.isnan(ours.standard_error + paper) else labels[sign]
        for ours, paper, sign in zip(measured, reported, signs, strict=True)
    ]


def summarize_verdicts(tests: pd.DataFrame) -> pd.DataFrame:
    """Reduce the result of `evaluate_claims` to a row per data set and claim."""
    return tests.groupby(["dataset", "claim"], sort=False).agg(
        direction=("direction", lambda verdicts: min(verdicts, key=DIRECTIONS.index)),
        size=("size", lambda verdicts: min(verdicts, key=SIZES.index)),
        collapsed=("collapsed", "any"),
    )


def make_verdict_table(verdicts: pd.DataFrame) -> Table:
    """Format the result of `summarize_verdicts`."""
    directions = verdicts["direction"].mask(verdicts["collapsed"], verdicts["direction"] + "*")
    cells = pd.DataFrame({"direction": directions.replace("not run", NOT_RUN), "size": verdicts["size"]})
    caption = (
        "The claims of Guo et al. (2023). Direction: supported if every required difference is significantly above 0, "
        "and contradicted if one is significantly below. Size: our differences against the paper's, where it reports "
        "them. The paper has no backbone row and measures no bias, so two tests are ours."
    )
    if verdicts["collapsed"].any():
        caption += " *Training collapsed, which says little about the method."
    table = Table(cells, caption).unstack_datasets()
    names = [claim.name for claim in CLAIMS if claim.name in table.cells.index]
    return Table(table.cells.loc[names], caption)


def make_hypothesis_table(tests: pd.DataFrame) -> Table:
    """Format the result of `evaluate_claims`, with a row per hypothesis."""
    labels = {"difference": _format_pairs(tests), "metric": tests["metric"].map(format_metric_label)}
    tests = tests.assign(**labels).set_index(["dataset", *labels])
    ours = format_differences(tests["ours"], tests["high"]).mask(tests["direction"] == "not run", NOT_RUN)
    cells = pd.DataFrame({"ours": ours, "paper": tests["paper"].map("{:+z.3f}".format, na_action="ignore")}).fillna("")
    caption = (
        "The differences that the paper's claims require to be above 0, on test users, with the 95% confidence "
        "interval over users and seeds. Bold: significantly different from 0, after Holm's correction within the claim."
    )
    is_significant = tests["direction"].isin(["supported", "contradicted"]).to_frame("ours")
    return Table(cells, caption, is_significant).unstack_datasets()


def describe_verdicts(tests: pd.DataFrame, dataset: str) -> str:
    """Return a sentence for each of the claims in `tests` on `dataset`, with the hypothesis that decides it."""
    tests, sentences = tests[tests["dataset"] == dataset], []
    for (_, claim), verdict in summarize_verdicts(tests).iterrows():
        text = f"\N{LEFT DOUBLE QUOTATION MARK}{claim}\N{RIGHT DOUBLE QUOTATION MARK} is {verdict['direction']}"
        if verdict["direction"] != "not run":
            deciding = tests[(tests["claim"] == claim) & (tests["direction"] == verdict["direction"])]
            deciding = deciding.assign(pair=_format_pairs(deciding)).loc[deciding["ours"].idxmin()]
            reported = "" if np.isnan(deciding["paper"]) else f", where the paper has {deciding['paper']:+.3f}"
            metric = format_metric_label(deciding["metric"])
            text += f": {deciding['pair']} is {deciding['ours']:+z.3f} in {metric}{reported}"
        sentences.append(text + (" (training collapsed)." if verdict["collapsed"] else "."))
    return " ".join(sentences)


def _format_pairs(tests: pd.DataFrame) -> pd.Series:
    lower = tests["lower"].replace({name: f"DB-VAE({name})" for name in SWEEP_ROWS})
    return tests["higher"] + " \N{MINUS SIGN} " + lower
