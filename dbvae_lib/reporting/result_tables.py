"""The tables that several notebooks build from a study's runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from dbvae_lib.evaluation.metrics import compute_objective, format_metric_label
from dbvae_lib.evaluation.significance import ACCURACY_METRICS, get_per_user_column
from dbvae_lib.reporting.tables import NOT_RUN, SHORT_HEADINGS, Table
from dbvae_lib.reporting.text import format_dataset_name, join_names
from dbvae_lib.study.records import get_report
from dbvae_lib.study.runs import Runs


def format_estimates(
    results: pd.DataFrame, columns: Sequence[str], with_errors: bool = True, digits: int = 3
) -> pd.DataFrame:
    """Format `columns` as text: "0.351 ± 0.007" if there is a "<column> se", and a dash in a row that was not run."""

    def format_cell(row: pd.Series, column: str) -> str:
        if pd.isna(row[column]):
            return NOT_RUN if row.get("not run") and not column.startswith("paper") else ""
        standard_error = row.get(f"{column} se") if with_errors else None
        return f"{row[column]:z.{digits}f}" + ("" if pd.isna(standard_error) else f" ± {standard_error:.{digits}f}")

    rows = [[format_cell(row, column) for column in columns] for _, row in results.iterrows()]
    return pd.DataFrame(rows, results.index, list(columns))


def format_differences(values: pd.Series, upper_bounds: pd.Series) -> pd.Series:
    """Format each difference with its margin of error, as "+0.012 ± 0.004". NaN values are omitted."""
    margins = (upper_bounds - values).map(" ± {:.3f}".format, na_action="ignore")
    return values.map("{:+z.3f}".format, na_action="ignore").astype(str).fillna("") + margins.astype(str).fillna("")


def format_seed_counts(runs: Runs) -> dict[str, str]:
    """Return, by data set, the number of seeds of its finished rows: "1 seed", "5 seeds" or "2-5 seeds"."""
    ranges = _format_seed_ranges(runs)
    return {dataset: "1 seed" if count == "1" else f"{count} seeds" for dataset, count in ranges.items()}


def _format_seed_ranges(runs: Runs) -> dict[str, str]:
    counts = runs.results().query("seeds > 0").groupby("dataset", sort=False)["seeds"].agg(["min", "max"])
    return {dataset: f"{low}" if low == high else f"{low}-{high}" for dataset, low, high in counts.itertuples()}


def make_results_table(runs: Runs, columns: Sequence[str], description: str, mark_ties: bool = False) -> Table:
    """One row per run, with the most accurate in bold. `mark_ties` underlines those not significantly below it."""
    results = runs.results()
    is_best, is_tied = _find_best_and_tied(runs, results[list(ACCURACY_METRICS)], test_ties=mark_ties)
    caption = f"{description} {_describe_evaluation(runs)} Bold: the highest mean."
    if mark_ties:
        caption += (
            " Underlined: not significantly below it (a paired t-test over users and seeds, with Holm's correction, "
            "at 5%). As the test is paired, a small but consistent difference can be significant where a larger one "
            "is not."
        )
    headings = {name: format_metric_label(name).removesuffix("@20") for name in columns if name not in ACCURACY_METRICS}
    cells = format_estimates(results, columns, with_errors=False).rename(columns=headings)
    return Table(cells, caption, is_best, is_tied, runs.format_notes())


def make_export_table(
    runs: Runs,
    rows: Sequence[str] | Mapping[str, str] | None,
    metrics: list[str],
    caption: str | None,
    raw: bool,
    digits: int,
) -> Table:
    """Return the table of `Runs.to_latex`, which documents the arguments."""
    models = list(dict.fromkeys(model for _, model in runs.asked))
    names = models if rows is None else [rows] if isinstance(rows, str) else list(rows)
    printed_names = list(rows.values()) if isinstance(rows, Mapping) else names
    if not names or not set(names) <= set(models) or len(set(printed_names)) < len(names):
        raise ValueError(f"rows must be one or more distinct names from {models}, not {rows!r}.")
    if type(digits) is not int or digits < 0:
        raise ValueError(f"digits must be an integer of at least 0, not {digits!r}.")
    runs = runs.only(names)
    results = runs.results()
    for key, report in runs.reports().items():
        recorded = [name for name in report.summary.index if name in results]
        if missing := [name for name in metrics if name not in recorded]:
            raise ValueError(
                f"metrics={missing} was not recorded for {key}. Pass it to dv.Study. Recorded metrics: {recorded}."
            )
    results = results.reindex(columns=[*metrics, "not run"])  # if no row ran, a metric may have no column
    is_best, is_tied = _find_best_and_tied(runs, results[metrics])
    cells = format_estimates(results, metrics, with_errors=False, digits=digits)
    index = pd.MultiIndex.from_product([results.index.unique("dataset"), names], names=results.index.names)
    cells, is_best, is_tied = (
        frame.reindex(index)
        .rename(index=dict(zip(names, printed_names, strict=True)), level="model")
        .rename(columns={name: format_metric_label(name) for name in SHORT_HEADINGS})  # disables the abbreviations
        for frame in (cells, is_best, is_tied)
    )
    description = (
        f"{_describe_evaluation(runs)} Bold: the best. Underlined: not significantly different from it (a paired "
        "t-test over users and seeds, with Holm's correction, at 5%)."
    )
    table = Table(cells.fillna(NOT_RUN), description, is_best, is_tied, runs.format_notes(), raw_row_names=raw)
    if caption is not None:
        table = replace(table, caption=caption, raw_caption=raw, remarks=f"{description} {table.remarks}")
    return table.unstack_datasets()


def _find_best_and_tied(runs: Runs, values: pd.DataFrame, test_ties: bool = True) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return masks of each data set's best `values`, and of those that a paired test cannot distinguish from them.

    Each metric has its own direction. One with no per-user values, such as coverage, has no test and no ties.
    """
    tested_metrics = []
    if seed_records := next(iter(runs.finished.values()), None):
        report = get_report(seed_records[0], "test")
        values = values.apply(lambda column: compute_objective(column, report.get_direction(column.name)))
        tested_metrics = [name for name in values if test_ties and get_per_user_column(name) in report.per_user]
    is_best = values == values.groupby("dataset").transform("max")
    is_tied = values.notna() & ~is_best & values.columns.isin(tested_metrics)
    if tested_metrics:
        for row in runs.compare(metrics=tested_metrics).query("significant").itertuples():
            is_tied.loc[(row.dataset, row.model), row.metric] = False
    return is_best, is_tied


