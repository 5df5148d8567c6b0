"""The report on an output directory: the answers, tables and figures of its executed notebooks, on one page."""

import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from dbvae_lib.reporting.html import write_page
from dbvae_lib.reporting.tables import Table
from dbvae_lib.reporting.text import format_dataset_name, join_names, make_text_bundle
from dbvae_lib.study.profiles import UNBIASED_TEST_DATASETS
from dbvae_lib.study.records import Record, read_record
from dbvae_lib.study.results import Index, Section, read_sections
from dbvae_lib.utils.files import write_atomically
from dbvae_lib.utils.paths import NOTEBOOKS

CELL_TAG = "report"  # marks the notebook cells that the report includes
METADATA_KEY = "dbvae"  # the notebook metadata key that identifies the data behind its outputs
CHAPTERS = {
    "The verdicts": ["beyond/claims"],
    "The paper, table by table": ["0[1-7]_*"],
    "Beyond the paper": ["beyond/controls", "beyond/debiasing_frontier", "beyond/ground_truth"],
}
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}  # or JupyterLab asks for one
BIBLIOGRAPHY = NOTEBOOKS / "bibliography.md"
TITLE = "DB-VAE, rebuilt and tested"
_INTRODUCTION = """# {}

DB-VAE (Guo et al. 2023, arXiv 2306.15961) is a recommender that aims to remove both popularity bias and amplified
subjective bias. This report compares the paper's claims with the measurements of the dbvae project, which is
independent of its authors. "DB-VAE" is our interpretation of the paper, and the *backbone* is the same network with
nothing subtracted.

{}"""
_METHOD = """## Method

Whole users are held out. Every hyperparameter and epoch is selected on the validation set, and results are reported on
the test set. Each comparison is a paired t-test over users and seeds, with Holm's correction at 5% within one claim.
With one seed it is about the trained models, and not the methods. The paper leaves many details unspecified, and we do
not know what its authors ran; the project's `docs/method.md` lists our choices.
Under the paper profile, networks on large catalogues train for a fixed number of epochs, which may end before they
converge, and DB-VAE learns more slowly than its backbone; notebook 3 has the learning curves.
On ML-20M, an artefact of our causal model fills the counterfactual lists with a few hundred rare items (notebook 4), so
the size of DB-VAE(CD)'s loss there says little about the paper's method.
Beside this report, `tables/` has each table as LaTeX and CSV, `figures/` each figure as PDF, and `notebooks/` the code
and further results.
"""


def stamp_notebook(
    path: Path, sources: Sequence[Path], datasets: Sequence[str], profile: str, settings: dict[str, Any]
) -> None:
    """Add to an executed notebook's metadata the split fingerprint of each data set, from the first index with it."""
    splits = {}
    for dataset in datasets:
        sections = (Index(directory, profile, settings).get_section(dataset) for directory in sources)
        if section := next(filter(None, sections), None):
            splits[dataset] = section["split"]
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata[METADATA_KEY] = {"profile": profile, "splits": splits, "finished": datetime.now(UTC).isoformat()}
    with write_atomically(path) as temporary_path:
        nbformat.write(notebook, temporary_path)


def write_report(output_directory: Path, sources: Sequence[Path], datasets: Sequence[str], profile: str) -> Path | None:
    """Write `report.html`, and `report.ipynb` for GitHub, if any executed notebook has a tagged cell.

    `sources` are the directories from which the notebooks may have read records of `datasets`, in order of precedence.
    """
    paths = {
        name: [path for pattern in patterns for path in sorted(output_directory.glob(f"notebooks/{pattern}.ipynb"))]
        for name, patterns in CHAPTERS.items()
    }
    executed = {path: nbformat.read(path, as_version=4) for each in paths.values() for path in each}
    stamps = {
        path: notebook.metadata[METADATA_KEY]
        for path, notebook in executed.items()
        if METADATA_KEY in notebook.metadata
    }
    latest_first = sorted(stamps.values(), key=lambda stamp: stamp["finished"], reverse=True)
    splits = dict(ChainMap(*(stamp["splits"] for stamp in latest_first)))
    outdated = [path for path, stamp in stamps.items() if not stamp["splits"].items() <= splits.items()]
    current = [stamp for path, stamp in stamps.items() if path not in outdated]

    def list_cells(path: Path) -> list[Any]:
        cells = [] if path in outdated else list(_extract_cells(executed[path]))
        if cells and stamps and path.stem != "ground_truth" and (label := _describe_data(stamps.get(path), current)):
            cells.insert(1, _make_text_cell(label))
        return cells

    chapters = {name: [cell for path in each for cell in list_cells(path)] for name, each in paths.items()}
    if not (chapters := {name: cells for name, cells in chapters.items() if cells}):
        return None
    headings = [*chapters, "Method", "Bibliography"]
    contents = " · ".join(f"[{name}](#{name.replace(' ', '-')})" for name in headings)
    cells = [new_markdown_cell(_INTRODUCTION.format(TITLE, contents))]
    if outdated:
        names = join_names(path.stem for path in outdated)
        cells.append(_make_text_cell(f"Omitted, because the data has changed since they ran: {names}. Run them again."))
    for name, chapter_cells in chapters.items():
        cells += [new_markdown_cell(f"## {name}"), *chapter_cells]
    cells.append(new_markdown_cell(_METHOD))
    dataset_profiles = [(dataset, profile) for dataset in datasets]
    dataset_profiles += [(dataset, stamp["profile"]) for stamp in current for dataset in stamp["splits"]]
    cells.append(_make_table_cell(_make_provenance_table(sources, dataset_profiles, splits)))
    cells.append(new_markdown_cell(f"#{BIBLIOGRAPHY.read_text('utf-8')}"))
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"  # so that the same results give the same file
    notebook = new_notebook(cells=cells, metadata={"kernelspec": _KERNEL})
    with write_atomically(output_directory / "report.ipynb") as temporary_path:
        nbformat.write(notebook, temporary_path)
    BIBLIOGRAPHY.copy_into(output_directory / "notebooks")  # the executed notebooks link to it
    write_page(notebook, TITLE, output_directory / "report.html")
    return output_directory / "report.html"


