import ast
import html
import re
import shutil
import subprocess
from functools import partial

import nbformat
import pandas as pd
import pytest
from matplotlib.colors import to_hex

import dbvae_lib as dv
from dbvae_lib import reporting
from dbvae_lib.reporting import Table, report
from dbvae_lib.study import notebook_runner
from dbvae_lib.study.results import read_sections
from dbvae_lib.utils import paths
from dbvae_lib.utils.progress import UNATTENDED

NAME = r"=a_b 5% & $x^$ <b> \end"
PAPER_RESULTS = pd.DataFrame(
    {"paper recall@20": [0.5, 0.6], "paper ndcg@100": [0.7, 0.8]},
    pd.MultiIndex.from_tuples([("tiny", "EASE"), ("ml-1m", "EASE")], names=["dataset", "model"]),
)


@pytest.fixture
def runs(study):
    class LeastPopular(dv.MostPopular):
        def predict(self, inputs):
            return -super().predict(inputs)

    return study().run({"EASE": partial(dv.EASE, l2=20), "similar": partial(dv.EASE, l2=25), "worst": LeastPopular})


def make_special_character_table():
    index = pd.MultiIndex.from_tuples([(NAME, NAME), ("other", "[b]")], names=["dataset", "model"])
    return Table(pd.DataFrame({"value": ["-0.5", "\N{EN DASH}"], "title": NAME}, index), NAME, remarks=f"{NAME}\n}}")


def test_names_are_escaped_in_html_latex_and_csv(tmp_path):
    values = pd.DataFrame({"value": [-0.5], "title": [NAME]}, pd.Index([NAME], name="dataset"))
    table = Table(values, NAME).save(values, tmp_path, "t")
    assert table._repr_html_().count(html.escape(NAME)) == 3
    assert "mathjax_ignore" in table._repr_html_()
    escaped = r"=a\_b 5\% \& \$x\textasciicircum{}\$ \textless{}b\textgreater{} \textbackslash{}end"
    assert (tmp_path / "tables/t.tex").read_text().count(escaped) == 3
    assert pd.read_csv(tmp_path / "tables/t.csv").iloc[0].tolist() == [f"'{NAME}", -0.5, f"'{NAME}"]


def test_latex_is_a_float_with_a_group_of_columns_for_each_data_set(tmp_path):
    index = pd.MultiIndex.from_product([["ml-1m", "mine"], ["A", "B"]], names=["dataset", "model"])
    cells = pd.DataFrame(
        {"recall@20": ["0.1", "0.2", "-0.3", "\N{EN DASH}"], "paper recall@20": ["(0.4)", "", "", ""]}, index
    )
    table = Table(cells, "Words.", bold=cells == "0.2", underlined=cells == "0.1")
    table.unstack_datasets().save(cells, tmp_path, "t")
    lines = (tmp_path / "tables/t.tex").read_text().splitlines()
    assert {r"\begin{table}", r"\caption{Words. A dash: not run.}", r"\label{tab:t}"} < set(lines)
    assert lines[lines.index(r"\toprule") + 1 : lines.index(r"\bottomrule")] == [
        r" & \multicolumn{2}{c}{ML-1M} & mine \\",
        r"\cmidrule(lr){2-3} \cmidrule(lr){4-4}",
        r"Model & R@20 & (paper) & R@20 \\",
        r"\midrule",
        r"A & \underline{0.1} & (0.4) & $-$0.3 \\",
        r"B & \textbf{0.2} &  & -- \\",
    ]


def test_html_is_deterministic_and_marks_emphasis_with_tags():
    cells = pd.DataFrame({"value": ["0.1", "0.2"]})
    first, second = (Table(cells, bold=cells == "0.2", underlined=cells == "0.1") for _ in range(2))
    assert first._repr_html_() == second._repr_html_()
    assert "<b>0.2</b>" in first._repr_html_() and "<u>0.1</u>" in first._repr_html_()
    assert repr(first) == "Value\n_0.1_\n*0.2*"