def make_accuracy_table(runs: Runs, paper_results: pd.DataFrame, description: str) -> Table:
    """The paper's layout: a row per model and a group of columns per data set, with `paper_results` beside ours."""
    table = make_results_table(runs, ACCURACY_METRICS, f"{description} R@20 is Recall@20 and N@100 is NDCG@100.")
    paper_cells = paper_results.map("({:.3f})".format)
    columns = [prefix + metric for metric in ACCURACY_METRICS for prefix in ("", "paper ")]
    cells = table.cells.join(paper_cells)[columns].fillna("")
    caption = f"{table.caption} In parentheses: the results of Guo et al. (2023)."
    if (cells[paper_cells.columns] == "").all(axis=None):
        caption += " They are on other data, and are shown for reference only."
        ml_1m_cells = paper_cells.loc["ml-1m"].set_axis(ACCURACY_METRICS, axis=1)
        cells = pd.concat([cells, pd.concat({"The paper's ML-1M": ml_1m_cells}, names=["dataset"])])
    for dataset, count in _format_seed_ranges(runs).items():
        cells.loc[(dataset, "Seeds"), ACCURACY_METRICS[0]] = count
    return replace(table, cells=cells, caption=caption).unstack_datasets()


def make_bias_table(runs: Runs) -> Table:
    caption = (
        "The two biases of each user's top 20; for both, 0 is unbiased. Lift: the items' popularity relative to the "
        "user's history, where 0.5 is 50% more. Miscal.: the KL divergence between the category distributions of "
        f"history and list. {_describe_evaluation(runs)}"
    )
    cells = format_estimates(runs.results(), ["popularity_lift@20", "miscalibration@20"], with_errors=False, digits=2)
    return Table(cells, caption).unstack_datasets()


def make_settings_table(searches: pd.DataFrame) -> Table:
    """Format a result of `study.searches.table()`."""
    if searches.empty:
        return Table(searches, remarks="No search has been run on this data, so every model has its defaults.")
    cells = searches.assign(**format_estimates(searches, ["first", "best"]))
    cells["settings"] = [", ".join(f"{name} {value}" for name, value in best.items()) for best in searches["settings"]]
    if "at a bound" in cells:
        cells["at a bound"] = cells["at a bound"].map(", ".join, na_action="ignore").fillna("not recorded")
    caption = (
        "The selected hyperparameters. The first trial has the defaults, so a search of one trial is no tuning. Trials "
        "that are not complete were pruned. First and best are NDCG@100 on validation users, with the first seed."
    )
    return Table(cells, caption)


def _describe_evaluation(runs: Runs) -> str:
    counts = [f"{count} on {format_dataset_name(dataset)}" for dataset, count in format_seed_counts(runs).items()]
    return " ".join([f"Test users, with {join_names(counts, default='no seeds')}.", *runs.describe_departures()])
