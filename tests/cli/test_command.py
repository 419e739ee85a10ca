import tomllib
from pathlib import Path

import pytest

from tests.support.endpoints import invoke


def test_version():
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text("utf-8"))["project"]
    assert invoke("--version").output == f"unmask {project['version']}\n"


@pytest.mark.parametrize("words", [[], ["build"]])
def test_h_is_help(words):
    short = invoke(*words, "-h")
    assert (short.exit_code, short.output) == (0, invoke(*words, "--help").output)