def test_table_wider_than_a_column_spans_the_page():
    assert r"\begin{table*}" in Table(pd.DataFrame([["0.123 ± 0.004"] * 4])).to_latex("tab:wide")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_committed_tables_and_special_characters_compile_with_booktabs_alone(tmp_path):
    make_special_character_table().save(pd.DataFrame(), tmp_path, "long")
    make_special_character_table().unstack_datasets().save(pd.DataFrame(), tmp_path, "wide")
    Table(pd.DataFrame(), "An empty table.").save(pd.DataFrame(), tmp_path, "empty")
    committed = list((paths.CHECKOUT / "results").glob("*/tables/*.tex"))
    tables = "\\clearpage\n".join(path.read_text() for path in [*tmp_path.glob("tables/*.tex"), *committed])
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}\end{{document}}"
    (tmp_path / "a.tex").write_text(document)
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "a.tex"], cwd=tmp_path, capture_output=True)
    assert committed and process.returncode == 0, process.stdout


def test_results_table_underlines_ties_on_request(runs):
    table = reporting.make_results_table(runs, ["recall@20", "ndcg@100"], "", mark_ties=True)
    tied = ({"EASE", "similar"} - {runs.results().loc["tiny", "ndcg@100"].idxmax()}).pop()
    assert table.underlined["ndcg@100"].loc[lambda mask: mask].index.tolist() == [("tiny", tied)]


def test_accuracy_table_marks_the_best_and_shows_the_seeds_and_paper_results(runs):
    table = reporting.make_accuracy_table(runs, PAPER_RESULTS, "")
    ndcg = runs.results().loc["tiny", "ndcg@100"]
    assert table.bold["tiny", "ndcg@100"].loc[lambda mask: mask].index.tolist() == [ndcg.idxmax()]
    assert not table.underlined.any(axis=None) and table.cells.loc["Seeds"].tolist() == ["1", "", "", ""]
    assert table.cells.loc["EASE", "tiny"].tolist()[2:] == [f"{ndcg['EASE']:.3f}", "(0.700)"]
    assert table.cells.columns.unique(0).tolist() == ["tiny"]


def test_paper_results_on_other_data_have_their_own_column_group(runs):
    cells = reporting.make_accuracy_table(runs, PAPER_RESULTS.drop("tiny", level="dataset"), "").cells
    assert cells.loc["EASE", "The paper's ML-1M"].tolist() == ["(0.600)", "(0.800)"]
    assert cells["tiny"].columns.tolist() == ["recall@20", "ndcg@100"]


def test_other_data_in_a_study_changes_no_comparison(runs):
    copy = type(runs)([("copy", model) for _, model in runs.asked])
    for (_, model), seeds in runs.finished.items():
        copy.add(("copy", model), seeds, "stored")
    alone, together = runs.compare("EASE"), (runs | copy).compare("EASE")
    pd.testing.assert_frame_equal(together.query("dataset == 'tiny'"), alone)
    assert len(together) == 2 * len(alone) == 8


@pytest.mark.parametrize(("datasets", "width"), [([NAME], 3.33), ([NAME, "b", "c"], 7)])
@pytest.mark.slow
def test_figure_has_its_printed_width_and_one_legend_outside_the_panels(tmp_path, datasets, width):
    values = pd.DataFrame([(name, x, x, 0.1) for name in datasets for x in (0, 1)], columns=["dataset", "x", "y", "se"])
    layers = [reporting.make_layer(values, panel, "x", "y", label="DB-VAE", se="se") for panel in "ab"]
    grid = reporting.plot_facets(layers, {"a": {}, "b": {}})
    reporting.save_figure(grid, values, tmp_path, "f", "")  # $x^$ would fail as a formula
    pdf, [legend] = (tmp_path / "figures/f.pdf").read_bytes(), grid.figure.legends
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == pytest.approx(72 * width)
    assert b"/Subtype /Image" not in pdf and b"Type3" not in pdf
    assert [text.get_text() for text in legend.texts] == ["DB-VAE"] and grid.axes[0, 0].get_title() == NAME
    assert not any(legend.get_window_extent().overlaps(axes.get_window_extent()) for axes in grid.axes.flat)
    assert {to_hex(axes.lines[0].get_color()) for axes in grid.axes.flat} == {"#d55e00"}
    assert sorted(path.name for path in (tmp_path / "figures").iterdir()) == ["f.csv", "f.pdf", "f.png"]


