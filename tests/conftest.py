import os
import random
import shutil
import subprocess
import sys

# Tests run side by side, so PyTorch's threads must not spin. It reads this when it is imported.
os.environ.update({"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"})

import pytest
import transformers

from tests.support import tiny
from tests.support.hub import serving_folders
from unmask import system
from unmask.frontend import prepare
from unmask.frontend.runtime import Options, Runtime


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keeps the tests away from the user's files and from the network."""
    transformers.logging.disable_progress_bar()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNMASK_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="module", autouse=True)
def own_library(home):
    """A model that one file's tests load from the hub must not be offered by the next file's servers."""
    shutil.rmtree(system.home() / "library", ignore_errors=True)


@pytest.fixture(autouse=True)
def repeatable_seeds(monkeypatch):
    """Requests without a seed still differ from each other, but draw the same ones in every run."""
    monkeypatch.setattr(prepare, "random", random.Random(0))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def model_copy(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "copy")


@pytest.fixture(scope="session")
def denoiser_folder(tmp_path_factory, model_folder):
    return tiny.write_denoiser(tmp_path_factory.mktemp("denoiser"), model_folder)


@pytest.fixture
def open_runtime(model_folder):
    opened = []

    def open_one(source=model_folder, **options):
        opened.append(Runtime(source, Options(**{"backend": "native", "device": "cpu", "threads": 2} | options)))
        return opened[-1]

    yield open_one
    for runtime in opened:
        runtime.close()


@pytest.fixture
def command():
    """Runs the command line in a process of its own."""

    def run(*arguments, env=None, **options):
        argv = [sys.executable, "-m", "unmask", *map(str, arguments)]
        return subprocess.run(
            argv, capture_output=True, text=True, timeout=300, env=os.environ | (env or {}), **options
        )

    return run


@pytest.fixture
def empty_library(tmp_path, monkeypatch):
    monkeypatch.setenv("UNMASK_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def hub(tmp_path, empty_library):
    with serving_folders(tmp_path) as server:
        yield server
