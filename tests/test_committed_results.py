"""Consistency of the committed results, and of the README and the docs with them."""

import re
import runpy
from itertools import chain
from pathlib import Path

import pandas as pd
import pytest

from dbvae_lib.cli import main
from dbvae_lib.reporting import format_dataset_name, published
from dbvae_lib.study import records, searches
from dbvae_lib.study.results import read_sections
from dbvae_lib.utils import paths

ROOT = Path(__file__).parents[1]
PAPER = ROOT / "results/paper"
DATASETS = {format_dataset_name(name): name for name in published.DATASETS}
ACCURACY_METRICS = ["recall@20", "ndcg@100"]
BIASES = ["popularity_lift@20", "miscalibration@20"]


def read_tables(*names):
    return pd.concat([pd.read_csv(PAPER / f"tables/{name}.csv", dtype={"commit": str}) for name in names])


def read_markdown_table(page, first_cells):
    """The Markdown table whose header starts with these cells."""
    text = re.search(rf"^\| {re.escape(first_cells)} \|.*?\n\n", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)[0]
    header, _, *rows = ([cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in text.strip().splitlines())
    assert rows
    return pd.DataFrame(rows, columns=header)


def format_accuracy(row, prefix=""):
    values = row[[prefix + metric for metric in ACCURACY_METRICS]]
    return "" if values.isna().any() else "{:.3f} / {:.3f}".format(*values)


@pytest.fixture(scope="module")
def measured():
    return (
        read_tables("table_2", "table_3", "beyond", "controls")
        .query("seeds > 0")
        .drop_duplicates(["dataset", "model"])
        .set_index(["dataset", "model"])
    )


@pytest.mark.parametrize(
    ("name", "floors"),
    {"Mult-VAE": [0.32, 0.385], "RecVAE": [0.345, 0.408], "Backbone": [0.345, 0.408], "DB-VAE": [0.34, 0.404]}.items(),
)
def test_no_model_is_below_what_a_correct_one_reaches(measured, name, floors):
    assert (measured.loc["ml-1m"].loc[name, ACCURACY_METRICS] >= floors).all()


@pytest.mark.parametrize("name", ["MACR(VAE)", "DecRS(VAE)"])
def test_the_baselines_keep_up_with_the_backbone(measured, name):
    recall = measured.loc["ml-1m", "recall@20"]
    assert recall[name] >= recall["Backbone"] - 0.01


@pytest.mark.parametrize("directory", paths.list_committed_results(), ids=lambda directory: directory.name)
def test_index_lists_every_record_and_matches_the_tables(directory):
    sections = read_sections(directory)
    entries = [entry for section in sections for kind in ("runs", "analyses") for entry in section[kind].values()]
    assert {key for entry in entries for key in entry["records"]} == {path.stem for path in directory.glob("records/*")}
    assert all(re.fullmatch("[0-9a-f]{7}", entry["commit"]) for entry in entries)
    runs = {(section["dataset"], name): entry for section in sections for name, entry in section["runs"].items()}
    tables = [pd.read_csv(path, dtype={"commit": str}) for path in directory.glob("tables/table_[23].csv")]
    for _, row in chain.from_iterable(each.query("seeds > 0").iterrows() for each in tables):
        entry = runs[row["dataset"], row["model"]]
        seeds = [
            records.get_report(records.read_record(directory / f"records/{key}.json"), "test")
            for key in entry["records"]
        ]
        assert row["recall@20"] == pytest.approx(sum(each.summary["recall@20"] for each in seeds) / len(seeds))
        assert row["commit"] == entry["commit"]


def test_the_committed_settings_are_the_best_trials_and_no_model_had_more_trials():
    assert (
        searches.load_committed_outcomes()
        == runpy.run_path(str(ROOT / "scripts/adopt_tuning.py"))["collect_outcomes"]()
    )
    for dataset, results in searches.load_committed_outcomes().items():
        assert {outcome["tuned on"] for outcome in results.values()} == {dataset}
        assert len({outcome["trials"] for outcome in results.values()}) == 1


def test_the_committed_results_are_under_80_mb():
    files = [path for path in (ROOT / "results").glob("*/**/*") if "local" not in path.relative_to(ROOT).parts]
    assert 0 < sum(path.stat().st_size for path in files) < 80e6


@pytest.mark.slow
def test_ml_1m_is_redrawn_without_data_or_training(tmp_path):
    options = ["--redraw", "--profile=paper", "--datasets=ml-1m", "--only=03,claims"]
    assert main([*options, *(f"--{name}={tmp_path / name}" for name in ("out", "store", "data-root"))]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    for name in ("tables/table_2", "tables/verdicts", "tables/claims", "figures/paper_and_ours"):
        redrawn, committed = (
            pd.read_csv(directory / f"{name}.csv").query("dataset == 'ml-1m'").dropna(axis=1, how="all")
            for directory in (tmp_path / "out", PAPER)
        )
        assert len(committed)
        pd.testing.assert_frame_equal(redrawn, committed, check_dtype=False)


@pytest.mark.parametrize(
    ("page", "heading"),
    [("README.md", "Recall@20 / NDCG@100"), ("README.md", "our models"), ("docs/results.md", "variant or control")],
)
def test_quoted_accuracy(measured, page, heading):
    paper_results = pd.concat([published.TABLE_2, published.TABLE_3])
    outcomes = searches.load_committed_outcomes()
    table = read_markdown_table(page, heading).set_index(heading).rename(columns=DATASETS)
    for (name, dataset), cell in table.stack().items():
        if name == "seeds":
            expected = ", ".join(map(str, measured.loc[dataset, "seeds"].unique()))
        elif name == "tuning trials":
            trial_count = outcomes.get(dataset, {}).get("VAE", {"trials": 1})["trials"]
            expected = "none" if trial_count == 1 else str(trial_count)  # the first trial has the defaults
        elif name == "the paper's best":
            expected = format_accuracy(paper_results.loc[[dataset]].max(), "paper ")
        elif name.startswith("the paper's "):
            key = dataset, name.removeprefix("the paper's ")
            expected = format_accuracy(published.TABLE_2.combine_first(published.TABLE_3).loc[key], "paper ")
        elif name == "best in other papers":
            values = published.BEST_BY_OTHERS.get(dataset)
            expected = "{:.3f} / {:.3f}".format(*values) if values else ""
        else:
            expected = format_accuracy(measured.loc[dataset, name]) if (dataset, name) in measured.index else "not run"
        assert cell == expected, (name, dataset)


def test_the_readme_has_no_unchecked_table_of_numbers():
    headings = re.findall(r"^\| (.+?) \|.*\n\|-", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert headings == ["Recall@20 / NDCG@100", "our models", "in the paper", "page"]
    assert set(read_tables("table_2")["model"]) < set(read_markdown_table("README.md", headings[0]).iloc[:, 0])


def test_every_seed_is_within_the_readmes_tolerance(measured):
    stated = re.search(r"within (\S+) of the ML-1M column, .* within (\S+)\.", (ROOT / "README.md").read_text())
    [section] = [each for each in read_sections(PAPER) if each["dataset"] == "ml-1m"]
    for name in read_tables("table_2", "table_3")["model"].unique():
        means, tolerance = (
            measured.loc["ml-1m"].loc[name, ACCURACY_METRICS],
            float(stated[2 if name == "DB-VAE(CD)" else 1]),
        )
        for key in section["runs"][name]["records"]:
            seed = records.get_report(records.read_record(ROOT / f"results/paper/records/{key}.json"), "test").summary
            assert seed[ACCURACY_METRICS].tolist() == pytest.approx(means.tolist(), abs=tolerance), name


def test_quoted_published_results():
    results = read_tables("published").set_index("model")
    for name, *cells in read_markdown_table("docs/results.md", "on ML-20M").itertuples(index=False):
        assert cells == [format_accuracy(results.loc[name], prefix) for prefix in ("", "published ")], name


def test_quoted_verdicts():
    verdicts = read_tables("verdicts").fillna("").set_index(["claim", "dataset"])
    table = read_markdown_table("docs/results.md", "claim").set_index("claim").rename(columns=DATASETS)
    assert set(table.index) == set(verdicts.index.unique("claim"))
    for key, cell in table.stack().items():
        direction, size, has_collapsed = verdicts.loc[key] if key in verdicts.index else ("", "", False)
        assert cell == "; ".join(filter(None, [direction, size, "collapsed" * bool(has_collapsed)])), key


def test_quoted_comparison_at_equal_recall():
    results = read_tables("equal_recall").set_index(["dataset", "method"])
    metrics = ["recall@20", *BIASES, "item_recall@20", "coverage@20", "gini@20"]
    for dataset, name, *cells in read_markdown_table("docs/results.md", "data | method").itertuples(index=False):
        assert cells == [f"{value:z.3f}" for value in results.loc[(DATASETS[dataset], name), metrics]], (dataset, name)


def test_quoted_leakage_results():
    results = read_tables("leak").query("dataset == 'ml-1m'").set_index(["reading", "leak"])
    table = read_markdown_table("docs/results.md", "variant").set_index("variant")
    assert table.stack().to_dict() == {key: format_accuracy(row) for key, row in results.iterrows()}


def test_quoted_unbiased_test_results():
    results = pd.read_csv(ROOT / "results/ground-truth/tables/ground_truth.csv").set_index(["dataset", "method"])
    for name, *cells in read_markdown_table("docs/results.md", "on unbiased test sets").itertuples(index=False):
        kuairec, coat = (results.loc[dataset, name.split(", at ")[0]] for dataset in ("kuairec-likes", "coat"))
        assert cells == [f"{kuairec['accuracy']:.3f}", f"{kuairec['popularity']:,.0f}", f"{coat['accuracy']:.3f}"], name


def test_our_ease_has_the_published_results_on_gowalla():
    results = pd.read_csv(ROOT / "results/benchmarks/published.csv")
    assert results["ours"].tolist() == pytest.approx(results["published"].tolist(), abs=0.001)
    assert all(f"{value:.4f}" in (ROOT / "docs/results.md").read_text() for value in results["ours"])
