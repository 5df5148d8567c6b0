"""The command line, and the execution of notebooks."""

import json
import os
import signal
import subprocess
import sys
import time

import nbformat
import pandas as pd
import psutil
import pytest
from tiny import DEEP, tiny_tables

import dbvae_lib as dv
from dbvae_lib import cli
from dbvae_lib.cli import main
from dbvae_lib.study import notebook_runner
from dbvae_lib.utils import paths
from dbvae_lib.utils.device import find_device


@pytest.fixture
def notebooks(tmp_path, monkeypatch):
    """Replace the project's notebooks, and return a function that writes one from cell sources."""
    monkeypatch.setattr(paths, "NOTEBOOKS", tmp_path / "notebooks")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    paths.NOTEBOOKS.mkdir()

    def write_notebook(name, *sources):
        cells = [nbformat.v4.new_code_cell("out = None\nvalues = None", metadata={"tags": ["parameters"]})]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        notebook = nbformat.v4.new_notebook(
            cells=cells + list(map(nbformat.v4.new_code_cell, sources)), metadata=kernel
        )
        nbformat.write(notebook, paths.NOTEBOOKS / f"{name}.ipynb")

    return write_notebook


@pytest.mark.parametrize(
    ("source", "timeout", "expected_message"),
    [("1 / 0", 600, "ZeroDivisionError"), ("import time; time.sleep(600)", 6, "did not finish in 6 s")],
)
@pytest.mark.slow
def test_a_failure_or_timeout_stops_the_run_and_names_the_cell(notebooks, tmp_path, source, timeout, expected_message):
    notebooks("01_bad", "x = 1", source, "y = 2")
    notebooks("02_later", "x = 1")
    message = main(["--out", str(tmp_path / "out"), "--cell-timeout", str(timeout)])
    assert f"01_bad.ipynb failed in cell [4]:\n{source}" in message
    assert expected_message in message
    assert [path.name for path in (tmp_path / "out/notebooks").iterdir()] == ["01_bad.ipynb"]


@pytest.mark.skipif(os.name != "posix", reason="needs Unix sockets")
def test_kernels_use_unix_sockets_despite_a_long_temporary_path(notebooks, tmp_path, monkeypatch):
    (long_path := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long_path))
    notebooks("01_good", "import ipykernel; print(ipykernel.get_connection_info(unpack=True)['transport'], end='')")
    assert main(["--out", str(tmp_path / "out")]) == 0
    assert nbformat.read(tmp_path / "out/notebooks/01_good.ipynb", 4).cells[-1].outputs[0].text == "ipc"


def test_tuples_reach_a_notebook_as_lists(notebooks, tmp_path):
    notebooks("01_good", "assert values == {'ks': [0.1, 0.5], 'none': []}")
    assert main(["--out", str(tmp_path / "out"), "--set", "values={'ks': (0.1, 0.5), 'none': ()}"]) == 0


def test_unknown_parameters_and_notebooks_are_named():
    assert "Unknown notebook parameter ['sead']" in main(["--set", "sead=1"])
    assert "No notebook is named ['99']" in main(["--only", "99"])


def test_the_notebooks_themselves_are_never_overwritten(notebooks, tmp_path):
    notebooks("01_good", "x = 1")
    assert "would overwrite the notebooks" in main(["--out", str(tmp_path)])


@pytest.mark.slow
def test_provenance_has_the_number_of_threads_and_the_device(notebooks, tmp_path):
    notebooks("01_good", "import torch; print(torch.get_num_threads(), end='')")
    assert main(["--out", str(tmp_path / "out")]) == 0
    thread_count = nbformat.read(tmp_path / "out/notebooks/01_good.ipynb", 4).cells[-1].outputs[0].text
    metadata = json.loads((tmp_path / "out/provenance.json").read_text())["01_good"]
    assert metadata["threads"] == int(thread_count) and metadata["device"].startswith(find_device().type)


def test_an_invalid_device_or_conflicting_options_fail_before_any_notebook(tmp_path):
    assert "not 'gpu'" in main(["--device", "gpu", "--out", str(tmp_path)])
    assert "not both" in main(["--workers", "2", "--scheduler", "tcp://127.0.0.1:1", "--out", str(tmp_path)])
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_progress_bars_are_removed_from_executed_notebooks(notebooks, tmp_path):
    setup = f"import dbvae_lib as dv\nstudy = dv.Study(out=out, store={str(tmp_path / 'store')!r}, settings={DEEP})"
    notebooks("01_study", setup, "study.run({'a': dv.VAE, 'b': dv.MostPopular});")
    assert main(["--out", str(tmp_path / "out")]) == 0
    assert nbformat.read(tmp_path / "out/notebooks/01_study.ipynb", 4).cells[-1].outputs == []


