"""Labels, paths, captions and reports describe the data and the runs that are shown."""

import json
from functools import partial

import nbformat
import pytest
from tiny import tiny_tables

import dbvae_lib as dv
from dbvae_lib import reporting
from dbvae_lib.cli import main
from dbvae_lib.reporting import report
from dbvae_lib.study import provenance
from dbvae_lib.study.datasets import RESERVED_LABELS
from dbvae_lib.study.results import read_sections
from dbvae_lib.utils import paths


def write_log(directory, first_row=0):
    directory.mkdir(exist_ok=True)
    tiny_tables()[0][first_row:].to_csv(directory / "interactions.csv", index=False)


def test_other_data_under_a_reserved_label_is_relabelled(study):
    for data in (dv.load("sample"), dv.read(*tiny_tables())):
        latest = study(datasets={"sample": data})
        latest.run({"row": {"sample": dv.MostPopular}})
        assert len(latest.fitted(dv.MostPopular, "sample").catalogue) == len(latest.get_split("sample").catalogue)
    assert [section["dataset"] for section in read_sections(latest.out)] == ["sample", "sample (custom)"]
    assert "MovieLens" not in reporting.format_dataset_name(latest.labels[0])


def test_reserved_labels_match_the_committed_results():
    for directory in paths.list_committed_results():
        for section in read_sections(directory):
            if section["dataset"] != "uniform split of sample":  # a tutorial's own split, which it always loads
                assert section["split"].startswith(RESERVED_LABELS[section["dataset"]])


@pytest.mark.parametrize("name", ["kuairec-likes", "alishop-7c"])
def test_a_directory_that_fails_to_load_gets_no_recorded_results(study, data, tmp_path, monkeypatch, name):
    monkeypatch.setattr("dbvae_lib.study.results.RecordedResults.has_dataset", lambda self, label: label == name)
    options = {"datasets": [name], "data_root": tmp_path, "reuse": True}
    assert not study(**options).absent
    (tmp_path / name).mkdir()
    (tmp_path / name / "log.csv").touch()
    with pytest.raises(dv.CannotRun, match="No data set could be loaded"):
        study(**options)


def test_redrawing_provided_data_ignores_records_of_other_data(study):
    study().run({"row": dv.MostPopular})
    other = {"tiny": dv.read(tiny_tables()[0][50:])}
    assert not study(datasets=other, reuse="only").run({"row": dv.MostPopular}).finished


def test_paths_are_resolved_when_the_study_is_created(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "shop")
    created = study(out="out", store="store", data_root=".")
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    assert created.on("shop").run({"row": dv.MostPopular}).finished
    assert (tmp_path / "out/index.json").exists() and (tmp_path / "store/models").exists()
    assert not list((tmp_path / "other").iterdir())


def test_tuning_provenance_describes_the_current_rows(study):
    def get_tuning():
        [section] = read_sections(study().out)
        return report.describe_provenance(study().out, section)["trials"]

    study(tune=2).run({"a": dv.EASE, "b": dv.NormalisedEASE, "no settings": dv.MostPopular})
    assert get_tuning() == "2"
    study().run({"a": dv.EASE})
    assert get_tuning() == "2, none"
    study().run({"b": dv.NormalisedEASE})
    assert get_tuning() == "none"
    assert provenance.summarize_training(study().out)["trials"] == 0
    assert study(reuse="only").searches.table().empty


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_provenance_has_the_device_and_precision_of_the_networks(study, precision):
    tiny_study = study(device="cpu")
    tiny_study.run({"a": partial(dv.VAE, precision=precision, max_epochs=1), "b": dv.EASE})
    [section] = read_sections(tiny_study.out)
    row = report.describe_provenance(tiny_study.out, section)
    assert (row["device"], row["precision"]) == ("cpu", precision)


@pytest.mark.slow
def test_the_report_omits_replaced_data_and_labels_other_data(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "NOTEBOOKS", tmp_path / "notebooks")
    paths.NOTEBOOKS.mkdir()
    for number in "123":
        source = f"""from pathlib import Path
from dbvae_lib.study.results import Index
fingerprint = str(Path(datasets, "interactions.csv").stat().st_size)
index = Index(Path(out), "sample", {{}})
index.write_entry(Path(datasets).name, fingerprint, "runs", "row", {{"commit": "", "records": []}})
"section number {number}\""""
        cells = [
            nbformat.v4.new_code_cell("datasets = None\nout = None\nstore = None", metadata={"tags": ["parameters"]}),
            nbformat.v4.new_code_cell(source, metadata={"tags": ["report"]}),
        ]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), paths.NOTEBOOKS / f"0{number}_a.ipynb")

    def run_notebook(number, dataset, first_row):
        write_log(tmp_path / dataset, first_row)
        options = {"only": number, "datasets": tmp_path / dataset, "out": tmp_path / "out", "store": tmp_path / "store"}
        assert main([f"--{name}={value}" for name, value in options.items()]) == 0
        return json.dumps(json.loads((tmp_path / "out/report.ipynb").read_text()))

    run_notebook(1, "shop", 0)
    text = run_notebook(2, "shop", 50)
    assert "section number 1" not in text and "since they ran: 01_a" in text
    assert "section number 2" in text and "This section was run on" not in text
    text = run_notebook(3, "library", 0)
    assert "section was run on shop" in text and "section was run on library" in text
