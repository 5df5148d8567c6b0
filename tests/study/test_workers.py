"""`workers=N`: the process pool on this machine."""

import os
import signal
import subprocess
import sys
from functools import partial
from threading import Barrier

import pandas as pd
import psutil
import pytest
import torch
from study_helpers import list_cached_models, read_histories, wait_until

import dbvae_lib as dv
from dbvae_lib.study import parallel


def list_workers():
    return [child for child in psutil.Process().children() if any("LokyProcess" in word for word in child.cmdline())]


@pytest.fixture
def single_thread():
    """Use as many threads as each worker, so that rounding is the same."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.usefixtures("single_thread")
@pytest.mark.slow
def test_workers_give_the_serial_results_and_train_each_model_once(study, tmp_path, fits, monkeypatch):
    fit_log = str(tmp_path / "fits")

    class LocalVAE(dv.VAE):
        """Like a class in a notebook, this cannot be imported."""

        def learn(self, split):
            super().learn(split)
            with open(fit_log + ".log", "a") as file:  # noqa: PTH123
                file.write("fit\n")

    factories = {
        "a": dv.DecRS,
        "b": LocalVAE,
        "c": partial(dv.DBVAE, counterfactuals=2),
        "d": partial(dv.Calibrated, LocalVAE, pool=30, depth=8),
    }
    serial = study(tune=2, seeds=2, out=tmp_path / "serial", store=tmp_path / "serial")
    expected, fit_count = serial.run(factories).results(), fits.count("LocalVAE")
    fits.clear()
    runs = study(tune=2, seeds=2, workers=2).run(factories)
    assert fits == [] and list_workers() == []
    assert (tmp_path / "fits.log").read_text().count("fit") == 2 * fit_count > 0
    pd.testing.assert_frame_equal(runs.results(), expected)
    assert set(runs.sources.values()) == {"trained"}
    assert read_histories(tmp_path / "out") == read_histories(serial.out) != {}
    assert list_cached_models(tmp_path / "store") == list_cached_models(tmp_path / "serial")
    monkeypatch.setattr(parallel.ProcessPool, "start", None)  # everything is cached now
    assert set(study(tune=2, seeds=2, workers=2).run(factories).sources.values()) == {"stored"}


class ProcessProbe(dv.MostPopular):
    """Records the process that trains it. With `is_large`, it runs only in the parent process."""

    parent_pid: int
    is_large: bool = False

    def learn(self, split):
        is_worker = os.getpid() != self.parent_pid
        if self.is_large and is_worker:
            raise dv.CannotRun("Out of memory.")
        super().learn(split)
        self.chosen |= {"is_worker": is_worker, "checkpoint": bool(self.runtime.checkpoint)}


@pytest.mark.slow
def test_analysis_models_train_on_workers_and_a_rejected_one_trains_locally(study):
    def get_selections(split, model):
        return pd.DataFrame([model.chosen])

    factories = [partial(ProcessProbe, os.getpid(), is_large=is_large) for is_large in (False, True)]
    table = pd.concat(study(workers=2).analyse_each(get_selections, factories))
    assert table["is_worker"].tolist() == [True, False] and table["checkpoint"].all()


def test_a_single_uncached_run_trains_locally(study, fits, monkeypatch):
    study().run({"a": dv.MostPopular})
    monkeypatch.setattr(parallel.ProcessPool, "start", None)
    runs = study(workers=2, seeds=2).run({"a": dv.MostPopular, "b": dv.EASE})  # EASE has no seed
    assert fits == ["MostPopular", "EASE"] and list(runs.sources.values()) == ["stored", "trained"]


class ResourceProbe(ProcessProbe):
    seed: int = 0

    def use_device(self, device):
        """Stay on the default device, and keep the requested name in an attribute that `fit` does not reset."""
        self.trials = device
        return super().use_device(None)

    def learn(self, split):
        super().learn(split)
        self.chosen |= {"pid": os.getpid(), "threads": torch.get_num_threads(), "gpu": self.trials}


@pytest.mark.slow
def test_each_worker_gets_one_gpu_and_its_share_of_the_threads(study, monkeypatch):
    monkeypatch.setattr(parallel, "assign_devices", lambda count, *_: [f"cuda:{index}" for index in range(count)])
    monkeypatch.setattr(parallel, "get_threads_per_worker", {2: 2}.get)
    barrier, get_result = Barrier(2, timeout=120), parallel.ProcessPool.get_result

    def get_result_in_pairs(*arguments):
        """Hold each worker until the other has a result too. Otherwise the first to start may run every probe."""
        response = get_result(*arguments)  # raises for the large probe
        barrier.wait()
        return response

    monkeypatch.setattr(parallel.ProcessPool, "get_result", get_result_in_pairs)
    factories = {
        "probe": partial(ResourceProbe, os.getpid()),
        "large": partial(ResourceProbe, os.getpid(), is_large=True),
    }
    runs = study(workers=2, seeds=4).run(factories)
    get_values = partial(runs.get_selected_values, ("tiny", "probe"))
    assignments = set(zip(get_values("pid"), get_values("gpu"), strict=True))
    assert sorted(gpu for _, gpu in assignments) == ["cuda:0", "cuda:1"] and len(set(get_values("pid"))) == 2
    assert set(get_values("threads")) == {min(2, psutil.cpu_count(logical=False))}
    assert runs.get_selected_values(("tiny", "large"), "is_worker") == [False] * 4


class Crashing(dv.MostPopular):
    def learn(self, split):
        os._exit(9)


@pytest.mark.slow
def test_a_dead_worker_raises_a_clear_error(study):
    with pytest.raises(parallel.WorkerLost, match=r"worker died.*Crashing.*fewer workers"):
        study(workers=2).run({"a": Crashing, "b": dv.EASE})
    assert list_workers() == []


ENDLESS_SCRIPT = """
import pathlib, signal, time
import dbvae_lib as dv

class Endless(dv.MostPopular):
    seed: int = 0

    def learn(self, split):
        pathlib.Path(f"started-{self.seed}").touch()
        time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
dv.Study(seeds=3, out="out", store="store", workers=2).run({"a": Endless})
"""


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
@pytest.mark.slow
def test_workers_open_no_network_socket_and_exit_with_their_parent(tmp_path, signal_name):
    (tmp_path / "script.py").write_text(ENDLESS_SCRIPT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with psutil.Popen([sys.executable, "script.py"], cwd=tmp_path, env=environment, stderr=subprocess.PIPE) as script:
        try:
            wait_until(lambda: script.poll() is not None or len(list(tmp_path.glob("started-*"))) == 2)
            children = script.children(recursive=True)
            connections = [connection for process in (script, *children) for connection in process.net_connections()]
        finally:
            script.send_signal(getattr(signal, signal_name))
        script.communicate(timeout=60)  # the workers hold this pipe open until they exit
    assert script.returncode and len(children) >= 2 and connections == []
    wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize(
    ("device", "gpu_count", "expected"),
    [
        (None, 0, [None] * 3),
        (None, 2, ["cuda:0", "cuda:1", "cuda:0"]),
        ("cuda", 4, ["cuda:0", "cuda:1", "cuda:2"]),
        ("cuda:1", 2, ["cuda:1"] * 3),
        ("cpu", 2, ["cpu"] * 3),
    ],
)
def test_gpus_are_assigned_round_robin_unless_one_device_is_requested(device, gpu_count, expected):
    assert parallel.assign_devices(3, device, gpu_count) == expected


def test_available_cores_are_divided_among_workers(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 16)
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    assert [parallel.get_threads_per_worker(worker_count) for worker_count in (2, 3, 12)] == [4, 2, 1]
