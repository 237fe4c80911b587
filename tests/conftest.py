import importlib
import signal

import pytest
import torch
from support import import_small_copy
from variant_checks import import_variant


@pytest.fixture(params=["ddqn_atari", "dueling_ddqn_atari"], ids=["single", "dueling"])
def script(request):
    """Each script in turn. Shared code is tested in one only: test_scripts.py proves them equal."""
    # Imported on use, so that --script can report an error in either script in one line.
    return importlib.import_module(request.param)


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """The dueling script with a small network, for the tests of what surrounds the network."""
    return import_small_copy("dueling_ddqn_atari", tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def single_agent(tmp_path_factory):
    return import_small_copy("ddqn_atari", tmp_path_factory.mktemp("agent"))


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    yield tmp_path / "home"
    assert not (tmp_path / "~").exists()


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, sigterm_handler)  # a script's main() sets its own
    torch.set_flush_denormal(False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_collection_finish(session):
    """Reject a --script that cannot be imported once, instead of failing each test."""
    if path := session.config.option.script:
        with import_variant(path):
            pass
