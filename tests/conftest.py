import os
import sys
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings
from tiny import DEEP, MODELS, tiny_data

import dbvae_lib as dv
from dbvae_lib.engine.estimator import Estimator

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    return tiny_data()


@pytest.fixture(scope="session")
def split(data):
    return dv.split(data, 30)


@pytest.fixture(scope="session", params=MODELS)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def model(kind, split):
    """Each kind of model in turn, fitted."""
    return MODELS[kind]().fit(split, progress=False)


@pytest.fixture
def fits():
    """The names of the models that are trained. It wraps nothing that a fit runs, which would change every key."""
    names = []

    def count(code, _offset):
        names.append(sys._getframe(1).f_locals["self"].name)

    monitoring, tool, fit = sys.monitoring, 4, Estimator.fit.__code__
    monitoring.use_tool_id(tool, "fits")
    monitoring.register_callback(tool, monitoring.events.PY_START, count)
    monitoring.set_local_events(tool, fit, monitoring.events.PY_START)
    yield names
    monitoring.free_tool_id(tool)


@pytest.fixture
def study(data, tmp_path):
    return partial(dv.Study, datasets={"tiny": data}, out=tmp_path / "out", store=tmp_path / "store", settings=DEEP)


@pytest.fixture(scope="session")
def real():
    """The path of real data under DBVAE_DATA, or a skip."""

    def path(name):
        root = os.environ.get("DBVAE_DATA")
        if not root or not Path(root, name).exists():
            pytest.skip(f"DBVAE_DATA does not lead to {name}")
        return Path(root, name)

    return path