def _describe_data(stamp: dict[str, Any] | None, stamps: list[dict[str, Any]]) -> str | None:
    """Name the data behind one notebook's `stamp`, unless all `stamps` have the same."""
    if stamp is None:
        return "The data behind this section was not recorded, and may differ from that of the other sections."
    if all((each["profile"], each["splits"]) == (stamp["profile"], stamp["splits"]) for each in stamps):
        return None
    names = join_names(map(format_dataset_name, stamp["splits"]))
    return f"This section was run on {names}, with the profile {stamp['profile']}."


def _extract_cells(notebook: Any) -> Iterator[Any]:
    for cell in notebook.cells:
        if CELL_TAG not in cell.metadata.get("tags", ()):
            continue
        if cell.cell_type == "markdown":
            yield new_markdown_cell(re.sub(r"^# ", "### ", cell.source))
        elif outputs := [output for output in cell.outputs if "data" in output]:
            yield new_code_cell(
                outputs=[new_output("display_data", each.data, metadata=each.metadata) for each in outputs]
            )


def _make_text_cell(text: str) -> Any:
    return new_code_cell(outputs=[new_output("display_data", make_text_bundle(text))])


def _make_table_cell(table: Table) -> Any:
    bundle = {"text/html": table._repr_html_(), "text/plain": repr(table)}
    return new_code_cell(outputs=[new_output("display_data", bundle)])


def _make_provenance_table(
    sources: Sequence[Path], dataset_profiles: Sequence[tuple[str, str]], splits: dict[str, str]
) -> Table:
    """One row for each of `dataset_profiles`, from the first directory that has it with its split.

    The committed unbiased test sets match any profile.
    """
    rows = []
    for dataset, profile in dict.fromkeys(dataset_profiles):
        for directory in sources:
            sections = [each for each in read_sections(directory) if each["dataset"] == dataset]
            sections = [each for each in sections if each["profile"] == profile or dataset in UNBIASED_TEST_DATASETS]
            sections = [each for each in sections if each["split"] == splits.get(dataset, each["split"])]
            rows += [describe_provenance(directory, section) for section in sections]
            if sections:
                break
    caption = (
        "How the results were made. Trials: the length of each model's search, whose first trial has the defaults. "
        "index.json has each row's commit. provenance.json has the command, versions, hardware and checksums of each "
        "notebook run, and omits rows that were run through dv.Study outside a notebook."
    )
    return Table(pd.DataFrame(rows).set_index("dataset") if rows else pd.DataFrame(), caption)


def describe_provenance(directory: Path, section: Section) -> dict[str, str]:
    """Return one row of the provenance table. Its commits are those of the runs, or of the analyses if it has none."""
    entries = section["runs"] or section["analyses"]
    first_keys = {name: key for name, entry in entries.items() for key in entry["records"][:1]}
    records = {name: read_record(directory / f"records/{key}.json") for name, key in first_keys.items()}
    networks = [record for record in records.values() if record.get("curve", {}).get("epoch")]
    fields = {
        "dataset": [section["dataset"]],
        "profile": [section["profile"], *(f"{name}={value}" for name, value in section["settings"].items())],
        "commit": [commit for entry in entries.values() for commit in entry["commit"].split(", ")],
        "device": [record.get("device", "cpu") for record in records.values()],
        "precision": ["bfloat16" if record["chosen"].get("bits") == 16 else "float32" for record in networks],
        "trials": _list_trial_counts(section, records) or ["none"],
    }
    return {name: ", ".join(map(str, dict.fromkeys(values))) for name, values in fields.items()}


def _list_trial_counts(section: Section, records: dict[str, Record]) -> list[int | str]:
    """Return the search length behind each run, followed by "none" if a model with settings was not tuned."""
    counts, has_untuned_run = [], False
    for name, entry in section["runs"].items():
        if (count := entry.get("tune", 0)) is None:
            has_untuned_run |= bool(records[name]["model"]["settings"])
        else:
            counts += [count] if count else [outcome["trials"] for outcome in section["searches"].values()]
    return [*sorted(counts), "none"] if has_untuned_run else [*sorted(counts)]