@pytest.mark.slow
def test_jupyterlab_receives_the_other_options(tmp_path):
    directories = {name: str(tmp_path) for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR")}
    command = [sys.executable, "-m", "dbvae_lib", "--lab", "--no-browser", "--port", "0", "--ServerApp.base_url=/mine/"]
    with subprocess.Popen(command, env=os.environ | directories, stderr=subprocess.PIPE, text=True) as lab:
        address = next((line for line in lab.stderr if "http://" in line), "it never served")
        lab.terminate()
    assert "/mine/lab/tree/notebooks/00_start.ipynb" in address


def test_the_output_directory_may_have_braces_in_its_name(notebooks, tmp_path):
    notebooks("01_good", "print(out, end='')")
    assert main(["--out", str(out := tmp_path / "out {v2}")]) == 0
    assert nbformat.read(out / "notebooks/01_good.ipynb", 4).cells[-1].outputs[0].text == str(out)


def test_the_paper_profile_runs_the_optional_notebooks_only_on_request():
    def select_names(*arguments):
        return {path.stem for path in cli._select_notebooks(cli._build_parser().parse_args(arguments))}

    optional = {"controls", "debiasing_frontier", "ground_truth"}
    assert len(names := select_names("--profile=paper")) == 8 and not names & optional
    assert select_names("--profile=paper", "--redraw") == names | optional
    assert select_names("--profile=paper", "--only=controls") == {"controls"}


def test_study_options_are_nested_for_the_notebooks_that_declare_them():
    [path] = notebook_runner.select_notebooks(["03"])
    assert {"tune", "settings", "seeds"} < notebook_runner.get_parameter_names(path)
    nested = notebook_runner.nest_study_options(path, {"seeds": 2, "tune": 3})
    assert nested == {"seeds": 2, "study_options": {"tune": 3}}


def test_an_option_that_a_notebook_would_ignore_is_rejected():
    assert "does not take --datasets" in main(["--only", "your_own_data", "--datasets", "ml-1m"])


@pytest.mark.slow
def test_your_own_data_takes_seeds_and_provenance_names_its_files(tmp_path, capsys):
    for table, name in zip(tiny_tables(), ("shop.de.csv", "items.csv"), strict=True):
        table.to_csv(tmp_path / name, index=False)
    files = [f"--set=interactions={tmp_path / 'shop.de.csv'}", f"--set=items={tmp_path / 'items.csv'}"]
    assert main(["--only=your_own_data", "--seeds=2", *files, f"--out={tmp_path}", f"--store={tmp_path}/store"]) == 0
    assert set(pd.read_csv(tmp_path / "tables/your_data.csv")["seeds"]) == {2}
    checksums = json.loads((tmp_path / "provenance.json").read_text())["your_own_data"]["sha256"]
    assert {name: list(sums) for name, sums in checksums.items()} == {"shop.de.csv": ["items.csv", "shop.de.csv"]}
    printed = capsys.readouterr().out
    assert f"model is in {tmp_path / 'models/shop.de'}\n" in printed and "deleting it is always safe" in printed
    assert "is saved" in printed  # the notebook's answer


@pytest.mark.slow
def test_your_own_data_takes_a_cutoff_a_history_and_settings(tmp_path):
    log = tiny_tables()[0].sample(frac=1, random_state=0)
    log.assign(time=pd.date_range("2024-01-01", "2024-07-01", len(log))).to_csv(tmp_path / "log.csv", index=False)
    history = [str(log["item"].iloc[0])]
    values = {"interactions": tmp_path / "log.csv", "cutoff": "2024-06-01", "history": history, "settings": DEEP}
    arguments = [f"--set={name}={value}" for name, value in values.items()]
    assert main(["--only=your_own_data", *arguments, f"--out={tmp_path}", f"--store={tmp_path}/store"]) == 0
    text = (tmp_path / "notebooks/beyond/your_own_data.ipynb").read_text()
    assert f"whose history is {history[0]}:" in text and "2024-06-01 00:00" in text
    assert dv.load_model(tmp_path / "models/log").settings


@pytest.mark.slow
def test_without_categories_the_notebooks_report_what_cannot_run(tmp_path):
    (tmp_path / "shop").mkdir()
    tiny_tables()[0].to_csv(tmp_path / "shop/interactions.csv", index=False)
    options = [f"--datasets={tmp_path / 'shop'}", f"--out={tmp_path}", f"--store={tmp_path}/store"]
    assert main(["--only=02,07", f"--set=settings={DEEP}", *options]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "The second bias is not measured" in page and "needs item categories" in page


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.slow
def test_the_kernel_exits_with_the_command(notebooks, tmp_path, signal_name):
    notebooks("01_long", f"open({str(tmp_path / 'started')!r}, 'w').close()\nwhile True: pass")
    code = f"""
import pathlib, signal, sys
from dbvae_lib import cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
cli.paths.NOTEBOOKS = pathlib.Path({str(paths.NOTEBOOKS)!r})
sys.exit(cli.main(["--out", {str(tmp_path / "out")!r}]))
"""
    with psutil.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as command:
        while not (tmp_path / "started").exists():
            assert command.poll() is None
            time.sleep(0.05)
        assert command.children()
        command.send_signal(getattr(signal, signal_name))
        _, stderr = command.communicate(timeout=60)  # the kernel holds this pipe open until it exits
    assert signal_name == "SIGKILL" or ("Interrupted" in stderr and "Traceback" not in stderr)