def test_figure_draws_the_given_intervals_and_a_distinct_style_per_series():
    values = pd.DataFrame({"dataset": "d", "model": ["DB-VAE", "RecVAE"] * 2, "x": [0, 0, 1, 1], "y": 1, "error": 0.5})
    layers = [reporting.make_layer(values, name, "x", "y", hue="model", **{name: "error"}) for name in ("se", "margin")]
    band_axes, bar_axes = reporting.plot_facets(layers, {"se": {}, "margin": {}}).axes.flat
    assert band_axes.dataLim.intervaly == pytest.approx([1 - 0.5 * reporting.Z95, 1 + 0.5 * reporting.Z95])
    assert bar_axes.dataLim.intervaly == pytest.approx([0.5, 1.5])
    assert [(line.get_marker(), line.is_dashed()) for line in band_axes.lines] == [("o", False), ("s", True)]


def test_figure_omits_what_was_not_run(tmp_path, capsys):
    values = pd.DataFrame({"dataset": ["d", "e"], "x": 0, "a": [1, 2], "b": [1, None]})
    panels = {name: {} for name in "abc"}
    grid = reporting.plot_facets([reporting.make_layer(values, name, "x", name) for name in panels], panels)
    assert [[axes.axison for axes in row] for row in grid.axes] == [[True, True], [True, False]]
    assert [text.get_text() for text in grid.axes[1, 1].texts] == ["not run"]
    empty = pd.DataFrame({"dataset": []})
    grid = reporting.plot_facets([reporting.make_layer(empty, "a", "x", "a", hue="model")], panels)
    reporting.save_figure(grid, empty, tmp_path, "f", "A caption.", {"ml-20m": "No data."})
    output = capsys.readouterr().out
    assert "Not run on ML-20M: this figure. No data." in output and "A caption." not in output


def test_estimates_show_errors_and_what_was_not_run():
    results = pd.DataFrame({"recall": [0.3512, None], "recall se": [0.0071, None], "not run": ["", "no data"]})
    assert reporting.format_estimates(results, ["recall"])["recall"].tolist() == ["0.351 ± 0.007", "\N{EN DASH}"]


def test_differences_omit_what_is_unknown():
    text = reporting.format_differences(pd.Series([0.012, -0.5, None]), pd.Series([0.016, None, None]))
    assert text.tolist() == ["+0.012 ± 0.004", "-0.500", ""]


def test_comparisons_and_changes_are_formatted_as_sentences():
    rows = pd.DataFrame(
        {"model": list("ABCD"), "difference": [-1, 1, -1, 1], "significant": [True, True, False, False]}
    ).assign(metric="recall@20", p=[0.01, 0.01, 0.5, 0.5])
    assert reporting.format_comparison(rows) == "beats A, loses to B, and is not significantly different from C and D"
    assert reporting.format_comparison(rows[:1]) == "beats A"
    changes = [reporting.format_change(*pair) for pair in [(0.5, 0.4), (-0.001, 0.001), (-0.2, 0.1), (float("nan"), 1)]]
    rise = "rises from -0.20 to 0.10 (no further from 0)"
    assert changes == ["falls from 0.50 to 0.40", "stays at 0.00", rise, "was not measured"]


@pytest.mark.parametrize("path", notebook_runner.select_notebooks()[1:], ids=lambda path: path.stem)
def test_a_notebook_has_its_answer_at_the_top_and_links_to_the_next(path):
    question, top, *middle, answer, last = nbformat.read(path, as_version=4).cells
    assert "stderr" not in [output.get("name") for cell in middle for output in cell.get("outputs", ())]
    assert "?**" in question.source
    assert top.outputs[0].data == answer.outputs[-1].data
    assert "appears here" not in top.outputs[0].data["text/plain"]
    assert (path.parent / re.findall(r"\]\((.+?)\)", last.source)[-1]).exists()


def test_the_start_page_links_to_every_notebook():
    start, *others = notebook_runner.select_notebooks()
    text = " ".join(cell.source for cell in nbformat.read(start, as_version=4).cells)
    linked = {start.parent / link for link in re.findall(r"\]\(([\w/]+\.\w+)\)", text)}
    assert linked == {*others, start.with_name("method.svg"), start.with_name("bibliography.md")}
    committed = re.findall(r"\]\(\.\./(results/.+?)\)", text)
    assert "results/paper/report.ipynb" in committed and all((paths.CHECKOUT / link).exists() for link in committed)


@pytest.mark.parametrize("path", sorted(paths.NOTEBOOKS.glob("0[1-7]*.ipynb")), ids=lambda path: path.stem)
def test_the_papers_notebooks_have_few_parameters_and_only_documented_imports(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    [parameters] = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ())]
    assert len(parameters.splitlines()) <= 5
    source = "\n".join(cell.source for cell in cells)
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    imports = [node for node in imports if node.module.startswith("dbvae_lib")]
    assert {node.module for node in imports} <= {"dbvae_lib", "dbvae_lib.reporting"}
    names = {alias.name for node in imports for alias in node.names}
    names |= set(re.findall(r"\b(?:analyses|reporting|extraction|scm)\.(\w+)", source))
    reference = (paths.CHECKOUT / "docs/reference.md").read_text()
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []


def test_an_interactive_answer_is_a_widget_that_holds_the_latest_text(monkeypatch):
    monkeypatch.delenv(UNATTENDED, raising=False)
    answer = reporting.Answer()
    for text in ("first", "second <b>"):
        answer.update({"shop": text})
    assert "second &lt;b&gt;" in answer._widget.value and "first" not in answer._widget.value


def test_the_row_names_are_the_pinned_column():
    table = make_special_character_table()
    assert "labels-2" in table._repr_html_() and "labels-1" in table.unstack_datasets()._repr_html_()
    assert re.findall(r'<td class="[^"]*col1" *>(.*?)</td>', table._repr_html_()) == [html.escape(NAME), "[b]"]


def test_the_report_is_one_file_with_the_verdicts_first_and_no_code(tmp_path):
    assert report.write_report(tmp_path, [], [], "sample") is None
    shutil.copytree(paths.NOTEBOOKS, tmp_path / "notebooks")
    page = report.write_report(tmp_path, paths.list_committed_results(), ["sample"], "sample").read_text()
    [section] = [each for each in read_sections(paths.CHECKOUT / "results/sample") if each["dataset"] == "sample"]
    assert section["runs"]["DB-VAE"]["commit"] in page  # other directories have the sample too, under another profile
    markers = ["inconclusive", "Held-out users", "Figure 1. ", "Table 2)", "Table 3)", "Figure 5. ", "Figure 6. "]
    positions = [
        page.index(text) for text in [*markers, "Our two models", "KuaiRec", "How the results were made", "Holm 1979"]
    ]
    assert positions == sorted(positions)
    assert "<script" not in page and "import " not in page
    assert set(re.findall(r'(?:src|href)="(.{5}|#)', page.replace('"#', '"#    '))) == {"data:", "#    "}
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r'id="([^"]+)"', page))
